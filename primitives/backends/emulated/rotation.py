"""The Hadamard transform as butterflies, which fixes the order of its float32 sums.

A stage acts on each aligned run that is complete. So a short last run falls into powers of two, each with a
transform of its own, and the whole stays orthogonal.
"""

import torch

from mxarray.core import row_indices
from mxarray.core.blocks import zero_past_groups
from mxarray.core.groups import Groups


def norm(size: int) -> float:
    return float(size**-0.5)


def _whole_runs(values: torch.Tensor, signs: torch.Tensor, axis: int, inverse: bool) -> torch.Tensor:
    """Where every run is complete, a stage needs no gather."""
    shape, size = values.shape, len(signs)
    runs, signs = values.reshape(-1, size, 1 if axis == -1 else shape[-1]), signs[:, None]
    runs = runs if inverse else runs * signs
    for stage in range(size.bit_length() - 1):
        low, high = runs.reshape(-1, 2, 2**stage * runs.shape[-1]).unbind(1)
        runs = torch.stack([low + high, low - high], 1).view(runs.shape)
    return (runs * (signs * norm(size) if inverse else norm(size))).view(shape)


def _ragged_runs(
    values: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int, inverse: bool
) -> torch.Tensor:
    length, size, along = values.shape[axis], len(signs), (values.shape[axis], *[1] * (-1 - axis))
    position = torch.arange(length, device=values.device)
    place, extent = row_indices.places(length, groups, values.device)
    factor, sign = values.new_ones(length), signs[place & size - 1]
    values = values if inverse else values * sign.view(along)
    for half in (1 << stage for stage in range(size.bit_length() - 1)):
        active, upper = (place | 2 * half - 1) < extent, place & half != 0
        partner = values.index_select(axis, torch.where(active, position - place + (place ^ half), position))
        sums = partner + values * (1 - 2 * upper.float()).view(along)
        values = torch.where(active.view(along), sums, values)
        factor = factor.masked_fill(active, norm(2 * half))
    return values * (factor * sign if inverse else factor).view(along)


def rotate(
    x: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int, inverse: bool
) -> torch.Tensor:
    values, split = zero_past_groups(x, groups).float(), groups if axis == -2 else None
    if split is None and x.numel() and x.shape[axis] % len(signs) == 0:
        values = _whole_runs(values, signs, axis, inverse)
    else:
        values = _ragged_runs(values, split, signs, axis, inverse)
    return zero_past_groups(values, groups).to(x.dtype).contiguous()
