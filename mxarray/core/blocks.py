"""The values under each scale, their maxima and their sums.

No scatter reduces here, since an Ascend would run that on the host.
"""

import math
from collections.abc import Callable

import torch

from mxarray.core import packing, row_indices
from mxarray.core.geometry import WHOLE, Extent, Geometry
from mxarray.core.groups import Groups
from mxarray.core.row_indices import Slots, scale_index
from mxarray.core.torch_internals import is_concrete

_Reduce = Callable[[torch.Tensor, int], torch.Tensor]


def zero_past_groups(x: torch.Tensor, groups: Groups | None) -> torch.Tensor:
    """`x` with zeros in the rows that no group holds."""
    if groups is None:
        return x
    past = row_indices.rows_past(groups, x.shape[-2])
    return torch.where(past.view(*past.shape[:-2], *[1] * (x.ndim - past.ndim), *past.shape[-2:]), 0, x)


def holds_every_row(groups: Groups, x: torch.Tensor) -> bool:
    """False also where the host cannot tell for free."""
    is_readable = x.is_cpu and not torch.compiler.is_compiling() and is_concrete(groups.ends)
    return is_readable and groups.ends.ndim == 1 and groups.ends[-1:].tolist() == [x.shape[-2]]


def within_groups(x: torch.Tensor, groups: Groups | None) -> torch.Tensor:
    """`zero_past_groups`, or `x` itself if it has nothing to clear."""
    return x if groups is None or holds_every_row(groups, x) else zero_past_groups(x, groups)


