"""Operands as bfloat16 strips for Intel's matrix unit, and the kernels that pack them.

A strip has one tile for each run of 32 positions, and then a line of float32 scales for each run. A tile of
the right operand has a line for each pair of positions, and one of the left operand has a line for each lane.

A scale goes into the values where they stay exact. Any other is kept apart, and multiplies the sums.
"""

import math
from collections.abc import Sequence

import torch

from mxarray.formats import Element, Format
from mxarray.formats.element import significant_bits
from mxarray.formats.scaling import TINY
from mxarray.primitives.backends.cpu.jit.amx import TILE_BYTES
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, Value
from mxarray.primitives.backends.cpu.kernels import decode, floats, pack, quads
from mxarray.primitives.backends.cpu.kernels.strips import LANES, LINE, RUN, Storage

DEPTH = 512
"""The positions that a strip holds. Two strips stay in the first-level cache."""
SCALES = DEPTH // RUN * TILE_BYTES
STRIP_BYTES = SCALES + (DEPTH // RUN + 1) * LINE
GAIN = 2.0**24
"""On each operand. The unit flushes subnormals, and with it those are too small for float32 as well."""
# Up to this size, no sum of fewer than 2**19 terms overflows.
_LARGEST = 2.0**30


def _sizes(element: Element) -> list[float]:
    return [abs(v) for v in map(element.value, range(1 << element.bits)) if v and math.isfinite(v)]


def span_apart(storage: Storage) -> int | None:
    """How many positions share a scale that is kept apart: 0 for all. None if the operand does not suit."""
    format, spans = storage.format, storage.spans
    if isinstance(format, torch.dtype) or spans is None:
        return 0 if format == torch.bfloat16 else None
    sizes = _sizes(format.grid)
    if storage.has_zero_point or format.grid.value(0) != 0 or significant_bits(format.grid) > 8:
        return None
    if min(sizes) < TINY or max(sizes) > _LARGEST or (storage.along(spans) or 0) % (RUN // 2):
        return None
    apart = (None if format.fits_bfloat16 else spans, storage.outer_spans)
    span = math.gcd(*(storage.along(each) or 0 for each in apart if each))
    return None if span % RUN else span


def _transpose(k: Kernel, tile: Value) -> None:
    """In place, as 16 x 16 pairs."""
    quarters = [
        quads.row_pieces(lambda row, first=first: k.load(tile + row * LINE + first, I8, 16))  # type: ignore[misc]
        for first in range(0, LINE, 16)
    ]
    for number, line in enumerate([line for pieces in quarters for line in quads.transposed(pieces)]):
        k.store(tile + number * LINE, line)


def _raise_alarm(packer: pack.Packer, condition: Value) -> None:
    with packer.k.when(condition):
        packer.k.store(packer.window.aside, packer.k.constant(I8, 1))


def _times(pairs: Value, factor: Value | float) -> Value:
    """The products must be exact in bfloat16."""
    even, odd = ((half.view(F32) * factor).view(I32) for half in (pairs << 16, pairs & -(1 << 16)))
    result: Value = even >> 16 | odd & -(1 << 16)
    return result


def _plain_source(storage: Storage, is_left: bool) -> str:
    packer = pack.Packer(storage, 16, STRIP_BYTES, 0)
    k, height, width = packer.k, *((RUN, LANES) if storage.sums_rows else (LANES, RUN))
    most = k.variable(k.constant(I16, 0, RUN))
    with packer.runs() as run:
        tile = run.strip + run.position // RUN * TILE_BYTES
        start, stride = packer.padded(run, (run.lanes < LANES) | (run.depth < RUN))
        rows = [k.load(start + row * stride, I16, width) for row in range(height)]
        lines = list(map(quads.interleaved, rows[::2], rows[1::2])) if storage.sums_rows else rows
        for number, line in enumerate(lines):
            k.store(tile + number * LINE, _times(line.view(I32), GAIN))
            most.value = most.value.max(line & 0x7FFF)
        if storage.sums_rows == is_left:
            _transpose(k, tile)
        k.store(run.strip + SCALES + run.position // RUN * LINE, k.constant(F32, 1, LANES))
    _raise_alarm(packer, ~(floats.widen(most.value, torch.bfloat16) <= _LARGEST).all())
    return k.finish()


class _CodePacker(pack.CodeReader):
    def __init__(self, storage: Storage, format: Format, is_left: bool) -> None:
        super().__init__(storage, format, STRIP_BYTES, 0)
        self.is_left, element = is_left, format.grid
        values = [element.value(code % (1 << element.bits)) * GAIN for code in range(256)]
        self.table = torch.tensor(values, device="cpu").bfloat16().view(torch.int16).tolist()
        pairs = zip(values, values[128:], strict=False)
        self.has_sign_bit = all(a == -b or (math.isnan(a) and math.isnan(b)) for a, b in pairs)
        assert storage.spans is not None
        self.block = math.gcd(RUN, storage.along(storage.spans) or 0)

    def _look_up(self, table: Sequence[int], codes: Value) -> Value:
        def among(first: int, count: int) -> Value:
            return self.k.vector(I8, table[first : first + count]).bytes_at(codes)

        if self.format.grid.bits <= 6:
            return among(0, 64)
        return among(0, 128) if self.has_sign_bit else (codes < 0).where(among(128, 128), among(0, 128))

    def _lines(self, quad: Value) -> list[Value]:
        """The elements of four positions without their scales, as two lines of pairs."""
        order = [
            f + 4 * lane + half + i
            for f in range(0, LINE, 16)
            for half in (0, 2)
            for lane in range(4)
            for i in (0, 1)
        ]
        codes = quad.take(order).opaque()
        low, high = (self._look_up([bits >> shift & 0xFF for bits in self.table], codes) for shift in (0, 8))
        if self.has_sign_bit:
            high |= codes & 0x80
        return [line.view(I32) for line in quads.zipped(low, high)]

    def _pack_block(self, run: pack.Run, first: int, staged: Value, tile: Value) -> Value:
        """Gives the scale that is kept apart."""
        k, folds = self.k, self.format.fits_bfloat16
        scale, outer = self.scales_at(run, run.position + first)
        total = scale if outer is None else decode.two_scales(scale, outer)
        apart = total if not folds else k.constant(F32, 1, LANES) if outer is None else outer
        limit = _LARGEST / max(_sizes(self.format.grid))
        _raise_alarm(
            self, ~((scale.abs() <= limit) & (total.abs() <= limit) & (apart.abs() <= _LARGEST)).all()
        )
        found = (k.load(staged + place * LANES, I8, LINE) for place in range(first, first + self.block, 4))
        for number, line in enumerate((line for quad in found for line in self._lines(quad)), first // 2):
            k.store(tile + number * LINE, _times(line, scale) if folds else line)
        return apart

    def source(self) -> str:
        k = self.k
        with self.runs() as run:
            staged, tile = self.staged(run), run.strip + run.position // RUN * TILE_BYTES
            k.store(run.strip + SCALES + run.position // RUN * LINE, self._pack_block(run, 0, staged, tile))
            if self.block < RUN:
                with k.when(run.depth > self.block):
                    self._pack_block(run, self.block, staged, tile)
                with k.when(run.depth <= self.block):
                    k.store(tile + TILE_BYTES // 2, k.constant(I8, 0, TILE_BYTES // 2))
            if self.is_left:
                _transpose(k, tile)
        return k.finish()


def source(storage: Storage, is_left: bool) -> str:
    """The window's `aside` is the address of the product's alarm."""
    if isinstance(storage.format, torch.dtype):
        return _plain_source(storage, is_left)
    return _CodePacker(storage, storage.format, is_left).source()
