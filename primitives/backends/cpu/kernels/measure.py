"""The kernel that finds maxima. Where a scale covers several tasks, each gives its own, for torch to join."""

import torch

from mxarray.primitives.backends.cpu.jit.vector import Value
from mxarray.primitives.backends.cpu.kernels import floats
from mxarray.primitives.backends.cpu.kernels.tiles import LANES, PIECE, Partials, Spans, Tile


class _Measure(Tile):
    def __init__(self, spans: Spans, part: str, dtype: torch.dtype) -> None:
        super().__init__(dtype, LANES)
        self.a, self.span, self.part = self.k.arguments(Partials), spans.columns, part
        self.rows_at_once = 1 if spans.rows == 1 or spans.columns is None else 4
        if spans.rows == 1:
            with self.k.loop(self.top, self.bottom) as row:
                self.fill(row, row, row + 1)
        else:
            self.fill(self.band, self.top, self.bottom)

    def raised(self, largest: Value, source: Value, column: Value, count: Value | None) -> Value:
        """As signed integers, the bits of positive floats sort by size, and negative ones are below zero."""
        bits = self.load(source, column, count)
        self.prefetch(source, column + self.tiling.columns * self.rows_at_once)
        if self.part == "negative":
            bits ^= -(1 << 8 * self.dtype.itemsize - 1)
        if self.part in ("size", "finite"):
            bits = floats.magnitude(bits, self.dtype)
        if self.part == "finite":
            bits = (bits < floats.infinity_bits(self.dtype)).where(bits, 0)
        return largest.max(bits)

    def fill(self, out_row: Value, top: Value, bottom: Value) -> None:
        out = self.a.address + (self.matrix * self.a.rows + out_row) * self.a.columns * 4
        if self.span is None:
            self.whole_strip(out + self.strip * 4, top, bottom)
            return
        piece = PIECE // self.span * self.span
        with self.k.loop(self.left, self.right, piece) as start:
            self.piece(
                out + start // self.span * 4, top, bottom, start, (start + piece).min(self.right), self.span
            )

    def whole_strip(self, out: Value, top: Value, bottom: Value) -> None:
        k = self.k
        largest = k.variable(k.constant(self.bits, 0, LANES))
        with k.loop(top, bottom) as row:
            source = self.source(row)

            def body(column: Value, count: Value | None) -> None:
                largest.value = self.raised(largest.value, source, column, count)

            k.vectors(self.left, self.right, LANES, body)
        k.store(out, floats.widen(largest.value.largest(), self.dtype))

    def piece(self, out: Value, top: Value, bottom: Value, start: Value, stop: Value, span: int) -> None:
        """First the maximum of each column, then of each run of columns."""
        k, size, lanes = self.k, self.dtype.itemsize, Spans(1, span).lanes
        maxima, runs = k.buffer((PIECE + LANES) * size), (stop - start + span - 1) // span
        k.clear(maxima, (runs * span + LANES) * size)
        with k.loop(top, bottom, self.rows_at_once) as row:
            sources = [self.source((row + i).min(bottom - 1)) for i in range(self.rows_at_once)]

            def body(column: Value, count: Value | None) -> None:
                slot = maxima + (column - start) * size
                largest = k.load(slot, self.bits, LANES)
                for source in sources:
                    largest = self.raised(largest, source, column, count)
                k.store(slot, largest)

            k.vectors(start, stop, LANES, body)

        def copy(i: Value, count: Value | None) -> None:
            values = floats.widen(k.load(maxima + i * size, self.bits, LANES), self.dtype)
            k.store(out + i * 4, values, None if count is None else count * 4)

        if span == 1:
            k.vectors(0, runs, LANES, copy)
            return
        with k.loop(0, runs) as run:
            largest = k.variable(k.constant(self.bits, 0, lanes))
            with k.loop(run * span, run * span + span, lanes) as i:
                largest.value = largest.value.max(k.load(maxima + i * size, self.bits, lanes))
            k.store(out + run * 4, floats.widen(largest.value.largest(), self.dtype))


def source(spans: Spans, part: str, dtype: torch.dtype) -> str:
    return _Measure(spans, part, dtype).k.finish()
