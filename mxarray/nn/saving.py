"""Writing a converted transformers model as a checkpoint that servers load."""

import copy
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from mxarray.checkpoints.shards import some_of
from mxarray.checkpoints.writing import WRITERS
from mxarray.checkpoints.writing.folder import replacing, write_json, write_shards
from mxarray.checkpoints.writing.nearest import nearest
from mxarray.checkpoints.writing.writer import INPUT_RULES, Inexpressible, Layer, Tensors, Writer
from mxarray.core.errors import check_choice, check_flag, describe
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Quantizer
from mxarray.nn import attending, exported, hub_names
from mxarray.nn.packed import Packed
from mxarray.nn.stepping import Stepped
from mxarray.nn.weights import Weight, weights_of
from mxarray.training.recipe import Dot, Recipe

_NAME = "nn.save_pretrained"


def _check_model(model: Any) -> None:
    from transformers import PreTrainedModel

    if isinstance(model, torch.nn.Module) and any(
        hasattr(module, "base_layer") for module in model.modules()
    ):
        raise ValueError(
            f"{_NAME}: a checkpoint has no place for peft's adapters. Call merge_and_unload(), and convert "
            "the result."
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"{_NAME}: needs a transformers model, got {describe(model)}. Take it out of DDP or "
            "torch.compile first. For any other model, use mx.save(path, model.state_dict())."
        )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta or hasattr(tensor, "device_mesh"):
            raise ValueError(
                f"{_NAME}: needs whole tensors, but {name} is sharded, offloaded or on the meta device. Load "
                "the full state dict into a converted model in one process, and save that."
            )


def _is_quantized(weight: Weight) -> bool:
    rule = weight.rule
    if rule is None or (isinstance(rule, Recipe) and rule.forward == Dot(None, None)):
        return False
    if not isinstance(rule, Recipe):
        raise ValueError(
            f"{_NAME}: needs a recipe that says how to pack {weight.name}, got a function. Convert the model "
            "with an mx.Recipe."
        )
    is_linear = isinstance(weight.module, torch.nn.Linear) and weight.slot.attribute == "weight"
    if not (is_linear or (len(weight.held.shape) == 3 and weight.slot.stored_nk is not None)):
        raise ValueError(
            f"{_NAME}: these checkpoints quantize only linear layers and experts, but {weight.name} belongs "
            f"to a {type(weight.module).__name__}. Exclude it in mx.nn.convert, or write the model with "
            "mx.save(path, model.state_dict())."
        )
    if not isinstance(weight.held, Packed) and weight.slot.attribute not in weight.module._parameters:
        raise ValueError(
            f"{_NAME}: needs plain weights, but {weight.name} is computed from others, as by pruning or "
            "weight_norm. Convert the model with frozen=True first."
        )
    return True


def _plain_tensors(model: torch.nn.Module, quantized: Sequence[Weight]) -> Tensors:
    """The float model's state dict, without the quantized weights."""
    modules = dict(model.named_modules(remove_duplicate=False))
    own = tuple(f"{name}." for name, module in modules.items() if isinstance(module, (Packed, Stepped)))
    plain = {name: value for name, value in model.state_dict().items() if not name.startswith(own)}
    taken = {(weight.module, weight.slot.attribute) for weight in quantized}
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    for name in list(plain):
        layer, _, attribute = name.rpartition(".")
        if (modules.get(layer), attribute) in taken or name in unsaved:
            del plain[name]
    for weight in quantized:
        if aliases := [name for name, module in modules.items() if module is weight.module][1:]:
            raise ValueError(
                f"{_NAME}: a checkpoint cannot tie quantized layers, but {weight.layer} is also "
                f"{aliases[0]}. Exclude both in mx.nn.convert."
            )
    for weight in weights_of(model):
        if isinstance(weight.held, Packed) and (weight.module, weight.slot.attribute) not in taken:
            plain[weight.name] = weight.slot.as_stored(weight.held.decoded())
    if odd := [name for name, value in plain.items() if not isinstance(value, torch.Tensor)]:
        raise ValueError(f"{_NAME}: a checkpoint holds only tensors, but {some_of(odd)} are none.")
    return plain


def _observed(weight: Weight, state: Tensors, idle: list[str]) -> Tensors:
    """An expert that has had no tokens takes the state of the one with the largest scale."""
    if not state or (is_known := state["scale"] > 0).all():
        return state
    if not is_known.any():
        raise ValueError(
            f"{_NAME}: the static input scale of {weight.name} has never seen data. Use mx.nn.calibrate, or "
            "train the converted model before you freeze or save it, or use a recipe without mx.Static."
        )
    idle += [f"{weight.name}[{expert}]" for expert in (~is_known).nonzero()[:, 0].tolist()]
    return {
        name: torch.where(is_known, value, value[state["scale"].argmax()]) for name, value in state.items()
    }


