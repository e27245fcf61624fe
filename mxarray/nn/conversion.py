"""Giving a whole model a recipe."""

import contextlib
import functools
import inspect
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from mxarray import random
from mxarray.attention.recipe import AttentionRecipe
from mxarray.attention.recipe import check_recipe as check_attention_recipe
from mxarray.core.errors import check_flag, describe
from mxarray.core.keys import check_key
from mxarray.core.tensor import Operand
from mxarray.nn import attending, copying, experts, fusing, guarding, projecting, selection, sharded, stepping
from mxarray.nn.linear import Conv1D, Linear, MultiheadAttention
from mxarray.nn.packed import Packed
from mxarray.nn.projecting import Rule
from mxarray.nn.selection import NAME, Choice, Patterns, Rules
from mxarray.nn.weights import Slot, Weight, held, is_experts, is_float, slots_of
from mxarray.training.recipe import Recipe

M = TypeVar("M", bound=torch.nn.Module)

_NATIVE: dict[str, type[guarding.Guarded]] = {
    "torch.nn.modules.linear.Linear": Linear,
    "torch.nn.modules.activation.MultiheadAttention": MultiheadAttention,
    "transformers.pytorch_utils.Conv1D": Conv1D,
}


def _adopt(name: str, module: Any, rule: Rule, slots: tuple[Slot, ...]) -> None:
    if isinstance(getattr(module, "recipe", None), torch.nn.Module):
        del module.recipe
    if is_experts(module):
        experts.adopt(module)
    guarding.guard(module, slots, _NATIVE)
    module.recipe, module._mxarray_name = rule, name


def _check(weight: Weight, rule: Rule, frozen: bool) -> None:
    w, name = weight.held, weight.name
    if not is_float(w.value if isinstance(w, Packed) else w):
        raise ValueError(
            f"{NAME}: {name} is already quantized. Exclude it, or convert the model that it came from."
        )
    if frozen and not isinstance(rule, Recipe):
        raise ValueError(
            f"{NAME}: frozen=True needs a recipe that says how to pack the weight, but {weight.layer} has a "
            "function. Give it an mx.Recipe, or leave out frozen."
        )
    if frozen and sharded.is_sharded(w):
        raise ValueError(
            f"{NAME}: frozen=True needs whole weights, but {name} is a DTensor. Leave out frozen."
        )


def _is_packed(module: torch.nn.Module, choice: Choice) -> bool:
    found = [held(module, slot.attribute) for slot in choice.slots]
    return all(isinstance(w, Packed) and w.prepared.recipe == choice.rule for w in found)


def _thaw(module: torch.nn.Module, slot: Slot) -> None:
    """A frozen weight that is held in floating point, as after merging an adapter, is a parameter again."""
    if isinstance(w := held(module, slot.attribute), Packed):
        delattr(module, slot.attribute)
        setattr(module, slot.attribute, torch.nn.Parameter(slot.as_stored(w.decoded()).contiguous()))


def _freeze(module: Any, slot: Slot) -> None:
    """A weight that is computed from other parameters is packed as it is now, and they are dropped."""
    name, utils = slot.attribute, torch.nn.utils
    if utils.parametrize.is_parametrized(module, name):
        w = held(module, name).detach()
        module.parametrizations[name] = utils.parametrize.ParametrizationList([torch.nn.Identity()], w)
        utils.parametrize.remove_parametrizations(module, name, leave_parametrized=False)
    for number, hook in list(module._forward_pre_hooks.items()):  # weight_norm, spectral_norm and pruning
        if name in (getattr(hook, "name", None), getattr(hook, "_tensor_name", None)):
            copying.snapshot(module)
            hook.remove(module)
            del module._forward_pre_hooks[number]
    projecting.freeze(module, slot)


@contextlib.contextmanager
def with_weights(module: torch.nn.Module) -> Iterator[None]:
    """Within it, weights that accelerate has offloaded are present."""
    hook: Any = getattr(module, "_hf_hook", None)
    offloading = [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]
    for each in offloading:
        each.pre_forward(module)
    yield
    for each in offloading:
        each.post_forward(module, None)


def with_known_axes(chosen: dict[str, Choice], frozen: bool) -> dict[str, Choice]:
    """Packing a weight, or giving it variables, needs its summed axis before any product has shown it."""
    unknown = [
        name
        for name, (rule, slots) in chosen.items()
        if (frozen or projecting.needs_variables(rule)) and any(slot.stored_nk is None for slot in slots)
    ]
    weights = [
        f"{name}.{slot.attribute}".removeprefix(".") for name in unknown for slot in chosen[name].slots
    ]
    message = (
        f"{selection.listed(weights)} stay unquantized, because frozen layers and adaptive quantizers must "
        "know which axis a product sums. If each is a stack of matrices, convert the model with a plain "
        "recipe, run the result once, and then convert that."
    )
    if len(unknown) == len(chosen):
        raise ValueError(f"{NAME}: {message}")
    if unknown:
        selection.warn(message)
    return {name: choice for name, choice in chosen.items() if name not in unknown}


