"""The orders that scales can lie in. All of them describe a tensor in its stored orientation.

- `"plain"` has the tensor's shape, with the block count in place of the blocked axis.
- `"paired"` is Ascend's: block `j` is at `j // 2` on that axis and at `j % 2` on a new last one.
- `"swizzled"` is NVIDIA's: the matrix whose rows run along the blocked axis, in tiles of 128 by 4.
"""

import torch

from mxarray.core import row_indices
from mxarray.core.geometry import Geometry
from mxarray.core.layouts import pad_matrices
from mxarray.core.packing import extended

NAMES = ("plain", "paired", "swizzled")


def shape(geometry: Geometry, name: str) -> tuple[int, ...]:
    plain, axis = list(geometry.scale_shape), geometry.axis
    if name == "paired":
        plain[axis] = row_indices.scale_count(
            geometry.shape[axis], 2 * (geometry.block.along or 1), geometry.split
        )
        return (*plain, 2)
    if name == "swizzled":
        return (*plain[:-2], -(-plain[-3 - axis] // 128) * 128, -(-plain[axis] // 4) * 4)
    return tuple(plain)


def from_plain(scales: torch.Tensor, geometry: Geometry, name: str) -> torch.Tensor:
    if name == "plain":
        return scales
    axis, block = geometry.axis, geometry.block.along or 1
    if name == "swizzled":
        matrix = pad_matrices(scales if axis == -1 else scales.mT, 128, 4)
        *batch, rows, columns = matrix.shape
        tiles = matrix.reshape(*batch, rows // 128, 4, 32, columns // 4, 4)
        return tiles.transpose(-4, -2).reshape(matrix.shape)
    if geometry.split is not None:
        source, target = row_indices.Slots(block), row_indices.Slots(block, run=2)
        scales = row_indices.regroup(scales, geometry.split, geometry.shape[-2], source, target)
    elif scales.shape[axis] % 2:
        scales = extended(scales, axis, 1)
    return torch.unflatten(scales, axis, (scales.shape[axis] // 2, 2)).movedim(axis, -1).contiguous()


def to_plain(scales: torch.Tensor, geometry: Geometry, name: str) -> torch.Tensor:
    """Reads no padding and no gap, so whatever a device left there is gone."""
    if name == "plain":
        return scales
    axis, block, plain = geometry.axis, geometry.block.along or 1, geometry.scale_shape
    if name == "swizzled":
        *batch, rows, columns = scales.shape
        tiles = scales.reshape(*batch, rows // 128, columns // 4, 32, 4, 4)
        matrix = tiles.transpose(-4, -2).reshape(scales.shape)
        return (matrix if axis == -1 else matrix.mT)[..., : plain[-2], : plain[-1]].contiguous()
    scales = scales.movedim(-1, axis).flatten(axis - 1, axis)
    if geometry.split is None:
        return scales.narrow(axis, 0, plain[axis]).contiguous()
    source, target = row_indices.Slots(block, run=2), row_indices.Slots(block)
    return row_indices.regroup(scales, geometry.split, geometry.shape[-2], source, target)
