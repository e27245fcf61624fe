"""`mx.attention` as an implementation in transformers' attention interface."""

import copy
import inspect
import math
import zlib
from typing import Any

import torch

from mxarray import attention_recipes, random
from mxarray.attention.function import attention
from mxarray.attention.recipe import AttentionRecipe
from mxarray.nn import projecting, selection
from mxarray.nn.key_stream import KeyStream

_IMPLEMENTATION = "mxarray"
_REFUSED = ("indices", "block_indices", "output_attentions")
"""Arguments that would change the result, and that `mx.attention` has nothing for."""


def _may_draw(recipe: AttentionRecipe) -> bool:
    return any([dot._may_draw for dot in recipe.dots])


def _implementation(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    masks = module._mxarray_model_config._attn_implementation or "eager"
    refused = [name for name in _REFUSED if others.get(name) is not None and others[name] is not False]
    if refused or masks not in ("eager", "sdpa"):
        raise ValueError(
            f"{selection.NAME}: quantized attention needs the masks of 'sdpa' or 'eager', and cannot take "
            f"{', '.join(_REFUSED)}, but {type(module).__name__} got {refused or masks!r}. Leave out "
            "attention=."
        )
    # Only for 'sdpa' does a model leave out a mask that would just be causal.
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_causal = bool(is_causal and masks == "sdpa" and attention_mask is None and query.shape[-2] > 1)
    mask = None if attention_mask is None else attention_mask[..., : key.shape[-2]]
    if position_bias is not None and mask is not None:
        mask = (
            torch.where(mask, position_bias, -math.inf) if mask.dtype == torch.bool else mask + position_bias
        )
    recipe, stream = module.attention_recipe, getattr(module, "attention_keys", None)
    out = attention(
        query,
        key,
        value,
        position_bias if mask is None else mask,
        dropout,
        is_causal,
        scale=scaling,
        enable_gqa=True,
        softcap=softcap,
        sinks=others.get("s_aux", others.get("sinks")),
        recipe=recipe,
        key=projecting.draw_key(stream) if _may_draw(recipe) else None,
    )
    out = (out if stream is None else stream.ticking(out)).transpose(1, 2).contiguous()
    return out.to(value.dtype), None


class _Registration:
    """Registers the implementation whenever it is made, so also when a pickled model is loaded."""

    def __init__(self) -> None:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.masking_utils import eager_mask

        AttentionInterface.register(_IMPLEMENTATION, _implementation)
        AttentionMaskInterface.register(_IMPLEMENTATION, eager_mask)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Registration, ()


def _uses_interface(module: torch.nn.Module) -> bool:
    forwards = [
        inspect.unwrap(vars(cls)["forward"]) for cls in type(module).__mro__ if "forward" in vars(cls)
    ]
    return hasattr(module, "config") and any(
        "ALL_ATTENTION_FUNCTIONS" in getattr(getattr(forward, "__code__", None), "co_names", ())
        for forward in forwards
    )


def layers(model: torch.nn.Module) -> list[str]:
    """The modules that call the interface. Warns of other attention, which stays as it is."""
    found = [name for name, module in model.named_modules() if _uses_interface(module)]
    if not found:
        raise ValueError(
            f"{selection.NAME}: attention= needs layers that use transformers' attention interface, but this "
            f"{type(model).__name__} has none. Call mx.attention in the model's own code."
        )
    others = [
        name
        for name, module in model.named_modules()
        if type(module).__name__.endswith("Attention")
        if not any(f"{a}.".startswith(f"{b}.") for own in found for a, b in ((own, name), (name, own)))
    ]
    if others:
        selection.warn(
            "these attention layers have code of their own, and stay unquantized: "
            f"{selection.listed(others)}."
        )
    return found


def adopt(
    model: torch.nn.Module, names: list[str], recipe: AttentionRecipe, key: torch.Tensor | None
) -> None:
    """The layers get a configuration of their own, so that the model keeps making the masks that it made."""
    configs: dict[int, Any] = {}
    for name in names:
        module: Any = model.get_submodule(name)
        shared = module._mxarray_model_config = getattr(module, "_mxarray_model_config", module.config)
        if id(shared) not in configs:
            configs[id(shared)] = copy.deepcopy(shared)
            configs[id(shared)]._attn_implementation = _IMPLEMENTATION
        module.config, module.attention_recipe = configs[id(shared)], recipe
        module._mxarray_attention = _Registration()
        if key is not None and _may_draw(recipe):
            own = random.fold_in(key, zlib.crc32(f"{name} attention".encode()))
            module.attention_keys = KeyStream(own, next(model.parameters()).device).train(module.training)


def recipes_of(model: torch.nn.Module) -> dict[str, str]:
    """The name of the recipe of each layer whose attention is converted."""
    names = {getattr(attention_recipes, name): name for name in attention_recipes.__all__}
    return {
        name: next(
            (preset for recipe, preset in names.items() if recipe == module.attention_recipe), "custom"
        )
        for name, module in model.named_modules()
        if hasattr(module, "_mxarray_attention")
    }
