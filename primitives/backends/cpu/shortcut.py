"""Quantizing a small tensor, for which planning would take ten times as long as the kernels."""

import array
import math
from collections.abc import Callable

import torch

from mxarray.core import packing
from mxarray.core.geometry import Geometry
from mxarray.core.tensor import QuantizedTensor, assemble, refiller
from mxarray.formats.request import Encoding
from mxarray.primitives.backends.cpu import passes
from mxarray.primitives.backends.cpu.jit import compiler, launch
from mxarray.primitives.backends.cpu.kernels import choose, encode, measure
from mxarray.primitives.backends.cpu.kernels import quantize as fused
from mxarray.primitives.backends.cpu.kernels.tiles import Partials
from mxarray.primitives.backends.cpu.memory import address

# Stand-ins for the addresses that change with each call. No other argument is negative.
_X, _DATA, _SCALES, _GLOBAL_SCALES, _FACTORS = range(-5, 0)
_NO_SEEDS, _NO_GRID = (0, 0), (0, 0, 0)


def _jobs(
    like: torch.Tensor, encoding: Encoding, geometry: Geometry, tiles: passes.Tiles, row_bytes: int
) -> list["array.array[int]"]:
    start, (rows, columns), spans = (*tiles.tiling, _X), geometry.scale_shape[-2:], passes.spans_of(geometry)

    def job(tasks: int, kernel: int, *arguments: int) -> "array.array[int]":
        return launch.job([(kernel, arguments)], tasks)

    if fused.takes(encoding) and not encoding.has_outer:
        output = fused.Arguments(0, 0, _DATA, row_bytes, _SCALES, rows, columns, 0)
        kernel = compiler.kernel(fused.source, encoding, like.dtype)
        return [job(tiles.count, kernel, *start, *_NO_SEEDS, *_NO_GRID, *output)]
    measuring = compiler.kernel(measure.source, spans, "size", like.dtype)
    choice = choose.Arguments(_FACTORS, _SCALES, _GLOBAL_SCALES, rows * columns)
    encoder = compiler.kernel(encode.source, encoding, spans, like.dtype)
    grid, codes = passes.Grid(geometry).arguments, encode.Arguments(_DATA, row_bytes, 0)
    return [
        job(tiles.count, measuring, *start, *Partials(_FACTORS, rows, columns)),
        job(math.prod(like.shape[:-2]), compiler.kernel(choose.source, encoding), *choice),
        job(tiles.count, encoder, *start, *_NO_SEEDS, *grid, _FACTORS, *codes),
    ]


def plan(like: torch.Tensor, encoding: Encoding) -> Callable[[torch.Tensor], QuantizedTensor] | None:
    format, axis = encoding.format, encoding.axis
    if not choose.takes(encoding) or encoding.prescale != 1 or like.ndim < 2 or axis < -2 or not like.numel():
        return None
    geometry, (height, width) = Geometry(like.shape, format, axis, None), like.shape[-2:]
    data_shape = (*like.shape[:-1], packing.packed_length(width, format.element.storage_bits))
    scale_shape, span = geometry.scale_shape, geometry.spans.get(-2, 1)
    # No scale spans two tasks, so their maxima need no joining. `run` keeps the table of bands alive.
    tiles = passes.Tiles(like, None, span if -2 in geometry.spans and span else height, width)
    template, starts = array.array("q"), []
    for job in _jobs(like, encoding, geometry, tiles, data_shape[-1]):
        starts.append(8 * len(template))
        template += job
    holes, factors = [(place, word) for place, word in enumerate(template) if word < 0], 8 * len(template)
    template.frombytes(bytes(8 * -(-math.prod(scale_shape) // 2)))

    no_data, no_scales = (torch.empty(0, dtype=t, device="cpu") for t in (torch.uint8, format.scale_dtype))
    like_outer = no_data.new_empty(geometry.global_shape, dtype=torch.float32) if encoding.has_outer else None
    build, worker = refiller(assemble(no_data, no_scales, format, axis, like, None)), launch.worker()

    def run(x: torch.Tensor, _tiles: object = tiles) -> QuantizedTensor:
        data, scales, words = no_data.new_empty(*data_shape), no_scales.new_empty(*scale_shape), template[:]
        outer, base = None if like_outer is None else torch.empty_like(like_outer), words.buffer_info()[0]
        addresses = x.data_ptr(), data.data_ptr(), scales.data_ptr(), address(outer), base + factors
        for place, stand_in in holes:
            words[place] = addresses[stand_in]
        for start in starts:
            worker(base + start)
        return build(data, scales, outer)

    return run
