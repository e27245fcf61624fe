"""The kernels of HiF4 and dual-level MXFP4.

In both, a unit of values has one scale and falls into 16 runs, each with a power of two under that scale.
A quantizer finds the maxima of a piece of its tile, turns them into scales, and encodes while it is in cache.
"""

import functools
import math
from typing import Any, NamedTuple

import torch

from mxarray.formats import Format, hif4, mxfp4
from mxarray.formats.hif4 import LARGEST, SEVENTH, SMALLEST
from mxarray.formats.request import Encoding, float32
from mxarray.formats.scaling import LARGEST as LARGEST_FLOAT
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, Type, Value, width_of
from mxarray.primitives.backends.cpu.kernels import codes, floats, scales
from mxarray.primitives.backends.cpu.kernels.lanes import lanes_for
from mxarray.primitives.backends.cpu.kernels.noise import Noise
from mxarray.primitives.backends.cpu.kernels.tiles import LANES, PIECE, ScaleReader, Spans, Tile

_RUNS = 16
_COLUMNS = 1024
"""The width of a piece whose units run down the columns."""
_E6M2_ZERO = 127 - 48 << 23
"""The float32 bits of the scale of byte 0."""
_EIGHTS, _FOURS = 8, 16
"""Where these bits begin in a word of HiF4."""
_INFINITIES = {torch.float32: floats.INFINITY_BITS, torch.bfloat16: 0x7F80, torch.float16: 0x7C00}


class Arguments(NamedTuple):
    """They follow the `ScaleGrid`s of the scales and of the units."""

    data: Any
    row_bytes: Any
    scales: Any
    global_scales: Any


def unit_of(format: Format) -> int:
    return format.outer if isinstance(format.outer, int) else format.run


def _rounded(values: Value, bits: int) -> Value:
    """Finite float32 without its last `bits`, ties to even."""
    word = values.view(I32)
    return (word + ((1 << bits - 1) - 1) + (word >> bits & 1) & -(1 << bits)).view(F32)


def _pair_maxima(sizes: Value) -> Value:
    lanes = sizes.lanes or 0
    return sizes.take(range(0, lanes, 2)).max(sizes.take(range(1, lanes, 2)))


