"""Which scale covers which element."""

from collections.abc import Sequence

import torch

from mxarray.core.formats import Format
from mxarray.core.groups import Groups


def scale_count(length: int, block: int, groups: Groups | None) -> int:
    """The number of scales along an axis, which `groups` splits if given.

    Group `g` uses the scales from `start // block + g` on, so the count does not depend on the routing.
    """
    if groups is None:
        return (length + block - 1) // block
    return length // block + groups.ends.shape[-1]


def scale_shape(shape: Sequence[int], format: Format, axis: int, groups: Groups | None) -> tuple[int, ...]:
    """The shape of the plain scales of a stored tensor, whose rows `groups` splits."""
    result = list(shape)
    result[axis] = scale_count(shape[axis], format.block, groups if axis == -2 else None)
    return tuple(result)


def bounded_ends(groups: Groups, rows: int) -> torch.Tensor:
    """The ends, forced to be in order and in bounds without reading them on the host."""
    return groups.ends.clamp(0, rows).cummax(-1).values


def live_rows(groups: Groups, rows: int) -> torch.Tensor:
    """A `[rows, 1]` mask that is False past the last group."""
    return torch.arange(rows, device=groups.device)[:, None] < groups.ends.amax(-1)[..., None, None]


def scale_index(length: int, block: int, groups: Groups | None, device: torch.device) -> torch.Tensor:
    """For each position along an axis, the index of its scale. Rows past the last group get 0."""
    position = torch.arange(length, device=device)
    if groups is None:
        return position // block
    ends = bounded_ends(groups, length)
    group = torch.searchsorted(ends, position, right=True)
    start = torch.nn.functional.pad(ends, (1, 0))[group]
    index = start // block + group + (position - start) // block
    return torch.where(position < ends[-1], index, 0)
