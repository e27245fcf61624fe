"""The fused kernel for blocks along one axis.

On each piece of its tile it finds the block maxima, turns them into scales a vector at a time, and encodes.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from mxarray.formats.request import GIVEN, Encoding
from mxarray.primitives.backends.cpu.jit.vector import F32, I1, I16, I32, Type, Value, width_of
from mxarray.primitives.backends.cpu.kernels import codes, floats, lanes16, scales
from mxarray.primitives.backends.cpu.kernels.rounding import Rounding
from mxarray.primitives.backends.cpu.kernels.tiles import LANES, PIECE, ScaleReader, Spans, Tile


class Arguments(NamedTuple):
    """They follow `Seeds` and the `ScaleGrid` of the global scales."""

    encode_scales: Any
    decode_scales: Any
    data: Any
    row_bytes: Any
    scales: Any
    scale_rows: Any
    scale_columns: Any
    given_scales: Any


def takes(encoding: Encoding) -> bool:
    format = encoding.format
    by_maximum = encoding.measures_nothing or (encoding.scale_rule != GIVEN and not encoding.compares_errors)
    keeps_zero = not format.is_mx or encoding.target >= 0.5  # or a block of zeros has a scale byte above 0
    return by_maximum and keeps_zero and encoding.symmetric and format.run > 0


def _outer_spans(encoding: Encoding) -> Spans:
    """How many rows, and how many columns of block scales, share a global scale."""
    across, along = encoding.format.outer_extent
    if encoding.axis == -2:
        return Spans(along, across)
    return Spans(across, along and along // encoding.format.run)


class _Quantize(Tile):
    def __init__(self, encoding: Encoding, dtype: torch.dtype) -> None:
        self.encoding, self.element, self.block = encoding, encoding.format.grid, encoding.format.run
        # Along a row, a vector holds a part of one block, or else whole blocks.
        is_whole = encoding.axis == -2 or LANES % self.block == 0
        super().__init__(dtype, LANES if is_whole else Spans(1, self.block).lanes)
        self.rounding, self.outer = Rounding(self, encoding), ScaleReader(self.k, _outer_spans(encoding))
        self.a = self.k.arguments(Arguments)
        # For each scale of the piece: the maximum, then the multiplier and a mask that clears NaN blocks.
        self.maxima, self.inverses, self.masks = (self.k.buffer((PIECE + LANES) * 4) for _ in range(3))
        divides_first = encoding.has_outer and not encoding.format.is_two_level
        self.divisors = self.k.buffer((PIECE + LANES) * 4) if divides_first else None
        self.narrow = lanes16.element_of(encoding.format) if lanes16.encodes(encoding, dtype) else None
        self.offsets, self.ordinary = (
            self.k.buffer((PIECE + LANES) * 2),
            self.k.variable(self.k.constant(I1, 1)),
        )

    def target(self, row: Value) -> Value:
        return self.row(self.a.data, row, self.a.row_bytes)

    def sizes(self, source: Value, column: Value, count: Value | None) -> Value:
        return floats.magnitude(self.load(source, column, count), self.dtype)

    def scale(self, row: Value, scale_row: Value, first: Value, total: Value) -> None:
        """Turn the first `total` maxima into scales."""
        k, a, size = self.k, self.a, self.dtype.itemsize
        width, outer_start = self.encoding.format.scale_dtype.itemsize, self.outer.start(self.matrix, row)
        position = (self.matrix * a.scale_rows + scale_row) * a.scale_columns + first
        target = a.scales + position * width

        def by_lane(factors: Value) -> Value:
            return self.rounding.arranged(factors) if self.encoding.axis == -2 else factors

        def body(i: Value, count: Value | None) -> None:
            largest = k.load(self.maxima + i * size, self.bits, LANES)
            bases = a[:2] if self.encoding.has_outer else ()
            outer = [self.outer.gather(base, outer_start, first + i, count) for base in bases]
            given = None
            if self.encoding.scale_rule == GIVEN:  # a scale row that no group uses gets zero
                given = k.load(
                    a.given_scales + (position + i) * 4, F32, LANES, None if count is None else count * 4
                )
                given = (self.top < self.bottom).splat(LANES).where(given, 0)
            choice = scales.choose(k, floats.widen(largest, self.dtype), outer, self.encoding, given)
            k.store(target + i * width, choice.byte, None if count is None else count * width)
            k.store(self.inverses + i * 4, by_lane(choice.multiplier))
            k.store(self.masks + i * size, choice.usable.to(self.bits, signed=True))
            if self.divisors is not None:
                k.store(self.divisors + i * 4, by_lane(outer[0].splat(LANES)))
            if self.narrow:
                offsets, ordinary = lanes16.offsets(choice.byte, largest, self.narrow)
                k.store(self.offsets + i * 2, offsets)
                self.ordinary.value &= (
                    ordinary if count is None else ordinary | (k.iota(LANES) >= count.to(I32))
                ).all()

        self.ordinary.value = k.constant(I1, 1)
        k.vectors(0, total, LANES, body)

    def ways(self) -> Iterator[bool]:
        """Emit the caller's loop once for each way to encode. True stands for the one in 16-bit lanes."""
        if self.narrow is None:
            yield False
            return
        for is_narrow in (True, False):
            with self.k.when(self.ordinary.value.equals(is_narrow)):
                yield is_narrow

    def factors(self, is_narrow: bool, index: Value) -> tuple[Value, ...]:
        """For a vector whose first scale is at `index`."""

        def load(base: Value, scalar: Type) -> Value:
            size = width_of(scalar) // 8
            if self.encoding.axis == -2:
                return self.k.load(base + index * size, scalar, LANES)
            span = min(self.block, self.lanes)
            parts = [
                self.k.load(base + (index + i) * size, scalar).splat(span) for i in range(self.lanes // span)
            ]
            while len(parts) > 1:
                parts = [low.joined(high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
            return self.rounding.arranged(parts[0]) if scalar == F32 else parts[0]

        if is_narrow:
            return (load(self.offsets, I16),)
        divisor = () if self.divisors is None else (load(self.divisors, F32),)
        return load(self.inverses, F32), load(self.masks, self.bits), *divisor

    def encode(
        self, row: Value, source: Value, target: Value, column: Value, count: Value | None, *factors: Value
    ) -> None:
        bits = self.load(source, column, count)
        if self.narrow and len(factors) == 1:
            result = lanes16.encode(bits, factors[0], self.narrow)
        else:
            result = self.rounding.codes(bits & factors[1], row, column, factors[0], *factors[2:])
        codes.store_codes(self.k, target, column, result, self.element.storage_bits, count)

    def along_rows(self) -> None:
        k, size, unit = self.k, self.dtype.itemsize, max(self.block, self.lanes)
        piece, count = max(PIECE // unit, 1) * unit, unit // self.block
        with k.loop(self.top, self.bottom) as row, k.loop(self.left, self.right, piece) as start:
            source, target, stop = self.source(row), self.target(row), (start + piece).min(self.right)
            whole = (stop - start) // unit

            def units(emit: Any) -> None:
                """Call `emit(first scale, each_vector)` for units of constant length, then the rest."""
                with k.loop(0, whole) as index:
                    first = start + index * unit

                    def whole_unit(body: Any) -> None:
                        if unit == self.lanes:
                            body(first, None)
                            return
                        with k.loop(first, first + unit, self.lanes) as column:
                            body(column, None)

                    emit(index * count, whole_unit)
                with k.when(start + whole * unit < stop):
                    emit(whole * count, lambda body: k.vectors(start + whole * unit, stop, self.lanes, body))

            def measure(index: Value, each_vector: Any) -> None:
                largest, span = k.variable(k.constant(self.bits, 0, self.lanes)), self.lanes // count

                def body(column: Value, count: Value | None) -> None:
                    largest.value = largest.value.max(self.sizes(source, column, count))

                each_vector(body)
                for i in range(count):
                    of_block = largest.value.take(range(i * span, (i + 1) * span))
                    k.store(self.maxima + (index + i) * size, of_block.largest())

            def write(is_narrow: bool, index: Value, each_vector: Any) -> None:
                factors = self.factors(is_narrow, index)

                def body(column: Value, count: Value | None) -> None:
                    self.prefetch(source, self.tiling.columns + column)
                    self.encode(row, source, target, column, count, *factors)

                each_vector(body)

            units(measure)
            self.scale(row, row, start // self.block, (stop - start + self.block - 1) // self.block)
            for is_narrow in self.ways():
                units(functools.partial(write, is_narrow))

    def along_columns(self) -> None:
        k, size = self.k, self.dtype.itemsize
        with k.loop(self.left, self.right, PIECE) as start:
            stop = (start + PIECE).min(self.right)
            k.clear(self.maxima, (stop - start + LANES) * size)
            with k.loop(self.top, self.bottom) as row:
                source = self.source(row)

                def measure(column: Value, count: Value | None) -> None:
                    slot = self.maxima + (column - start) * size
                    k.store(slot, k.load(slot, self.bits, LANES).max(self.sizes(source, column, count)))

                k.vectors(start, stop, LANES, measure)
            self.scale(self.top, self.band, start, stop - start)
            for is_narrow in self.ways():
                self.write_columns(is_narrow, start, stop)

    def write_columns(self, is_narrow: bool, start: Value, stop: Value) -> None:
        with self.k.loop(self.top, self.bottom) as row:
            source, target = self.source(row), self.target(row)
            next_band = source + (self.bottom - self.top) * self.tiling.columns * self.dtype.itemsize

            def write(column: Value, count: Value | None) -> None:
                self.prefetch(next_band, column)
                self.encode(row, source, target, column, count, *self.factors(is_narrow, column - start))

            self.k.vectors(start, stop, LANES, write)


def source(encoding: Encoding, dtype: torch.dtype) -> str:
    kernel = _Quantize(encoding, dtype)
    if encoding.axis == -1:
        kernel.along_rows()
    else:
        kernel.along_columns()
    return kernel.k.finish()