def _refusal(
    writer: Writer, weight: Weight, kind: Any, error: Inexpressible, shapes: list[Any]
) -> ValueError:
    other, fix = nearest(writer, kind, shapes), "Exclude the layer"
    if other is not None:
        fix += f", or change its recipe. The nearest that it can store is {other}"
    return ValueError(f"{_NAME}: {weight.name} has {kind}, but {writer.name} {error}. {fix}.")


def check_beforehand(model: torch.nn.Module, format: str, max_shard_size: int | str) -> None:
    """Raise early what `save_pretrained` would raise for the first quantized weight's recipe."""
    _checked_size(max_shard_size)
    for weight in [weight for weight in weights_of(model) if _is_quantized(weight)][:1]:
        value, recipe = exported.value_of(weight), weight.rule
        if isinstance(value, QuantizedTensor) and isinstance(recipe, Recipe):
            kind, shape = exported.kind_of(recipe, value), (value.shape[-2], value.shape[-1])
            try:
                exported.check_recipe(recipe, value)
                WRITERS[format].check(kind, shape)
            except Inexpressible as error:
                raise _refusal(WRITERS[format], weight, kind, error, [shape]) from None


def _layers(
    writer: Writer, weights: Iterable[Weight], pieces: dict[str, list[hub_names.Piece]], shapes: Sequence[Any]
) -> tuple[list[Layer], list[str]]:
    """The checked layers, and the experts that have had no tokens."""
    layers, idle = list[Layer](), list[str]()
    for weight in weights:
        value, recipe = exported.value_of(weight), weight.rule
        if not (isinstance(value, QuantizedTensor) and isinstance(recipe, Recipe)):
            raise ValueError(
                f"{_NAME}: needs codes for {weight.name}, but its recipe leaves it in floating point and "
                "quantizes or rotates the input. Convert the model with a format for the weights."
            )
        kind = exported.kind_of(recipe, value)
        try:
            exported.check_recipe(recipe, value)
            for piece in pieces[weight.name]:
                writer.check(kind, (len(piece.rows), value.shape[-1]))
            state = _observed(weight, exported.input_state(weight, kind), idle)
            layers += exported.layers(weight, value, kind, state, pieces[weight.name])
        except Inexpressible as error:
            raise _refusal(writer, weight, kind, error, [s for rule, s in shapes if rule == recipe]) from None
    return layers, idle


def _own_rules(writer: Writer, layers: Iterable[Layer]) -> dict[str, Quantizer]:
    """By module, the quantizers of MX inputs whose scale rule is not that of the family's servers."""
    return {
        layer.module: inputs
        for layer in layers
        if (inputs := layer.kind.inputs) is not None
        if writer.mx_rules.get(inputs.format, inputs.scale_rule) != inputs.scale_rule
    }


def _cautions(model: torch.nn.Module, writer: Writer, layers: Sequence[Layer], idle: list[str]) -> list[str]:
    cautions = writer.cautions(layers) + exported.fusion_cautions(model, layers)
    for inputs in dict.fromkeys(_own_rules(writer, layers).values()):
        rule = writer.mx_rules[inputs.format]
        cautions.append(
            f"a {writer.name} server scales {inputs.format} inputs by the rule {rule!r}, and this model by "
            f"{inputs.scale_rule!r}, so its results will differ a little. To match, give the inputs "
            f"mx.Quantizer(mx.{inputs.format}, {rule!r})."
        )
    frozen = {weight.name: weight.held for weight in weights_of(model) if isinstance(weight.held, Packed)}
    if merged := [name for name, held in frozen.items() if isinstance(held.value, torch.Tensor)]:
        cautions.append(
            f"{some_of(merged)} are stored unquantized, since the model holds them so, as it does after "
            "merging an adapter. To quantize them, call mx.nn.convert first."
        )
    if attending.recipes_of(model):
        cautions.append(
            "a checkpoint cannot say that attention is quantized, so a server will not quantize it."
        )
    if idle:
        cautions.append(f"{some_of(idle)} had no tokens, so each takes the largest input scale of its layer.")
    return cautions


