"""The quantized copies of the operands of `mx.project`. Like its rule, this uses public functions only."""

from typing import Any

import torch

from mxarray import random
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor
from mxarray.training.clipping import clipped
from mxarray.training.recipe import Recipe
from mxarray.transforms.rules.quantize import Quantizer, dequantize, quantize_many

Keys = dict[str, Any]
"""For each product, the keys of its left operand, its right operand and its rotation."""


def split_keys(key: torch.Tensor | None) -> Keys:
    keys = [None] * 9 if key is None else random.split(key, 9).unbind()
    return {
        name: (*keys[2 * i : 2 * i + 2], keys[6 + i]) for i, name in enumerate(("forward", "dgrad", "wgrad"))
    }


def request(recipe: Recipe, keys: Keys, product: str, side: int, axis: int) -> tuple[Any, ...]:
    """What `quantize_many` needs for the left (0) or right (1) operand of a product."""
    dot = getattr(recipe, product)
    return (dot.lhs, dot.rhs)[side], axis, keys[product][side], dot.rotation, keys[product][2]


def copies(x: torch.Tensor, groups: Groups | None, *requests: Any) -> list[Any]:
    """One quantization for each request, or None in place of one that is False."""
    made = iter(quantize_many(x, [request for request in requests if request], groups=groups))
    return [next(made) if request else None for request in requests]


def input_copies(
    x: torch.Tensor, groups: Groups | None, recipe: Recipe, forward: Any, backward: Any, masked: bool
) -> list[Any]:
    """An input's copy for the forward product, that for the backward pass, and its clipping mask."""
    if not recipe.follows_forward:
        return [*copies(x, groups, forward, backward), None]
    quantizer, axis, key, rotation, rotation_key = forward
    x = x if rotation is None else rotation(x, axis, groups, rotation_key)
    (q,) = copies(x, groups, (quantizer, axis, key))
    mask = clipped(x, q) if masked and recipe.clip_mask and isinstance(q, QuantizedTensor) else None
    if recipe.requantize and backward:
        x = dequantize(q) if isinstance(q, QuantizedTensor) else q
    return [q, *copies(x, groups, backward), mask]


def input_gradient(
    g: torch.Tensor, mask: Any, groups: Groups | None, recipe: Recipe, keys: Keys, axis: int
) -> torch.Tensor:
    """Take a gradient back through the forward pass's clipping and rotation, where they applied."""
    g = g if mask is None else g.masked_fill(mask, 0)
    rotation = recipe.forward.rotation if recipe.follows_forward else None
    return g if rotation is None else rotation.inverse(g, axis, groups, keys["forward"][2])


def weight_copies(w: torch.Tensor, recipe: Recipe, keys: Keys, need_dx: bool, need_dw: bool) -> list[Any]:
    """`input_copies` of `[..., K, N]`. Built-in quantizers take a transposed view as it lies."""
    built_in = all(isinstance(dot.rhs, Quantizer) for dot in (recipe.forward, recipe.dgrad))
    swap = built_in and w.stride(-2) < w.stride(-1)
    k, n = (-1, -2) if swap else (-2, -1)
    requests = request(recipe, keys, "forward", 1, k), need_dx and request(recipe, keys, "dgrad", 1, n)
    made = input_copies(w.mT if swap else w, None, recipe, *requests, need_dw)
    return [part.mT if swap and part is not None else part for part in made]
