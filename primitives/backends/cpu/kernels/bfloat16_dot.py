"""Products of small groups with a packed weight, for CPUs with AVX-512's bfloat16 dot product.

That instruction multiplies pairs of neighbours along K. A tile of the weight's bare codes is decoded into
such pairs in the first-level cache, all tokens pass over it, and each block's scale multiplies its sums.
"""

import functools
import math
import struct
from typing import NamedTuple

import torch

from mxarray.core.geometry import WHOLE
from mxarray.formats import NAN_SCALE, Element, Format, Minifloat, e4m3
from mxarray.primitives.backends.base import is_ordinary
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, Value
from mxarray.primitives.backends.cpu.kernels import scales
from mxarray.primitives.backends.cpu.kernels.shares import Share, Weight

TILE = 64
"""The depth and the width of a tile."""
MOST_TOKENS = 96
"""Of one piece."""
_WIDEST_STRIP = 512
_LANES, _VECTORS, _TOKENS_AT_ONCE = 16, 4, 6


def _bfloat16(value: float) -> int:
    return int(struct.unpack("<I", struct.pack("<f", value))[0] >> 16)


class _Table(NamedTuple):
    """How 8-bit magnitudes decode. Adding `turn` wraps the special codes around to before the subnormals."""

    first: list[int]
    """The first 32, after the turn. All 4-bit codes are here, with their signs, twice."""
    turn: int = 0
    shift: int = 0
    offset: int = 0
    """The rest are `(code << shift) + offset`."""


@functools.cache
def _table(element: Element) -> _Table | None:
    if element.bits == 4:
        return _Table([_bfloat16(element.value(code % 16)) for code in range(32)])
    if not isinstance(element, Minifloat) or element.bits != 8 or element.specials == "fnuz":
        return None
    turn, shift = 127 - element.max_code, 7 - element.mantissa_bits
    bits = [_bfloat16(element.value((code - turn) % 128)) for code in range(128)]
    offset = bits[32] - (32 << shift)
    is_linear = all(bits[code] == (code << shift) + offset for code in range(32, 128))
    return _Table(bits[:32], turn, shift, offset) if is_linear else None


def takes(format: Format) -> bool:
    """The instruction flushes subnormal products, and codes from 2**-32 up make none with safe tokens."""
    is_known = is_ordinary(format.element) and (format.is_mx or format.scale == e4m3)
    fits = is_known and format.outer_extent == WHOLE and format.run in (16, 32, 64)
    return fits and format.grid.value(1) >= 2.0**-32 and _table(format.grid) is not None


