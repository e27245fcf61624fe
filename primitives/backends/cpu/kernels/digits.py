"""Tokens as exact integers, in planes of signed bytes, for the dot products of `integer_dot.py`.

An element is a whole number of its type's smallest steps. E2M1 and INT8 need one byte for that number. E4M3
needs 18 bits: two bytes hold the upper 15, and a third holds the rest, which is zero for most blocks.
"""

import functools
import math
from typing import NamedTuple

from mxarray.formats import Element
from mxarray.formats.scaling import LARGEST, TINY
from mxarray.primitives.backends.cpu.jit import integers
from mxarray.primitives.backends.cpu.jit.compiler import Target
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, I64, Value
from mxarray.primitives.backends.cpu.kernels.tokens import Coded, Reader

OFFSET = 16
"""What a weight's integer gains, to be unsigned. It is also above the magnitude of any such integer."""
_LARGEST_OF_TWO = 127 * 256 + 127


class Digits(NamedTuple):
    """An element's value is `(main * 2**rest_bits + rest) * step`, and `main` has `length` bytes."""

    step: float
    length: int
    rest_bits: int


@functools.cache
def whole_steps(element: Element) -> tuple[float, list[int]]:
    """The largest power of two that divides all finite values, and each of them in such steps."""
    values = [element.value(code) for code in range(1 << element.bits)]
    ratios = [value.as_integer_ratio() for value in values if math.isfinite(value)]
    step = min((above & -above) / below for above, below in ratios if above)
    return step, [int(above / below / step) for above, below in ratios]


@functools.cache
def of(element: Element) -> Digits | None:
    step, numbers = whole_steps(element)
    if min(numbers) >= -128 and max(numbers) <= 127:
        return Digits(step, 1, 0)
    fitting = (bits for bits in range(8) if max(map(abs, numbers)) <= _LARGEST_OF_TWO << bits)
    return next((Digits(step, 2, bits) for bits in fitting), None)


class Record(NamedTuple):
    """One token's part of `lanes` segments along K, each of which has one scale in both operands.

    It is a row of vectors with a 32-bit lane for each segment. Each plane has `segment / 4` vectors of
    digits, and one from which their sum starts, to cancel `OFFSET`. Then come the scales and a flag.
    The records of all tokens for the same segments are neighbours.
    """

    digits: Digits
    segment: int
    lanes: int

    @property
    def length(self) -> int:
        return self.segment * self.lanes

    @property
    def vectors(self) -> int:
        return self.segment // 4

    def elements(self, vector: int) -> range:
        """Which of a segment's elements a vector holds: the low or the high nibbles of a word of codes."""
        first = vector // 2 * 8 + vector % 2
        return range(first, first + 8, 2)

    @property
    def segments(self) -> list[int]:
        """The one in each lane. That is their order after words are transposed within each 16 bytes."""
        if self.lanes == 1:
            return [0]
        words = self.segment // 8
        together, in_vector = 4 // words, self.lanes // words
        return [
            lane % 4 // together * in_vector + lane // 4 * together + lane % together
            for lane in range(self.lanes)
        ]

    def place(self, plane: int, vector: int) -> int:
        return (plane * (self.vectors + 1) + vector) * self.lanes * 4

    def start(self, plane: int) -> int:
        return self.place(plane, self.vectors)

    @property
    def scales(self) -> int:
        return self.place(self.digits.length + (self.digits.rest_bits > 0), 0)

    @property
    def has_rest(self) -> int:
        """The place of an int32 that is zero if the plane of the rest is."""
        return self.scales + self.lanes * 4

    @property
    def size(self) -> int:
        return self.has_rest + (self.lanes * 4 if self.digits.rest_bits else 0)


def _folded(values: Value, lanes: int) -> Value:
    """The sums of every `lanes`-th lane."""
    while (half := (values.lanes or 0) // 2) >= lanes:
        values = values.take(range(half)) + values.take(range(half, 2 * half))
    return values


def _start(target: Target, plane: Value) -> Value:
    """The 32 bits from which the dot product with these bytes starts."""
    sums = _folded(plane.to(I16, signed=True), 4)
    if integers.sums_bytes_in_pairs(target):  # each half wraps around, and comes back to its true sum
        result: Value = (sums.take([0, 2]) + sums.take([1, 3])) * -OFFSET
    else:
        result = sums.sum().to(I32, signed=True) * -OFFSET
    return result


def _planes(numbers: Value, digits: Digits) -> list[Value]:
    main = numbers.shift_signed(digits.rest_bits).to(I16)
    planes = [main, main + 128 >> 8][: digits.length]
    planes += [numbers & (1 << digits.rest_bits) - 1] if digits.rest_bits else []
    return [plane.to(I8) for plane in planes]


def source(tokens: Coded, record: Record, target: Target) -> str:
    """A segment's scale is that of `main`, over `OFFSET`. If that is not exact or finite, it is NaN."""
    reader, digits = Reader(tokens), record.digits
    k, a = reader.k, reader.a
    order = [element for vector in range(record.vectors) for element in record.elements(vector)]
    lanes = [record.segments.index(segment) for segment in range(record.lanes)]

    def write_segment(address: Value, column: Value) -> Value:
        """Gives whether it has a rest."""
        elements, scale = reader.elements(column, record.segment), reader.scale(column)
        largest = elements.abs().view(I32).largest().view(F32)
        is_finite = largest * scale.abs() <= LARGEST
        numbers = (is_finite.where(elements, 0) * (1 / digits.step)).to(I32)
        planes = [plane.take(order) for plane in _planes(numbers, digits)]
        for number, plane in enumerate(planes):
            for vector in range(record.vectors):
                k.store(address + record.place(number, vector), plane.view(I32).take([vector]))
            k.store(address + record.start(number), _start(target, plane))
        smallest = scale * (digits.step / OFFSET)
        is_exact = (smallest.abs() >= TINY) | scale.equals(0) | largest.equals(0)
        factor = largest.equals(0).where(0, smallest * 2.0**digits.rest_bits)
        k.store(address + record.scales, (is_finite & is_exact).where(factor, math.nan))
        return ~planes[-1].view(I64).equals(0).all()

    def body() -> None:
        with k.loop(0, a.depth, record.length) as first:
            address = a.arranged + (first // record.length * a.token_count + k.task) * record.size
            with k.when(first + record.length > a.depth):
                k.clear(address, k.constant(I64, record.size))
            has_rest = k.variable(k.constant(I32, 0))
            with k.loop(first, (first + record.length).min(a.depth), record.segment) as column:
                lane = k.lookup(I64, lanes, (column - first) // record.segment)
                has_rest.value |= write_segment(address + lane * 4, column).to(I32)
            if digits.rest_bits:
                k.store(address + record.has_rest, has_rest.value)

    return reader.emit(body)
