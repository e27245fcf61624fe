"""What the kernels that read a float tensor share. A task is a band of rows by a strip of columns."""

import math
from typing import Any, NamedTuple

import torch

from mxarray.core.row_indices import Span
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I64, Type, Value, width_of
from mxarray.primitives.backends.cpu.kernels import floats

LANES = 32
PIECE = 4096
"""The most columns that a kernel keeps something for on its stack."""


class Spans(NamedTuple):
    """How many rows and columns share a scale."""

    rows: Span
    columns: Span

    @property
    def lanes(self) -> int:
        """The widest vector that has one scale, or one for each lane."""
        return LANES if self.columns in (1, None) else math.gcd(self.columns or 0, LANES)


MATRIX = Spans(None, None)


class Tiling(NamedTuple):
    rows: Any
    columns: Any
    bands: Any
    """int64 pairs of a first row and an end row. Where rows share scales, band `i` has scale row `i`."""
    band_count: Any
    strip: Any
    """Columns a task: a multiple of `LANES`, and of the columns that share a scale."""
    strip_count: Any


class Tile:
    """The start of a kernel whose arguments begin with a `Tiling` and the address of the input."""

    def __init__(self, dtype: torch.dtype, lanes: int) -> None:
        self.k = k = Kernel()
        self.tiling = t = k.arguments(Tiling)
        self.x, self.dtype, self.lanes, self.bits = k.argument(), dtype, lanes, floats.bits_type(dtype)
        self.band, self.strip = k.task % t.band_count, k.task // t.band_count % t.strip_count
        self.matrix = k.task // t.band_count // t.strip_count
        self.top, self.bottom = (k.load(t.bands + self.band * 16 + offset, I64) for offset in (0, 8))
        self.left = self.strip * t.strip
        self.right = (self.left + t.strip).min(t.columns)

    def row(self, base: Value, row: Value, row_bytes: Value) -> Value:
        result: Value = base + (self.matrix * self.tiling.rows + row) * row_bytes
        return result

    def source(self, row: Value) -> Value:
        return self.row(self.x, row, self.tiling.columns * self.dtype.itemsize)

    def load(self, source: Value, column: Value, count: Value | None) -> Value:
        return floats.load_bits(self.k, source, column, self.dtype, self.lanes, count)

    def prefetch(self, source: Value, column: Value) -> None:
        for offset in range(0, self.lanes * self.dtype.itemsize, 64):
            self.k.prefetch(source + column * self.dtype.itemsize + offset)


class Partials(NamedTuple):
    """What tasks find under each scale: a row for each row or band, and a column for each scale or strip."""

    address: Any
    rows: Any
    columns: Any


class ScaleGrid(NamedTuple):
    rows: Any
    columns: Any
    row_index: Any
    """The int64 scale row of each row, or 0 where blocks do not restart at groups."""


class ScaleReader:
    """Reads arrays that have the shape of the plain scales. Takes a `ScaleGrid` from the arguments."""

    def __init__(self, k: Kernel, spans: Spans, lanes: int = LANES) -> None:
        self._k, self._spans, self._lanes, self.grid = k, spans, lanes, k.arguments(ScaleGrid)

    def row(self, row: Value) -> Value:
        """The row of a matrix's scales that covers this row of its values."""
        k, span = self._k, self._spans.rows
        scale_row = k.variable(row * 0 if span is None else row // span)
        with k.when(self.grid.row_index.differs(0)):
            scale_row.value = k.load(self.grid.row_index + row * 8, I64)
        return scale_row.value

    def start(self, matrix: Value, row: Value) -> Value:
        """The position of a row's first scale."""
        result: Value = (matrix * self.grid.rows + self.row(row)) * self.grid.columns
        return result

    def load(self, base: Value, scalar: Type, start: Value, column: Value, count: Value | None) -> Value:
        size, span = width_of(scalar) // 8, self._spans.columns
        if span == 1:
            return self._k.load(
                base + (start + column) * size, scalar, self._lanes, None if count is None else count * size
            )
        return self._k.load(base + (start if span is None else start + column // span) * size, scalar)

    def gather(self, base: Value, start: Value, column: Value, count: Value | None) -> Value:
        """`load` of float32, for a vector that may reach across several scales."""
        k = self._k
        if self._spans.columns in (1, None):
            return self.load(base, F32, start, column, count)
        lanes = k.buffer(self._lanes * 4)
        for lane in range(self._lanes):
            place = column + (lane if count is None else (count - 1).min(lane))
            k.store(lanes + lane * 4, self.load(base, F32, start, place, None))
        return k.load(lanes, F32, self._lanes)
