"""The largest value under each scale, without a scatter, which an Ascend would run on the host."""

import torch

from mxarray.core import packing, row_indices
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups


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
