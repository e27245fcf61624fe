"""The kernels that try several scales for each block, in the steps of `mxarray.formats.search`.

Each lane works on a block of its own, so no sum crosses lanes. A block is read in pieces, which are
transposed if they run along rows, and every candidate is tried on a piece while it is in cache.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mxarray.formats import Element, Integer, Minifloat, search
from mxarray.formats.request import Encoding
from mxarray.formats.scaling import LARGEST, TINY
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, I64, Type, Value, width_of
from mxarray.primitives.backends.cpu.kernels import codes, floats, scales, tables
from mxarray.primitives.backends.cpu.kernels.floats import INFINITY_BITS
from mxarray.primitives.backends.cpu.kernels.tiles import ScaleReader, Spans, Tile

_VALUES = 256
"""In a piece, over all lanes."""
_LONGEST_KEPT = 256
"""A block up to this size is read once for all rounds."""
_LEVELS = 32


def lanes(spans: Spans) -> int:
    """A tall block leaves the cache, so its neighbours in a cache line are searched with it."""
    return 32 if spans.columns == 1 and (spans.rows or math.inf) > _LONGEST_KEPT else 8


class Arguments(NamedTuple):
    """They follow a `ScaleGrid`. The arrays have the shape of the plain scales."""

    scales: Any
    """The int32 bits of the default scales."""
    global_scales: Any
    zero_points: Any


class RoundArguments(NamedTuple):
    candidates: Any
    """`count` arrays of int32 bits, `stride` bytes apart. Their float32 errors replace them."""
    count: Any
    stride: Any


def _rounded(k: Kernel, scaled: Value, values: Value, element: Element, rounding: str) -> Value:
    """To the element's values. Adding a number whose last place is one step rounds to nearest."""
    if rounding == "nearest" and type(element) is Integer and element.bits > 1:
        shift = 1.5 * 2.0 ** (23 - element.fraction_bits)
        return scaled.max(element.min).min(element.max) + shift - shift
    if _ignores_sign(element, rounding):
        assert isinstance(element, Minifloat)
        size = scaled.min(element.max)
        binade = (size.view(I32) & INFINITY_BITS).max(128 - element.bias << 23)
        power = (binade + (23 - element.mantissa_bits << 23)).view(F32)
        return size + power - power
    if rounding != "floor" and tables.takes(element):
        return tables.decode(k, tables.encode(k, scaled, element, rounding, None), element)
    scaled = scaled.equals(scaled).where(scaled, 0)
    negative = (scaled < 0) | (scaled.equals(0) & (values < 0))
    code = codes.encode(k, scaled.abs(), negative, values.differs(0), element, rounding, None)
    return codes.decode(k, code.to(I16), element)


def _ignores_sign(element: Element, rounding: str) -> bool:
    """Whether the kernel may work on magnitudes. Without a mantissa, ties depend on the exponent."""
    is_plain = type(element) is Minifloat and element.signed and element.mantissa_bits > 0
    return is_plain and rounding == "nearest"


def divides_first(encoding: Encoding) -> bool:
    """Whether the blocks see the values over their global scale."""
    return encoding.has_outer and not encoding.format.is_two_level


def _quotients(values: Value, outer: Value) -> Value:
    sizes = scales.quotient(values.abs(), outer.equals(0).where(1, outer))
    return (sizes.view(I32) | values.view(I32) & -(1 << 31)).view(F32)


def _transposed(rows: list[Value]) -> list[Value]:
    """Of 8 by 8 lanes, in the three shuffles that x86 has."""
    for distance, low, shift in (
        (1, [0, 8, 1, 9, 4, 12, 5, 13], 2),
        (2, [0, 1, 8, 9, 4, 5, 12, 13], 2),
        (4, [0, 1, 2, 3, 8, 9, 10, 11], 4),
    ):
        rows = [
            rows[i & ~distance].take([lane + shift * bool(i & distance) for lane in low], rows[i | distance])
            for i in range(8)
        ]
    return [rows[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)]


def _pairwise(term: Callable[[int], Value], start: int, count: int) -> Value:
    half = count // 2
    return _pairwise(term, start, half) + _pairwise(term, start + half, half) if half else term(start)