def _refuse_saving(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "save_pretrained: transformers cannot write frozen weights. Call mx.nn.save_pretrained(model, "
        "folder) for a checkpoint that servers load, or mx.save(path, model.state_dict())."
    )


def install(model: torch.nn.Module, weight: Weight, value: Operand, recipe: Recipe) -> None:
    """In place, make one weight a frozen one that holds `value [..., K, N]`.

    The weight may be on the meta device. Do this for every weight of its module.
    """
    module, slot = weight.module, weight.slot
    _adopt(weight.layer, module, recipe, slots_of(module))
    stand_in = torch.zeros((), dtype=value.dtype, device=value.device).expand(weight.held.shape)
    delattr(module, slot.attribute)
    setattr(module, slot.attribute, torch.nn.Parameter(stand_in))
    projecting.equip(module, slot)
    projecting.freeze(module, slot, value)
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = _refuse_saving


def _save_as_held(model: Any) -> None:
    """transformers' Trainer saves experts under their names on the hub, and then cannot resume from those."""
    save = getattr(type(model), "save_pretrained", None)
    if save is not None and "save_original_format" in inspect.signature(save).parameters:
        model.save_pretrained = functools.partial(save, model, save_original_format=False)


def _converted(model: M, chosen: dict[str, Choice], frozen: bool, key: torch.Tensor | None) -> M:
    weights = [
        Weight(name, model.get_submodule(name), slot) for name in chosen for slot in chosen[name].slots
    ]
    for weight in weights:
        _check(weight, chosen[weight.layer].rule, frozen)
    parameters = {
        id(weight.module._parameters.get(weight.slot.attribute, weight)): weight.name for weight in weights
    }
    result = copying.copied(model, parameters)
    if any(fusing.is_fused(choice.rule) for choice in chosen.values()):
        fusing.link(result)
    for module, name in {result.get_submodule(name): name for name in chosen}.items():
        _adopt(name, module, *chosen[name])
        with with_weights(module):
            for slot in chosen[name].slots:
                _thaw(module, slot)
                # By name, so that a layer's draws do not depend on which others are converted.
                number = zlib.crc32(f"{name}.{slot.attribute}".encode())
                projecting.equip(module, slot, None if key is None else random.fold_in(key, number))
                if frozen:
                    _freeze(module, slot)
    for module in result.modules():
        if isinstance(module, torch.nn.TransformerEncoder):  # its layers would be given nested tensors
            module.use_nested_tensor = False
    return result


def probed(model: M, weights: Sequence[Weight], rule: Any) -> M:
    """A copy in evaluation mode, in which the layers of these names have this rule or `Probe`."""
    slots = {weight.layer: slots_of(weight.module) or (weight.slot,) for weight in weights}
    return _converted(model, {name: Choice(rule, own) for name, own in slots.items()}, False, None).eval()


def convert(
    model: M,
    recipe: Rules,
    include: Patterns = "*",
    *,
    exclude: Patterns = (),
    frozen: bool = False,
    key: torch.Tensor | None = None,
    attention: AttentionRecipe | None = None,
) -> M:
    """A copy of `model` in which the chosen layers use `recipe`. It shares the parameters and buffers.

    `recipe` is a `Recipe`, a function `(x, w, groups, key)`, or a dict from patterns to either. There the
    first match wins, and a layer with None or without a match stays as it is.

    `include` and `exclude` are glob patterns over the names of layers. Each must match something, and a
    weight that matches and stays unquantized gives a warning. The state dict keeps its keys, and gains the
    variables of adaptive quantizers. `frozen` replaces the chosen weights by their packed form, for
    inference, and then the copy shares nothing that can change.

    With `key`, the layers draw from streams of their own, which are in the state dict, and not from torch's
    generator.

    `attention` quantizes the attention of a transformers model, in all layers. With it, `recipe` may be None.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{NAME}: model must be a torch.nn.Module, got {describe(model)}.")
    check_flag(NAME, "frozen", frozen)
    if key is not None:
        check_key(NAME, key)
    if attention is not None:
        check_attention_recipe(NAME, "attention", attention)
    attending_layers = [] if attention is None else attending.layers(model)
    if recipe is None and attention is not None:
        if frozen or include != "*" or exclude:
            raise ValueError(
                f"{NAME}: frozen, include and exclude concern weights, so they need a recipe, got None."
            )
        chosen = {}
    else:
        chosen = with_known_axes(selection.choose(model, recipe, include, exclude), frozen)
    if frozen:  # a layer that is packed by this very recipe stays as it is
        chosen = {name: c for name, c in chosen.items() if not _is_packed(model.get_submodule(name), c)}
    result = _converted(model, chosen, frozen, key)
    if attention is not None:
        attending.adopt(result, attending_layers, attention, key)
    if frozen:
        copying.snapshot(result)
    if stepping.one_clock(result, like=model).members:
        _save_as_held(result)
    if hasattr(result, "save_pretrained") and any(isinstance(module, Packed) for module in result.modules()):
        vars(result)["save_pretrained"] = _refuse_saving
    return result
