"""The kernel of a packed product in vector registers."""

from typing import Any

import torch

from mxarray.primitives.backends.cpu.jit import integers
from mxarray.primitives.backends.cpu.jit.compiler import Target
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, I64, Value
from mxarray.primitives.backends.cpu.kernels import exceptions, floats, strips
from mxarray.primitives.backends.cpu.kernels.exceptions import Strip, aside_bytes
from mxarray.primitives.backends.cpu.kernels.product_tiles import Tile, Tiles
from mxarray.primitives.backends.cpu.kernels.strips import LANES, LINE, Packing

BAND = 128
"""The rows of the left operand that are packed at a time. Stored as columns, they fill whole cache lines."""
SQUARE = LANES * LINE
"""The bytes of the sums of one left and one right strip."""
_UNROLL = 4


def scratch_bytes(packing: Packing, height: int, width: int, depth: int) -> int:
    """For tiles of this size, in multiples of `LANES`."""
    sums = height * width * 4 if depth > packing.depth else SQUARE
    return (BAND + width) // LANES * (packing.strip_bytes + aside_bytes(packing)) + sums


class _Squares:
    """Adds the product of two strips to 16 x 16 sums in memory, some rows at a time in registers."""

    def __init__(self, k: Kernel, packing: Packing, target: Target) -> None:
        self.k, self.packing, self.target = k, packing, target
        self.size = integers.vector_bytes(target)
        self.lanes, self.columns = self.size // 4, range(0, LINE, self.size)
        most = (integers.register_count(target) - 2) // len(self.columns) - 1
        self.passes = -(-LANES // most)

    def _in_passes(self, height: Value, body: Any) -> None:
        """Emit `body(first row, row count)` over the rows. Passes of one count share their code."""
        count, longer = divmod(LANES, self.passes)
        middle = longer * (count + 1)
        for start, stop, rows in ((0, middle, count + 1), (middle, LANES, count)):
            if start < stop:
                with self.k.loop(start, height.min(stop), rows) as first:
                    body(first, rows)

    def add_floats(self, sums: Value, left: Value, right: Value, height: Value, depth: Value) -> None:
        k = self.k

        def some_rows(first: Value, rows: int) -> None:
            places = [
                [sums + (first + row) * LINE + column for column in self.columns] for row in range(rows)
            ]
            totals = [[k.variable(k.load(place, F32, self.lanes)) for place in row] for row in places]

            def step(offset: Value) -> None:
                parts = [k.load(right + offset + column, F32, self.lanes) for column in self.columns]
                for row, of_row in enumerate(totals):
                    factor = k.load(left + first * 4 + offset + row * 4, F32).splat(self.lanes)
                    for total, part in zip(of_row, parts, strict=True):
                        total.value = total.value.plus_product(factor, part)

            whole = depth // _UNROLL * (_UNROLL * LINE)
            with k.loop(0, whole, _UNROLL * LINE) as offset:
                for line in range(_UNROLL):
                    step(offset + line * LINE)
            with k.loop(whole, depth * LINE, LINE) as offset:
                step(offset)
            for row, of_row in zip(places, totals, strict=True):
                for place, total in zip(row, of_row, strict=True):
                    k.store(place, total.value)

        self._in_passes(height, some_rows)

    def _plus(self, total: Value, a: Value, b: Value) -> Value:
        if self.packing.size == strips.WORDS:
            total = integers.plus_word_pairs(self.target, total, a.view(I16), b.view(I16))
        elif total.scalar == I16:
            total += integers.byte_pairs(self.target, a.view(I8), b)
        else:
            total = integers.plus_byte_quads(self.target, total, a.view(I8), b)
        # LLVM would otherwise regroup the additions, and run out of registers.
        return total.opaque() if self.target.has("avx2") else total

    def add_integers(self, sums: Value, left: Value, right: Value, height: Value, depth: Value) -> None:
        k, packing = self.k, self.packing
        in_pairs = packing.size == strips.BYTES and integers.sums_bytes_in_pairs(self.target)
        scalar, end = (
            I16 if in_pairs else I32,
            (depth + packing.block - 1) // packing.block * packing.block_bytes,
        )

        def some_rows(first: Value, rows: int) -> None:
            with k.loop(LINE, LINE + end, packing.block_bytes) as block:
                a, b = left + first * 4 + block, right + block
                zero = k.constant(I8, 0, self.size)
                starts = [
                    k.load(b + LINE + c, I8, self.size) if packing.offset else zero for c in self.columns
                ]
                totals = [[start.view(scalar) for start in starts] for _ in range(rows)]
                for line in range(packing.block_head, packing.block_bytes, LINE):
                    parts = [k.load(b + line + column, I8, self.size) for column in self.columns]
                    for row, of_row in enumerate(totals):
                        factor = k.load(a + line + row * 4, F32).splat(self.lanes)
                        of_row[:] = [
                            self._plus(t, factor, part) for t, part in zip(of_row, parts, strict=True)
                        ]
                for row, of_row in enumerate(totals):
                    row_scale = k.load(a + row * 4, F32)
                    for column, total in zip(self.columns, of_row, strict=True):
                        place = sums + (first + row) * LINE + column
                        total = integers.widened_pairs(self.target, total) if in_pairs else total
                        if packing.is_exact:
                            k.store(place, k.load(place, I32, self.lanes) + total)
                            continue
                        scales, before = k.load(b + column, F32, self.lanes), k.load(place, F32, self.lanes)
                        k.store(place, before.plus_product(total.to(F32) * row_scale, scales))

        self._in_passes(height, some_rows)

    def add_with_exceptions(
        self, sums: Value, left: Strip, right: Strip, height: Value, depth: Value
    ) -> None:
        k, count = self.k, left.entry_count + right.entry_count
        with k.when(count <= exceptions.MOST):
            self.add_integers(sums, left.start, right.start, height, depth)
            if self.packing.size == strips.WORDS:
                exceptions.add_products(k, sums, left, right)
        with k.when(count > exceptions.MOST):
            self.add_floats(
                sums, left.floats(depth, self.packing.offset), right.floats(depth, 0), height, depth
            )


class _Product(Tiles):
    def __init__(self, packing: Packing, dtype: torch.dtype, target: Target) -> None:
        super().__init__(dtype)
        self.packing, self.squares = packing, _Squares(self.k, packing, target)
        count = (BAND + self.g.tile_width) // LANES
        self.aside = self.scratch + count * packing.strip_bytes
        self.sums = self.aside + count * aside_bytes(packing)
        self.fill_all(LANES)

    def _places(self, strip: Value | int) -> tuple[Value, Value]:
        return self.scratch + strip * self.packing.strip_bytes, self.aside + strip * aside_bytes(self.packing)

    def fill(self, tile: Tile) -> None:
        k, packing = self.k, self.packing
        with k.loop(0, tile.depth, packing.depth) as done:
            depth = (tile.depth - done).min(packing.depth)
            sums, step = k.variable(self.sums), (tile.depth > packing.depth).to(I64) * SQUARE
            self.pack(1, tile, self._places(BAND // LANES), k.constant(I64, 0), tile.width, done, depth)
            with k.loop(0, tile.height, BAND) as band:
                rows = (tile.height - band).min(BAND)
                self.pack(0, tile, self._places(0), band, rows, done, depth)
                with k.loop(0, rows, LANES) as row, k.loop(0, tile.width, LANES) as column:
                    out = tile.out + (band + row) * self.stride + column * self.dtype.itemsize
                    is_last = done + depth >= tile.depth
                    for offset in range(0, SQUARE, LINE):
                        k.prefetch(sums.value + step + offset)
                    with k.when(is_last), k.loop(0, LANES) as line:
                        k.prefetch(out + line * self.stride + LANES * self.dtype.itemsize - 1)
                    with k.when(done.equals(0)):
                        k.store(sums.value, k.constant(I8, 0, SQUARE))
                    places = self._places(row // LANES), self._places((BAND + column) // LANES)
                    (left, _), (right, _) = places
                    if packing.size == strips.FLOATS:
                        self.squares.add_floats(sums.value, left, right, rows - row, depth)
                    elif packing.is_exact:
                        self.squares.add_integers(sums.value, left, right, rows - row, depth)
                    else:
                        a, b = (Strip(k, packing, *each) for each in places)
                        self.squares.add_with_exceptions(sums.value, a, b, rows - row, depth)
                    with k.when(is_last):
                        self._write(
                            out, sums.value, left, right, (rows - row).min(LANES), tile.width - column
                        )
                    sums.value += step

    def _write(self, out: Value, sums: Value, left: Value, right: Value, height: Value, width: Value) -> None:
        k, dtype = self.k, self.dtype
        for is_whole in (True, False):
            with k.when(width >= LANES if is_whole else width < LANES), k.loop(0, height) as row:
                values = k.load(sums + row * LINE, I32 if self.packing.is_exact else F32, LANES)
                if dtype.is_floating_point:
                    if self.packing.is_exact:
                        values = (
                            values.to(F32)
                            * k.load(right + LINE, F32, LANES)
                            * k.load(left + LINE + row * 4, F32)
                        )
                    values = floats.narrow(values, dtype, any_nan=True)
                k.store(out + row * self.stride, values, None if is_whole else width * dtype.itemsize)


def source(packing: Packing, dtype: torch.dtype, target: Target) -> str:
    return _Product(packing, dtype, target).k.finish()
