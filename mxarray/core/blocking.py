"""Which scale covers which element."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from mxarray.core.elements import e4m3
from mxarray.core.formats import Format, Span, per_tensor
from mxarray.core.groups import Groups

_WHOLE = per_tensor(e4m3)


class Geometry(NamedTuple):
    """What the scales of a tensor in its stored orientation cover."""

    shape: Sequence[int]
    format: Format
    axis: int
    groups: Groups | None
    vectors: bool = False
    """Whether the last axis was quantized alone, so that no scale reaches along the one before."""

    @property
    def spans(self) -> dict[int, Span]:
        """For each axis along which elements share a scale, how many do."""
        if self.format.across == 1 or self.vectors:
            return {self.axis: self.format.along}
        return {self.axis: self.format.along, -3 - self.axis: self.format.across}

    @property
    def split(self) -> Groups | None:
        """The groups, if blocks restart at them."""
        return self.groups if -2 in self.spans else None

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """That of plain scales."""
        result = list(self.shape)
        for axis, span in self.spans.items():
            result[axis] = scale_count(result[axis], span, self.groups if axis == -2 else None)
        return tuple(result)

    @property
    def whole(self) -> "Geometry":
        """That of a global scale, as a grid `[..., G or 1, 1]`."""
        return Geometry(self.shape, _WHOLE, -1, self.groups, self.vectors)

    @property
    def global_shape(self) -> tuple[int, ...]:
        return self.whole.scale_shape[: -1 if self.vectors or self.groups is not None else -2]

    def scale_groups(self, device: torch.device) -> torch.Tensor:
        """The group of each row of scales."""
        if self.groups is None or self.split is None:
            return scale_index(self.scale_shape[-2], None, self.groups, device)
        return slot_groups(self.groups, self.shape[-2], self.spans[-2])

    def index_along(self, axis: int, device: torch.device) -> torch.Tensor:
        return scale_index(self.shape[axis], self.spans[axis], self.groups if axis == -2 else None, device)

    def expand(self, scales: torch.Tensor) -> torch.Tensor:
        """Plain scales, repeated so that they broadcast against the tensor."""
        for axis in self.spans:
            if scales.shape[axis] != 1:
                scales = scales.index_select(axis, self.index_along(axis, scales.device))
        return scales


def as_grid(global_scale: torch.Tensor, groups: Groups | None) -> torch.Tensor:
    return global_scale[..., None, None] if groups is None else global_scale[..., None]


def from_grid(grid: torch.Tensor, groups: Groups | None) -> torch.Tensor:
    return grid.squeeze((-2, -1) if groups is None else -1)


def scale_count(length: int, block: Span, groups: Groups | None) -> int:
    """The number of scales along an axis, which `groups` splits if given.

    Group `g` uses the scales from `start // block + g` on, so the count does not depend on the routing.
    """
    if groups is None:
        return 1 if block is None else (length + block - 1) // block
    return (0 if block is None else length // block) + groups.ends.shape[-1]


def bounded_ends(groups: Groups, rows: int) -> torch.Tensor:
    """The ends, forced to be in order and in bounds without reading them on the host."""
    return groups.ends.clamp(0, rows).cummax(-1).values


def live_rows(groups: Groups, rows: int) -> torch.Tensor:
    """A `[rows, 1]` mask that is False past the last group."""
    return torch.arange(rows, device=groups.device)[:, None] < groups.ends.amax(-1)[..., None, None]


def scale_index(length: int, block: Span, groups: Groups | None, device: torch.device) -> torch.Tensor:
    """For each position along an axis, the index of its scale. Rows past the last group get 0."""
    position = torch.arange(length, device=device)
    if groups is None:
        return position * 0 if block is None else position // block
    if block is None:
        index = torch.searchsorted(bounded_ends(groups, length), position, right=True)
    else:
        index = spread_index(length, block, groups) // block
    return torch.where(live_rows(groups, length)[:, 0], index, 0)


def places(length: int, groups: Groups | None, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For each position along an axis, its place in its group and that group's size."""
    position = torch.arange(length, device=device)
    if groups is None:
        return position, torch.full_like(position, length)
    edges = torch.nn.functional.pad(bounded_ends(groups, length), (1, 0))
    group = scale_index(length, None, groups, device)
    return position - edges[group], edges[group + 1] - edges[group]


def slot_groups(groups: Groups, rows: int, block: Span) -> torch.Tensor:
    """The group of each scale along a split axis. A gap goes with the group before it."""
    numbers = torch.arange(len(groups), device=groups.device)
    if block is None:
        return numbers
    first = Slots(block).first(torch.nn.functional.pad(bounded_ends(groups, rows)[:-1], (1, 0)), numbers)
    return (
        torch.searchsorted(
            first, torch.arange(scale_count(rows, block, groups), device=groups.device), right=True
        )
        - 1
    )


def spread_index(rows: int, unit: int, groups: Groups) -> torch.Tensor:
    """The place of each row when group `g` is moved to row `(start // unit + g) * unit`.

    That takes `scale_count(rows, unit, groups) * unit` rows. Those past the last group get the next.
    """
    position, ends = torch.arange(rows, device=groups.device), bounded_ends(groups, rows)
    group = torch.searchsorted(ends, position, right=True)
    start = torch.nn.functional.pad(ends, (1, 0))[group]
    place = Slots(1, run=unit).of(position, start, group)
    return torch.where(position < ends[-1], place, scale_count(rows, unit, groups) * unit)


class Slots(NamedTuple):
    """How scale rows are numbered. Each group's begin at a multiple of `run`, unless `restart` is off."""

    block: int
    run: int = 1
    restart: bool = True

    def first(self, start: torch.Tensor, group: torch.Tensor) -> torch.Tensor:
        return self.run * (start // (self.run * self.block) + group)

    def of(self, row: torch.Tensor, start: torch.Tensor, group: torch.Tensor) -> torch.Tensor:
        """The slot of a row of `group`, which begins at row `start`."""
        return self.first(start, group) + (row - start) // self.block if self.restart else row // self.block


def regroup(scales: torch.Tensor, groups: Groups, rows: int, source: Slots, target: Slots) -> torch.Tensor:
    """Give each block of `target` the scale of its first row under `source`. Unused slots get zero."""
    ends = bounded_ends(groups, rows)
    starts = torch.nn.functional.pad(ends[..., :-1], (1, 0))
    first = target.first(starts, torch.arange(ends.shape[-1], device=ends.device))
    count = target.run * scale_count(rows, target.run * target.block, groups)
    if rows == 0:
        return scales.new_zeros(*scales.shape[:-2], count, scales.shape[-1])
    slot = torch.arange(count, device=ends.device).expand(*ends.shape[:-1], count).contiguous()
    group = torch.searchsorted(first.contiguous(), slot, right=True) - 1
    start = starts.gather(-1, group)
    row = start + (slot - first.gather(-1, group)) * target.block
    used = row < ends.gather(-1, group)
    shape = (*ends.shape[:-1], *[1] * (scales.ndim - ends.ndim - 1), count, 1)
    index = torch.where(used, source.of(row, start, group), 0).view(shape)
    picked = scales.gather(-2, index.expand(*scales.shape[:-2], count, scales.shape[-1]))
    return torch.where(used.view(shape), picked, 0)
