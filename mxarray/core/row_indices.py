"""Where each row lies among the groups and their scales, computed without reading the group sizes."""

import functools
from collections.abc import Callable
from typing import Concatenate, NamedTuple, ParamSpec, TypeAlias, TypeVar

import torch

from mxarray.core.derived import is_kept, kept
from mxarray.core.groups import Groups, wrap_ends
from mxarray.core.torch_internals import is_concrete

P = ParamSpec("P")
T = TypeVar("T")
Span: TypeAlias = int | None
"""How many neighbours along an axis share a scale. None means all, or all of one group."""


def scale_count(length: int, block: Span, groups: Groups | None) -> int:
    """The number of scales along an axis, which `groups` splits if given.

    Group `g` uses the scales from `start // block + g` on, so the count does not depend on the routing.
    """
    if groups is None:
        return 1 if block is None else (length + block - 1) // block
    return (0 if block is None else length // block) + groups.ends.shape[-1]


def trusted(ends: torch.Tensor, rows: int) -> Groups:
    """Groups around valid ends that only the library holds, so that what is derived from them can be kept."""
    if is_concrete(ends) and not ends.is_inference():  # those have no version to show a write
        kept(ends, rows, lambda: None)
    return wrap_ends(ends)


def is_trusted(groups: Groups, rows: int) -> bool:
    return not groups.ends.is_cpu and is_concrete(groups.ends) and is_kept(groups.ends, rows)


def _once(function: Callable[Concatenate[Groups, int, P], T]) -> Callable[Concatenate[Groups, int, P], T]:
    """On an accelerator each small operator is a launch, and a step asks for the same indices many times."""

    @functools.wraps(function)
    def wrapper(groups: Groups, rows: int, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not is_trusted(groups, rows) or torch.is_inference_mode_enabled():
            return function(groups, rows, *args, **kwargs)
        purpose = function, rows, args, *kwargs.items()
        return kept(groups.ends, purpose, lambda: function(groups, rows, *args, **kwargs))

    return wrapper


def bounded_ends(groups: Groups, rows: int) -> torch.Tensor:
    """The ends, forced to be in order and in bounds without reading them on the host."""
    return groups.ends if is_trusted(groups, rows) else groups.ends.clamp(0, rows).cummax(-1).values


@_once
def edges(groups: Groups, rows: int) -> torch.Tensor:
    """Zero, then the bounded ends."""
    return torch.nn.functional.pad(bounded_ends(groups, rows), (1, 0))


@_once
def _positions(groups: Groups, rows: int) -> torch.Tensor:
    return torch.arange(rows, device=groups.device)


@_once
def rows_past(groups: Groups, rows: int) -> torch.Tensor:
    """A `[rows, 1]` mask that is True past the last group."""
    last = groups.ends[..., -1] if is_trusted(groups, rows) else groups.ends.amax(-1)
    return _positions(groups, rows)[:, None] >= last[..., None, None]


@_once
def _row_groups(groups: Groups, rows: int) -> torch.Tensor:
    """Rows past the last group count as one more."""
    return torch.searchsorted(bounded_ends(groups, rows), _positions(groups, rows), right=True)


@_once
def _scale_rows(groups: Groups, rows: int, block: Span) -> torch.Tensor:
    index = _row_groups(groups, rows) if block is None else spread_index(groups, rows, block) // block
    return index * ~rows_past(groups, rows)[:, 0]


def scale_index(length: int, block: Span, groups: Groups | None, device: torch.device) -> torch.Tensor:
    """For each position along an axis, the index of its scale. Rows past the last group get 0."""
    if groups is not None:
        return _scale_rows(groups, length, block)
    position = torch.arange(length, device=device)
    return position * 0 if block is None else position // block


def places(length: int, groups: Groups | None, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For each position along an axis, its place in its group and that group's size."""
    position = torch.arange(length, device=device)
    if groups is None:
        return position, torch.full_like(position, length)
    bounds, group = edges(groups, length), scale_index(length, None, groups, device)
    return position - bounds[group], bounds[group + 1] - bounds[group]


@_once
def first_slots(groups: Groups, rows: int, block: int) -> torch.Tensor:
    """The first scale row of each group, and of the rows past the last."""
    return edges(groups, rows) // block + torch.arange(len(groups) + 1, device=groups.device)


@_once
def groups_of_slots(groups: Groups, rows: int, block: int) -> Groups:
    """The scale rows of each group, with the gap after them."""
    return trusted(first_slots(groups, rows, block)[1:].clone(), scale_count(rows, block, groups))


@_once
def slot_groups(groups: Groups, rows: int, block: Span) -> torch.Tensor:
    """The group of each scale along a split axis. A gap goes with the group before it."""
    slots = torch.arange(scale_count(rows, block, groups), device=groups.device)
    if block is None:
        return slots
    return torch.searchsorted(first_slots(groups, rows, block)[:-1], slots, right=True) - 1


@_once
def spread_index(groups: Groups, rows: int, unit: int) -> torch.Tensor:
    """The place of each row when group `g` is moved to row `(start // unit + g) * unit`.

    The groups end before row `scale_count(rows, unit, groups) * unit`. The rows past the last are moved as
    one more group, which ends at most `unit` rows after that.
    """
    shifts = first_slots(groups, rows, unit) * unit - edges(groups, rows)
    return _positions(groups, rows) + shifts.index_select(0, _row_groups(groups, rows))


def spread(x: torch.Tensor, groups: Groups, unit: int) -> torch.Tensor:
    """The rows of `x` at their `spread_index`, among zeros, in `scale_count + 1` runs of `unit`."""
    *batch, rows, columns = x.shape
    result = x.new_zeros(*batch, (scale_count(rows, unit, groups) + 1) * unit, columns)
    return result.index_copy_(-2, spread_index(groups, rows, unit), x)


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


@_once
def _sources(groups: Groups, rows: int, source: Slots, target: Slots) -> tuple[torch.Tensor, torch.Tensor]:
    """For each slot of `target`, the slot of `source` that it takes, and whether a group uses it."""
    starts, ends = edges(groups, rows)[..., :-1], bounded_ends(groups, rows)
    first = target.first(starts, torch.arange(ends.shape[-1], device=ends.device))
    count = target.run * scale_count(rows, target.run * target.block, groups)
    slot = torch.arange(count, device=ends.device).repeat(*ends.shape[:-1], 1)
    group = torch.searchsorted(first.clone(memory_format=torch.contiguous_format), slot, right=True) - 1
    start = starts.gather(-1, group)
    row = start + (slot - first.gather(-1, group)) * target.block
    used = row < ends.gather(-1, group)
    return source.of(row, start, group) * used, used


def regroup(scales: torch.Tensor, groups: Groups, rows: int, source: Slots, target: Slots) -> torch.Tensor:
    """Give each block of `target` the scale of its first row under `source`. Unused slots get zero."""
    index, used = _sources(groups, rows, source, target)
    result_shape = (*scales.shape[:-2], index.shape[-1], scales.shape[-1])
    if rows == 0:
        return scales.new_zeros(result_shape)
    shape = (*index.shape[:-1], *[1] * (scales.ndim - index.ndim - 1), index.shape[-1], 1)
    if index.ndim == 1:
        picked = scales.index_select(-2, index)
    else:  # a split for each example of a vmap
        picked = scales.gather(-2, index.view(shape).expand(result_shape))
    return torch.where(used.view(shape), picked, 0)
