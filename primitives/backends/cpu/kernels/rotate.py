"""The Hadamard kernel. Its butterflies are those of the reference, in the same order."""

from typing import Any, NamedTuple

import torch

from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I32, Value
from mxarray.primitives.backends.cpu.kernels import floats
from mxarray.primitives.backends.cpu.kernels.tiles import Tile
from mxarray.primitives.backends.emulated.rotation import norm

_COLUMN_LANES = 16
_REGISTER_STAGES = 2


class Arguments(NamedTuple):
    out: Any
    signs: Any
    mask: Any
    """Of a masking kernel: a bool for each value, which it then reads as zero."""


class _Rotate(Tile):
    def __init__(self, size: int, axis: int, inverse: bool, dtype: torch.dtype, masks: bool) -> None:
        super().__init__(dtype, size if axis == -1 else _COLUMN_LANES)
        self.a, self.size, self.inverse = self.k.arguments(Arguments), size, inverse
        self.masks = masks
        # The float32 lanes hold the even bfloat16 values and then the odd ones, which takes no shuffle.
        self.order = sorted(range(self.lanes), key=lambda lane: lane % 2 * (dtype == torch.bfloat16))
        self.halves = [1 << stage for stage in range(size.bit_length() - 1)]

    def widened(self, bits: Value) -> Value:
        if self.dtype != torch.bfloat16:
            return floats.widen(bits, self.dtype)
        return (bits.view(I32) << 16).joined(bits.view(I32) & -(1 << 16)).view(F32)

    def narrowed(self, values: Value) -> Value:
        if self.dtype != torch.bfloat16:
            return floats.narrow(values, self.dtype)
        rounded, half = floats.bfloat16_above(values), self.lanes // 2
        even, odd = rounded.take(range(half)), rounded.take(range(half, self.lanes))
        return even >> 16 | odd & -(1 << 16)

    def read(self, row: Value, column: Value, count: Value | None, sign: Value) -> Value:
        bits = self.load(self.source(row), column, count)
        if self.masks:
            mask = self.k.load(
                self.row(self.a.mask, row, self.tiling.columns) + column, I8, self.lanes, count
            )
            bits &= (mask - 1).to(self.bits, signed=True)
        values = self.widened(bits)
        return values if self.inverse else values * sign

    def write(
        self, row: Value, column: Value, count: Value | None, values: Value, factor: Any, sign: Value
    ) -> None:
        size = self.dtype.itemsize
        result = self.narrowed(values * (sign * factor if self.inverse else factor))
        target = self.row(self.a.out, row, self.tiling.columns * size) + column * size
        self.k.store(target, result, None if count is None else count * size)

    def along_rows(self) -> None:
        """A run is one vector, and a stage is a shuffle."""
        k, order = self.k, self.order
        sign = k.load(self.a.signs, F32, self.size).take(order)
        with k.loop(self.top, self.bottom) as row:

            def body(column: Value, count: Value | None) -> None:
                self.prefetch(self.source(row), column + self.tiling.columns)
                values, factor = self.read(row, column, count, sign), k.constant(F32, 1, self.size)
                for half in self.halves:
                    flip = k.vector(F32, [-1.0 if i & half else 1.0 for i in order])
                    mixed = values.take([order.index(i ^ half) for i in order]).plus_product(values, flip)
                    if count is None:
                        values, factor = mixed, k.constant(F32, norm(2 * half), self.size)
                    else:
                        active = (k.vector(I32, order) | 2 * half - 1) < count.to(I32)
                        values, factor = active.where(mixed, values), active.where(norm(2 * half), factor)
                self.write(row, column, count, values, factor, sign)

            k.vectors(self.left, self.right, self.size, body)

    def along_columns(self) -> None:
        """A band is a run. It falls into powers of two, and a few columns of one piece fit on the stack."""
        k, place = self.k, self.k.variable(self.top * 0)
        for piece in [self.size, *self.halves[::-1]]:
            with k.when(((self.bottom - self.top) & piece).differs(0)):
                self.piece(place.value, piece)
                place.value += piece

    def piece(self, first: Value, size: int) -> None:
        k, step = self.k, self.lanes * 4
        stack, halves = k.buffer(size * step), [half for half in self.halves if half < size]
        rounds = [halves[i : i + _REGISTER_STAGES] for i in range(0, len(halves), _REGISTER_STAGES)] or [[]]

        def stages(column: Value, count: Value | None, some: list[int]) -> None:
            """Load the rows that these stages mix, do their butterflies in registers, and store them."""
            low, width = some[0] if some else 1, 1 << len(some)
            with k.loop(0, size // width) as number:
                places = [number // low * low * width + number % low + i * low for i in range(width)]
                rows = [self.top + first + place for place in places]
                signs = [k.load(self.a.signs + (first + place) * 4, F32) for place in places]
                if some is rounds[0]:
                    values = [
                        self.read(row, column, count, sign) for row, sign in zip(rows, signs, strict=True)
                    ]
                    for row in rows:
                        self.prefetch(self.source(row + self.size), column)
                else:
                    values = [k.load(stack + place * step, F32, self.lanes) for place in places]
                for bit in (1 << stage for stage in range(len(some))):
                    values = [
                        values[i ^ bit] - values[i] if i & bit else values[i] + values[i ^ bit]
                        for i in range(width)
                    ]
                for row, place, value, sign in zip(rows, places, values, signs, strict=True):
                    if some is rounds[-1]:
                        self.write(row, column, count, value, norm(size), sign)
                    else:
                        k.store(stack + place * step, value)

        def body(column: Value, count: Value | None) -> None:
            for some in rounds:
                stages(column, count, some)

        k.vectors(self.left, self.right, self.lanes, body)


def source(size: int, axis: int, inverse: bool, dtype: torch.dtype, masks: bool = False) -> str:
    kernel = _Rotate(size, axis, inverse, dtype, masks)
    kernel.along_rows() if axis == -1 else kernel.along_columns()
    return kernel.k.finish()
