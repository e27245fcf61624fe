"""Lays out the tasks of the quantizing kernel."""

import array
import functools
import itertools
import math
from collections.abc import Sequence

import torch

from mxarray.core import blocking, packing
from mxarray.core.encoding import Encoding
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble
from mxarray.core.torch_internals import materialized
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.launch import launch
from mxarray.primitives.backends.cpu.kernels import quantize as kernel

_TASK_BYTES = 128 << 10


@functools.cache
def _kernel(encoding: Encoding, dtype: torch.dtype) -> int:
    return compiler.load(kernel.source(encoding, dtype))


def _bands(rows: int, height: int, ends: list[int] | None) -> "array.array[int]":
    """The first and end row of each block of `height` rows. A scale row that no group uses has none."""
    count = -(-rows // height) if ends is None else rows // height + len(ends)
    bands = array.array("q", bytes(16 * count))
    for group, (start, end) in enumerate(itertools.pairwise([0, *(ends or [rows])])):
        first, edges = 2 * (start // height + group), array.array("q", [*range(start, end, height), end])
        last = first + 2 * (len(edges) - 1)
        bands[first:last:2], bands[first + 1 : last : 2] = edges[:-1], edges[1:]
    return bands


def _allocate(x: torch.Tensor, groups: Groups | None, live: int, encoding: Encoding) -> QuantizedTensor:
    format, axis = encoding.format, encoding.axis
    width = packing.packed_length(x.shape[-1], format.element.storage_bits)
    data = memory.empty((*x.shape[:-1], width), torch.uint8)
    scales = memory.empty(blocking.scale_shape(x.shape, format, axis, groups), torch.uint8)
    if live < x.shape[-2]:
        data.numpy()[..., live:, :] = 0
        if axis == -1:
            scales.numpy()[..., live:, :] = 0
    return assemble(data, scales, format, axis, x.shape[-1], x.dtype, groups)


def _one_pass(x: torch.Tensor, ends: list[int] | None, jobs: list[tuple[Encoding, QuantizedTensor]]) -> None:
    """Fill several results while each piece of `x` is in cache. Those along axis -2 have one block size."""
    rows, columns = x.shape[-2:]
    heights = [encoding.format.block for encoding, _ in jobs if encoding.axis == -2]
    height = heights[0] if heights else max(1, _TASK_BYTES // (columns * x.itemsize))
    unit = math.lcm(kernel.LANES, *[encoding.format.block for encoding, _ in jobs if encoding.axis == -1])
    strip = min(max(_TASK_BYTES // (min(height, rows or 1) * x.itemsize), 1024), columns)
    strip = min(-(-strip // unit) * unit, columns)
    bands, strips = _bands(rows, height, ends), -(-columns // strip)
    tiling = (bands.buffer_info()[0], len(bands) // 2, strip, strips)
    steps = []
    for encoding, q in jobs:
        buffers = (x.data_ptr(), q.data.data_ptr(), q.scales.data_ptr())
        sizes = (rows, columns, q.data.shape[-1], q.scales.shape[-2], q.scales.shape[-1])
        steps.append((_kernel(encoding, x.dtype), kernel.Arguments(*buffers, *sizes, *tiling)))
    launch(steps, math.prod(x.shape[:-2]) * (len(bands) // 2) * strips, x.numel())


def quantize(x: torch.Tensor, groups: Groups | None, encodings: Sequence[Encoding]) -> list[QuantizedTensor]:
    x = materialized(x)
    ends = None if groups is None else groups.ends.tolist()
    results = [_allocate(x, groups, ends[-1] if ends else x.shape[-2], encoding) for encoding in encodings]
    if x.shape[-1] == 0:
        return results
    heights = [encoding.format.block for encoding in encodings if encoding.axis == -2]
    passes: dict[int, list[tuple[Encoding, QuantizedTensor]]] = {}
    for encoding, q in zip(encodings, results, strict=True):
        height = encoding.format.block if encoding.axis == -2 else min(heights, default=0)
        passes.setdefault(height, []).append((encoding, q))
    for jobs in passes.values():
        _one_pass(x, ends, jobs)
    return results
