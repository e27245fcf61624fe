"""The values under each scale, their maxima and their sums.

No scatter reduces here, since an Ascend would run that on the host.
"""

import torch

from mxarray.core import packing, row_indices
from mxarray.core.geometry import Extent, Geometry
from mxarray.core.groups import Groups
from mxarray.core.row_indices import Slots, scale_index


def zero_past_groups(x: torch.Tensor, groups: Groups | None) -> torch.Tensor:
    """`x` with zeros in the rows that no group holds."""
    if groups is None:
        return x
    past = row_indices.rows_past(groups, x.shape[-2])
    return torch.where(past.view(*past.shape[:-2], *[1] * (x.ndim - past.ndim), *past.shape[-2:]), 0, x)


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


def _of_runs(sizes: torch.Tensor, axis: int, span: int) -> torch.Tensor:
    span = min(span, sizes.shape[axis])
    if short := packing.shortfall(sizes.shape[axis], span):
        sizes = packing.extended(sizes, axis, short)
    return torch.unflatten(sizes, axis, (-1, span)).amax(axis)


def _of_runs_in_groups(sizes: torch.Tensor, groups: Groups, span: int) -> torch.Tensor:
    return _of_runs(row_indices.spread(sizes, groups, span)[..., :-span, :], -2, span)


def _of_groups(sizes: torch.Tensor, groups: Groups) -> torch.Tensor:
    """A few runs for each group, and then each run takes in twice as many of the following, step by step."""
    rows = sizes.shape[-2]
    span = -(-rows // len(groups))
    maxima, first = _of_runs_in_groups(sizes, groups, span), row_indices.first_slots(groups, rows, span)
    slot = torch.arange(maxima.shape[-2], device=sizes.device)
    last = first.index_select(0, row_indices.slot_groups(groups, rows, span) + 1) - 1
    for stage in range((rows // span).bit_length()):
        maxima = torch.maximum(maxima, maxima.index_select(-2, torch.minimum(slot + 2**stage, last)))
    return maxima.index_select(-2, first[:-1])


def block_maxima(sizes: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """`sizes` holds no NaN, nothing below zero, and zeros past the last group."""
    if sizes.numel() == 0:
        return sizes.new_zeros(geometry.scale_shape)
    for axis, span in sorted(geometry.spans.items(), reverse=True):
        length, groups = sizes.shape[axis], geometry.groups if axis == -2 else None
        if groups is None:
            sizes = _of_runs(sizes, axis, span or length)
        elif span is None or span > length:
            sizes = _of_groups(sizes, groups)
        else:
            sizes = _of_runs_in_groups(sizes, groups, span)
    return sizes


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
