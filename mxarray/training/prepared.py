"""A weight's two quantized copies, and keeping them for many calls."""

from collections.abc import Iterable
from typing import Any

import attrs
import torch

from mxarray import recipes
from mxarray.core.errors import check_float_tensor, describe
from mxarray.core.keys import check_key
from mxarray.core.record import from_key
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.core.torch_internals import register_node, specialized
from mxarray.primitives.backends import selection
from mxarray.training.operands import split_keys, weight_copies
from mxarray.training.recipe import Dot, Recipe
from mxarray.transforms.rules.quantize import Quantizer
from mxarray.transforms.tracing import traceable


@attrs.frozen(init=False, eq=False)
class PreparedWeight:
    """A frozen weight, from `mx.prepare`. A pytree."""

    forward: Operand
    """Blocked along K."""
    dgrad: Operand
    """Blocked along N."""
    recipe: Recipe
    rotation_keys: dict[str, torch.Tensor]
    """For each product whose rotation has keyed signs, the key that the weight was turned with."""

    def __init__(
        self, forward: Operand, dgrad: Operand, recipe: Recipe, rotation_keys: dict[str, torch.Tensor]
    ) -> None:
        object.__setattr__(self, "rotation_keys", rotation_keys)
        object.__setattr__(self, "forward", forward)
        object.__setattr__(self, "dgrad", dgrad)
        object.__setattr__(self, "recipe", recipe)

    @property
    def shape(self) -> torch.Size:
        return self.forward.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.forward.dtype

    @property
    def device(self) -> torch.device:
        return self.forward.device

    @property
    def nbytes(self) -> int:
        return self.forward.nbytes + self.dgrad.nbytes

    def to(self, device: torch.device | str) -> "PreparedWeight":
        """The same weight, laid out for another device."""
        keys = {name: key.to(device) for name, key in self.rotation_keys.items()}
        return _laid_out(self.forward.to(device), self.dgrad.to(device), self.recipe, keys)


def as_weight(w: Operand, dot: Dot) -> Operand:
    if not isinstance(w, QuantizedTensor) or w.axis != -2:
        return w
    return selection.owner(w.device).as_weight(w, dot.lhs.format if isinstance(dot.lhs, Quantizer) else None)


def _laid_out(
    forward: Operand, dgrad: Operand, recipe: Recipe, keys: dict[str, torch.Tensor]
) -> PreparedWeight:
    return PreparedWeight(
        as_weight(forward, recipe.forward), as_weight(dgrad.mT, recipe.dgrad).mT, recipe, keys
    )


def _flatten(w: PreparedWeight) -> tuple[list[Any], Any]:
    return [w.forward, w.dgrad, w.rotation_keys], specialized(w.recipe._key)


def _unflatten(copies: Iterable[Any], recipe: Any) -> PreparedWeight:
    forward, dgrad, keys = copies
    return PreparedWeight(forward, dgrad, from_key(recipe), keys)


register_node(PreparedWeight, _flatten, _unflatten)


def check_recipe(operation: str, recipe: object, key: object) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"{operation}: recipe must be one such as mx.recipes.mxfp8, got {describe(recipe)}.")
    if key is not None:
        check_key(operation, key)


@traceable
def prepare(
    w: torch.Tensor, recipe: Recipe = recipes.mxfp8, key: torch.Tensor | None = None
) -> PreparedWeight:
    """Quantize a weight `[K, N]` or `[G, K, N]` once, for many calls of `mx.project`. It gets no gradient."""
    check_float_tensor("prepare", "w", w)
    check_recipe("prepare", recipe, key)
    if w.ndim not in (2, 3):
        raise ValueError(f"prepare: w must be [K, N] or [G, K, N], got shape {tuple(w.shape)}.")
    built_in = all(isinstance(dot.rhs, Quantizer) for dot in (recipe.forward, recipe.dgrad))
    # None, or a user's function, may hand back the weight's own memory, which can change later.
    keys, w = split_keys(key), w.detach() if built_in else w.detach().clone()
    forward, dgrad, _ = weight_copies(w, recipe, keys, True, False)
    rotations = {name: getattr(recipe, name).rotation for name in ("forward", "dgrad")}
    return _laid_out(
        forward, dgrad, recipe, {name: keys[name][2] for name, r in rotations.items() if r and r.needs_key}
    )
