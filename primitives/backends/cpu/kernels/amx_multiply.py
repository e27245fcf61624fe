"""The kernel of a packed product on Intel's matrix unit, which sums 32 x 32 results at a time."""

import torch

from mxarray.formats.scaling import TINY
from mxarray.primitives.backends.cpu.jit import amx
from mxarray.primitives.backends.cpu.jit.amx import TILE_BYTES
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I64, Number, Value
from mxarray.primitives.backends.cpu.kernels import floats
from mxarray.primitives.backends.cpu.kernels.amx_strips import DEPTH, GAIN, SCALES, STRIP_BYTES
from mxarray.primitives.backends.cpu.kernels.product_tiles import Tile, Tiles
from mxarray.primitives.backends.cpu.kernels.strips import LANES, LINE, RUN

SIDE = 2 * LANES
_BAND = 128
_SQUARE = 4 * TILE_BYTES
# Registers 0 to 3 have the sums.
_LEFT, _RIGHT = 4, 6


def scratch_bytes(height: int, width: int, depth: int) -> int:
    """For tiles of this size, in multiples of `SIDE`."""
    return (_BAND + width) // LANES * STRIP_BYTES + (height * width * 4 if depth > DEPTH else _SQUARE)


class _Product(Tiles):
    def __init__(self, span: int, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.span = span
        with amx.registers(self.k) as self.unit:
            self.fill_all(SIDE)

    def fill(self, tile: Tile) -> None:
        k, alarm, rights = self.k, self.g.alarm, self.scratch + _BAND // LANES * STRIP_BYTES
        with k.loop(0, tile.depth, DEPTH) as done:
            depth, step = (tile.depth - done).min(DEPTH), (tile.depth > DEPTH).to(I64) * _SQUARE
            sums = k.variable(rights + self.g.tile_width // LANES * STRIP_BYTES)
            self.pack(1, tile, (rights, alarm), k.constant(I64, 0), tile.width, done, depth)
            with k.loop(0, tile.height, _BAND) as band:
                rows = (tile.height - band).min(_BAND)
                self.pack(0, tile, (self.scratch, alarm), band, rows, done, depth)
                with k.loop(0, rows, SIDE) as row, k.loop(0, tile.width, SIDE) as column:
                    left, right = (
                        self.scratch + row // LANES * STRIP_BYTES,
                        rights + column // LANES * STRIP_BYTES,
                    )
                    out = tile.out + (band + row) * self.stride + column * self.dtype.itemsize
                    height, is_last = (rows - row).min(SIDE), done + depth >= tile.depth
                    with k.when(is_last), k.loop(0, height) as line:
                        for offset in range(0, SIDE * self.dtype.itemsize, LINE):
                            k.prefetch(out + line * self.stride + 2 * SIDE * self.dtype.itemsize - 1 - offset)
                    self.ahead = sums.value + step
                    for strips, is_due in ((2, height > LANES), (1, height <= LANES)):
                        with k.when(is_due):
                            add = self._add_scaled if self.span else self._add
                            add(sums.value, left, right, strips, depth, done.equals(0))
                    with k.when(is_last):
                        self._write(out, sums.value, left, right, height, tile.width - column)
                    sums.value += step

    def _multiply(self, left: Value, right: Value, strips: int, start: Number, stop: Value) -> None:
        k, unit = self.k, self.unit
        with k.loop(start, stop, RUN) as position:
            offset = position * (TILE_BYTES // RUN)
            for line in range(0, _SQUARE * RUN // DEPTH, LINE):
                k.prefetch(self.ahead + position * (_SQUARE // DEPTH) + line)
            for column in range(2):  # the right tiles come from further away, so they are asked for first
                unit.stream(_RIGHT + column, right + column * STRIP_BYTES + offset)
                for row in range(strips):
                    if column == 0:
                        unit.load(_LEFT + row, left + row * STRIP_BYTES + offset)
                    unit.add_product(2 * row + column, _LEFT + row, _RIGHT + column)

    def _add(
        self, sums: Value, left: Value, right: Value, strips: int, depth: Value, is_first: Value
    ) -> None:
        """Where the scales are the same for the whole sum, and wait for its end."""
        k, unit, registers = self.k, self.unit, range(2 * strips)
        with k.when(is_first):
            for number in registers:
                unit.clear(number)
        with k.when(~is_first):
            for number in registers:
                unit.stream(number, sums + number * TILE_BYTES)
        self._multiply(left, right, strips, 0, depth)
        for number in registers:
            unit.store(number, sums + number * TILE_BYTES)

    def _add_scaled(
        self, sums: Value, left: Value, right: Value, strips: int, depth: Value, is_first: Value
    ) -> None:
        """Where they change after each `span`."""
        k, unit, part = self.k, self.unit, self.k.buffer(_SQUARE)
        with k.when(is_first):
            k.store(sums, k.constant(I8, 0, 2 * strips * TILE_BYTES))
        with k.loop(0, depth, self.span) as start:
            for number in range(2 * strips):
                unit.clear(number)
            self._multiply(left, right, strips, start, (start + self.span).min(depth))
            for number in range(2 * strips):
                unit.store(number, part + number * TILE_BYTES)
            scales = SCALES + start // RUN * LINE
            columns = [k.load(right + column * STRIP_BYTES + scales, F32, LANES) for column in range(2)]
            for strip in range(strips):
                for row in range(LANES):
                    factor = k.load(left + strip * STRIP_BYTES + scales + row * 4, F32)
                    for column, of_column in enumerate(columns):
                        place = (2 * strip + column) * TILE_BYTES + row * LINE
                        total, found = (k.load(each + place, F32, LANES) for each in (sums, part))
                        k.store(sums + place, total.plus_product(found * factor, of_column))

    def _narrow(self, low: Value, high: Value) -> Value:
        k, both = self.k, low.joined(high)
        if self.dtype != torch.bfloat16:
            return floats.narrow(both, self.dtype)
        result = k.variable(low.to_bfloat16(high))
        with k.when(((both.abs() < TINY) & both.differs(0)).bits().differs(0)):
            result.value = floats.narrow(both, self.dtype, any_nan=True)
        return result.value

    def _write(self, out: Value, sums: Value, left: Value, right: Value, height: Value, width: Value) -> None:
        k, dtype = self.k, self.dtype
        columns = [k.load(right + column * STRIP_BYTES + SCALES, F32, LANES) for column in range(2)]
        for is_whole in (True, False):
            with k.when(width >= SIDE if is_whole else width < SIDE), k.loop(0, height) as row:
                place = sums + row // LANES * (2 * TILE_BYTES) + row % LANES * LINE
                low, high = (k.load(place + column * TILE_BYTES, F32, LANES) for column in range(2))
                if not self.span:
                    factor = k.load(left + row // LANES * STRIP_BYTES + SCALES + row % LANES * 4, F32)
                    low, high = low * factor * columns[0], high * factor * columns[1]
                values = self._narrow(low * GAIN**-2, high * GAIN**-2)
                k.store(out + row * self.stride, values, None if is_whole else width * dtype.itemsize)


def source(span: int, dtype: torch.dtype) -> str:
    """`span` positions share the scales that are kept apart. It divides `DEPTH`, or is 0 for all."""
    return _Product(span, dtype).k.finish()
