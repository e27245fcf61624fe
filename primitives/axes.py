"""Backends see matrices blocked along one of their two axes. These functions bring the rest to that form."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from mxarray.core import row_indices
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor, evolve, gridded_parts, map_parts, own_axes, parts_of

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
        return part.reshape((*shape, *part.shape[count:]))

    if not isinstance(value, QuantizedTensor):
        return reshape(value)
    return evolve(map_parts(reshape, value), _link=None if value._link is None else reshape(value._link))


def as_matrices(q: QuantizedTensor) -> QuantizedTensor:
    """An untransposed stack of vectors as a stack of matrices of one row."""
    parts = {name: part for name, part in parts_of(q).items() if name != "global_scale"} | gridded_parts(q)
    return evolve(q, **{name: part.unsqueeze(q.ndim - 1) for name, part in parts.items()}, _vectors=False)


def smoothed(x: torch.Tensor, groups: Groups | None, smooth: torch.Tensor | None) -> torch.Tensor:
    """`x` in float32, with each row multiplied by the row of `smooth` for its group."""
    if smooth is None:
        return x
    if smooth.shape[0] == 1:
        return x.float() * smooth[0].float()
    return x.float() * smooth.float().index_select(
        0, row_indices.scale_index(x.shape[-2], None, groups, x.device)
    )
