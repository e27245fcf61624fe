"""Describes a quantized value to the kernels that decode it."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core import packing
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, stored
from mxarray.primitives.backends.cuda import launch, specs
from mxarray.primitives.backends.cuda.kernels import decode as kernels
from mxarray.primitives.layouts import plain

TILE = launch.Tile(32, 128, 4)


def parts(q: QuantizedTensor, batch: Sequence[int]) -> tuple[kernels.Parts, specs.Stored]:
    """The arguments for `q`, broadcast to `batch`."""
    transposed, q, is_grouped = q.transposed, plain(stored(q)), q.groups is not None
    global_scale = q.global_scale
    if global_scale is not None:
        shape = (*batch, *global_scale.shape[-1:]) if is_grouped else batch
        global_scale = global_scale.resolve_neg().expand(shape).reshape(math.prod(shape)).contiguous()
    data, scales = (launch.matrices(part, batch) for part in (q.data, q.scales))
    padded = packing.padding(q.shape[-1], q.format.element.storage_bits) > 0
    return (
        kernels.Parts(*data, *scales, q.data.shape[-1], global_scale),
        specs.Stored(specs.blocks(q.format, q.axis, is_grouped), is_grouped, transposed, padded),
    )


def _run(kernel: Any, q: QuantizedTensor, groups: Groups | None, out: torch.Tensor, *constants: Any) -> None:
    source, spec = parts(q, q.shape[:-2])
    tile = launch.fitted(TILE, q.shape[-2], spec.blocks.height, spec.blocks.width)
    tiling, programs = launch.tiling(q.shape, groups, tile)
    arguments = (source, spec, launch.matrices(out), tiling, *constants, tile.height, tile.width)
    launch.run(kernel, programs, q.device, *arguments, num_warps=tile.warps)


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    out = q.data.new_empty(q.shape, dtype=dtype)
    _run(kernels.dequantize, q, q.groups, out, torch.finfo(dtype).max)
    return out


def staged(q: QuantizedTensor) -> torch.Tensor:
    """`kernels.for_tensor_cores` of all of `q`, in bfloat16. Rows past the last group are arbitrary."""
    if q.transposed:
        return staged(q.mT).mT
    out = q.data.new_empty(q.shape, dtype=torch.bfloat16)
    restart = specs.blocks(q.format, q.axis, q.groups is not None).restart
    _run(kernels.stage, q, q.groups if restart else None, out)
    return out
