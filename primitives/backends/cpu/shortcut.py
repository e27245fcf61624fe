"""Quantizing a small tensor, for which planning would take ten times as long as the kernel."""

from collections.abc import Callable

import torch

from mxarray.core import packing
from mxarray.core.blocking import Geometry
from mxarray.core.encoding import Encoding
from mxarray.core.tensor import QuantizedTensor, assemble, evolve
from mxarray.primitives.backends.cpu import passes
from mxarray.primitives.backends.cpu.jit import compiler, launch
from mxarray.primitives.backends.cpu.kernels import quantize as fused

# The places of the input, the codes and the scales among the words of the job.
_X, _DATA, _SCALES = 12, 20, 22


def plan(like: torch.Tensor, encoding: Encoding) -> Callable[[torch.Tensor], QuantizedTensor] | None:
    format, axis = encoding.format, encoding.axis
    if (
        not fused.takes(encoding)
        or encoding.has_global_scale
        or like.ndim < 2
        or axis < -2
        or like.numel() == 0
    ):
        return None
    geometry = Geometry(like.shape, format, axis, None)
    data_shape = (*like.shape[:-1], packing.packed_length(like.shape[-1], format.element.storage_bits))
    scale_shape, (rows, columns) = geometry.scale_shape, passes.spans_of(geometry)
    tiles = passes.Tiles(like, None, None if axis == -1 else rows, columns or 1)
    arguments = (
        *tiles.tiling,
        0,
        0,
        0,
        0,
        0,
        0,
        *fused.Arguments(0, 0, 0, data_shape[-1], 0, *scale_shape[-2:]),
    )
    template = launch.job([(compiler.kernel(fused.source, encoding, like.dtype), arguments)], tiles.count, 1)
    blank = torch.empty(0, dtype=torch.uint8, device="cpu")
    model, worker = assemble(blank, blank, format, axis, like, None), launch.worker()

    def run(x: torch.Tensor, _keep: object = tiles) -> QuantizedTensor:
        data, scales, job = blank.new_empty(data_shape), blank.new_empty(scale_shape), template[:]
        job[_X], job[_DATA], job[_SCALES] = x.data_ptr(), data.data_ptr(), scales.data_ptr()
        worker(job.buffer_info()[0])
        return evolve(model, data=data, scales=scales)

    return run
