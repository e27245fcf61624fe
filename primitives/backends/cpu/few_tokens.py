"""Products with few tokens per expert, for which a decoded panel would cost more than its product."""

from collections.abc import Callable

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.primitives.backends.cpu import bfloat16_dot, few_rows

Attempt = Callable[[Operand, QuantizedTensor, Groups | None], torch.Tensor | None]
"""Gives None if the routing or the values of this call need the general product."""


def plan(a: Operand, w: QuantizedTensor, dtype: torch.dtype) -> Attempt | None:
    """For `[T, K] x [G, K, N]` with groups, or `[T, K] x [K, N]`. See `products.plan`."""

    def attempt(a: Operand, w: QuantizedTensor, groups: Groups | None) -> torch.Tensor | None:
        ends = [a.shape[0]] if groups is None else groups.ends.tolist()
        result = bfloat16_dot.product(a, w, ends, dtype)
        return few_rows.product(a, w, ends, dtype) if result is None else result

    return attempt if dtype.is_floating_point else None