def blocks(x: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """The values under each scale, on a further last axis, in row-major order. Zeros fill short blocks."""
    x, rank = zero_past_groups(x, geometry.groups), x.ndim
    for axis, span in sorted(geometry.spans.items()):
        position, count = rank + axis, geometry.scale_shape[axis]
        span = span or x.shape[position]
        if axis == -2 and geometry.groups is not None:
            slots = Slots(1, restart=False), Slots(1, run=span)
            x = row_indices.regroup(x, geometry.groups, x.shape[-2], *slots)
        elif count * span != x.shape[position]:
            x = packing.extended(x, position, count * span - x.shape[position])
        x = torch.unflatten(x, position, (count, span)).movedim(position + 1, -1)
    return x.flatten(rank)


def from_runs(runs: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """The inverse of `blocks` for runs along one axis. Rows past the last group are arbitrary."""
    axis, length = geometry.axis, geometry.shape[geometry.axis]
    x = runs.movedim(-1, axis).flatten(axis - 1, axis)
    if geometry.split is None:
        return x.narrow(axis, 0, length)
    place = row_indices.spread_index(geometry.split, length, runs.shape[-1])
    return x.index_select(axis, place.clamp_max(x.shape[axis] - 1))


def without_gaps(part: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Zeros for the scales or zero points that no group uses."""
    groups, span = geometry.groups, geometry.spans.get(-2, 1)
    if groups is None or span is None:
        return part
    if geometry.split is None:
        return zero_past_groups(part, groups)
    return row_indices.regroup(part, groups, geometry.shape[-2], Slots(span), Slots(span))


def _of_runs(values: torch.Tensor, axis: int, span: int, reduce: _Reduce) -> torch.Tensor:
    span = min(span, values.shape[axis])
    if short := packing.shortfall(values.shape[axis], span):
        values = packing.extended(values, axis, short)
    return reduce(torch.unflatten(values, axis, (-1, span)), axis)


def _of_runs_in_groups(values: torch.Tensor, groups: Groups, span: int, reduce: _Reduce) -> torch.Tensor:
    return _of_runs(row_indices.spread(values, groups, span)[..., :-span, :], -2, span, reduce)


def _of_groups(values: torch.Tensor, groups: Groups, reduce: _Reduce) -> torch.Tensor:
    """A few runs for each group, and then each run takes in twice as many of the following, step by step."""
    rows = values.shape[-2]
    span = -(-rows // len(groups))
    runs, first = (
        _of_runs_in_groups(values, groups, span, reduce),
        row_indices.first_slots(groups, rows, span),
    )
    slot = torch.arange(runs.shape[-2], device=values.device)
    last = first.index_select(0, row_indices.slot_groups(groups, rows, span) + 1) - 1
    for stage in range((rows // span).bit_length()):
        further = runs.index_select(-2, torch.minimum(place := slot + 2**stage, last))
        if reduce is torch.amax:  # which may take in a run twice
            runs = torch.maximum(runs, further)
        else:
            runs = runs + torch.where((place <= last)[:, None], further, 0)
    return runs.index_select(-2, first[:-1])


def _of_blocks(values: torch.Tensor, geometry: Geometry, reduce: _Reduce) -> torch.Tensor:
    if values.numel() == 0:
        return values.new_zeros(geometry.scale_shape)
    for axis, span in sorted(geometry.spans.items(), reverse=True):
        length, groups = values.shape[axis], geometry.groups if axis == -2 else None
        if groups is None:
            values = _of_runs(values, axis, span or length, reduce)
        elif span is None or span > length:
            values = _of_groups(values, groups, reduce)
        else:
            values = _of_runs_in_groups(values, groups, span, reduce)
    return values


def block_maxima(sizes: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """`sizes` holds no NaN, nothing below zero, and zeros past the last group."""
    return _of_blocks(sizes, geometry, torch.amax)


def block_sums(terms: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Rows past the last group count for nothing."""
    return _of_blocks(zero_past_groups(terms, geometry.groups), geometry, torch.sum)


def matrix_maxima(x: torch.Tensor, groups: Groups | None) -> torch.Tensor:
    """The largest magnitude of each trailing matrix or group, in float32. NaN counts as infinite."""
    whole = Geometry(x.shape, WHOLE, -1, groups)
    if x.numel() == 0:
        return x.new_zeros(whole.global_shape, dtype=torch.float32)
    rows = zero_past_groups(x.abs().nan_to_num_(math.inf, math.inf).amax(-1, keepdim=True).float(), groups)
    return block_maxima(rows, whole).reshape(whole.global_shape)


def outer_maxima(maxima: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """From the maximum of each block to that under each global scale, as a grid."""
    outer, groups, rows = geometry.outer, geometry.groups, geometry.shape[-2]
    fine, coarse = geometry.spans, outer.spans
    ratios = {axis: span and span // (fine.get(axis) or 1) for axis, span in coarse.items()}
    if geometry.split is not None and fine[-2] is None:  # each row of maxima is a group
        groups, ratios[-2] = None, 1
    elif geometry.split is not None and (span := fine[-2]):
        if ratio := ratios[-2]:  # start each group at a multiple of the ratio
            maxima, groups = (
                row_indices.regroup(maxima, geometry.split, rows, Slots(span), Slots(span, ratio)),
                None,
            )
        else:
            groups = row_indices.groups_of_slots(geometry.split, rows, span)
    extent = Extent(ratios.get(-3 - outer.axis, 1), ratios[outer.axis])
    return block_maxima(maxima, Geometry(maxima.shape, extent, outer.axis, groups))


def by_block(grid: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """A grid of global scales, repeated so that it broadcasts against the plain scales."""
    rows, device = geometry.shape[-2], grid.device
    for axis, span in geometry.outer.spans.items():
        fine, groups = geometry.spans.get(axis, 1), geometry.groups if axis == -2 else None
        if span == fine or (span is None and groups is None):
            continue
        if span is None:
            grid = grid.index_select(axis, geometry.scale_groups(device))
        elif groups is None:
            grid = grid.index_select(
                axis, scale_index(geometry.scale_shape[axis], span // (fine or 1), None, device)
            )
        else:
            grid = row_indices.regroup(grid, groups, rows, Slots(span), Slots(fine or 1))
    return grid
