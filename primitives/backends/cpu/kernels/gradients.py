"""The backward kernel of a quantization. It masks the cotangent and sums the gradients of the parts."""

from typing import Any, NamedTuple

import torch

from mxarray.formats import Format
from mxarray.formats.element import unclipped_range
from mxarray.formats.scaling import LARGEST, TINY
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I32, Value
from mxarray.primitives.backends.cpu.kernels import codes, floats, scales
from mxarray.primitives.backends.cpu.kernels.tiles import LANES, PIECE, Partials, ScaleReader, Spans, Tile


class Arguments(NamedTuple):
    """They follow the `ScaleGrid`s of the scales and global scales. Each sum's `Partials` come next."""

    cotangent: Any
    masked: Any
    data: Any
    row_bytes: Any
    scales: Any
    zero_points: Any
    global_scales: Any


class _Sum:
    """The terms of a piece: in a register if they share a scale, and else by column on the stack."""

    def __init__(self, tile: Tile, spans: Spans) -> None:
        self._tile, self.spans, k = tile, spans, tile.k
        self._out, self._zero = k.arguments(Partials), k.constant(F32, 0, tile.lanes)
        self._total, self._columns = k.variable(self._zero), k.buffer((PIECE + LANES) * 4)

    def clear(self, width: Value) -> None:
        if (span := self.spans.columns) is None:
            self._total.value = self._zero
        else:
            self._tile.k.clear(self._columns, ((width + span - 1) // span * span + LANES) * 4)

    def add(self, place: Value, terms: Value) -> None:
        k, slot = self._tile.k, self._columns + place * 4
        if self.spans.columns is None:
            self._total.value += terms
        else:
            k.store(slot, k.load(slot, F32, terms.lanes) + terms)

    def write(self, row: Value, start: Value, width: Value) -> None:
        tile, k, span = self._tile, self._tile.k, self.spans.columns
        out = self._out.address + (tile.matrix * self._out.rows + row) * self._out.columns * 4
        if span is None:
            k.store(out + tile.strip * 4, k.load(out + tile.strip * 4, F32) + self._total.value.sum())
            return

        def copy(i: Value, count: Value | None) -> None:
            sums = k.load(self._columns + i * 4, F32, LANES)
            k.store(out + (start + i) * 4, sums, None if count is None else count * 4)

        if span == 1:
            k.vectors(0, width, LANES, copy)
            return
        lanes = self.spans.lanes
        with k.loop(0, width, span) as first:
            total = k.variable(k.load(self._columns + first * 4, F32, lanes))
            with k.loop(lanes, span, lanes) as i:
                total.value += k.load(self._columns + (first + i) * 4, F32, lanes)
            k.store(out + (start + first) // span * 4, total.value.sum())


class _Gradients(Tile):
    def __init__(
        self,
        format: Format,
        spans: Spans,
        outer_spans: Spans | None,
        has_zero_point: bool,
        wanted: tuple[str, ...],
        dtype: torch.dtype,
    ) -> None:
        super().__init__(dtype, spans.lanes)
        self.format, self.has_zero_point, self.masks = format, has_zero_point, "x" in wanted
        self.reader = ScaleReader(self.k, spans, self.lanes)
        self.outer = ScaleReader(self.k, outer_spans or spans, self.lanes)
        self.a, self.has_outer = self.k.arguments(Arguments), outer_spans is not None
        covers = {"scale": spans, "zero_point": spans, "global_scale": outer_spans or spans}
        self.sums = {name: _Sum(self, covers[name]) for name in wanted if name != "x"}

    def one_row(self, row: Value, left: Value, right: Value) -> None:
        k, a, element, dtype = self.k, self.a, self.format.grid, self.dtype
        row_bytes, (low, high) = self.tiling.columns * dtype.itemsize, unclipped_range(element)
        source, cotangent, masked = (
            self.row(base, row, row_bytes) for base in (self.x, a.cotangent, a.masked)
        )
        data, start = self.row(a.data, row, a.row_bytes), self.reader.start(self.matrix, row)
        outer_start = self.outer.start(self.matrix, row) if self.has_outer else start

        def body(column: Value, count: Value | None) -> None:
            for ahead in (source, cotangent):
                self.prefetch(ahead, column + self.tiling.columns)
            stored = self.reader.load(a.scales, scales.stored_type(self.format), start, column, count)
            unit = scale = scales.value(k, stored, self.format)
            if self.has_outer:
                outer = self.outer.load(a.global_scales, F32, outer_start, column, count)
                unit = (scale * outer).min(LARGEST)
            scaled = floats.widen(self.load(source, column, count), dtype) / unit.equals(0).where(TINY, unit)
            if self.has_zero_point:
                zero_point = self.reader.load(a.zero_points, I8, start, column, count).to(F32)
                scaled += zero_point
            clipped, bits = (scaled < low) | (scaled > high), self.load(cotangent, column, count)
            if self.masks:
                size = None if count is None else count * dtype.itemsize
                k.store(masked + column * dtype.itemsize, clipped.where(0, bits), size)
            if not self.sums:
                return
            found = codes.load_codes(k, data, column, element.storage_bits, self.lanes, count)
            ends, weights = scaled.min(element.max).max(element.min), floats.widen(bits, dtype)
            ends = ends - zero_point if self.has_zero_point else ends
            sloped = weights * clipped.where(ends, codes.decode(k, found, element) - scaled)
            for name, total in self.sums.items():
                if name == "zero_point":
                    terms = clipped.where(0 - weights, 0) * unit
                elif name == "global_scale":
                    terms = sloped * scale
                else:
                    terms = sloped * outer if self.has_outer else sloped
                total.add(
                    column - left,
                    terms if count is None else (k.iota(self.lanes) < count.to(I32)).where(terms, 0),
                )

        k.vectors(left, right, self.lanes, body)

    def pieces(self, piece: int) -> None:
        by_row = [total for total in self.sums.values() if total.spans.rows == 1]
        by_band = [total for total in self.sums.values() if total.spans.rows != 1]
        with self.k.loop(self.left, self.right, piece) as left:
            width = (self.right - left).min(piece)
            for total in by_band:
                total.clear(width)
            with self.k.loop(self.top, self.bottom) as row:
                for total in by_row:
                    total.clear(width)
                self.one_row(row, left, left + width)
                for total in by_row:
                    total.write(row, left, width)
            for total in by_band:
                total.write(self.band, left, width)


def source(
    format: Format,
    spans: Spans,
    outer_spans: Spans | None,
    has_zero_point: bool,
    wanted: tuple[str, ...],
    dtype: torch.dtype,
) -> str:
    kernel, span = _Gradients(format, spans, outer_spans, has_zero_point, wanted, dtype), spans.columns or 1
    kernel.pieces(PIECE // span * span)
    return kernel.k.finish()
