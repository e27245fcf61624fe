"""Products of a few tokens with a 4-bit weight whose values are small integers, read as it is stored.

The codes are shuffled so that each 32-bit lane has one segment of one column of the result, and a byte
shuffle decodes them. They stay in registers while all tokens pass. A segment's sum is an exact integer, and
is added to a float32 total with its two scales.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from mxarray.formats import Element
from mxarray.primitives.backends.cpu.jit import integers
from mxarray.primitives.backends.cpu.jit.compiler import Target
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, I64, Type, Value, width_of
from mxarray.primitives.backends.cpu.kernels import digits, scales
from mxarray.primitives.backends.cpu.kernels.digits import OFFSET, Record
from mxarray.primitives.backends.cpu.kernels.shares import Share, Strip, Weight

MOST_TOKENS = 16
"""Of one piece."""
_MOST_TOTALS = 1 << 14
"""Of one strip of a weight that is stored `[K, N]`."""


@functools.cache
def decodes(element: Element) -> bool:
    if not element.bits == element.storage_bits == 4:
        return False
    _, numbers = digits.whole_steps(element)
    return len(numbers) == 16 and max(map(abs, numbers)) < OFFSET


def lanes(target: Target) -> int:
    return integers.vector_bytes(target) // 4


def _in_quarters(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """The same shuffle in each 16 bytes. `picks` count through those of `a`, and then those of `b`."""
    count, total = len(picks), a.lanes or 0
    return a.take(
        [at + pick % count + pick // count * total for at in range(0, total, count) for pick in picks], b
    )


def _zipped(a: Value, b: Value, scalar: Type) -> list[Value]:
    """The lanes of both in turn, from the low halves of each 16 bytes, and then from the high halves."""
    count = 128 // width_of(scalar)
    picks = [lane + source * count for lane in range(count) for source in range(2)]
    return [_in_quarters(a.view(scalar), b.view(scalar), half) for half in (picks[:count], picks[count:])]


class _Product(Share):
    def __init__(self, weight: Weight, record: Record, dtype: torch.dtype, target: Target) -> None:
        super().__init__(weight, dtype)
        self.record, self.target, self.lanes = record, target, lanes(target)
        self.size = self.lanes * 4
        self.step, numbers = digits.whole_steps(weight.format.grid)
        self.table = [number + OFFSET for number in numbers]
        self.scale_type, self.scale_size = (
            scales.stored_type(weight.format),
            weight.format.scale_dtype.itemsize,
        )

    def decoded(self, codes: Value, nibble: int) -> Value:
        indices = (codes.view(I16) >> 4 * nibble).view(I8) & 15
        return integers.look_up_bytes(self.target, self.table, indices)

    def factors(self, stored: Value, order: Sequence[int], group: Value) -> Value:
        """The scales, times a step, times `OFFSET`. They overflow before a weight would saturate."""
        format, gain = self.weight.format, self.step * OFFSET
        if format.is_mx and gain > 1 and not self.weight.has_global_scale:
            exponents = stored.plus_at_most(int(math.log2(gain)))
            return (exponents.take(order).to(I32) << 23).view(F32)
        values = scales.value(self.k, stored.take(order), format)
        result: Value = self.times_global_scale(values, group) * gain
        return result

    def read(self, address: Value, scalar: Type) -> Value:
        """A vector of a record, or the one lane that it has, repeated."""
        if self.record.lanes == 1:
            return self.k.load(address, scalar).splat(self.lanes)
        return self.k.load(address, scalar, self.lanes)

    def dot(self, weights: list[Value], address: Value, plane: int, factor: int = 1) -> Value:
        """The int32 sums with one plane of a token's digits, times `factor`."""
        record, target = self.record, self.target
        xs = [self.read(address + record.place(plane, i), I32).view(I8) for i in range(record.vectors)]
        sums = self.read(address + record.start(plane), I32)
        if integers.sums_bytes_in_pairs(target):
            halves = sums.view(I16)
            for weight, x in zip(weights, xs, strict=True):
                halves += integers.byte_pairs(target, weight, x)
            return integers.word_pairs(target, *halves.paired(factor))
        for weight, x in zip(weights, xs, strict=True):
            sums = integers.plus_byte_quads(target, sums, weight, x)
        result: Value = sums * factor
        return result

    def add(self, weights: list[Value], factors: Value, records: Value, totals: Value, count: Value) -> Value:
        """Add the sums of `count` tokens to as many vectors at `totals`, and give the address after them."""
        k, record, planes = self.k, self.record, self.record.digits
        end, address, slot = totals + count * self.size, k.variable(records), k.variable(totals)
        with k.until(lambda: slot.value.equals(end)):
            sums = self.dot(weights, address.value, 0)
            if planes.length == 2:
                sums += self.dot(weights, address.value, 1, 256)
            scale = self.read(address.value + record.scales, F32)
            total = k.variable(
                k.load(slot.value, F32, self.lanes).plus_product(sums.to(F32) * scale, factors)
            )
            if planes.rest_bits:
                with k.when(k.load(address.value + record.has_rest, I32).differs(0)):
                    rest = self.dot(weights, address.value, planes.length).to(F32) * 2.0**-planes.rest_bits
                    total.value = total.value.plus_product(rest * scale, factors)
            k.store(slot.value, total.value)
            address.value += record.size
            slot.value += self.size
        return slot.value

    def records(self, strip: Strip, position: Value) -> Value:
        """Those of the strip's tokens, at this place along K."""
        number = position // self.record.length * self.a.token_count + strip.first
        address: Value = self.a.tokens + number * self.record.size
        return address

    def clear(self, totals: Value, vectors: Value) -> None:
        with self.k.loop(totals, totals + vectors * self.size, self.size) as slot:
            self.k.store(slot, self.k.constant(F32, 0, self.lanes))


