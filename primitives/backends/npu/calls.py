"""`npu_grouped_matmul` with the library's contract: any number of groups, and zeros past the last."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mxarray.core import row_indices
from mxarray.core.groups import Groups, wrap_ends
from mxarray.core.tensor import Operand, QuantizedTensor, evolve, geometry, map_parts
from mxarray.primitives import layouts
from mxarray.primitives.backends.npu.chips import vendor

MAX_GROUPS = 1024
_GROUP_TYPES = {3: 0, 2: 2}  # by the weight's rank: the groups split the rows, or the summed axis


class Call(NamedTuple):
    """A product, as far as its shapes and types go."""

    a: Any
    b: Any
    bias: torch.Tensor | None
    dtype: torch.dtype
    grouped: bool

    @property
    def by_group(self) -> bool:
        """Whether it is a weight gradient."""
        return self.grouped and bool(self.b.ndim == 2)


Product = Callable[[Any, Any, torch.Tensor, torch.dtype], torch.Tensor]
"""`(a, b, ends, dtype)` for up to `MAX_GROUPS` groups and no empty axis. Rows past the last are arbitrary."""


def ends_of_all_rows(groups: Groups, rows: int) -> torch.Tensor:
    """A grouped quantizer's last end must be the row count, so the rows past the last group form one more."""
    return torch.nn.functional.pad(row_indices.bounded_ends(groups, rows).int(), (0, 1), value=rows)


def grouped_matmul(x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor, **options: Any) -> torch.Tensor:
    """`[T, K] x [G, K, N]`, or `[K, T] x [T, N]`. The operator takes each tensor in a list."""
    if x.ndim != 2 or weight.ndim not in _GROUP_TYPES:
        raise ValueError(
            f"npu_grouped_matmul: needs [T, K] x [G, K, N] or [K, T] x [T, N], got shapes {tuple(x.shape)} "
            f"and {tuple(weight.shape)}."
        )
    options = {
        name: [value] if isinstance(value, torch.Tensor) else value
        for name, value in options.items()
        if value is not None
    }
    results: list[torch.Tensor] = vendor().npu_grouped_matmul(
        [x],
        [weight],
        group_list=ends,
        split_item=2,
        group_type=_GROUP_TYPES[weight.ndim],
        **{"group_list_type": 0, **options},
    )
    return results[0]


def _some_groups(operand: Operand, ends: torch.Tensor, first: int) -> Operand:
    """An operand for the groups from `first` on, of which the first also takes all earlier rows."""
    if not isinstance(operand, QuantizedTensor):
        return operand[first : first + len(ends)] if operand.ndim == 3 else operand
    if operand.transposed:
        return _some_groups(operand.mT, ends, first).mT
    if operand.ndim == 3:
        return map_parts(lambda part: part[first : first + len(ends)], operand)
    if operand.groups is None or geometry(operand).split is None:
        return operand
    kept = len(operand.scales) - len(operand.groups) + len(ends)
    return evolve(operand, scales=operand.scales[first : first + kept], groups=wrap_ends(ends))


def _in_chunks(
    product: Product, a: Operand, b: Operand, ends: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """The host does not know where a chunk's rows begin, so one more group in front covers those before."""
    b = layouts.row_major(b) if isinstance(b, QuantizedTensor) else b
    results: list[torch.Tensor] = []
    for first in range(0, len(ends) - 1, MAX_GROUPS - 1):
        some = ends[first : first + MAX_GROUPS]
        result = product(_some_groups(a, some, first), _some_groups(b, some, first), some, dtype)
        if first and b.ndim == 3:
            earlier = torch.arange(len(result), device=ends.device)[:, None] < some[0]
            result = torch.where(earlier, results.pop(), result)
        results.append(result[1:] if first and b.ndim == 2 else result)
    return torch.cat(results)


def over_groups(product: Product, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
    rows = a.shape[0] if b.ndim == 3 else b.shape[0]
    if 0 in a.shape or 0 in b.shape:
        stack = () if b.ndim == 3 else groups.ends.shape
        return groups.ends.new_zeros((*stack, a.shape[0], b.shape[-1]), dtype=dtype)
    ends = row_indices.bounded_ends(groups, rows)
    result = product(a, b, ends, dtype) if len(ends) <= MAX_GROUPS else _in_chunks(product, a, b, ends, dtype)
    return result.masked_fill_(row_indices.rows_past(groups, rows), 0) if b.ndim == 3 else result
