"""The kernels that rotate, apply a scale rule and encode, one sheet at a time.

The rules are those of the maximum, Four Over Six, the standard deviation, and the correction of MS-EDEN.
Their float32 operations are those of the definitions, in the same order.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from mxarray.core.geometry import WHOLE
from mxarray.formats import Minifloat, MinifloatScale
from mxarray.formats.deviation import DEVIATION
from mxarray.formats.request import GIVEN, Encoding
from mxarray.formats.scaling import LARGEST
from mxarray.formats.two_level import SHORTEST_CORRECTED, full_range, with_headroom
from mxarray.primitives.backends.cpu.jit.vector import F32, F64, I8, I32, Value
from mxarray.primitives.backends.cpu.kernels import minifloats, noise, scales
from mxarray.primitives.backends.cpu.kernels.noise import Seeds
from mxarray.primitives.backends.cpu.kernels.sheet import Shape, Sheet
from mxarray.primitives.backends.cpu.kernels.tiles import LANES, MATRIX, Partials, ScaleReader, Spans

_TILE = 16
"""The side of the two-dimensional blocks, and the lanes that choose their scales together."""
_LENGTHS = (8, 16, 32, 64, 128, 256)


class Arguments(NamedTuple):
    """They follow those of the `Sheet`, two `Seeds` and two `ScaleGrid`s.

    The seeds are for the codes and for corrected scales, and the grids for the global and the block scales.
    """

    outer: Any
    """float32: the given global scales, or else the maxima to make them from."""
    data: Any
    row_bytes: Any
    scales: Any


def _takes_scales(encoding: Encoding) -> bool:
    format = encoding.format
    if not (format.is_two_level and scales.takes(format)):
        return format.is_mx and not encoding.has_outer
    return format.outer_extent == WHOLE or (format.outer_extent == (1, None) and not encoding.rotation)


def _takes_rule(encoding: Encoding) -> bool:
    if encoding.corrected and (encoding.corrected not in _LENGTHS or encoding.is_outer_given):
        return False
    if encoding.scale_rule == DEVIATION:
        return encoding.format.run > 0 and not encoding.has_outer
    return encoding.scale_rule not in (GIVEN, "mse")


def takes(encoding: Encoding) -> bool:
    format = encoding.format
    has_blocks = format.run in _LENGTHS or (format.block == (_TILE, _TILE) and not encoding.rotation)
    has_element = minifloats.takes(format.grid, encoding.rounding)
    return has_blocks and has_element and _takes_scales(encoding) and _takes_rule(encoding)


def axis_of(encoding: Encoding) -> int:
    """Along which the runs of a sheet lie. A tile is summed down its columns first."""
    return encoding.axis if encoding.format.run else -2


def shape_of(encoding: Encoding) -> Shape:
    return Shape.of(axis_of(encoding), max(encoding.format.run, encoding.rotation, encoding.corrected))


def _by_halves(combine: Callable[[Value, Value], Value], terms: list[Value]) -> Value:
    """The first half with the second, until one is left."""
    while (half := len(terms) // 2) > 0:
        terms = [combine(low, high) for low, high in zip(terms[:half], terms[half:], strict=True)]
    return terms[0]


def _tree(term: Callable[[int], list[Value]], first: int, step: int, count: int) -> list[Value]:
    """Several sums in the order of `_by_halves`, depth first, so that few registers are in use."""
    if step == count:
        return term(first)
    halves = _tree(term, first, 2 * step, count), _tree(term, first + step, 2 * step, count)
    return [low + high for low, high in zip(*halves, strict=True)]


class _Quantize(Sheet):
    def __init__(self, encoding: Encoding, dtype: torch.dtype) -> None:
        super().__init__(dtype, axis_of(encoding), shape_of(encoding), encoding.rotation)
        k, element = self.k, encoding.format.grid
        assert isinstance(element, Minifloat)
        self.encoding, self.element = encoding, element
        self.block, self.across = encoding.format.run or _TILE, 1 if encoding.format.run else _TILE
        self.seeds, self.scale_seeds = k.arguments(Seeds), k.arguments(Seeds)
        spans = Spans(1, self.block) if self.axis == -1 else Spans(self.block, self.across)
        self.is_by_run = encoding.format.outer_extent != WHOLE
        outer_spans = (Spans(1, None) if self.axis == -1 else Spans(None, 1)) if self.is_by_run else MATRIX
        self.outer_reader, self.reader = ScaleReader(k, outer_spans), ScaleReader(k, spans)
        self.a = k.arguments(Arguments)
        blocks = self.shape.places // self.block
        self.maxima, self.multipliers = self.array(blocks, F32), self.array(blocks, F32)
        self.outer_numbers = self.array(1, F32)
        # They are transposed 16 rows at a time.
        self.codes, self.scales = self.array(self.shape.places, I8), self.array(max(blocks, 16), I8)

    def read_outer(self) -> None:
        k = self.k
        first = self.a.outer + self.outer_reader.start(self.matrix, self.row0) * 4
        if not self.is_by_run:
            self.outer_numbers.put(0, 0, k.load(first, F32))
            return

        def copy(lane: Value, count: Value | None) -> None:
            address = first + (lane if self.axis == -1 else self.column0 + lane) * 4
            self.outer_numbers.put(0, lane, k.load(address, F32, LANES, None if count is None else count * 4))

        k.vectors(0, self.count, LANES, copy)

    def outer(self, encoding: Encoding) -> Callable[[Value, int], scales.Global]:
        """From some lanes to their global scales, which are 1 if the format has none."""

        def scales_of(number: Value) -> scales.Global:
            if encoding.has_outer and not encoding.is_outer_given:
                return scales.global_scales(number, encoding)
            return scales.Global(number * full_range(encoding), 1 / number, number)

        if self.is_by_run:
            return lambda lane, lanes: scales_of(self.outer_numbers.get(0, lane, lanes))
        shared = scales_of(
            self.k.load(self.outer_numbers.address(0, 0), F32)
            if encoding.has_outer
            else self.k.constant(F32, 1)
        )
        return lambda *_: shared

    def draws(self, seeds: Seeds, lane: Value, lanes: int) -> Callable[[Value], Value]:
        """From a position along the runs of the tensor, to the draws of some lanes there."""
        t, iota = self.tiling, self.k.iota(lanes)
        across = ((self.row0 if self.axis == -1 else self.column0) + lane).to(I32) + iota
        start = (self.matrix * (t.rows if self.encoding.axis == -1 else t.columns)).to(I32)
        if self.axis == self.encoding.axis:
            runs = noise.of_runs(seeds, start + across)
            return lambda place: noise.mixed(runs, noise.of_places(seeds, place.to(I32)))
        places = noise.of_places(seeds, across)
        return lambda run: noise.mixed(noise.of_runs(seeds, start + run.to(I32)), places)

    def rounding(self, encoding: Encoding, lane: Value, lanes: int) -> Callable[[Value], Value | None]:
        """From a place of the sheet to its draws, if there are any."""
        if encoding.rounding != "stochastic":
            return lambda _: None
        draws = self.draws(self.seeds, lane, lanes)
        return lambda place: draws((self.column0 if self.axis == -1 else self.row0) + place)

    @contextmanager
    def blocks(self, start: Value | int, stop: Value, lanes: int) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the blocks of some places. Gives the number, the first place and the first lane."""
        with self.k.loop(start, stop, self.block) as first, self.k.loop(0, self.width, lanes) as lane:
            yield first // self.block, first, lane

    def measure(self) -> None:
        with self.blocks(0, self.length, _TILE) as (block, first, lane):
            sizes = (self.values.get(first + i, lane, _TILE).abs().view(I32) for i in range(self.block))
            largest = functools.reduce(Value.max, sizes)
            self.maxima.put(block, lane, (largest.largest() if self.across > 1 else largest).splat(_TILE))

    def deviation(self, first: Value, lane: Value) -> Value:
        """In float64, as torch has it. Sums of the distances from one of the values hardly cancel."""
        k, origin = self.k, self.values.get(first, lane, _TILE).to(F64)
        total, squares = (k.variable(k.constant(F64, 0, _TILE)) for _ in range(2))
        with k.loop(first + 1, first + self.block) as place:
            distance = self.values.get(place, lane, _TILE).to(F64) - origin
            total.value += distance
            squares.value = squares.value.plus_product(distance, distance)
        mean = total.value * (1 / self.block)
        deviation = (squares.value * (1 / self.block) - mean * mean).sqrt().to(F32)
        factor, floor = self.encoding.rule_terms
        wanted = deviation * factor + floor
        return (wanted > 0).where(wanted, 0).min(LARGEST)

    def errors(
        self, first: Value, lane: Value, candidates: list[scales.Choice], outer: scales.Global
    ) -> list[Value]:
        """Of each candidate, summed one value at a time."""
        k, encoding, draws = self.k, self.encoding, self.rounding(self.encoding, lane, _TILE)
        values = [scales.value(k, choice.byte, encoding.format) for choice in candidates]
        sums = [k.variable(k.constant(F32, 0, _TILE)) for _ in candidates]
        with k.loop(first, first + self.block) as place:
            size, drawn = self.values.get(place, lane, _TILE).abs(), draws(place)
            for total, choice, value in zip(sums, candidates, values, strict=True):
                rounded = minifloats.rounded(size * choice.multiplier, self.element, drawn)
                error = size - rounded * value * outer.amax / full_range(encoding)
                total.value += error.abs() if encoding.scale_rule.endswith("abs") else error * error
        if self.across == 1:
            return [total.value for total in sums]
        columns = ([total.value.take([i]) for i in range(_TILE)] for total in sums)
        return [functools.reduce(operator.add, terms).take([0] * _TILE) for terms in columns]

    def choice(
        self, encoding: Encoding, outer: scales.Global, amax: Value, first: Value, lane: Value
    ) -> scales.Choice:
        if not encoding.compares_errors:
            wanted = self.deviation(first, lane) if encoding.scale_rule == DEVIATION else None
            return scales.choose(self.k, amax, [*outer[1:]] * encoding.has_outer, encoding, wanted)
        wanted = amax / encoding.target * outer.encode
        six, four = (scales.choose(self.k, amax, [*outer[1:]], encoding, w) for w in (wanted, wanted * 1.5))
        errors = self.errors(first, lane, [six, four], outer)
        better = errors[1] < errors[0]
        return scales.Choice(*(better.where(a, b) for a, b in zip(four, six, strict=True)))

    def choose(self, encoding: Encoding, start: Value | int, stop: Value) -> None:
        k, outer = self.k, self.outer(encoding)
        with self.blocks(start, stop, _TILE) as (block, first, lane):
            choice = self.choice(
                encoding, outer(lane, _TILE), self.maxima.get(block, lane, _TILE), first, lane
            )
            self.scales.put(block, lane, choice.byte)
            self.multipliers.put(block, lane, choice.multiplier)
            with k.when(~choice.usable.all()), k.loop(first, first + self.block) as place:
                self.values.put(place, lane, choice.usable.where(self.values.get(place, lane, _TILE), 0))

    def encode(self, encoding: Encoding, start: Value | int, stop: Value) -> None:
        with self.blocks(start, stop, LANES) as (block, first, lane):
            multiplier, draws = self.multipliers.get(block, lane, LANES), self.rounding(encoding, lane, LANES)
            with self.k.loop(first, first + self.block) as place:
                self.prefetch_next()
                values = self.values.get(place, lane, LANES)
                found = minifloats.encode(
                    values.abs() * multiplier, values.view(I32), self.element, draws(place)
                )
                self.codes.put(place, lane, found)

    def first_scale(self) -> tuple[Value, Value]:
        """The row and column of the sheet's first scale."""
        return self.reader.row(self.row0), self.column0 // (self.block if self.axis == -1 else self.across)

    def products(self, block: Value, lane: Value, amax: Value, outer: scales.Global) -> list[Value]:
        """`<x, x>` and `<x, q>` of a block, over `amax`."""
        lanes, draws = self.register, self.rounding(self.encoding, lane, self.register)
        multiplier = self.multipliers.get(block, lane, lanes)
        scale = scales.value(self.k, self.scales.get(block, lane, lanes), self.encoding.format)
        scale = (scale * outer.decode).min(LARGEST)

        def terms(i: int) -> list[Value]:
            size = self.values.get(place := block * self.block + i, lane, lanes).abs()
            rounded, unit = minifloats.rounded(size * multiplier, self.element, draws(place)), size / amax
            return [unit * size, unit * (rounded * scale).min(LARGEST)]

        return _tree(terms, 0, 1, self.block)

    def correct(self, stop: Value) -> None:
        """Multiply the scales of each run by `<x, x> / <x, q>`, and round them stochastically."""
        k, lanes, format = self.k, self.register, self.encoding.format
        scaling, count, blocks = format.scaling, self.encoding.corrected // self.block, stop // self.block
        assert isinstance(scaling, MinifloatScale)
        sums, outer_of = (
            [self.array(self.shape.places // self.block, F32) for _ in range(2)],
            self.outer(self.encoding),
        )
        with k.loop(0, blocks, count) as first, k.loop(0, self.width, lanes) as lane:
            outer = outer_of(lane, lanes)
            last, amax = (first + count).min(blocks), k.variable(k.constant(F32, 0, lanes))
            with k.loop(first, last) as block:
                amax.value = amax.value.max(self.maxima.get(block, lane, lanes))
            with k.loop(first, last) as block:
                for array, total in zip(sums, self.products(block, lane, amax.value, outer), strict=True):
                    array.put(block, lane, total)
            exact, mixed = (
                _by_halves(
                    operator.add,
                    [
                        (first + i < last).splat(lanes).where(array.get(first + i, lane, lanes), 0)
                        for i in range(count)
                    ],
                )
                for array in sums
            )
            correction = exact / mixed
            correction = (correction <= LARGEST).where(correction, 1)
            draws, before = self.draws(self.scale_seeds, lane, lanes), self.first_scale()[self.axis]
            with k.loop(first, last) as block:
                wanted = scales.value(k, self.scales.get(block, lane, lanes), format) * correction
                drawn = draws(before + block)
                self.scales.put(
                    block, lane, minifloats.encode(wanted, wanted.view(I32), scaling.element, drawn)
                )

    def run(self) -> None:
        encoding, a = self.encoding, self.a
        with self.each():
            self.read(self.block)
            self.prefetch_codes(a.data, a.row_bytes, self.element.storage_bits)
            self.measure()
            stop = self.length & -SHORTEST_CORRECTED if encoding.corrected else self.length
            if encoding.has_outer:
                self.read_outer()
            self.choose(encoding, 0, stop)
            self.encode(encoding, 0, stop)
            if encoding.corrected:
                self.correct(stop)
                self.choose(rest := with_headroom(encoding), stop, self.length)
                self.encode(rest, stop, self.length)
            self.write_codes(self.codes, a.data, a.row_bytes, self.element.storage_bits)
            target = a.scales + self.reader.start(self.matrix, self.row0) + self.first_scale()[1]
            self.write_scales(self.scales, target, self.reader.grid.columns, self.block, self.across)


def source(encoding: Encoding, dtype: torch.dtype) -> str:
    kernel = _Quantize(encoding, dtype)
    kernel.run()
    return kernel.k.finish()


def amax_source(axis: int, rotation: int, dtype: torch.dtype) -> str:
    """Finds the largest magnitude of a rotated tile. Its arguments end with `Partials`."""
    sheet = Sheet(dtype, axis, Shape.of(axis, rotation), rotation)
    k = sheet.k
    found, largest = k.arguments(Partials), k.variable(k.constant(I32, 0, sheet.register))
    with sheet.each():
        sheet.largest_rotated(largest)
    place = (sheet.matrix * found.rows + sheet.band) * found.columns + sheet.strip
    k.store(found.address + place * 4, largest.value.largest())
    return k.finish()