class _AlongRows(_Product):
    """The weight is stored `[N, K]`. The lanes have neighbouring segments of one row."""

    def emit(self, is_ragged: bool) -> str:
        k, a, record = self.k, self.a, self.record
        totals, row_bytes = k.buffer(self.lanes * MOST_TOKENS * self.size), a.depth // 2
        scales_end = self.scale_row(a.group_count, k.constant(I64, 0))
        # Rows that share scales do so in whole tiles.
        scale_step = a.scale_columns * self.scale_size if self.weight.spans.rows == 1 else 0
        of_codes = self.guard(self.matrix(a.group_count), record.length // 2, is_ragged)
        of_scales = self.guard(scales_end, self.scale_count * self.scale_size, is_ragged)
        with self.strips(self.lanes) as strip, k.loop(strip.left, strip.right, self.lanes) as top:
            count, bottom = strip.end - strip.first, (top + self.lanes).min(strip.right)
            tile = self.matrix(strip.group) + top * row_bytes
            self.clear(totals, count * self.lanes)
            end = totals + (bottom - top) * count * self.size
            ahead = k.variable(tile + self.lanes * row_bytes)
            with k.loop(0, a.depth, record.length) as position:
                records, first_scales = self.records(strip, position), self.scale_row(strip.group, top)
                k.prefetch(self.scale_row(strip.group, top + self.lanes) + position // record.length * 64)
                codes, slot = k.variable(tile + position // 2), k.variable(totals)
                stored = k.variable(first_scales + self.scale_offset(position))
                with k.until(lambda: slot.value.equals(end)):
                    for line in range(0, record.length // 2, 64):
                        k.prefetch(ahead.value + line)
                    weights = self.weights(of_codes(codes.value))
                    factors = self.row_factors(of_scales(stored.value), strip.group)
                    slot.value = self.add(weights, factors, records, slot.value, count)
                    ahead.value += record.length // 2
                    codes.value += row_bytes
                    stored.value += scale_step
            with k.loop(0, count) as token:
                rows = [totals + (count * row + token) * self.size for row in range(self.lanes)]
                sums = self.sum_of_each([k.load(address, F32, self.lanes) for address in rows])
                write = functools.partial(self.write, strip.group, strip.first + token)
                k.vectors(top, bottom, self.lanes, lambda column, some: write(column, sums, some))
        return k.finish()

    def guard(self, end: Value, size: int, is_ragged: bool) -> Callable[[Value], Value]:
        """A row's last vectors may reach into the next row, where they meet zeros, but never past `end`."""
        k = self.k

        def readable(address: Value) -> Value:
            source, staging = k.variable(address), k.buffer(size)
            with k.when(address + size > end):
                k.store(staging, k.constant(I8, 0, size))
                with k.loop(0, end - address) as byte:
                    k.store(staging + byte, k.load(address + byte, I8))
                source.value = staging
            return source.value

        return readable if is_ragged else lambda address: address

    def weights(self, address: Value) -> list[Value]:
        words = [
            self.k.load(address + i * self.size, F32, self.lanes) for i in range(self.record.segment // 8)
        ]
        for _ in range(len(words).bit_length() - 1):
            neighbours = list(zip(words[::2], words[1::2], strict=True))
            words = [_in_quarters(a, b, range(odd, 8, 2)) for odd in range(2) for a, b in neighbours]
        return [self.decoded(word, nibble) for word in words for nibble in range(2)]

    @property
    def scale_count(self) -> int:
        """In the length of one record."""
        span = self.weight.spans.columns
        return 1 if span is None else max(self.record.length // span, 1)

    def scale_offset(self, position: Value) -> Value | int:
        span = self.weight.spans.columns
        return 0 if span is None else position // span * self.scale_size

    def row_factors(self, address: Value, group: Value) -> Value:
        order = [segment * self.scale_count // self.lanes for segment in self.record.segments]
        return self.factors(self.k.load(address, self.scale_type, self.scale_count), order, group)

    def sum_of_each(self, vectors: list[Value]) -> Value:
        even, odd = (range(first, 2 * self.lanes, 2) for first in range(2))
        while len(vectors) > 1:
            vectors = [
                a.take(even, b) + a.take(odd, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]


class _AcrossRows(_Product):
    """The weight is stored `[K, N]`. A vector of codes has the columns of eight vectors of totals."""

    def emit(self) -> str:
        k, a, record = self.k, self.a, self.record
        totals, tile = k.buffer(_MOST_TOTALS * 4), k.buffer(record.segment * self.size)
        row_bytes, columns, scale_size = a.width // 2, 8 * self.lanes, width_of(self.scale_type) // 8
        with self.strips(columns, lambda tokens: k.constant(I64, _MOST_TOTALS) // tokens) as strip:
            count = strip.end - strip.first
            self.clear(totals, count * (strip.right - strip.left) // self.lanes)
            with k.loop(0, a.depth, record.segment) as top:
                records, scale_row = self.records(strip, top), self.scale_row(strip.group, top)
                rows, slot = self.matrix(strip.group) + top * row_bytes, k.variable(totals)
                prefetch = self.prefetcher(strip, rows + record.segment * row_bytes, row_bytes)
                with k.loop(strip.left, strip.right, columns) as column:
                    self.interleave(tile, rows + column // 2, row_bytes)
                    k.prefetch(scale_row + (a.scale_columns + column) * scale_size)
                    with k.loop(0, 4) as quarter:
                        prefetch(record.segment * self.size // 4)
                        stored = self.column_scales(scale_row + (column + quarter * 8) * scale_size)
                        for nibble in range(2):
                            source = tile + quarter * record.vectors * self.size
                            codes = [
                                k.load(source + i * self.size, I8, self.size) for i in range(record.vectors)
                            ]
                            factors = self.factors(stored, range(nibble, 2 * self.lanes, 2), strip.group)
                            self.add(
                                [self.decoded(code, nibble) for code in codes],
                                factors,
                                records,
                                slot.value,
                                count,
                            )
                            slot.value += count * self.size
            self.write_strip(strip, totals)
        return k.finish()

    def prefetcher(self, strip: Strip, rows: Value, row_bytes: Value) -> Callable[[int], None]:
        """A function that fetches the next bytes of these rows of the strip, in their order in memory."""
        k, length = self.k, (strip.right - strip.left) // 2
        row, done = k.variable(rows + strip.left // 2), k.variable(k.constant(I64, 0))

        def prefetch(size: int) -> None:
            for _ in range(0, size, 64):
                k.prefetch(row.value + done.value)
                is_last = done.value + 64 >= length
                row.value += is_last.where(row_bytes, 0)
                done.value = is_last.where(0, done.value + 64)

        return prefetch

    def interleave(self, tile: Value, source: Value, row_bytes: Value) -> None:
        """Give each lane the bytes of four rows. Each quarter of the tile has a quarter of each 16 bytes."""
        k, record = self.k, self.record
        for vector in range(record.vectors):
            addresses = [source + row * row_bytes for row in record.elements(vector)]
            first, second, third, fourth = (k.load(address, I8, self.size) for address in addresses)
            halves = zip(_zipped(first, second, I8), _zipped(third, fourth, I8), strict=True)
            for quarter, codes in enumerate(part for a, b in halves for part in _zipped(a, b, I16)):
                k.store(tile + (quarter * record.vectors + vector) * self.size, codes)

    def column_scales(self, address: Value) -> Value:
        """Those of a quarter of the tile: 8 in every 32."""
        size = width_of(self.scale_type) // 8
        parts = [
            self.k.load(address + part * 32 * size, self.scale_type, 8) for part in range(self.lanes // 4)
        ]
        while len(parts) > 1:
            parts = [low.joined(high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def write_strip(self, strip: Strip, totals: Value) -> None:
        k, count = self.k, strip.end - strip.first
        with k.loop(0, count) as token, k.loop(0, (strip.right - strip.left) // (2 * self.lanes)) as pair:
            even, odd = (
                k.load(totals + ((pair * 2 + i) * count + token) * self.size, F32, self.lanes)
                for i in range(2)
            )
            column = strip.left + pair // 4 * (8 * self.lanes) + pair % 4 * 8
            for part in range(self.lanes // 4):
                sums = even.take(
                    [part * 4 + lane + i * self.lanes for lane in range(4) for i in range(2)], odd
                )
                self.write(strip.group, strip.first + token, column + part * 32, sums)


def source(weight: Weight, record: Record, is_ragged: bool, dtype: torch.dtype, target: Target) -> str:
    """It `is_ragged` if K is no multiple of the record's length."""
    if weight.transposed:
        return _AlongRows(weight, record, dtype, target).emit(is_ragged)
    return _AcrossRows(weight, record, dtype, target).emit()
