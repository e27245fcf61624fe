"""Backends see matrices blocked along one of their two axes. These functions bring the rest to that form."""

import torch

from mxarray.core import blocking
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor, evolve, map_parts


def unsqueeze(value: Operand, dim: int) -> Operand:
    """Add a leading axis of length 1, at non-negative position `dim`."""
    if isinstance(value, QuantizedTensor):
        link = None if value._link is None else value._link.unsqueeze(dim)
        return evolve(map_parts(lambda part: part.unsqueeze(dim), value), _link=link)
    return value.unsqueeze(dim)


def swap_with_rows(q: QuantizedTensor, other: int, axis: int) -> QuantizedTensor:
    """Exchange a leading axis of an untransposed value with its rows, leaving it blocked along `axis`."""
    return evolve(map_parts(lambda part: part.transpose(other, -2).contiguous(), q), axis=axis, groups=None)


def zero_past_groups(x: torch.Tensor, groups: Groups | None) -> torch.Tensor:
    """`x` with zeros in the rows that no group holds."""
    if groups is None:
        return x
    live = blocking.live_rows(groups, x.shape[-2])
    batch = live.shape[:-2]
    return torch.where(live.view(*batch, *[1] * (x.ndim - live.ndim), *live.shape[-2:]), x, 0)
