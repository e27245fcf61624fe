"""The kernel that marks the values beyond the range of their scale, for elements with a symmetric range."""

from typing import Any, NamedTuple

import torch

from mxarray.formats import Format
from mxarray.formats.scaling import LARGEST
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, Value
from mxarray.primitives.backends.cpu.kernels import floats, scales
from mxarray.primitives.backends.cpu.kernels.tiles import ScaleReader, Spans, Tile


class Arguments(NamedTuple):
    """They follow the `ScaleGrid`s of the scales and of the global scales."""

    out: Any
    scales: Any
    global_scales: Any


def source(format: Format, spans: Spans, outer_spans: Spans | None, slack: float, dtype: torch.dtype) -> str:
    tile = Tile(dtype, spans.lanes)
    k = tile.k
    reader, outer = (ScaleReader(k, each, tile.lanes) for each in (spans, outer_spans or spans))
    a = k.arguments(Arguments)
    with k.loop(tile.top, tile.bottom) as row:
        values, out = tile.source(row), tile.row(a.out, row, tile.tiling.columns)
        start, outer_start = (each.start(tile.matrix, row) for each in (reader, outer))

        def body(column: Value, count: Value | None) -> None:
            tile.prefetch(values, column + tile.tiling.columns)
            stored = reader.load(a.scales, scales.stored_type(format), start, column, count)
            scale = scales.value(k, stored, format)
            if outer_spans is not None:
                scale *= outer.load(a.global_scales, F32, outer_start, column, count)
                scale = scale.min(LARGEST).max(-LARGEST)
            limit = (scale * format.grid.max).min(LARGEST).max(-LARGEST) * slack
            sizes = floats.widen(floats.magnitude(tile.load(values, column, count), dtype), dtype)
            k.store(out + column, (sizes > limit).to(I8), count)

        k.vectors(tile.left, tile.right, tile.lanes, body)
    return k.finish()
