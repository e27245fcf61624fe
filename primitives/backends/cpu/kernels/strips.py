"""The order in which a packed product holds its operands, and the arithmetic that it is done in.

An operand is packed in strips of 16 lanes, which are rows of the left operand or columns of the right one.
A strip is a sequence of 64-byte lines. In each, a lane has four bytes: one float32, two int16 or four int8
values that are near each other along the summed axis.

An integer strip has a line for `exceptions.py`, and then blocks that start with a line of float32 scales.
"""

import functools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from mxarray.formats import Element, Format, Integer
from mxarray.primitives.backends.cpu.jit.vector import I32, Value
from mxarray.primitives.backends.cpu.kernels.tiles import Spans

LANES, LINE = 16, 64
RUN = 32
"""The positions along the summed axis that are packed at a time."""
FLOATS, WORDS, BYTES = 4, 2, 1


class Storage(NamedTuple):
    """How an operand lies in memory."""

    format: Format | torch.dtype
    sums_rows: bool
    """Whether the summed axis is that of the stored rows."""
    spans: Spans | None = None
    outer_spans: Spans | None = None
    """Those of a global scale."""
    has_zero_point: bool = False
    has_groups: bool = False
    c0: int | None = None
    """The width of a tile, in the NZ layout."""

    def along(self, spans: Spans) -> int | None:
        return spans.rows if self.sums_rows else spans.columns

    def across(self, spans: Spans) -> int | None:
        return spans.columns if self.sums_rows else spans.rows


class Packing(NamedTuple):
    size: int
    """The bytes of a value: `FLOATS`, `WORDS` or `BYTES`."""
    block: int = RUN
    """The values that are summed as integers before they are scaled."""
    is_exact: bool = False
    """Whether each result is one int32 sum, which is scaled at the end."""
    offset: int = 0
    """What makes the left operand's bytes unsigned. The right one's blocks have a line to undo it."""
    bounds_norms: bool = False
    """Whether both operands fill 16 bits, so that it takes a bound on each block's norm to sum in 32."""

    @property
    def depth(self) -> int:
        """The positions along the summed axis that a strip holds."""
        return 512 if self.size == BYTES else 256

    @property
    def block_lines(self) -> int:
        return self.block * self.size // 4

    @property
    def block_head(self) -> int:
        return 2 * LINE if self.offset else LINE

    @property
    def block_bytes(self) -> int:
        return self.block_head + self.block_lines * LINE

    @property
    def strip_bytes(self) -> int:
        if self.size == FLOATS:
            return (self.depth + 1) * LINE  # the spare line keeps strips out of each other's cache sets
        return LINE + self.depth // self.block * self.block_bytes


def place(packing: Packing, index: Value) -> tuple[Value, Value]:
    """The line of a block that holds a position, and the position's first bit within a lane.

    Words pair the first and third of four positions, and the second and fourth, which takes no shuffle.
    """
    if packing.size == BYTES:
        return index // 4, (index % 4 * 8).to(I32)
    return index // 4 * 2 + index % 2, ((index & 2) * 8).to(I32)


class Window(NamedTuple):
    """What to pack. A packing kernel takes the address of these int64 words in place of a task number."""

    strips: Any
    aside: Any
    matrix: Any
    group: Any
    group_start: Any
    first_lane: Any
    lanes: Any
    start: Any
    depth: Any


class Whole(NamedTuple):
    """An element whose values are all `unit` times an int8."""

    unit: float
    table: tuple[int, ...]

    @property
    def largest(self) -> int:
        return max(map(abs, self.table))


@functools.cache
def whole(element: Element) -> Whole | None:
    """The element as integers, if a table lookup or a sign extension gives them."""
    values = [element.value(code) for code in range(1 << element.bits)]
    if not (element.storage_bits <= 4 or type(element) is Integer) or not all(map(math.isfinite, values)):
        return None
    steps = max(Fraction(value).denominator for value in values)
    table = tuple(int(value * steps) for value in values)
    return Whole(1 / steps, table) if min(table) >= -128 and max(table) < 128 else None
