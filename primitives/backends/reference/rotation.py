"""The Hadamard transform as butterflies, which fixes the order of its float32 sums.

A stage acts on each aligned run that is complete. So a short last run falls into powers of two, each with a
transform of its own, and the whole stays orthogonal.
"""

import torch

from mxarray.core import blocking
from mxarray.core.groups import Groups
from mxarray.primitives.axes import zero_past_groups


def norm(size: int) -> float:
    return float(size**-0.5)


def rotate(
    x: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int, inverse: bool
) -> torch.Tensor:
    values = zero_past_groups(x, groups).float().transpose(axis, -1)
    length, size = values.shape[-1], len(signs)
    position = torch.arange(length, device=x.device)
    place, extent = blocking.places(length, groups if axis == -2 else None, x.device)
    factor, sign = torch.ones(length, dtype=torch.float32, device=x.device), signs[place % size]
    values = values if inverse else values * sign
    for half in (1 << stage for stage in range(size.bit_length() - 1)):
        active, upper = (place | 2 * half - 1) < extent, place & half != 0
        partner = values.index_select(-1, torch.where(active, position - place + (place ^ half), position))
        values = torch.where(active, partner + torch.where(upper, -values, values), values)
        factor = torch.where(active, norm(2 * half), factor)
    values = values * (factor * sign if inverse else factor)
    return zero_past_groups(values.transpose(axis, -1), groups).to(x.dtype).contiguous()
