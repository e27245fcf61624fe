"""The Hadamard transform on its own. Quantizers have it built in."""

import torch

from mxarray.core.groups import Groups
from mxarray.primitives.backends.cuda import launch
from mxarray.primitives.backends.cuda.kernels import rotate as kernels

TILE = launch.Tile(32, 128, 4)


def rotate(
    x: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int, inverse: bool
) -> torch.Tensor:
    out, size = x.new_empty(x.shape), len(signs)
    tile = launch.fitted(TILE, x.shape[-2], *((size, 1) if axis == -2 else (1, size)))
    tiling, programs = launch.tiling(x.shape, groups, tile)
    arguments = (launch.matrices(x), launch.matrices(out), tiling, signs.contiguous(), size, axis, inverse)
    launch.run(kernels.rotate, programs, x.device, *arguments, tile.height, tile.width, num_warps=tile.warps)
    return out