class _Pairs(Share):
    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        super().__init__(weight, dtype)
        k, a, format = self.k, self.a, weight.format
        self.format, self.bits, self.blocks = format, format.grid.bits, TILE // format.run
        widest = TILE if weight.transposed else _WIDEST_STRIP
        self.tile, self.factors = k.buffer(TILE * TILE * 2), k.buffer(self.blocks * TILE * 4)
        self.sums = k.buffer(MOST_TOKENS * widest * 4)
        with self.strips(TILE, lambda _: widest) as strip:
            self.group, self.first, self.end, self.left, self.right = strip
            self.data = self.matrix(self.group)
            self.scales = a.scales + self.group * a.depth // format.run * a.width
            k.clear(self.sums, (self.end - self.first) * (self.right - self.left) * 4)
            with k.loop(0, a.depth, TILE) as top, k.loop(self.left, self.right, TILE) as column:
                (self.decode_transposed if weight.transposed else self.decode)(top, column)
                k.batches(
                    self.first, self.end, _TOKENS_AT_ONCE, lambda some: self.multiply(some, top, column)
                )
            self.write_strip()

    def sum_address(self, token: Value, column: Value) -> Value:
        tile, tokens = (column - self.left) // TILE, self.end - self.first
        address: Value = self.sums + ((tile * tokens + token - self.first) * TILE + column % TILE) * 4
        return address

    def store_pairs(self, address: Value, source: Value, places: list[int]) -> None:
        """Decode the 32 codes at `places` in a vector of packed bytes."""
        k, table = self.k, _table(self.format.grid)
        assert table is not None
        words = source.take([place * self.bits // 8 for place in places for _ in range(2)]).view(I16)
        first = k.vector(I16, table.first)
        if self.bits == 4:
            k.store(address, first.permuted(words >> k.vector(I16, [place % 2 * 4 for place in places])))
            return
        code = words + table.turn & 0x7F
        size = (code < 32).where(first.permuted(code), (code << table.shift) + table.offset)
        k.store(address, size | words & -0x8000)

    def store_factors(self, block: int, vector: int, byte: Value) -> None:
        values = scales.value(self.k, byte, self.format)
        if self.format.is_mx:  # a weight that saturates float32 is not the product of its code and scale
            values = (byte.to(I32) >= NAN_SCALE - 1 - self.format.grid.emax).where(math.nan, values)
        self.k.store(self.factors + (block * _VECTORS + vector) * 64, values)

    def decode(self, top: Value, column: Value) -> None:
        """The weight is stored `[K, N]`, so a pair comes from two rows."""
        k, size, row_bytes = self.k, TILE * self.bits // 8, self.a.width * self.bits // 8
        with k.loop(0, TILE // 2) as pair:
            source = self.data + (top + 2 * pair) * row_bytes + column * self.bits // 8
            rows = [k.load(source + row * row_bytes, I8, size) for row in range(2)]
            for row in range(2):
                k.prefetch(source + (TILE + row) * row_bytes)
            for vector in range(_VECTORS):
                places = [vector * _LANES + lane + row * TILE for lane in range(_LANES) for row in range(2)]
                self.store_pairs(self.tile + (pair * _VECTORS + vector) * 64, rows[0].joined(rows[1]), places)
        for block in range(self.blocks):
            source = self.scales + (top // self.format.run + block) * self.a.width + column
            k.prefetch(source + self.blocks * self.a.width)
            for vector in range(_VECTORS):
                self.store_factors(block, vector, k.load(source + vector * _LANES, I8, _LANES))

    def decode_transposed(self, top: Value, column: Value) -> None:
        """The weight is stored `[N, K]`. Sixteen rows are transposed as 32-bit words, still packed."""
        k, row_bytes = self.k, self.a.depth * self.bits // 8
        count, pairs = TILE * self.bits // 32, 16 // self.bits  # words in a row, and pairs in a word
        with k.loop(0, _VECTORS) as quarter:
            source = self.data + (column + quarter * _LANES) * row_bytes + top * self.bits // 8
            words = [k.load(source + row * row_bytes, I32, count) for row in range(_LANES)]
            ahead = (
                self.data + (column + TILE) * row_bytes + (top * TILE * self.bits // 8) + quarter * count * 64
            )
            for line in range(count):
                k.prefetch(ahead + line * 64)
            if count < _LANES:
                words = [low.joined(high) for low, high in zip(words[::2], words[1::2], strict=True)]
            for _ in range(count.bit_length() - 1):  # each stage moves one bit of the index to the top
                neighbours = list(zip(words[::2], words[1::2], strict=True))
                words = [a.take(range(odd, 32, 2), b).opaque() for odd in range(2) for a, b in neighbours]
            for pair in range(TILE // 2):
                places = [2 * (lane * pairs + pair % pairs) + i for lane in range(_LANES) for i in range(2)]
                address = self.tile + (pair * _VECTORS + quarter) * 64
                self.store_pairs(address, words[pair // pairs].view(I8), places)
        across, staging = self.a.depth // self.format.run, k.buffer(TILE * self.blocks)
        source = self.scales + column * across + top // self.format.run
        for line in range(self.blocks):
            k.prefetch(self.scales + (column + TILE) * across + top * self.blocks + line * 64)
        with k.loop(0, TILE, 8) as rows:
            for row in range(8):
                bytes_of_row = k.load(source + (rows + row) * across, I8, self.blocks)
                k.store(staging + (rows + row) * self.blocks, bytes_of_row)
        for vector in range(_VECTORS):
            some = k.load(staging + vector * _LANES * self.blocks, I8, _LANES * self.blocks)
            for block in range(self.blocks):
                self.store_factors(block, vector, some.take(range(block, _LANES * self.blocks, self.blocks)))

    def multiply(self, tokens: list[Value], top: Value, column: Value) -> None:
        k, a, pairs = self.k, self.a, self.format.run // 2
        xs = [a.tokens + a.token_count * 4 + (token * a.depth + top) * 2 for token in tokens]
        totals = self.sum_address(tokens[0], column)
        with k.loop(0, self.blocks) as block:
            partials = [[k.variable(k.constant(F32, 0, _LANES)) for _ in range(_VECTORS)] for _ in tokens]
            with k.loop(block * pairs, block * pairs + pairs, 2) as start:
                for pair in (start, start + 1):
                    row = self.tile + pair * _VECTORS * 64
                    weights = [k.load(row + vector * 64, I32, _LANES) for vector in range(_VECTORS)]
                    for x, of_token in zip(xs, partials, strict=True):
                        both = k.load(x + pair * 4, I32).splat(_LANES)
                        for weight, partial in zip(weights, of_token, strict=True):
                            partial.value = partial.value.plus_pair_products(weight, both)
            for vector in range(_VECTORS):
                factor = k.load(self.factors + (block * _VECTORS + vector) * 64, F32, _LANES)
                for number, of_token in enumerate(partials):
                    slot = totals + (number * _VECTORS + vector) * 64
                    k.store(slot, k.load(slot, F32, _LANES).plus_product(of_token[vector].value, factor))

    def write_strip(self) -> None:
        k = self.k
        with k.loop(self.first, self.end) as token, k.loop(self.left, self.right, 32) as column:
            sums = self.times_global_scale(k.load(self.sum_address(token, column), F32, 32), self.group)
            self.write(self.group, token, column, sums * k.load(self.a.tokens + token * 4, F32))


def source(weight: Weight, dtype: torch.dtype) -> str:
    return _Pairs(weight, dtype).k.finish()
