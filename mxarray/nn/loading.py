"""A quantized checkpoint as a running transformers model."""

import functools
import os
import warnings
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any

import attrs
import torch

from mxarray.checkpoints import configs, joining
from mxarray.checkpoints.checkpoint import Checkpoint, checked_arguments, reading, refuse
from mxarray.checkpoints.scheme import Inputs
from mxarray.checkpoints.shards import some_of
from mxarray.checkpoints.sources import Local, locate
from mxarray.checkpoints.writing.writer import INPUT_RULES
from mxarray.core.errors import check_dtype
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Quantizer
from mxarray.nn import conversion, projecting
from mxarray.nn.placement import Placement, Placer, Stack, out_by_in, weights_by_name
from mxarray.nn.weights import Weight, is_float
from mxarray.primitives import layouts
from mxarray.training.recipe import Recipe
from mxarray.training.static import Static
from mxarray.transforms.rules.quantize import dequantize

_NAME = "nn.from_pretrained"
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


@attrs.frozen
class _Lazy:
    """A tensor that transformers reads as it would a slice of a file, and frees once it is converted."""

    read: Callable[[], torch.Tensor]

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.read()[index]


def _architecture(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The model's class, and its config without the quantization, which transformers must not act on."""
    try:
        import transformers
    except ImportError as error:
        raise ImportError(f"{_NAME}: needs transformers. Install mxarray's models extra.") from error
    if (file := checkpoint.source.find("config.json")) is None:
        raise checkpoint.source.missing("config.json")
    kind = configs.model_config(checkpoint.source).get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"needs a model_type in config.json that transformers {transformers.__version__} has, got "
            f"{kind!r}. A model's own code is never run. mx.open_checkpoint can still read the weights."
        )
    config = transformers.AutoConfig.from_pretrained(file, trust_remote_code=False)
    for part in (config, config.get_text_config()):
        for key in _QUANTIZATION_KEYS:
            vars(part).pop(key, None)
    named = next(
        filter(None, (getattr(transformers, name, None) for name in config.architectures or ())), None
    )
    if named is None and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"needs one of transformers' classes in architectures, got {config.architectures}.")
    return named or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config


def _weight(checkpoint: Checkpoint, name: str, placement: Placement) -> QuantizedTensor:
    """`[..., N, K]`."""
    sources = (q for source in placement.sources if isinstance(q := checkpoint[source], QuantizedTensor))
    with reading(_NAME, f"{name} of {checkpoint.source}"):
        if placement.rows is not None:
            return joining.joined(sources, placement.rows)
        return joining.transposed(next(sources)) if placement.is_transposed else layouts.plain(next(sources))


def _inputs(checkpoint: Checkpoint, name: str, placement: Placement) -> Inputs | None:
    """A weight has one input, although each of the matrices that it fuses has a scale for it."""
    found = [checkpoint.inputs(source) for source in placement.sources]
    if len({each and (each.quantizer, tuple(each.static)) for each in found}) > 1:
        raise ValueError(f"{_NAME}: the matrices that make up {name} must quantize their inputs alike.")
    present = [each for each in found if each is not None]
    if len(present) < 2 or not present[0].static:
        return found[0]
    owners, static = placement.owners(checkpoint), {}
    for key in present[0].static:
        values = torch.stack([each.static[key] for each in present])
        by_row = values[owners] if values.ndim == 1 else values.mT.gather(1, owners)
        least, static[key] = by_row.aminmax(dim=-1)
        if torch.equal(least, static[key]):
            continue
        if not present[0].quantizer.symmetric:
            raise ValueError(f"{_NAME}: the matrices that {name} fuses need one static input, but differ.")
        warnings.warn(
            f"{_NAME}: matrices that the model fuses have different static input scales. They get the "
            "largest, as in vLLM.",
            stacklevel=4,
        )
    return present[0]._replace(static=static)


