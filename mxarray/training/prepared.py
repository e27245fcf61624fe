"""A weight's two quantized copies, and keeping them for many calls."""

from collections.abc import Iterable
from typing import Any

import attrs
import torch

from mxarray import recipes
from mxarray.core.errors import check_float_tensor, describe
from mxarray.core.groups import equal_groups
from mxarray.core.keys import check_key
from mxarray.core.record import from_key
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.core.torch_internals import register_node, specialized
from mxarray.formats import Quantizer, Request
from mxarray.primitives.backends import selection
from mxarray.training import adaptive_rule
from mxarray.training.following_rule import copies
from mxarray.training.plan import Plan, Signature, split_keys
from mxarray.training.recipe import Dot, Recipe
from mxarray.training.variables import Variables, adaptives, check_variables
from mxarray.transforms.functional import stop_gradient
from mxarray.transforms.rules.quantize_many import Prequantized, Skipped
from mxarray.transforms.tracing import traceable


@attrs.frozen(init=False, eq=False)
class PreparedWeight(Prequantized):
    """A frozen weight, from `mx.prepare`. A pytree."""

    forward: Operand
    """Blocked along K."""
    dgrad: Operand | Skipped
    """Blocked along N. The weight of a frozen layer has none."""
    recipe: Recipe
    rotation_keys: dict[str, torch.Tensor]
    """For each product whose rotation has keyed signs, the key that the weight was rotated with."""

    def __init__(
        self,
        forward: Operand,
        dgrad: Operand | Skipped,
        recipe: Recipe,
        rotation_keys: dict[str, torch.Tensor],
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
        return sum(copy.nbytes for copy in (self.forward, self.dgrad) if not isinstance(copy, Skipped))

    def to(self, device: torch.device | str) -> "PreparedWeight":
        """The same weight, laid out for another device."""
        keys = {name: key.to(device) for name, key in self.rotation_keys.items()}
        dgrad = self.dgrad if isinstance(self.dgrad, Skipped) else self.dgrad.to(device)
        return laid_out(self.forward.to(device), dgrad, self.recipe, keys)

    def copy_for(self, request: Request) -> Operand:
        return self.forward if request.axis == -2 or isinstance(self.dgrad, Skipped) else self.dgrad


def _as_weight(w: Operand, dot: Dot) -> Operand:
    if not isinstance(w, QuantizedTensor) or w.axis != -2:
        return w
    return selection.owner(w.device).as_weight(w, dot.lhs.format if isinstance(dot.lhs, Quantizer) else None)


def laid_out(
    forward: Operand, dgrad: Operand | Skipped, recipe: Recipe, keys: dict[str, torch.Tensor]
) -> PreparedWeight:
    dgrad = dgrad if isinstance(dgrad, Skipped) else _as_weight(dgrad.mT, recipe.dgrad).mT
    return PreparedWeight(_as_weight(forward, recipe.forward), dgrad, recipe, keys)


def _flatten(w: PreparedWeight) -> tuple[list[Any], Any]:
    return [w.forward, w.dgrad, w.rotation_keys], specialized(w.recipe._key)


def _unflatten(children: Iterable[Any], recipe: Any) -> PreparedWeight:
    forward, dgrad, keys = children
    return PreparedWeight(forward, dgrad, from_key(recipe), keys)


register_node(PreparedWeight, _flatten, _unflatten)


def check_recipe(operation: str, recipe: object, key: object) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"{operation}: recipe must be one such as mx.recipes.mxfp8, got {describe(recipe)}.")
    if key is not None:
        check_key(operation, key)


@traceable
def prepare(
    w: torch.Tensor,
    recipe: Recipe = recipes.mxfp8,
    key: torch.Tensor | None = None,
    *,
    variables: Variables | None = None,
) -> PreparedWeight:
    """Quantize a weight `[K, N]` or `[G, K, N]` once, for many calls of `mx.project`. It gets no gradient.

    Adaptive quantizers use their `variables` as they are now.
    """
    check_float_tensor("prepare", "w", w)
    check_recipe("prepare", recipe, key)
    if w.ndim not in (2, 3):
        raise ValueError(f"prepare: w must be [K, N] or [G, K, N], got shape {tuple(w.shape)}.")
    return quantized_weight(w, recipe, key, variables, for_dgrad=True)


def rotation_keys(recipe: Recipe, keys: dict[str, torch.Tensor], *products: str) -> dict[str, torch.Tensor]:
    rotations = {name: getattr(recipe, name).rotation for name in products}
    return {name: keys[name] for name, rotation in rotations.items() if rotation and rotation.needs_key}


def quantized_weight(
    w: torch.Tensor, recipe: Recipe, key: torch.Tensor | None, variables: Variables | None, for_dgrad: bool
) -> PreparedWeight:
    products, keys = ("forward", "dgrad")[: 1 + for_dgrad], split_keys(key)
    built_in = all(isinstance(getattr(recipe, name).rhs, Quantizer) for name in products)
    # None, or a user's function, may hand back the weight's own memory, which can change later.
    w = w.detach() if built_in else w.detach().clone()
    plan = Plan(Signature(recipe, w.dtype, w.dtype, w.stride(-2) < w.stride(-1), for_dgrad, False), keys)
    check_variables("prepare", recipe, variables, [f"{name}_rhs" for name in products])
    if adaptives(recipe):  # as if each expert had a token
        groups = equal_groups(len(w), 1, w.device) if w.ndim == 3 else None
        plan = adaptive_rule.bound(plan, groups, stop_gradient(variables))
    forward, dgrad, _ = copies(w, plan.forward.rhs, plan.dgrad.rhs, None, recipe, False)
    return laid_out(forward, dgrad, recipe, rotation_keys(recipe, keys, *products))
