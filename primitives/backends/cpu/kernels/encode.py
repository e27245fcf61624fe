"""The kernel that encodes under scales that are already known."""

from typing import Any, NamedTuple

import torch

from mxarray.core.encoding import Encoding
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I32, Value
from mxarray.primitives.backends.cpu.kernels import codes, floats
from mxarray.primitives.backends.cpu.kernels.tiles import ScaleReader, Spans, Tile


class Arguments(NamedTuple):
    data: Any
    row_bytes: Any
    divisors: Any
    zero_points: Any


def source(encoding: Encoding, spans: Spans, dtype: torch.dtype) -> str:
    tile, element = Tile(dtype, spans.lanes), encoding.format.grid
    k = tile.k
    reader, a = ScaleReader(k, spans), k.arguments(Arguments)
    with k.loop(tile.top, tile.bottom) as row:
        source, target, start = (
            tile.source(row),
            tile.row(a.data, row, a.row_bytes),
            reader.start(tile.matrix, row),
        )

        def body(column: Value, count: Value | None) -> None:
            tile.prefetch(source, column + tile.tiling.columns)
            bits, divisor = (
                tile.load(source, column, count),
                reader.load(a.divisors, F32, start, column, count),
            )
            usable = divisor > 0
            if encoding.symmetric:
                bits = usable.where(bits, 0)
                size = floats.magnitude(bits, dtype)
                scaled, negative, nonzero = (
                    floats.widen(size, dtype) / usable.where(divisor, 1),
                    bits < 0,
                    size.differs(0),
                )
            else:
                zero_point = reader.load(a.zero_points, I8, start, column, count).to(F32)
                usable = usable if count is None else usable & (k.iota(tile.lanes) < count.to(I32))
                value = usable.where(floats.widen(bits, dtype) / divisor + zero_point, 0)
                scaled, negative, nonzero = value.abs(), value < 0, value.differs(0)
            result = codes.encode(k, scaled, negative, nonzero, element, encoding.rounding)
            codes.store_codes(k, target, column, result, element.storage_bits, count)

        k.vectors(tile.left, tile.right, tile.lanes, body)
    return k.finish()
