"""Describes a quantized value to the kernels that decode it."""

import math
from collections.abc import Sequence

import torch

from mxarray.core import packing
from mxarray.core.tensor import QuantizedTensor, stored
from mxarray.primitives.backends.cuda import launch, specs
from mxarray.primitives.backends.cuda.kernels import decode as kernels
from mxarray.primitives.layouts import plain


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


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    out = q.data.new_empty(q.shape, dtype=dtype)
    source, spec = parts(q, q.shape[:-2])
    tile = launch.tile_shape(q.shape[-2], spec.blocks.height, max(spec.blocks.width, 4))
    tiling, programs = launch.tiling(q.shape, q.groups, *tile)
    arguments = (source, spec, launch.matrices(out), tiling, torch.finfo(dtype).max, *tile)
    launch.run(kernels.dequantize, programs, q.device, *arguments, num_warps=launch.warps(*tile))
    return out
