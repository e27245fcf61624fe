"""Linear layers over `mx.project`."""

from typing import Any

import torch

from mxarray import recipes
from mxarray.core.errors import as_int
from mxarray.core.groups import Groups
from mxarray.core.torch_internals import multi_head_attention_module_body
from mxarray.nn import projecting
from mxarray.nn.guarding import Guarded, guarded
from mxarray.nn.weights import WEIGHT


def recipe_repr(recipe: projecting.Rule) -> str:
    """Pickles of format version 1 name this function."""
    return f"recipe={projecting.rule_name(recipe)}"


def _biased(y: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return y if bias is None else y + (bias if bias.dtype == y.dtype else bias.to(y.dtype))


class Linear(Guarded, torch.nn.Linear):
    """`torch.nn.Linear` whose forward and backward products are quantized by `recipe`.

    `recipe` may also be a function `(x, w, groups, key)` that gives the product of `x [T, K]` and `w [K, N]`.
    """

    _mxarray_slots = (WEIGHT,)
    weight = guarded("weight")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: projecting.Rule = recipes.mxfp8,
    ) -> None:
        projecting.check_rule("nn.Linear", recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = recipe
        projecting.equip(self, WEIGHT)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _biased(projecting.apply(self, WEIGHT, input, None), self.bias)


class Conv1D(Guarded):
    """The forward of transformers' layer of this name, a linear layer whose weight is `[in, out]`."""

    bias: torch.Tensor

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _biased(projecting.apply(self, self._mxarray_slots[0], x, None), self.bias)

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, {self.extra_repr()})"


class MultiheadAttention(Guarded):
    """torch's own forward, in which the projections see that their weights are converted."""

    forward = multi_head_attention_module_body


class GroupedLinear(Guarded):
    """One linear layer for each of `num_groups` groups of rows. The weight is `[G, out, in]`."""

    _mxarray_slots = (WEIGHT,)
    weight: Any = guarded("weight")

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: projecting.Rule = recipes.mxfp8,
    ) -> None:
        projecting.check_rule("nn.GroupedLinear", recipe)
        sizes = [
            as_int("nn.GroupedLinear", "each size", size) for size in (num_groups, in_features, out_features)
        ]
        if min(sizes) < 1:
            raise ValueError(f"nn.GroupedLinear: needs positive sizes, got {sizes}.")
        super().__init__()
        (self.num_groups, self.in_features, self.out_features), self.recipe = sizes, recipe
        self.weight = torch.nn.Parameter(
            torch.empty(num_groups, out_features, in_features, device=device, dtype=dtype)
        )
        self.register_parameter(
            "bias", torch.nn.Parameter(self.weight.new_empty(num_groups, out_features)) if bias else None
        )
        self.reset_parameters()
        projecting.equip(self, WEIGHT)

    bias: torch.nn.Parameter | None

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` starts."""
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -(self.in_features**-0.5), self.in_features**-0.5)

    def forward(self, x: torch.Tensor, groups: Groups) -> torch.Tensor:
        """`[T, in] -> [T, out]`, for rows that are sorted by group."""
        if not isinstance(groups, Groups):
            raise TypeError(
                "nn.GroupedLinear: groups must be an mx.Groups. Use mx.Groups.from_counts or mx.dispatch."
            )
        return projecting.add_group_bias(projecting.apply(self, WEIGHT, x, groups), self.bias, groups)

    def extra_repr(self) -> str:
        sizes = f"{self.num_groups}, {self.in_features}, {self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {super().extra_repr()}"
