"""The quantizing kernel.

A task is a band of rows by a strip of columns, small enough to stay in cache. On each piece of it the
kernel finds the block maxima, turns them into scales a vector at a time, and encodes.
"""

import math
from typing import Any, NamedTuple

import torch

from mxarray.core.encoding import Encoding
from mxarray.core.formats import NAN_SCALE
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I64, Value
from mxarray.primitives.backends.cpu.kernels import codes, e8m0, floats

LANES = 32
_PIECE = 4096


class Arguments(NamedTuple):
    x: Any
    data: Any
    scales: Any
    rows: Any
    columns: Any
    row_bytes: Any
    scale_rows: Any
    scale_columns: Any
    bands: Any
    """int64 pairs of a first row and an end row. Along axis -2, band `i` is the block of scale row `i`."""
    band_count: Any
    strip: Any
    """Columns a task: a multiple of `LANES`, and along axis -1 of the block."""
    strip_count: Any


def lanes_for(block: int, axis: int) -> int:
    """The widest vector that stays under one scale of each row."""
    return math.gcd(block, LANES) if axis == -1 else LANES


class _Quantize:
    def __init__(self, encoding: Encoding, dtype: torch.dtype) -> None:
        self.k = k = Kernel()
        self.a = a = k.arguments(Arguments)
        self.encoding, self.dtype, self.element = encoding, dtype, encoding.format.grid
        self.block, self.bits = encoding.format.block, floats.bits_type(dtype)
        self.lanes = lanes_for(self.block, encoding.axis)
        self.band, self.matrix = k.task % a.band_count, k.task // a.band_count // a.strip_count
        self.top, self.bottom = (k.load(a.bands + self.band * 16 + offset, I64) for offset in (0, 8))
        self.left = k.task // a.band_count % a.strip_count * a.strip
        self.right = (self.left + a.strip).min(a.columns)
        # For each scale of the piece: the maximum, then the multiplier and a mask that clears NaN blocks.
        self.maxima, self.inverses, self.masks = (k.buffer((_PIECE + LANES) * 4) for _ in range(3))

    def source(self, row: Value) -> Value:
        return (self.matrix * self.a.rows + row) * self.a.columns * self.dtype.itemsize + self.a.x  # type: ignore[no-any-return]

    def target(self, row: Value) -> Value:
        return (self.matrix * self.a.rows + row) * self.a.row_bytes + self.a.data  # type: ignore[no-any-return]

    def sizes(self, source: Value, column: Value, count: Value | None) -> Value:
        bits = floats.load_bits(self.k, source, column, self.dtype, self.lanes, count)
        return floats.magnitude(bits, self.dtype)

    def scale(self, scale_row: Value, first: Value, total: Value) -> None:
        """Turn the first `total` maxima into scales."""
        k, a, size = self.k, self.a, self.dtype.itemsize
        scales = a.scales + (self.matrix * a.scale_rows + scale_row) * a.scale_columns + first

        def body(i: Value, count: Value | None) -> None:
            amax = floats.widen(k.load(self.maxima + i * size, self.bits, LANES), self.dtype)
            byte = e8m0.choose(amax, self.element, self.encoding.scale_rule)
            k.store(scales + i, byte.to(I8), count)
            k.store(self.inverses + i * 4, e8m0.inverse(byte))
            k.store(self.masks + i * size, byte.differs(NAN_SCALE).to(self.bits, signed=True))

        k.vectors(0, total, LANES, body)

    def factors(self, index: Value, lanes: int | None) -> tuple[Value, Value]:
        inverse = self.k.load(self.inverses + index * 4, F32, lanes)
        return inverse, self.k.load(self.masks + index * self.dtype.itemsize, self.bits, lanes)

    def encode(
        self, source: Value, target: Value, column: Value, count: Value | None, inverse: Value, mask: Value
    ) -> None:
        bits = floats.load_bits(self.k, source, column, self.dtype, self.lanes, count) & mask
        size = floats.magnitude(bits, self.dtype)
        scaled = floats.widen(size, self.dtype) * inverse
        result = codes.encode(self.k, scaled, bits < 0, size.differs(0), self.element, self.encoding.rounding)
        codes.store_codes(self.k, target, column, result, self.element.storage_bits, count)

    def prefetch(self, address: Value) -> None:
        for offset in range(0, self.lanes * self.dtype.itemsize, 64):
            self.k.prefetch(address + offset)

    def along_rows(self) -> None:
        k, block, size = self.k, self.block, self.dtype.itemsize
        piece = max(_PIECE // block, 1) * block
        with k.loop(self.top, self.bottom) as row, k.loop(self.left, self.right, piece) as start:
            source, target, stop = self.source(row), self.target(row), (start + piece).min(self.right)
            whole = (stop - start) // block

            def blocks(emit: Any) -> None:
                """Call `emit(index, each_vector)` for whole blocks, of constant length, then the rest."""
                with k.loop(0, whole) as index:
                    first = start + index * block

                    def whole_block(body: Any) -> None:
                        if block == self.lanes:
                            body(first, None)
                            return
                        with k.loop(first, first + block, self.lanes) as column:
                            body(column, None)

                    emit(index, whole_block)
                with k.when(start + whole * block < stop):
                    emit(whole, lambda body: k.vectors(start + whole * block, stop, self.lanes, body))

            def measure(index: Value, each_vector: Any) -> None:
                largest = k.variable(k.constant(self.bits, 0, self.lanes))

                def body(column: Value, count: Value | None) -> None:
                    largest.value = largest.value.max(self.sizes(source, column, count))

                each_vector(body)
                k.store(self.maxima + index * size, largest.value.largest())

            def write(index: Value, each_vector: Any) -> None:
                factors = self.factors(index, None)

                def body(column: Value, count: Value | None) -> None:
                    self.prefetch(source + (self.a.columns + column) * size)
                    self.encode(source, target, column, count, *factors)

                each_vector(body)

            blocks(measure)
            self.scale(row, start // block, (stop - start + block - 1) // block)
            blocks(write)

    def along_columns(self) -> None:
        k, size = self.k, self.dtype.itemsize
        with k.loop(self.left, self.right, _PIECE) as start:
            stop = (start + _PIECE).min(self.right)
            k.clear(self.maxima, (stop - start + LANES) * size)
            with k.loop(self.top, self.bottom) as row:
                source = self.source(row)

                def measure(column: Value, count: Value | None) -> None:
                    slot = self.maxima + (column - start) * size
                    k.store(slot, k.load(slot, self.bits, LANES).max(self.sizes(source, column, count)))

                k.vectors(start, stop, LANES, measure)
            self.scale(self.band, start, stop - start)
            with k.loop(self.top, self.bottom) as row:
                source, target = self.source(row), self.target(row)

                next_band = source + (self.bottom - self.top) * self.a.columns * size

                def write(column: Value, count: Value | None) -> None:
                    self.prefetch(next_band + column * size)
                    self.encode(source, target, column, count, *self.factors(column - start, LANES))

                k.vectors(start, stop, LANES, write)


def source(encoding: Encoding, dtype: torch.dtype) -> str:
    kernel = _Quantize(encoding, dtype)
    if encoding.axis == -1:
        kernel.along_rows()
    else:
        kernel.along_columns()
    return kernel.k.finish()
