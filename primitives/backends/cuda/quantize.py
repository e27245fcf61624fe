"""Plans the launches of a quantization. Two jobs share one read of the input.

A global scale needs one read before that, for the largest magnitude of each matrix or group.
"""

from collections.abc import Sequence

import torch

from mxarray.core import packing
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble
from mxarray.formats.mx import prescale_correction
from mxarray.formats.request import Request
from mxarray.primitives.backends import reference
from mxarray.primitives.backends.cuda import launch, specs
from mxarray.primitives.backends.cuda.kernels import quantize as kernels

FLAT_TILE = launch.Tile(32, 128, 4)
TALL_TILE = launch.Tile(32, 64, 1)
ROTATING_TILE = launch.Tile(32, 64, 1)

_LARGEST_SHARED_TILE = 128 * 128
_BYTES_PER_LOAD = 32 * 16  # of a warp


class _Plan:
    """One job, with its results allocated."""

    def __init__(self, x: torch.Tensor, groups: Groups | None, request: Request) -> None:
        encoding, format = request.encoding, request.encoding.format
        geometry = Geometry(x.shape, format, encoding.axis, groups)
        self.spec = spec = specs.quantization(encoding, groups is not None)
        self.height = max(spec.blocks.height, encoding.rotation if encoding.axis == -2 else 1)
        self.width = max(spec.blocks.width, encoding.rotation if encoding.axis == -1 else 1)

        width = packing.packed_length(x.shape[-1], format.element.storage_bits)
        data = x.new_empty((*x.shape[:-1], width), dtype=torch.uint8)
        # No program owns the rows of scales between two groups.
        scales = (x.new_zeros if spec.blocks.restart else x.new_empty)(
            geometry.scale_shape, dtype=torch.uint8
        )
        amax, global_scale = None, prescale_correction(encoding, geometry, x.device)
        if format.is_two_level:
            amax = x.new_zeros(geometry.global_shape, dtype=torch.int32)
            global_scale = x.new_empty(geometry.global_shape, dtype=torch.float32)
        wanted, key, signs = (
            None if part is None else part.contiguous()
            for part in (request.scale, request.key, request.signs(x.device))
        )
        rows, columns = scales.shape[-2:]
        units = data.view(torch.int32) if format.element.storage_bits == 6 and width % 4 == 0 else data
        self.buffers = kernels.Buffers(
            units, units.shape[-1], scales, rows, columns, amax, global_scale, wanted, key, signs
        )
        self.result = assemble(data, scales, format, encoding.axis, x, groups, global_scale=global_scale)


def _tile(x: torch.Tensor, plans: Sequence[_Plan]) -> launch.Tile:
    height, width = max(plan.height for plan in plans), max(plan.width for plan in plans)
    if any(plan.spec.rotation for plan in plans):
        tile = ROTATING_TILE
    else:
        tile = FLAT_TILE if height == 1 else TALL_TILE
    return launch.fitted(tile, x.shape[-2], height, width)


def _run(x: torch.Tensor, groups: Groups | None, plans: Sequence[_Plan]) -> None:
    height, width, warps = tile = _tile(x, plans)
    if len(plans) == 2 and height * width > _LARGEST_SHARED_TILE:
        for plan in plans:
            _run(x, groups, [plan])
        return
    tiling, programs = launch.tiling(x.shape, groups, tile)
    second = (plans[1].buffers, plans[1].spec) if len(plans) == 2 else (None, None)
    loads = height * width * x.element_size() // (warps * _BYTES_PER_LOAD)
    run = min(loads, height) if any(plan.height > 1 for plan in plans) else 1
    arguments = (launch.matrices(x), tiling, plans[0].buffers, plans[0].spec, *second, run, height, width)
    if any(plan.buffers.amax is not None for plan in plans):
        launch.run(kernels.measure, programs, x.device, *arguments, num_warps=warps)
    launch.run(kernels.quantize, programs, x.device, *arguments, num_warps=warps)


def quantize(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> list[QuantizedTensor]:
    if x.numel() == 0:
        return reference.BACKEND.quantize(x, groups, requests)
    plans = [_Plan(x, groups, request) for request in requests]
    for first in range(0, len(plans), 2):
        _run(x, groups, plans[first : first + 2])
    return [plan.result for plan in plans]