class _Hierarchy(Tile):
    def __init__(self, format: Format, axis: int, dtype: torch.dtype, lanes: int) -> None:
        super().__init__(dtype, lanes)
        self.element, self.unit, self.size = format.grid, unit_of(format), dtype.itemsize
        self.blocks, self.units = (
            ScaleReader(self.k, Spans(1, span) if axis == -1 else Spans(span, 1), lanes)
            for span in (format.run, self.unit)
        )
        self.a = self.k.arguments(Arguments)

    def data(self, row: Value) -> Value:
        return self.row(self.a.data, row, self.a.row_bytes)

    def get(self, base: Value, index: Value, scalar: Type, lanes: int | None = None) -> Value:
        return self.k.load(base + index * (width_of(scalar) // 8), scalar, lanes)

    def put(self, base: Value, index: Value, value: Value, count: Value | None = None) -> None:
        size = width_of(value.scalar) // 8
        self.k.store(base + index * size, value, None if count is None else count * size)


class _Quantize(_Hierarchy):
    """Its arguments end with `Seeds`."""

    def __init__(self, encoding: Encoding, dtype: torch.dtype, lanes: int) -> None:
        super().__init__(encoding.format, encoding.axis, dtype, lanes)
        self.encoding, self.noise, self.run = encoding, Noise(self, encoding), self.unit // _RUNS
        self.infinity = _INFINITIES[dtype]
        self.run_maxima = self.k.buffer(_RUNS * (_COLUMNS + LANES) * self.size)
        # For each unit or block of the piece: its maximum, its multiplier, and a mask that clears NaN blocks.
        self.maxima, self.factors, self.masks = (self.k.buffer((_COLUMNS + LANES) * 4) for _ in range(3))

    def sizes(self, source: Value, column: Value, count: Value | None) -> Value:
        return floats.magnitude(self.load(source, column, count), self.dtype)

    def counted(self, sizes: Value) -> Value:
        """What counts toward the maximum of a unit."""
        return sizes

    def run_slot(self, run: Value, place: Value) -> Value:
        return run * (_COLUMNS + LANES) + place

    def four_rows(self, first: Value) -> list[Value]:
        """The last row of the band stands in for those past it."""
        return [(first + i).min(self.bottom - 1) for i in range(4)]

    def measure_columns(self, start: Value, stop: Value) -> None:
        k = self.k
        k.clear(self.maxima, (stop - start + LANES) * self.size)
        with k.loop(0, _RUNS) as run:
            k.clear(
                self.run_maxima + self.run_slot(run, start * 0) * self.size,
                (stop - start + LANES) * self.size,
            )
        with k.loop(self.top, self.bottom, 4) as first:
            sources, run = [self.source(row) for row in self.four_rows(first)], (first - self.top) // self.run

            def body(column: Value, count: Value | None) -> None:
                place, slot = column - start, self.run_slot(run, column - start)
                of_unit = self.get(self.maxima, place, self.bits, self.lanes)
                of_run = self.get(self.run_maxima, slot, self.bits, self.lanes)
                for sizes in (self.sizes(source, column, count) for source in sources):
                    of_unit, of_run = of_unit.max(self.counted(sizes)), of_run.max(sizes)
                self.put(self.maxima, place, of_unit)
                self.put(self.run_maxima, slot, of_run)

            k.vectors(start, stop, self.lanes, body)

    def store(self, target: Value, column: Value, count: Value | None, found: Value) -> None:
        codes.store_codes(self.k, target, column, found, self.element.storage_bits, count)


class _HiF4(_Quantize):
    def __init__(self, encoding: Encoding, dtype: torch.dtype) -> None:
        super().__init__(encoding, dtype, hif4.run if encoding.axis == -1 else LANES)
        self.words = self.k.buffer((_COLUMNS + LANES) * 4)

    def choose(self, total: Value) -> None:
        """Turn the first `total` maxima into scales. Their bytes begin the words."""
        with self.k.loop(0, total, 16) as i:
            largest = self.get(self.maxima, i, self.bits, 16)
            usable, wanted = largest < self.infinity, floats.widen(largest, self.dtype) * SEVENTH
            scale = _rounded(_rounded(usable.where(wanted, 0), 16).max(SMALLEST).min(LARGEST), 21)
            self.put(self.words, i, usable.where(scale.view(I32) - _E6M2_ZERO >> 21, 255))
            self.put(self.factors, i, usable.where(_rounded(1 / scale, 16), 0))
            self.put(self.masks, i, usable.to(self.bits, signed=True))

    def refine(self, own: Value, neighbour: Value, reciprocal: Value) -> tuple[Value, Value, Value]:
        """From the scaled maxima of a run and of the other in its eight: both bits, and the multiplier."""
        eight = own.max(neighbour) >= 4
        halved = eight.where(reciprocal * 0.5, reciprocal)
        four = eight.where(own * 0.5, own) >= 2
        return eight, four, four.where(halved * 0.5, halved)

    def scaled_maxima(self, index: Value, lanes: int, reciprocal: Value, mask: Value) -> Value:
        return (
            floats.widen(self.get(self.run_maxima, index, self.bits, lanes) & mask, self.dtype) * reciprocal
        )

    def encode(self, row: Value, column: Value, bits: Value, multiplier: Value) -> Value:
        if (rounding := self.encoding.rounding) != "away":
            sizes = floats.widen(floats.magnitude(bits, self.dtype), self.dtype) * multiplier
            draws = self.noise.at(row, column)
            return codes.encode(self.k, sizes, bits < 0, sizes > 0, self.element, rounding, draws)
        lanes, parts = lanes_for(LANES, self.dtype), []
        for first in range(0, self.lanes, LANES):
            own, factor = (
                bits.take(range(first, first + LANES)),
                multiplier.take([first + i for i in lanes.order]),
            )
            half_steps = (
                (lanes.widen(floats.magnitude(own, self.dtype), self.dtype) * (factor * 8)).min(14).to(I32)
            )
            signs = (lanes.signs(own).view(I16) >> 4).view(I8) & 8
            parts.append(lanes.in_order(lanes.bytes(lanes.words(half_steps) + 1 >> 1, 7) | signs))
        return functools.reduce(Value.joined, parts)

    def along_rows(self) -> None:
        k = self.k
        with k.loop(self.top, self.bottom) as row, k.loop(self.left, self.right, PIECE) as start:
            source, target, stop = self.source(row), self.data(row), (start + PIECE).min(self.right)
            first = self.blocks.start(self.matrix, row) + start // self.unit

            def measure(column: Value, count: Value | None) -> None:
                fours, block = (
                    _pair_maxima(_pair_maxima(self.sizes(source, column, count))),
                    (column - start) // self.unit,
                )
                self.put(self.run_maxima, block * _RUNS, fours)
                self.put(self.maxima, block, fours.largest())

            def write(column: Value, count: Value | None) -> None:
                self.prefetch(source, column + self.tiling.columns)
                block = (column - start) // self.unit
                reciprocal, mask = self.get(self.factors, block, F32), self.get(self.masks, block, self.bits)
                own = self.scaled_maxima(block * _RUNS, _RUNS, reciprocal, mask)
                eight, four, multiplier = self.refine(
                    own, own.take([i ^ 1 for i in range(_RUNS)]), reciprocal.splat(_RUNS)
                )
                word = (
                    eight.take(range(0, _RUNS, 2)).view(I8).to(I32) << _EIGHTS
                    | four.view(I16).to(I32) << _FOURS
                )
                self.put(self.a.scales, first + block, word | self.get(self.words, block, I32))
                multiplier = multiplier.take([i // self.run for i in range(self.unit)])
                self.store(
                    target,
                    column,
                    count,
                    self.encode(row, column, self.load(source, column, count) & mask, multiplier),
                )

            k.vectors(start, stop, self.unit, measure)
            self.choose((stop - start + self.unit - 1) // self.unit)
            k.vectors(start, stop, self.unit, write)

    def along_columns(self, start: Value, stop: Value) -> None:
        k = self.k
        self.choose(stop - start + LANES - 1 & -LANES)
        with k.loop(self.top, self.bottom, self.run) as first:
            run, rows = (first - self.top) // self.run, self.four_rows(first)
            places = [(row, self.source(row), self.data(row)) for row in rows]
            eight_bit, four_bit = (
                k.constant(I32, 1) << (n + at).to(I32) for n, at in ((run // 2, _EIGHTS), (run, _FOURS))
            )

            def write(column: Value, count: Value | None) -> None:
                i = column - start
                reciprocal, mask = (
                    self.get(self.factors, i, F32, LANES),
                    self.get(self.masks, i, self.bits, LANES),
                )
                own, neighbour = (
                    self.scaled_maxima(self.run_slot(n, i), LANES, reciprocal, mask) for n in (run, run ^ 1)
                )
                eight, four, multiplier = self.refine(own, neighbour, reciprocal)
                self.put(
                    self.words,
                    i,
                    self.get(self.words, i, I32, LANES) | eight.where(eight_bit, 0) | four.where(four_bit, 0),
                )
                for row, source, target in places:
                    self.prefetch(source, column + self.tiling.columns * self.unit)
                    self.store(
                        target,
                        column,
                        count,
                        self.encode(row, column, self.load(source, column, count) & mask, multiplier),
                    )

            k.vectors(start, stop, LANES, write)
        out = self.blocks.start(self.matrix, self.top) + start
        k.vectors(
            0,
            stop - start,
            LANES,
            lambda i, count: self.put(self.a.scales, out + i, self.get(self.words, i, I32, LANES), count),
        )


class _DualLevel(_Quantize):
    def __init__(self, encoding: Encoding, dtype: torch.dtype) -> None:
        super().__init__(encoding, dtype, LANES)
        self.divisors = self.k.buffer((_COLUMNS + LANES) * 4)

    def counted(self, sizes: Value) -> Value:
        return (sizes < self.infinity).where(sizes, 0)

    def divide(self, total: Value, first: Value) -> None:
        """Turn the first `total` maxima of units into global scales."""

        def body(i: Value, count: Value | None) -> None:
            largest = floats.widen(self.get(self.maxima, i, self.bits, LANES), self.dtype)
            scale = largest * float32(1 / self.element.max)
            self.put(self.a.global_scales, first + i, scale, count)
            self.put(self.divisors, i, (scale > 0).where(scale, 1))

        self.k.vectors(0, total, LANES, body)

    def quotients(self, sizes: Value, divisor: Value) -> Value:
        """Rounded to the input's dtype."""
        exact = floats.widen(sizes, self.dtype) / divisor
        if self.dtype == torch.bfloat16:
            return _rounded(exact, 16)
        return floats.widen(floats.narrow(exact, self.dtype), self.dtype)

    def choose(self, index: Value, largest: Value, divisor: Value) -> Value:
        """The scale bytes of blocks. The largest value of each gives its largest quotient."""
        usable = largest < self.infinity
        choice = scales.powers_of_two(usable.where(self.quotients(largest, divisor), math.inf), self.encoding)
        self.put(self.factors, index, choice.multiplier)
        self.put(self.masks, index, usable.to(self.bits, signed=True))
        return choice.byte

    def write(
        self,
        row: Value,
        source: Value,
        target: Value,
        column: Value,
        count: Value | None,
        index: Value,
        divisor: Value,
    ) -> None:
        bits = self.load(source, column, count) & self.get(self.masks, index, self.bits, divisor.lanes)
        sizes = self.quotients(floats.magnitude(bits, self.dtype), divisor)
        scaled, draws = sizes * self.get(self.factors, index, F32, divisor.lanes), self.noise.at(row, column)
        self.store(
            target,
            column,
            count,
            codes.encode(self.k, scaled, bits < 0, sizes > 0, self.element, self.encoding.rounding, draws),
        )

    def along_rows(self) -> None:
        k = self.k
        with k.loop(self.top, self.bottom) as row, k.loop(self.left, self.right, PIECE) as start:
            source, target, stop = self.source(row), self.data(row), (start + PIECE).min(self.right)
            units, blocks = ((stop - start + span - 1) // span for span in (self.unit, self.run))
            with k.loop(0, units) as unit:
                largest, left = k.variable(k.constant(self.bits, 0, LANES)), start + unit * self.unit

                def measure(column: Value, count: Value | None) -> None:
                    sizes = self.sizes(source, column, count)
                    largest.value = largest.value.max(self.counted(sizes))
                    self.put(self.run_maxima, (column - start) // self.run, sizes.largest())

                k.vectors(left, (left + self.unit).min(stop), LANES, measure)
                self.put(self.maxima, unit, largest.value.largest())
            self.divide(units, self.units.start(self.matrix, row) + start // self.unit)
            first = self.blocks.start(self.matrix, row) + start // self.run

            def choose(i: Value, count: Value | None) -> None:
                largest, divisor = (
                    self.get(self.run_maxima, i, self.bits, _RUNS),
                    self.get(self.divisors, i // _RUNS, F32),
                )
                self.put(self.a.scales, first + i, self.choose(i, largest, divisor), count)

            def write(column: Value, count: Value | None) -> None:
                self.prefetch(source, column + self.tiling.columns)
                divisor = self.get(self.divisors, (column - start) // self.unit, F32)
                self.write(row, source, target, column, count, (column - start) // self.run, divisor)

            k.vectors(0, blocks, _RUNS, choose)
            k.vectors(start, stop, LANES, write)

    def along_columns(self, start: Value, stop: Value) -> None:
        k = self.k
        self.divide(stop - start, self.units.start(self.matrix, self.top) + start)
        with k.loop(self.top, self.bottom, self.run) as top:
            first, run = self.blocks.start(self.matrix, top) + start, (top - self.top) // self.run

            def choose(i: Value, count: Value | None) -> None:
                largest = self.get(self.run_maxima, self.run_slot(run, i), self.bits, LANES)
                self.put(
                    self.a.scales,
                    first + i,
                    self.choose(i, largest, self.get(self.divisors, i, F32, LANES)),
                    count,
                )

            k.vectors(0, stop - start, LANES, choose)
            with k.loop(top, (top + self.run).min(self.bottom)) as row:
                source, target = self.source(row), self.data(row)

                def write(column: Value, count: Value | None) -> None:
                    self.prefetch(source, column + _COLUMNS)
                    divisor = self.get(self.divisors, column - start, F32, LANES)
                    self.write(row, source, target, column, count, column - start, divisor)

                k.vectors(start, stop, LANES, write)


def quantize_source(encoding: Encoding, dtype: torch.dtype) -> str:
    tile = (_HiF4 if encoding.format == hif4 else _DualLevel)(encoding, dtype)
    k = tile.k
    if encoding.axis == -1:
        tile.along_rows()
        return k.finish()
    with k.when(tile.top < tile.bottom), k.loop(tile.left, tile.right, _COLUMNS) as start:
        stop = (start + _COLUMNS).min(tile.right)
        tile.measure_columns(start, stop)
        tile.along_columns(start, stop)
    return k.finish()


def _hif4_scales(words: Value, place: Value) -> Value:
    """Of the values at `place` in their blocks."""
    doublings = (words >> (place >> 3) + _EIGHTS & 1) + (words >> (place >> 2) + _FOURS & 1)
    bits = (((words & 255) << 21) + _E6M2_ZERO) + (doublings << 23)
    return (words & 255).equals(255).where(math.nan, bits.view(F32))


def decode_source(format: Format, axis: int, dtype: torch.dtype) -> str:
    """The tiles are those of the result."""
    tile, limit = _Hierarchy(format, axis, dtype, LANES), torch.finfo(dtype).max
    k, a = tile.k, tile.a
    with k.loop(tile.top, tile.bottom) as row:
        out, data = tile.source(row), tile.data(row)
        block, unit = (reader.start(tile.matrix, row) for reader in (tile.blocks, tile.units))

        def body(column: Value, count: Value | None) -> None:
            values = codes.decode(k, codes.load_codes(k, data, column, 4, LANES, count), tile.element)
            if format == hif4:
                words = tile.blocks.load(a.scales, I32, block, column, count)
                if axis == -1:
                    scale = _hif4_scales(words, (column % tile.unit).to(I32) + k.iota(LANES // 4) * 4)
                    scale = scale.take([i // 4 for i in range(LANES)])
                else:
                    scale = _hif4_scales(words, (row - tile.top).to(I32))
            else:
                scale = scales.value(k, tile.blocks.load(a.scales, I8, block, column, count), mxfp4)
                scale *= tile.units.load(a.global_scales, F32, unit, column, count)
                scale = floats.plain_nan(scale.min(LARGEST_FLOAT).max(-LARGEST_FLOAT))
            values *= scale
            if format == hif4 and dtype == torch.bfloat16:  # exact
                bits = (values.view(I32) >> 16).to(I16)
            else:
                bits = floats.narrow(values.min(limit).max(-limit), dtype)
            tile.put(out, column, bits, count)

        k.vectors(tile.left, tile.right, LANES, body)
    return k.finish()