class _Search(Tile):
    def __init__(self, encoding: Encoding, spans: Spans, dtype: torch.dtype) -> None:
        super().__init__(dtype, lanes(spans))
        k, format = self.k, encoding.format
        self.encoding, self.spans, self.element = encoding, spans, format.grid
        self.scale_type, self.rounds = format.scaling._scale_type, search.rounds(format)
        self.reader, self.a = ScaleReader(k, spans), k.arguments(Arguments)
        self.is_divided = divides_first(encoding)
        self.pads_with_nan = all(self.element.value(code) for code in range(1 << self.element.bits))
        longest = _VALUES // self.lanes
        if spans.columns == 1:
            self.piece = min(1 << ((spans.rows or longest) - 1).bit_length(), longest)
        else:
            self.piece = math.gcd(spans.columns or longest, longest)
        size = (spans.rows or math.inf) * (spans.columns or math.inf)
        self.is_one_piece, self.is_kept = size <= self.piece, size <= _LONGEST_KEPT
        self.most = max(map(len, self.rounds))
        self.values, self.quotients = (
            self.vectors(_LONGEST_KEPT if self.is_kept else self.piece) for _ in range(2)
        )
        self.candidates, self.errors = self.vectors(self.most), self.vectors(self.most)
        self.block_scales, self.factors = self.vectors(self.most), self.vectors(self.most)
        self.partial_sums = self.vectors(self.most * _LEVELS)

    def vectors(self, count: int) -> Callable[[Value | int], Value]:
        """Room for `count` vectors, as a function from an index to an address."""
        base = self.k.buffer(count * self.lanes * 4)
        return lambda index: base + index * (self.lanes * 4)

    def floats_at(self, address: Value) -> Value:
        return self.k.load(address, F32, self.lanes)

    def each(self, body: Callable[[], None]) -> None:
        """Emit `body()` for each vector of blocks, whose first lane starts at `first_row, first_column`."""
        k, (rows, columns) = self.k, self.spans
        if columns is None:
            with k.loop(self.top, self.bottom, self.lanes) as row:
                self.begin(row, row + 1, self.left, self.bottom - row)
                body()
            return
        height = rows or self.bottom - self.top
        with (
            k.loop(self.top, self.bottom, height) as row,
            k.loop(self.left, self.right, self.lanes * columns) as column,
        ):
            remaining = (self.right - column + columns - 1) // columns
            self.begin(row, (row + height).min(self.bottom), column, remaining)
            body()

    def begin(self, first_row: Value, end_row: Value, first_column: Value, remaining: Value) -> None:
        k, encoding = self.k, self.encoding
        self.first_row, self.end_row, self.first_column = first_row, end_row, first_column
        self.count = remaining.min(self.lanes)
        self.position = self.reader.start(self.matrix, first_row) + first_column // (self.spans.columns or 1)
        self.default = self.read(self.a.scales, I32)
        self.outer = self.read(self.a.global_scales, F32) if encoding.has_global_scale else None
        self.zero_point = None if encoding.symmetric else self.read(self.a.zero_points, I8).to(F32)
        largest = self.with_outer(self.scale(self.in_range(self.default))) * self.element.max
        self.unit = 1 / (largest.view(I32) & INFINITY_BITS).view(F32).max(TINY).min(1 / TINY)
        if self.is_kept:
            with k.loop(0, self.pieces()) as index:
                self.fetch(index)

    def read(self, base: Value, scalar: Type) -> Value:
        k, size = self.k, width_of(scalar) // 8
        address, result = base + self.position * size, k.variable(k.constant(scalar, 0, self.lanes))
        with k.when(self.count.equals(self.lanes)):
            result.value = k.load(address, scalar, self.lanes)
        with k.when(self.count < self.lanes):
            result.value = k.load(address, scalar, self.lanes, self.count * size)
        return result.value

    def write(self, base: Value, value: Value) -> None:
        with self.k.when(self.count.equals(self.lanes)):
            self.k.store(base + self.position * 4, value)
        with self.k.when(self.count < self.lanes):
            self.k.store(base + self.position * 4, value, self.count * 4)

    def in_range(self, bits: Value) -> Value:
        lowest, highest = self.scale_type.code_range
        return bits.max(lowest).min(highest)

    def scale(self, bits: Value) -> Value:
        format = self.encoding.format
        return scales.value(self.k, bits.to(scales.stored_type(format)), format)

    def with_outer(self, scale: Value) -> Value:
        return scale if self.outer is None else (scale * self.outer).min(LARGEST)

    def propose(self, index: Value, bits: Value) -> None:
        scale = self.scale(bits)
        if self.scale_type.divides:
            factor = scale.equals(0).where(1, scale)
        elif self.encoding.format.is_two_level:
            factor = (1 / (scale if self.outer is None else scale * self.outer)).min(LARGEST)
        else:
            factor = 1 / scale * self.encoding.prescale
        self.k.store(self.candidates(index), bits)
        self.k.store(self.block_scales(index), self.with_outer(scale))
        self.k.store(self.factors(index), factor)

    def lines(
        self, address: Value, stride: Value, count: int, width: int, length: Callable[[Value], Value]
    ) -> Callable[[int, int, int], Value]:
        """A reader of `count` lines of `width` values, of which `length(line)` exist. The last has fewest."""
        k, size = self.k, self.dtype.itemsize
        start, step = k.variable(address), k.variable(stride)
        with k.when(length(k.constant(I64, count - 1)) < width):
            start.value, step.value = k.buffer(count * width * size), k.constant(I64, width * size)
            with k.loop(0, count) as line:
                known = length(line).max(0).min(width)
                bits = k.load(address + line * stride, self.bits, width, known * size)
                if self.pads_with_nan:
                    bits = (k.iota(width) < known.to(I32)).where(bits, -1)
                k.store(start.value + line * step.value, bits)
        return lambda line, column, lanes: floats.widen(
            k.load(start.value + step.value * line + column * size, self.bits, lanes), self.dtype
        )

    def pieces(self) -> Value:
        rows, columns = self.end_row - self.first_row, self.spans.columns
        if columns is None:
            whole: Value = (self.tiling.columns + self.piece - 1) // self.piece
            return whole
        return (rows + self.piece - 1) // self.piece if columns == 1 else rows * (columns // self.piece)

    def piece_values(self, index: Value) -> list[Value]:
        k, span, piece, size = self.k, self.spans.columns, self.piece, self.dtype.itemsize
        row_bytes = self.tiling.columns * size
        if span == 1:
            row = self.first_row + index * piece
            address = self.source(row) + self.first_column * size
            at = self.lines(
                address, row_bytes, piece, self.lanes, lambda i: (row + i < self.end_row).where(self.count, 0)
            )
            for line in range(piece):
                k.prefetch(address + (piece + line) * row_bytes)
            return [at(line, 0, self.lanes) for line in range(piece)]
        if span is None:
            row, column, stride = self.first_row, index * piece, row_bytes
        else:
            row, stride = self.first_row + index // (span // piece), k.constant(I64, span * size)
            column = self.first_column + index % (span // piece) * piece
        at = self.lines(
            self.source(row) + column * size,
            stride,
            self.lanes,
            piece,
            lambda lane: (lane < self.count).where(self.right - column - lane * (span or 0), 0),
        )
        squares = ([at(lane, first, 8) for lane in range(self.lanes)] for first in range(0, piece, 8))
        return [values for square in squares for values in _transposed(square)]

    def place(self, index: Value) -> Value | int:
        """Where a piece starts in `values` and `quotients`."""
        return index * self.piece if self.is_kept and not self.is_one_piece else 0

    def fetch(self, index: Value) -> None:
        for i, values in enumerate(self.piece_values(index)):
            values = values.abs() if _ignores_sign(self.element, self.encoding.rounding) else values
            self.k.store(self.values(self.place(index) + i), values)
            if self.is_divided and self.outer is not None:
                self.k.store(self.quotients(self.place(index) + i), _quotients(values, self.outer))

    def piece_error(self, candidate: Value, place: Value | int) -> Value:
        scale, factor = self.floats_at(self.block_scales(candidate)), self.floats_at(self.factors(candidate))

        def term(i: int) -> Value:
            values = self.floats_at(self.values(place + i))
            seen = self.floats_at(self.quotients(place + i)) if self.is_divided else values
            scaled = scales.scaled(seen, factor, self.encoding.format)
            if self.zero_point is not None:
                seen = scaled = scaled + self.zero_point
            rounded = _rounded(self.k, scaled, seen, self.element, self.encoding.rounding)
            rounded = rounded if self.zero_point is None else rounded - self.zero_point
            error = (rounded * scale - values) * self.unit
            return values.equals(values).where(error * error, 0) if self.pads_with_nan else error * error

        return _pairwise(term, 0, self.piece)

    def measure(self, count: Value) -> None:
        """Fill `errors`. The sums of pieces are joined pairwise too, as a binary counter carries."""
        k = self.k
        if self.is_one_piece:
            with k.loop(0, count) as candidate:
                k.store(self.errors(candidate), self.piece_error(candidate, 0))
            return

        def partial(level: Value, candidate: Value) -> Value:
            return self.partial_sums(level * self.most + candidate)

        with k.loop(0, pieces := self.pieces()) as index:
            if not self.is_kept:
                self.fetch(index)
            carries = k.variable(k.constant(I64, 0))
            with k.repeat(lambda: (index >> carries.value & 1).equals(1)):
                carries.value += 1
            with k.loop(0, count) as candidate:
                total = k.variable(self.piece_error(candidate, self.place(index)))
                with k.loop(0, carries.value) as level:
                    total.value += self.floats_at(partial(level, candidate))
                k.store(partial(carries.value, candidate), total.value)
        with k.loop(0, count) as candidate:
            total, above = k.variable(k.constant(F32, 0, self.lanes)), k.variable(k.constant(I64, 0))
            with k.repeat(lambda: pieces >> above.value > 0):
                with k.when((pieces >> above.value & 1).equals(1)):
                    total.value += self.floats_at(partial(above.value, candidate))
                above.value += 1
            k.store(self.errors(candidate), total.value)


def source(encoding: Encoding, spans: Spans, dtype: torch.dtype) -> str:
    """The whole search. The best scales replace the default ones."""
    tile = _Search(encoding, spans, dtype)
    k, steps = tile.k, [step for steps in tile.rounds for step in steps]
    starts = [0, *itertools.accumulate(map(len, tile.rounds))]

    def body() -> None:
        best, least = k.variable(tile.default), k.variable(k.constant(F32, math.inf, tile.lanes))
        with k.loop(0, len(tile.rounds)) as number:
            first, end = k.lookup(I64, starts, number), k.lookup(I64, starts, number + 1)
            centre = best.value.min(tile.scale_type.code_range[1])
            with k.loop(0, end - first) as index:
                step = k.lookup(I32, steps, first + index)
                tile.propose(index, step.equals(0).where(best.value, tile.in_range(centre + step)))
            tile.measure(end - first)
            with k.loop(0, end - first) as index:
                error = tile.floats_at(tile.errors(index))
                is_better = error < least.value
                best.value = is_better.where(k.load(tile.candidates(index), I32, tile.lanes), best.value)
                least.value = is_better.where(error, least.value)
        tile.write(tile.a.scales, best.value)

    tile.each(body)
    return k.finish()


def round_source(encoding: Encoding, spans: Spans, dtype: torch.dtype) -> str:
    """The errors of one round, where a scale covers more than a task."""
    tile = _Search(encoding, spans, dtype)
    k = tile.k
    a = k.arguments(RoundArguments)

    def body() -> None:
        with k.loop(0, a.count) as index:
            tile.propose(index, tile.read(a.candidates + index * a.stride, I32))
        tile.measure(a.count)
        with k.loop(0, a.count) as index:
            tile.write(a.candidates + index * a.stride, tile.floats_at(tile.errors(index)))

    tile.each(body)
    return k.finish()


def quotients_source(spans: Spans, dtype: torch.dtype) -> str:
    """The values over their global scales. Takes a `ScaleGrid`, those scales and the float32 result."""
    tile = Tile(dtype, spans.lanes)
    k = tile.k
    reader, outer, out = ScaleReader(k, spans, tile.lanes), k.argument(), k.argument()
    with k.loop(tile.top, tile.bottom) as row:
        source, target = tile.source(row), tile.row(out, row, tile.tiling.columns * 4)
        start = reader.start(tile.matrix, row)

        def body(column: Value, count: Value | None) -> None:
            values = floats.widen(tile.load(source, column, count), dtype)
            result = _quotients(values, reader.load(outer, F32, start, column, count))
            k.store(target + column * 4, result, None if count is None else count * 4)

        k.vectors(tile.left, tile.right, tile.lanes, body)
    return k.finish()
