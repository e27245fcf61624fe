"""Backends see matrices blocked along one of their two axes. These functions bring the rest to that form."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from mxarray.core import row_indices
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.packing import extended
from mxarray.core.tensor import Operand, QuantizedTensor, evolve, map_parts, own_axes

T = TypeVar("T", torch.Tensor, QuantizedTensor, Operand)


def unsqueeze(value: Operand, dim: int) -> Operand:
    """Add a leading axis of length 1, at non-negative position `dim`."""
    if isinstance(value, QuantizedTensor):
        link = None if value._link is None else value._link.unsqueeze(dim)
        return evolve(map_parts(lambda part: part.unsqueeze(dim), value), _link=link)
    return value.unsqueeze(dim)


def swap_with_rows(q: QuantizedTensor, other: int, axis: int) -> QuantizedTensor:
    """Swap a leading axis of an untransposed ND value with its rows, leaving it blocked along `axis`."""
    # Counted from the front, since paired scales have a further axis.
    first, second = q.ndim + other, q.ndim - 2
    return evolve(
        map_parts(lambda part: part.transpose(first, second).contiguous(), q), axis=axis, groups=None
    )


def as_one_matrix(a: T) -> T | None:
    """The rows of a stack as one matrix, if that changes no block."""
    if not isinstance(a, QuantizedTensor):
        return a.flatten(0, -2)
    if a.ndim == 2:
        return a
    return map_parts(lambda part: part.flatten(0, a.ndim - 2), a) if own_axes(a) == 1 else None


def reshape_rows(value: T, shape: Sequence[int], count: int) -> T:
    """Replace the first `count` axes, which no scale or layout involves, by `shape`."""
    if tuple(shape) == value.shape[:count]:
        return value

    def reshape(part: torch.Tensor) -> torch.Tensor:
        return part.reshape(*shape, *part.shape[count:])

    if not isinstance(value, QuantizedTensor):
        return reshape(value)
    return evolve(map_parts(reshape, value), _link=None if value._link is None else reshape(value._link))


def as_matrices(q: QuantizedTensor) -> QuantizedTensor:
    """An untransposed stack of vectors as a stack of matrices of one row."""
    return evolve(
        map_parts(lambda part: part.unsqueeze(q.ndim - 1), q), global_scale=q.global_scale, _vectors=False
    )


def blocks(x: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """The values under each scale, on a further last axis, in row-major order. Zeros fill short blocks."""
    x, rank = zero_past_groups(x, geometry.groups), x.ndim
    for axis, span in sorted(geometry.spans.items()):
        position, count = rank + axis, geometry.scale_shape[axis]
        span = span or x.shape[position]
        if axis == -2 and geometry.groups is not None:
            slots = row_indices.Slots(1, restart=False), row_indices.Slots(1, run=span)
            x = row_indices.regroup(x, geometry.groups, x.shape[-2], *slots)
        elif count * span != x.shape[position]:
            x = extended(x, position, count * span - x.shape[position])
        x = torch.unflatten(x, position, (count, span)).movedim(position + 1, -1)
    return x.flatten(rank)


def smoothed(x: torch.Tensor, groups: Groups | None, smooth: torch.Tensor | None) -> torch.Tensor:
    """`x` in float32, with each row multiplied by the row of `smooth` for its group."""
    if smooth is None:
        return x
    if smooth.shape[0] == 1:
        return x.float() * smooth[0].float()
    return x.float() * smooth.float().index_select(
        0, row_indices.scale_index(x.shape[-2], None, groups, x.device)
    )


def zero_past_groups(x: torch.Tensor, groups: Groups | None) -> torch.Tensor:
    """`x` with zeros in the rows that no group holds."""
    if groups is None:
        return x
    past = row_indices.rows_past(groups, x.shape[-2])
    return torch.where(past.view(*past.shape[:-2], *[1] * (x.ndim - past.ndim), *past.shape[-2:]), 0, x)
