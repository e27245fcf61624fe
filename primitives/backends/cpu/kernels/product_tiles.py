"""What the kernels of a packed product share. A task is a thread, which claims tiles of the result."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import I8, I64, Value
from mxarray.primitives.backends.cpu.kernels import pack
from mxarray.primitives.backends.cpu.kernels.strips import Window


class Arguments(NamedTuple):
    """The arguments of the two packing kernels follow."""

    claimed: Any
    """Zero. The threads count the tiles here."""
    pack_left: Any
    pack_right: Any
    out: Any
    ends: Any
    """int64, if the groups split an axis."""
    left_matrices: Any
    """int64: for each group, the number of the matrix that it multiplies."""
    right_matrices: Any
    group_count: Any
    splits_rows: Any
    """If not, each group has a result of its own."""
    splits_sums: Any
    height: Any
    depth: Any
    width: Any
    tile_height: Any
    tile_width: Any
    scratch: Any
    scratch_bytes: Any
    """For each task."""
    alarm: Any
    """A byte that is set if a value does not suit the arithmetic. The remaining tiles are then skipped."""


class Tile(NamedTuple):
    group: Value
    group_start: Value
    top: Value
    height: Value
    left: Value
    width: Value
    start: Value
    depth: Value
    out: Value
    """The address of its first result."""


class Tiles(ABC):
    def __init__(self, dtype: torch.dtype) -> None:
        self.k = k = Kernel()
        self.g = g = k.arguments(Arguments)
        self.dtype, self.stride = dtype, g.width * dtype.itemsize
        self.scratch = g.scratch + k.task * g.scratch_bytes

    @abstractmethod
    def fill(self, tile: Tile) -> None:
        """Emit the product of a tile whose depth is not zero."""

    def fill_all(self, unit: int) -> None:
        """A group's rows are shared evenly among its tiles, in multiples of `unit`."""
        k, g = self.k, self.g
        splits_rows, splits_sums = g.splits_rows.differs(0), g.splits_sums.differs(0)
        one, across = k.constant(I64, 1), (g.width + g.tile_width - 1) // g.tile_width
        mine, passed = k.variable(k.fetch_add(k.address, one)), k.variable(one * 0)
        first = k.variable(one * 0)
        # The rows past the last group are one more group, with nothing to sum.
        with k.loop(0, g.group_count + g.splits_rows) as group:
            end, is_live = k.variable(g.height), group < g.group_count
            with k.when(is_live & (splits_rows | splits_sums)):
                end.value = k.load(g.ends + group * 8, I64)
            count = end.value - first.value
            top, height = splits_rows.where(first.value, 0), splits_rows.where(count, g.height)
            start, depth = (
                splits_sums.where(first.value, 0),
                splits_sums.where(count, is_live.where(g.depth, 0)),
            )
            out = g.out + splits_rows.where(top, group * g.height) * self.stride
            down = (height + g.tile_height - 1) // g.tile_height
            with k.repeat(lambda: mine.value < passed.value + down * across):
                number, units = mine.value - passed.value, (height + unit - 1) // unit
                row, stop = ((number // across + i) * units // down * unit for i in range(2))
                left = number % across * g.tile_width
                corner = out + row * self.stride + left * self.dtype.itemsize
                rows, columns = stop.min(height) - row, (g.width - left).min(g.tile_width)
                with k.when(depth.equals(0)), k.loop(0, rows) as line:
                    k.clear(corner + line * self.stride, columns * self.dtype.itemsize)
                with k.when((depth > 0) & k.load(g.alarm, I8).equals(0)):
                    self.fill(Tile(group, first.value, top + row, rows, left, columns, start, depth, corner))
                mine.value = k.fetch_add(k.address, one)
            passed.value += down * across
            first.value = end.value

    def pack(
        self,
        side: int,
        tile: Tile,
        places: tuple[Value, Value],
        first: Value,
        lanes: Value,
        done: Value,
        depth: Value,
    ) -> None:
        """Pack `lanes` from the tile's `first`, and `depth` positions from its `done`, into `places`."""
        k, first = self.k, first + (tile.left if side else tile.top)
        matrix = k.load((self.g.right_matrices if side else self.g.left_matrices) + tile.group * 8, I64)
        window = Window(*places, matrix, tile.group, tile.group_start, first, lanes, tile.start + done, depth)
        address = k.buffer(8 * len(window))
        for word, value in enumerate(window):
            k.store(address + 8 * word, value)
        arguments = k.address + 8 * (len(Arguments._fields) + side * pack.ARGUMENT_COUNT)
        k.call_kernel(self.g.pack_right if side else self.g.pack_left, arguments, address)
