"""The kernel of a packed product in vector registers."""

import functools
import operator
from collections.abc import Iterable, Sequence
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


def _strips_across(target: Target) -> int:
    """The right strips that are multiplied at a time.

    A left value must serve two vectors, because Ice Lake multiplies twice as fast as it broadcasts.
    """
    return 2 if integers.vector_bytes(target) == LINE else 1


def scratch_bytes(packing: Packing, height: int, width: int, depth: int, target: Target) -> int:
    """For tiles of this size, in multiples of `LANES`."""
    across = _strips_across(target)
    steps = height // LANES * -(-width // (across * LANES)) if depth > packing.depth else 1
    sums = steps * across * SQUARE
    return (BAND + width) // LANES * (packing.strip_bytes + aside_bytes(packing)) + sums


class _Squares:
    """Adds a left strip times each right one to 16 x 16 sums in memory, some rows at a time in registers."""

    def __init__(self, k: Kernel, packing: Packing, target: Target) -> None:
        self.k, self.packing, self.target = k, packing, target
        self.size = integers.vector_bytes(target)
        self.lanes, self.across = self.size // 4, _strips_across(target)
        most = (integers.register_count(target) - 2) // (self.across * LINE // self.size) - 1
        self.passes = -(-LANES // most)

    def _vectors(self, lines: Iterable[Value]) -> list[Value]:
        """The address of each vector in these lines."""
        return [line + offset for line in lines for offset in range(0, LINE, self.size)]

    def _in_passes(self, height: Value, body: Any) -> None:
        """Emit `body(first row, row count)` over the rows. Passes of one count share their code."""
        count, longer = divmod(LANES, self.passes)
        middle = longer * (count + 1)
        for start, stop, rows in ((0, middle, count + 1), (middle, LANES, count)):
            if start < stop:
                with self.k.loop(start, height.min(stop), rows) as first:
                    body(first, rows)

    def add_floats(
        self, sums: Sequence[Value], left: Value, rights: Sequence[Value], height: Value, depth: Value
    ) -> None:
        k, vectors = self.k, self._vectors(rights)

        def some_rows(first: Value, rows: int) -> None:
            places = [self._vectors(square + (first + row) * LINE for square in sums) for row in range(rows)]
            totals = [[k.variable(k.load(place, F32, self.lanes)) for place in row] for row in places]

            def step(offset: Value) -> None:
                parts = [k.load(vector + offset, F32, self.lanes) for vector in vectors]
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

    def add_integers(
        self, sums: Sequence[Value], left: Value, rights: Sequence[Value], height: Value, depth: Value
    ) -> None:
        k, packing = self.k, self.packing
        in_pairs = packing.size == strips.BYTES and integers.sums_bytes_in_pairs(self.target)
        scalar, end = (
            I16 if in_pairs else I32,
            (depth + packing.block - 1) // packing.block * packing.block_bytes,
        )

        def some_rows(first: Value, rows: int) -> None:
            with k.loop(LINE, LINE + end, packing.block_bytes) as block:
                a, vectors = left + first * 4 + block, self._vectors([right + block for right in rights])
                zero = k.constant(I8, 0, self.size)
                starts = [k.load(b + LINE, I8, self.size) if packing.offset else zero for b in vectors]
                totals = [[start.view(scalar) for start in starts] for _ in range(rows)]
                for line in range(packing.block_head, packing.block_bytes, LINE):
                    parts = [k.load(b + line, I8, self.size) for b in vectors]
                    for row, of_row in enumerate(totals):
                        factor = k.load(a + line + row * 4, F32).splat(self.lanes)
                        of_row[:] = [
                            self._plus(t, factor, part) for t, part in zip(of_row, parts, strict=True)
                        ]
                for row, of_row in enumerate(totals):
                    row_scale = k.load(a + row * 4, F32)
                    places = self._vectors(square + (first + row) * LINE for square in sums)
                    for place, b, total in zip(places, vectors, of_row, strict=True):
                        total = integers.widened_pairs(self.target, total) if in_pairs else total
                        if packing.is_exact:
                            k.store(place, k.load(place, I32, self.lanes) + total)
                            continue
                        scales, before = k.load(b, F32, self.lanes), k.load(place, F32, self.lanes)
                        k.store(place, before.plus_product(total.to(F32) * row_scale, scales))

        self._in_passes(height, some_rows)

    def add_with_exceptions(
        self, sums: Sequence[Value], left: Strip, rights: Sequence[Strip], height: Value, depth: Value
    ) -> None:
        """Each right strip has its own choice of arithmetic, so that its bits do not depend on the tiling."""
        k, dropped = self.k, self.k.buffer(SQUARE)  # for the sums of a strip that chose the other
        fits = [left.entry_count + right.entry_count <= exceptions.MOST for right in rights]
        with k.when(functools.reduce(operator.or_, fits)):
            kept = [fit.where(square, dropped) for fit, square in zip(fits, sums, strict=True)]
            self.add_integers(kept, left.start, [right.start for right in rights], height, depth)
        if self.packing.size == strips.WORDS:
            for fit, square, right in zip(fits, sums, rights, strict=True):
                with k.when(fit):
                    exceptions.add_products(k, square, left, right)
        with k.when(~functools.reduce(operator.and_, fits)):
            kept = [fit.where(dropped, square) for fit, square in zip(fits, sums, strict=True)]
            a, b = left.floats(depth, self.packing.offset), [right.floats(depth, 0) for right in rights]
            self.add_floats(kept, a, b, height, depth)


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
        k, packing, across = self.k, self.packing, self.squares.across
        size, span = across * SQUARE, across * LANES
        with k.loop(0, tile.depth, packing.depth) as done:
            depth, is_last = (tile.depth - done).min(packing.depth), done + packing.depth >= tile.depth
            sums, step = k.variable(self.sums), (tile.depth > packing.depth).to(I64) * size
            self.pack(1, tile, self._places(BAND // LANES), k.constant(I64, 0), tile.width, done, depth)
            with k.loop(0, tile.height, BAND) as band:
                rows = (tile.height - band).min(BAND)
                self.pack(0, tile, self._places(0), band, rows, done, depth)
                with k.loop(0, rows, LANES) as row, k.loop(0, tile.width, span) as column:
                    out = tile.out + (band + row) * self.stride + column * self.dtype.itemsize
                    for offset in range(0, size, LINE):
                        k.prefetch(sums.value + step + offset)
                    with k.when(is_last), k.loop(0, LANES) as line:
                        for end in range(LANES, span + 1, LANES):
                            k.prefetch(out + line * self.stride + end * self.dtype.itemsize - 1)
                    with k.when(done.equals(0)):
                        k.store(sums.value, k.constant(I8, 0, size))
                    left = row // LANES
                    # Past the tile's edge, the last strip is multiplied again and its sums are dropped.
                    rights = [
                        (BAND + (column + first).min(tile.width - 1)) // LANES
                        for first in range(0, span, LANES)
                    ]
                    self._add(sums.value, left, rights, rows - row, depth)
                    with k.when(is_last), k.loop(0, (tile.width - column).min(span), LANES) as first:
                        self._write(
                            out + first * self.dtype.itemsize,
                            sums.value + first * LINE,
                            self._places(left)[0],
                            self._places((BAND + column + first) // LANES)[0],
                            (rows - row).min(LANES),
                            tile.width - column - first,
                        )
                    sums.value += step

    def _add(self, sums: Value, left: Value, rights: Sequence[Value], height: Value, depth: Value) -> None:
        """`left` and `rights` are the numbers of strips."""
        packing, places = self.packing, [self._places(strip) for strip in (left, *rights)]
        squares = [sums + number * SQUARE for number in range(len(rights))]
        if aside_bytes(packing):
            a, *b = (Strip(self.k, packing, *each) for each in places)
            self.squares.add_with_exceptions(squares, a, b, height, depth)
        else:
            add = self.squares.add_integers if packing.is_exact else self.squares.add_floats
            add(squares, places[0][0], [start for start, _ in places[1:]], height, depth)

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