def _install(model: Any, weight: Weight, q: QuantizedTensor, inputs: Inputs | None) -> None:
    if inputs is not None and (rule := getattr(model.config, INPUT_RULES, {}).get(weight.layer)):
        inputs = inputs._replace(quantizer=inputs.quantizer.replace(scale_rule=rule))
    activations = inputs and (Static(inputs.quantizer) if inputs.static else inputs.quantizer)
    recipe = Recipe.forward_only(activations, Quantizer(q.format, symmetric=q.zero_point is None))
    conversion.install(model, weight, q.mT, recipe)
    variables = projecting.variables_of(weight.module, weight.slot.attribute)
    if inputs is None or variables is None:
        return
    for key, state in variables.states()["forward_lhs"].items():
        if (value := inputs.static.get(key)) is None:
            continue
        if value.shape not in ((), state.shape):
            raise ValueError(
                f"{_NAME}: {weight.name} needs one static input {key}, or one for each expert, got the shape "
                f"{tuple(value.shape)}."
            )
        state.copy_(value)


def _check_shape(checkpoint: Checkpoint, name: str, found: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(found) != tuple(wanted):
        raise ValueError(
            f"{_NAME}: by config.json, {name} is {list(wanted)} as [..., out, in], but the codes in "
            f"{checkpoint.source} give {list(found)}."
        )


def _plain(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    if isinstance(value := checkpoint[name], QuantizedTensor):
        raise ValueError(f"{_NAME}: transformers wants {name!r} as a plain tensor, but it is quantized.")
    return value


def _stacked(checkpoint: Checkpoint, stack: Stack) -> torch.Tensor:
    w = stack.stacked(functools.partial(_plain, checkpoint))
    return w.mT.contiguous() if stack.is_transposed else w


def _decoded(checkpoint: Checkpoint, name: str, placement: Placement, weight: Weight | None) -> torch.Tensor:
    w = dequantize(_weight(checkpoint, name, placement))
    return w if weight is None else weight.slot.as_stored(w.mT).contiguous()


def _entries(checkpoint: Checkpoint, ignored: list[str]) -> list[str]:
    """The names that the model must have a place for."""
    endings = tuple(ending for setting in checkpoint.unapplied for ending in setting.tensors)
    companions = {name for weight in checkpoint.quantized for name in checkpoint.companions(weight)}
    return [
        name
        for name in checkpoint
        if name not in companions and not name.endswith(endings)
        if not any(fnmatchcase(name, pattern) for pattern in ignored)
    ]


def _check_complete(checkpoint: Checkpoint, model: Any, report: dict[str, Any]) -> None:
    kind = type(model).__name__
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(
            f"{_NAME}: by config.json, {name} is {list(wanted)}, but {checkpoint.source} has {list(found)}."
        )
    if missing := report["missing_keys"]:
        found = report["unexpected_keys"]
        hint = f" It holds {some_of(found)}, for which the model has no place." if found else ""
        raise ValueError(f"{_NAME}: {kind} needs {some_of(missing)}, which {checkpoint.source} lacks.{hint}")
    if unused := report["unexpected_keys"]:
        raise ValueError(
            f"{_NAME}: {checkpoint.source} holds {some_of(unused)}, for which {kind} has no place, so it "
            "might compute something else. To go on without them, pass their names or a glob as ignore=."
        )


def _ties(model: torch.nn.Module, packed: Collection[str]) -> dict[str, str]:
    """For each parameter that transformers has tied to the zeros of a packed weight, that weight's name."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    owners = {id(parameters[name]): name for name in packed}
    return {
        alias: owners[id(w)]
        for alias, w in parameters.items()
        if alias not in packed and id(w) in owners and not w.any()
    }


def _load(checkpoint: Checkpoint, ignored: list[str], packs: bool) -> tuple[Any, dict[str, Placement]]:
    """The model, and the weights that it still lacks. Each of those is one zero, expanded to its shape."""
    with reading(_NAME, checkpoint.source):
        cls, config = _architecture(checkpoint)
        with torch.device("meta"):
            outline = cls._from_config(config, dtype=checkpoint.dtype)
        placements, stacks, rest = Placer(outline, checkpoint).sort(_entries(checkpoint, ignored))
    weights = weights_by_name(outline)
    packed = {name: placement for name, placement in placements.items() if packs and name in weights}
    state: dict[str, object] = {name: _Lazy(functools.partial(_plain, checkpoint, name)) for name in rest}
    state |= {name: _stacked(checkpoint, stack) for name, stack in stacks.items()}
    for name, placement in placements.items():
        if name in packed:
            state[name] = torch.zeros((), dtype=weights[name].held.dtype).expand(weights[name].held.shape)
        else:
            state[name] = _decoded(checkpoint, name, placement, weights.get(name))
    for name in rest:  # transformers would only log what a read raises
        if name not in checkpoint.quantized:
            checkpoint.outline(name)
    model, report = cls.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=checkpoint.dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    _check_complete(checkpoint, model, report)
    for alias, name in _ties(model, packed).items():
        placements[alias] = packed[name]
        if alias in weights:
            packed[alias] = packed[name]
        else:
            layer, _, attribute = alias.rpartition(".")
            values = torch.nn.Parameter(_decoded(checkpoint, name, packed[name], weights[name]))
            setattr(model.get_submodule(layer), attribute, values)
    if packs and (floats := placements.keys() - packed.keys()):
        warnings.warn(
            f"{_NAME}: {some_of(floats)} cannot be held packed, so the model has their decoded values, and "
            "their inputs are not quantized.",
            stacklevel=3,
        )
    _describe(model, checkpoint)
    return model, packed


def _describe(model: Any, checkpoint: Checkpoint) -> None:
    """What transformers sets when it loads from a folder."""
    from transformers import GenerationConfig

    source = checkpoint.source
    model.name_or_path = model.config.name_or_path = str(
        source.folder if isinstance(source, Local) else source
    )
    if model.can_generate() and (file := source.find("generation_config.json")):
        model.generation_config = GenerationConfig.from_pretrained(file.parent)


def decoded_model(checkpoint: Checkpoint) -> Any:
    """The floating-point model with the checkpoint's decoded weights, and no quantized activations."""
    return _load(checkpoint, [], packs=False)[0]


def from_pretrained(
    source: str | os.PathLike[str], *, dtype: torch.dtype | None = None, ignore: str | Sequence[str] = ()
) -> Any:
    """The transformers model of a quantized checkpoint, frozen, on the CPU and in evaluation mode.

    `source` is what `mx.open_checkpoint` takes. Weights stay packed as they are stored, and each layer
    quantizes its input as the checkpoint says, with its static scales. The float model is never built.
    `dtype` is that of activations and unquantized weights, by default the config's.

    A config key that mxarray cannot apply, such as `kv_cache_scheme`, and a tensor that the model has no
    place for are refused, unless `ignore` has the key's name or a glob pattern for the tensor.
    """
    ignored = checked_arguments(_NAME, source, ignore)
    if dtype is not None:
        check_dtype(_NAME, "dtype", dtype)
    with reading(_NAME, source):
        checkpoint = Checkpoint(locate(source), _NAME, dtype)
        refuse([setting for setting in checkpoint.unapplied if setting.key not in ignored])
        if not checkpoint.quantized:
            raise ValueError(
                "it holds no quantized weight. Load it with transformers, and quantize it with mx.nn.convert."
            )
    model, packed = _load(checkpoint, ignored, packs=True)
    weights = weights_by_name(model)
    read: dict[int, QuantizedTensor] = {}  # tied weights share their codes
    for name, placement in packed.items():
        if not is_float(weights[name].held):  # a module with two names
            continue
        if (q := read.get(id(placement))) is None:
            q = read[id(placement)] = _weight(checkpoint, name, placement)
        _check_shape(checkpoint, name, q.shape, out_by_in(weights[name]))
        _install(model, weights[name], q, _inputs(checkpoint, name, placement))
    layers = {weights[name].layer for name in packed}
    for weight in weights.values():  # a layer is frozen as a whole
        if weight.layer in layers and is_float(w := weight.held):
            conversion.install(
                model, weight, weight.slot.oriented(w.detach()), Recipe.forward_only(None, None)
            )
    return model.eval()
