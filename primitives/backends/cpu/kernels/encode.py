"""The kernels that work under scales that are already known: one encodes, one sums each block's errors."""

from typing import Any, NamedTuple

import torch

from mxarray.formats import HiFloat8
from mxarray.formats.request import Encoding
from mxarray.formats.two_level import full_range
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, Value
from mxarray.primitives.backends.cpu.kernels import codes, floats
from mxarray.primitives.backends.cpu.kernels.rounding import Rounding
from mxarray.primitives.backends.cpu.kernels.tiles import LANES, PIECE, ScaleReader, Spans, Tile


class Arguments(NamedTuple):
    data: Any
    row_bytes: Any
    zero_points: Any


class ErrorArguments(NamedTuple):
    """float32, in the shape of the scales."""

    out: Any
    scales: Any
    global_maxima: Any


class _Encoder(Tile):
    """Its arguments go on with `Seeds`, a `ScaleGrid` and the address of the factors."""

    def __init__(self, encoding: Encoding, spans: Spans, dtype: torch.dtype, lanes: int) -> None:
        super().__init__(dtype, lanes)
        self.encoding, self.element = encoding, encoding.format.grid
        self.rounding = Rounding(self, encoding)
        self.reader, self.factors = ScaleReader(self.k, spans, lanes), self.k.argument()

    def codes(
        self, bits: Value, row: Value, start: Value, column: Value, count: Value | None, zero_points: Any
    ) -> Value:
        k, dtype, encoding = self.k, self.dtype, self.encoding
        factor = self.reader.load(self.factors, F32, start, column, count)
        usable = factor > 0 if encoding.format.scaling._scale_type.divides else factor >= 0
        if encoding.symmetric:
            factor = self.rounding.arranged(usable.where(factor, 1))
            return self.rounding.codes(usable.where(bits, 0), row, column, factor)
        zero_point = self.reader.load(zero_points, I8, start, column, count).to(F32)
        values = usable.where(floats.widen(bits, dtype) / factor + zero_point, 0)
        draws = self.rounding.noise.at(row, column)
        return codes.encode(
            k, values.abs(), values < 0, values.differs(0), self.element, encoding.rounding, draws
        )


def _lanes(encoding: Encoding, spans: Spans) -> int:
    """HiFloat8 is rounded in byte lanes, and 64 of those fill one register or keep several busy."""
    in_bytes = type(encoding.format.grid) is HiFloat8 and encoding.rounding in ("nearest", "away")
    fits = spans.columns is None or spans.columns == 1 or spans.columns % 64 == 0
    return 64 if in_bytes and fits else spans.lanes


def source(encoding: Encoding, spans: Spans, dtype: torch.dtype) -> str:
    tile = _Encoder(encoding, spans, dtype, _lanes(encoding, spans))
    k = tile.k
    a = k.arguments(Arguments)
    with k.loop(tile.top, tile.bottom) as row:
        source, target = tile.source(row), tile.row(a.data, row, a.row_bytes)
        start = tile.reader.start(tile.matrix, row)

        def body(column: Value, count: Value | None) -> None:
            tile.prefetch(source, column + tile.tiling.columns)
            result = tile.codes(tile.load(source, column, count), row, start, column, count, a.zero_points)
            codes.store_codes(k, target, column, result, tile.element.storage_bits, count)

        k.vectors(tile.left, tile.right, tile.lanes, body)
    return k.finish()


def errors_source(encoding: Encoding, spans: Spans, dtype: torch.dtype) -> str:
    """Sums run down the rows of a block, then along its columns, one element at a time."""
    tile, span = _Encoder(encoding, spans, dtype, spans.lanes), spans.columns or 1
    k, reader, piece = tile.k, tile.reader, PIECE // span * span
    a, sums = k.arguments(ErrorArguments), k.buffer((PIECE + LANES) * 4)
    with k.loop(tile.top, tile.bottom, spans.rows or 1) as top, k.loop(tile.left, tile.right, piece) as left:
        right, start = (left + piece).min(tile.right), reader.start(tile.matrix, top)
        runs = (right - left + span - 1) // span
        k.clear(sums, (runs * span + LANES) * 4)
        with k.loop(top, (top + (spans.rows or 1)).min(tile.bottom)) as row:
            source = tile.source(row)

            def body(column: Value, count: Value | None) -> None:
                bits = tile.load(source, column, count)
                rounded = codes.decode(
                    k, tile.codes(bits, row, start, column, count, 0).to(I16), tile.element
                )
                scale, amax = (reader.load(base, F32, start, column, count) for base in a[1:])
                error = floats.widen(bits, dtype) - rounded * scale * amax / full_range(encoding)
                error = error.abs() if encoding.scale_rule.endswith("abs") else error * error
                if count is not None:  # a table need not hold zero
                    error = (k.iota(tile.lanes) < count.to(I32)).where(error, 0)
                slot = sums + (column - left) * 4
                k.store(slot, k.load(slot, F32, tile.lanes) + error)

            k.vectors(left, right, tile.lanes, body)
        with k.loop(0, runs) as run:
            terms = [k.load(sums + (run * span + i) * 4, F32) for i in range(span)]
            k.store(a.out + (start + left // span + run) * 4, sum(terms[1:], terms[0]))
    return k.finish()