def _untied(model: Any, plain: Tensors, writer: Writer) -> tuple[Any, Tensors]:
    """The config, and the tensors without repeats. A quantized head is no longer the embedding."""
    config, ties = copy.deepcopy(model.config), model.get_expanded_tied_weights_keys(all_submodels=True)
    is_tied = all(a in plain and b in plain and torch.equal(plain[a], plain[b]) for a, b in ties.items())
    for part in (config, *(getattr(config, name, config) for name in config.sub_configs)):
        for key in ("quantization_config", INPUT_RULES):
            if hasattr(part, key):
                delattr(part, key)
        if not is_tied and hasattr(part, "tie_word_embeddings"):
            part.tie_word_embeddings = False
    repeats = ties if is_tied and not writer.repeats_tied_weights else ()
    return config, {name: value for name, value in plain.items() if name not in repeats}


def save_pretrained(
    model: torch.nn.Module,
    folder: str | os.PathLike[str],
    format: str = "compressed-tensors",
    *,
    tokenizer: Any = None,
    max_shard_size: int | str = "5GB",
    progress: bool = False,
) -> None:
    """Write a converted transformers model, frozen or not, as `"compressed-tensors"` or `"modelslim"`.

    The files hold the very codes and scales that the model multiplies by. A recipe that the format cannot
    store raises an error that names the nearest one that it can. What a server would compute differently
    gives a warning.

    The checkpoint replaces any that is in `folder`, and other files there stay. If writing fails, the folder
    stays as it was. A `tokenizer` is saved too. `max_shard_size` is in bytes, or a size such as `"500MB"`.
    """
    check_choice(_NAME, "format", format, tuple(WRITERS))
    check_flag(_NAME, "progress", progress)
    _check_model(model)
    _write(
        model, _checked_folder(folder), WRITERS[format], tokenizer, _checked_size(max_shard_size), progress
    )


def _checked_folder(folder: object) -> Path:
    if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder):
        raise TypeError(f"{_NAME}: folder must be a path, got {describe(folder)}.")
    if (path := Path(folder).expanduser()).exists() and not path.is_dir():
        raise NotADirectoryError(f"{_NAME}: needs a folder, but {path} is a file.")
    return path


def _checked_size(size: int | str) -> int:
    from transformers.utils.hub import convert_file_size_to_int

    try:
        count = convert_file_size_to_int(size) if type(size) in (int, str) else 0
    except ValueError:
        count = 0
    if count < 1:
        raise ValueError(
            f"{_NAME}: max_shard_size must be a number of bytes or a size such as '5GB', got {size!r}."
        )
    return count


@torch.no_grad()
def _write(model: Any, folder: Path, writer: Writer, tokenizer: Any, shard_size: int, progress: bool) -> None:
    from tqdm.auto import tqdm

    if not (tokenizer is None or hasattr(tokenizer, "save_pretrained")):
        raise TypeError(f"{_NAME}: tokenizer must be one of transformers, got {describe(tokenizer)}.")
    weights = [weight for weight in weights_of(model) if _is_quantized(weight)]
    if not weights:
        raise ValueError(f"{_NAME}: no weight of this model is quantized. Save the result of mx.nn.convert.")
    config, plain = _untied(model, _plain_tensors(model, weights), writer)
    try:
        plain, pieces = hub_names.as_published(model, plain, weights)
    except hub_names.Unnamed as error:
        raise ValueError(
            f"{_NAME}: needs each quantized weight as linear layers under their published names, but "
            f"{error}. Exclude such layers in mx.nn.convert."
        ) from error
    shapes = {
        (weight.rule, (len(piece.rows), weight.held.shape[-1 if weight.slot.stored_nk else -2]))
        for weight in weights
        for piece in pieces[weight.name][:2]
    }
    with tqdm(weights, "quantizing", unit="weight", disable=not progress) as counted:
        layers, idle = _layers(writer, counted, pieces, list(shapes))
    skipped = [weight.layer for weight in weights_of(model) if weight.name not in pieces]
    try:
        contents = writer.contents(layers, plain, skipped, model.dtype)
    except Inexpressible as error:
        raise ValueError(f"{_NAME}: {writer.name} {error}.") from None
    for caution in _cautions(model, writer, layers, idle):
        warnings.warn(f"{_NAME}: {caution}", stacklevel=4)
    if rules := _own_rules(writer, layers):
        setattr(config, INPUT_RULES, {module: inputs.scale_rule for module, inputs in rules.items()})
    config.update(contents.config | {"dtype": model.dtype, "architectures": [type(model).__name__]})
    with replacing(folder) as new:
        write_shards(new, writer.stem, contents.tensors, shard_size)
        for name, content in contents.files.items():
            write_json(new / name, content)
        config.save_pretrained(new)
        for part in (model.generation_config if model.can_generate() else None, tokenizer):
            if part is not None:
                part.save_pretrained(new)
