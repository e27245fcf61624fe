"""A window of a tile, as float32 on the stack, in which each lane is a run along the blocked axis.

Runs along rows are transposed on the way in and out. So maxima, sums and butterflies never cross lanes, and
one piece of code serves both axes.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from mxarray.primitives.backends.cpu.jit import compiler, integers
from mxarray.primitives.backends.cpu.jit.kernel import Variable
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, I64, Type, Value, width_of
from mxarray.primitives.backends.cpu.kernels import codes, floats
from mxarray.primitives.backends.cpu.kernels.tiles import LANES, Tile
from mxarray.primitives.backends.emulated.rotation import norm

_VALUES = 4096
"""In a sheet, unless its runs are longer than 128."""
_STAGES = {16: [4], 32: [3, 2], 64: [3, 3], 128: [4, 3], 256: [4, 4]}
"""For each size of rotation, how many stages are done in registers in each round."""


_Finish = Callable[[list[Value], Value, list[Value], Value | float], None]
"""Takes some places, their first lane, their sums after the last stage, and the factor that those lack."""


class Shape(NamedTuple):
    places: int
    lanes: int

    @staticmethod
    def of(axis: int, unit: int) -> "Shape":
        """With room for whole runs of `unit`. Rows of the tensor are read in stretches of at least 128."""
        places = max(unit, _VALUES // LANES if axis == -1 else LANES)
        return Shape(places, max(_VALUES // places, LANES))

    def extent(self, axis: int) -> tuple[int, int]:
        """The rows and columns of the tensor that it holds."""
        return (self.lanes, self.places) if axis == -1 else (self.places, self.lanes)


def _interleaved(vectors: list[Value]) -> list[Value]:
    """Transposes each square of 128 bits by 128 bits, with the unpacking shuffles that every CPU has."""
    side, lanes = len(vectors), vectors[0].lanes or 0
    for _ in range(side.bit_length() - 1):
        vectors = [
            vectors[i // 2].take(
                [j - j % side + (i % 2 * side + j % side) // 2 + j % 2 * lanes for j in range(lanes)],
                vectors[i // 2 + side // 2],
            )
            for i in range(side)
        ]
    return vectors


def _butterflies(values: list[Value]) -> list[Value]:
    for bit in (1 << stage for stage in range(len(values).bit_length() - 1)):
        values = [
            values[i ^ bit] - value if i & bit else value + values[i ^ bit] for i, value in enumerate(values)
        ]
    return values


class Sheet(Tile):
    """Its runs lie along `axis`. Its arguments go on with the address of the signs of its `rotation`."""

    def __init__(self, dtype: torch.dtype, axis: int, shape: Shape, rotation: int) -> None:
        super().__init__(dtype, LANES)
        self.axis, self.shape, self.rotation = axis, shape, rotation
        self._signs = self.k.argument()
        self.register = max(integers.vector_bytes(compiler.host()) // 4, 8)
        self.values = self.array(shape.places, F32)
        self._transposed = self.k.buffer(shape.lanes * shape.places) if axis == -1 else None

    def array(self, rows: int, scalar: Type) -> "Array":
        return Array(self, rows, scalar)

    @contextmanager
    def each(self) -> Iterator[None]:
        """Loop over the sheets of the tile, which start at `row0, column0`."""
        k, (height, width) = self.k, self.shape.extent(self.axis)
        with k.loop(self.top, self.bottom, height) as top, k.loop(self.left, self.right, width) as left:
            self.row0, self.column0 = top, left
            self.rows, self.columns = (self.bottom - top).min(height), (self.right - left).min(width)
            self.length, self.count = (self.columns, self.rows)[:: 1 if self.axis == -1 else -1]
            self.width = self.count + (LANES - 1) & -LANES
            size, is_last = self.dtype.itemsize, left + width >= self.right
            self._next = is_last.where(
                self.source(top + height) + self.left * size, self.source(top) + (left + width) * size
            )
            self._fetched = k.variable(top * 0)
            yield

    def prefetch_next(self) -> None:
        """The next `LANES` values of the next sheet."""
        index, width = self._fetched.value, self.shape.extent(self.axis)[1]
        self.prefetch(self._next + index // width * self.tiling.columns * self.dtype.itemsize, index % width)
        self._fetched.value = index + LANES

    def read(self, padding: int) -> None:
        """Fill `values`, with zeros up to a multiple of `padding` places.

        Spare lanes repeat the last row, or are zero if they are columns.
        """
        self._read_rows() if self.axis == -1 else self._read_columns()
        if self.rotation:
            self._rotate(self._put_rotated)
        with self.k.when((spare := 0 - self.length & padding - 1) > 0):
            self.k.clear(self.values.address(self.length, 0), spare * self.shape.lanes * 4)

    def largest_rotated(self, largest: Variable) -> None:
        """Raise a register of float32 bits to the rotated magnitudes. Rounding keeps their order."""
        self._read_rows() if self.axis == -1 else self._read_columns()

        def take(places: list[Value], lane: Value, sums: list[Value], factor: Value | float) -> None:
            for _ in range(len(places) * self.register // LANES):
                self.prefetch_next()
            size = functools.reduce(Value.max, [each.abs().view(I32) for each in sums]).view(F32)
            largest.value = largest.value.max(self._as_stored(size * factor).abs().view(I32))

        self._rotate(take)

    def _put_read(self, place: Value, lane: Value | int, values: Value) -> None:
        if self.rotation:
            values *= self.k.load(self._signs + place % self.rotation * 4, F32)
        self.values.put(place, lane, values)

    def _read_columns(self) -> None:
        with self.k.loop(0, self.length) as place:
            source = self.source(self.row0 + place) + self.column0 * self.dtype.itemsize

            def body(lane: Value, count: Value | None) -> None:
                self._put_read(place, lane, floats.widen(self.load(source, lane, count), self.dtype))

            self.k.vectors(0, self.count, LANES, body)

    def _places_of(self, words: Value) -> list[Value]:
        """The one or two float32 values in each 32-bit word."""
        if self.dtype == torch.bfloat16:
            return [(words << 16).view(F32), (words & -(1 << 16)).view(F32)]
        halves = [words] if self.dtype == torch.float32 else [words.to(I16), (words >> 16).to(I16)]
        return [floats.widen(half, self.dtype) for half in halves]

    def _read_rows(self) -> None:
        k, size = self.k, self.dtype.itemsize
        with k.loop(0, self.width, 8) as lane:
            rows = [self.row0 + (lane + i).min(self.count - 1) for i in range(8)]
            sources = [self.source(row) + self.column0 * size for row in rows]

            def body(place: Value, count: Value | None) -> None:
                length = None if count is None else count * size
                pieces = [k.load(source + place * size, I32, 4, length) for source in sources]
                words = _interleaved([pieces[i].joined(pieces[i + 4]) for i in range(4)])
                for i, values in enumerate(values for word in words for values in self._places_of(word)):
                    self._put_read(place + i, lane, values)

            k.vectors(0, self.length, 16 // size, body)

    def _as_stored(self, values: Value) -> Value:
        """Rounded to the input's dtype, as the result of a rotation is."""
        if self.dtype == torch.bfloat16:
            return (floats.bfloat16_above(values) & -(1 << 16)).view(F32)
        return floats.widen(floats.narrow(values, self.dtype), self.dtype)

    def _put_rotated(
        self, places: list[Value], lane: Value, sums: list[Value], factor: Value | float
    ) -> None:
        for place, values in zip(places, sums, strict=True):
            self.values.put(place, lane, self._as_stored(values * factor))

    def _rotate(self, finish: _Finish) -> None:
        k, apart, whole = self.k, 1, self.length & -self.rotation
        for stages in _STAGES[self.rotation]:
            count = 1 << stages
            with k.loop(0, whole // count) as number, k.loop(0, self.width, self.register) as lane:
                first = number // apart * (apart * count) + number % apart
                places = [first + i * apart for i in range(count)]
                sums = _butterflies([self.values.get(place, lane, self.register) for place in places])
                if apart * count == self.rotation:
                    finish(places, lane, sums, norm(self.rotation))
                else:
                    for place, values in zip(places, sums, strict=True):
                        self.values.put(place, lane, values)
            apart *= count
        with k.when(whole < self.length):
            self._rotate_short_run(whole, self.length - whole, finish)

    def _rotate_short_run(self, first: Value, rest: Value, finish: _Finish) -> None:
        """It falls into powers of two. A stage acts on those that are longer than its distance."""
        k, stages = self.k, self.rotation.bit_length() - 1
        with k.loop(0, stages) as stage, k.loop(0, self.width, self.register) as lane:
            half = k.constant(I64, 1) << stage
            mixed = rest & 0 - 2 * half
            with k.loop(0, mixed // 2) as pair:
                low = first + pair + (pair & 0 - half)
                both = _butterflies([self.values.get(low + i * half, lane, self.register) for i in (0, 1)])
                for i, values in enumerate(both):
                    self.values.put(low + i * half, lane, values)
            factor = k.lookup(F32, [norm(1 << i) for i in range(stages)], stage)
            with k.loop(first + mixed, first + mixed + (rest & half)) as place:
                finish([place], lane, [self.values.get(place, lane, self.register)], factor)

    def _as_rows(self, array: "Array", places: Value) -> tuple[Value, int]:
        """The address and stride of some places of bytes, laid out as in the tensor."""
        if self._transposed is None:
            return array.address(0, 0), self.shape.lanes
        k, stride = self.k, self.shape.places
        with k.loop(0, places, 16) as first:
            for lane, both in enumerate(_interleaved([array.get(first + i, 0, LANES) for i in range(16)])):
                for start in (0, 16):
                    target = self._transposed + (start + lane) * stride + first
                    k.store(target, both.take(range(start, start + 16)))
        return self._transposed, stride

    def prefetch_codes(self, data: Value, row_bytes: Value, bits: int) -> None:
        start = self.row(data, self.row0, row_bytes) + self.column0 * bits // 8
        with self.k.loop(0, self.rows) as row:
            for offset in range(0, self.shape.extent(self.axis)[1] * bits // 8, 64):
                self.k.prefetch(start + row * row_bytes + offset)

    def write_codes(self, array: "Array", data: Value, row_bytes: Value, bits: int) -> None:
        k, (source, stride) = self.k, self._as_rows(array, self.length)
        start, width = self.row(data, self.row0, row_bytes) + self.column0 * bits // 8, stride

        def write(row: Value, column: Value, count: Value | None) -> None:
            found = k.load(source + row * stride + column, I8, LANES)
            codes.store_codes(k, start + row * row_bytes, column, found, bits, count)

        with k.when(self.columns.equals(width)), k.loop(0, self.rows) as row:
            for column in range(0, width, LANES):
                write(row, k.constant(I64, column), None)
        with k.when(self.columns < width), k.loop(0, self.rows) as row:
            k.vectors(0, self.columns, LANES, lambda column, count: write(row, column, count))

    def write_scales(self, array: "Array", target: Value, row_bytes: Value, block: int, across: int) -> None:
        """`array` has a row of bytes for each block, in which `across` neighbouring lanes are equal."""
        k, blocks = self.k, (self.length + (block - 1)) // block
        source, stride = self._as_rows(array, blocks)
        if self.axis == -1:
            rows, columns, most = self.count, blocks, self.shape.places // block
        else:
            rows, columns, most = blocks, (self.count + (across - 1)) // across, self.shape.lanes // across

        def write(size: Value | None) -> None:
            with k.loop(0, rows) as row:
                found = k.load(source + row * stride, I8, most * across).take(range(0, most * across, across))
                k.store(target + row * row_bytes, found, size)

        with k.when(columns.equals(most)):
            write(None)
        with k.when(columns < most):
            write(columns)


class Array:
    """Rows on the stack, each with a number for every lane of a sheet."""

    def __init__(self, sheet: Sheet, rows: int, scalar: Type) -> None:
        self._k, self._scalar, self._size = sheet.k, scalar, width_of(scalar) // 8
        self._stride = sheet.shape.lanes * self._size
        self._base = sheet.k.buffer(rows * self._stride)

    def address(self, row: Value | int, lane: Value | int) -> Value:
        result: Value = self._base + lane * self._size + row * self._stride
        return result

    def get(self, row: Value | int, lane: Value | int, lanes: int) -> Value:
        return self._k.load(self.address(row, lane), self._scalar, lanes)

    def put(self, row: Value | int, lane: Value | int, value: Value) -> None:
        self._k.store(self.address(row, lane), value)
