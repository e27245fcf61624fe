"""Values of an integer strip that are no integer times their scale, and their exact share of a product.

Such a value's integer is zero, and the value itself is kept aside twice: in a float32 line for its position,
and in a list. Each entry of the list adds one row or column to the sums. Where two strips have too many
entries, or a block that is not finite or has an extreme scale, they are multiplied in float32 instead.
"""

from collections.abc import Callable
from typing import NamedTuple

from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, I64, Value
from mxarray.primitives.backends.cpu.kernels import quads, strips
from mxarray.primitives.backends.cpu.kernels.strips import LANES, LINE, Packing

MOST = 224
"""With more entries than this in two strips, their product is faster in float32."""
_ENTRY = 16


class _Layout(NamedTuple):
    """Offsets in the memory aside. It starts with a line of zeros and the lines of exceptions."""

    numbers: int
    """int16: the number of each position's line."""
    entries: int
    floats: int
    """The whole strip in float32."""
    end: int


def _layout(packing: Packing) -> _Layout:
    numbers = (packing.depth + 1) * LINE
    entries = numbers + 2 * packing.depth
    floats = entries + (MOST + LANES) * _ENTRY
    return _Layout(numbers, entries, floats, floats + packing.depth * LINE)


def aside_bytes(packing: Packing) -> int:
    """For each strip."""
    return 0 if packing.size == strips.FLOATS or packing.is_exact else _layout(packing).end


class Strip:
    """An integer strip. Its first line counts the entries and the lines aside, and says if `floats` ran."""

    def __init__(self, k: Kernel, packing: Packing, start: Value, aside: Value) -> None:
        self.k, self.packing, self.start, self.aside = k, packing, start, aside
        self._layout = _layout(packing)
        self._entry_count, self._line_count, self._has_floats = start, start + 8, start + 16

    def reset(self) -> None:
        k = self.k
        k.store(self.start, k.constant(I8, 0, LINE))
        k.store(self.aside, k.constant(I8, 0, LINE))
        k.store(self.aside + self._layout.numbers, k.constant(I16, 0, self.packing.depth))

    @property
    def entry_count(self) -> Value:
        return self.k.load(self._entry_count, I64)

    def _head(self, position: Value) -> Value:
        result: Value = position // self.packing.block * self.packing.block_bytes + LINE
        return result

    def _place(self, position: Value) -> tuple[Value, Value]:
        """The offset of a position's line, and the position's first bit within a lane."""
        line, shift = strips.place(self.packing, position % self.packing.block)
        return self._head(position) + self.packing.block_head + line * LINE, shift

    def _scaled_integers(self, position: Value, offset: int = 0) -> Value:
        k, (line, shift), spare = self.k, self._place(position), 32 - 8 * self.packing.size
        numbers = (k.load(self.start + line, I8, LINE) - offset).view(I32)
        scales = k.load(self.start + self._head(position), F32, LANES)
        result: Value = (numbers << spare - shift).shift_signed(spare).to(F32) * scales
        return result

    def _line_aside(self, position: Value) -> Value:
        number = self.k.load(self.aside + self._layout.numbers + 2 * position, I16)
        return self.k.load(self.aside + number.to(I64) * LINE, F32, LANES)

    def _add_line(self, position: Value, values: Value) -> Value:
        k, number = self.k, self.k.load(self._line_count, I64) + 1
        k.store(self._line_count, number)
        k.store(self.aside + self._layout.numbers + 2 * position, number.to(I16))
        k.store(address := self.aside + number * LINE, values)
        return address

    def add_block(self, first: Value, depth: Value, exact: Callable[[Value], Value]) -> None:
        """Set a whole block aside, after which every product of this strip is done in float32."""
        k = self.k
        k.store(self._entry_count, k.constant(I64, MOST + 1))
        k.store(self.start + self._head(first), k.constant(F32, 0, LANES))
        with k.loop(0, depth) as index:
            self._add_line(first + index, exact(index))

    def add(self, position: Value, exact: Value) -> None:
        """Set aside each of the `exact` values of a position that its word and scale do not give."""
        k = self.k
        is_right, (line, shift) = exact.equals(self._scaled_integers(position)), self._place(position)
        values = self._add_line(position, is_right.where(0, exact))
        words = k.load(self.start + line, I32, LANES)
        k.store(self.start + line, is_right.where(words, words & ~(k.constant(I32, 0xFFFF) << shift)))
        count = k.variable(self.entry_count)
        lanes = k.variable((count.value > MOST).where(0, (~is_right).bits()))
        with k.repeat(lambda: lanes.value.differs(0)):
            lane, entry = lanes.value.lowest_bit(), self.aside + self._layout.entries + count.value * _ENTRY
            for field, value in enumerate((line, self._head(position), position, lane * LINE)):
                k.store(entry + 2 * field, value.to(I16))
            k.store(entry + 8, 16 - shift)
            k.store(entry + 12, k.load(values + lane * 4, F32))
            lanes.value &= lanes.value - 1
            count.value += 1
        k.store(self._entry_count, count.value)

    def multiply(self, other: "Strip", sums: Value, with_exceptions: bool) -> None:
        """Add each entry times the other strip's values at its position to the line of its lane."""
        k, first = self.k, self.aside + self._layout.entries
        with k.loop(first, first + self.entry_count * _ENTRY, _ENTRY) as entry:
            line, head, position, lane = (k.load(entry + 2 * field, I16).to(I64) for field in range(4))
            words = (
                (k.load(other.start + line, I32, LANES) << k.load(entry + 8, I32)).shift_signed(16).to(F32)
            )
            scales = k.load(other.start + head, F32, LANES)
            values = (
                other._line_aside(position).plus_product(words, scales) if with_exceptions else words * scales
            )
            k.store(
                sums + lane, k.load(sums + lane, F32, LANES).plus_product(values, k.load(entry + 12, F32))
            )

    def floats(self, depth: Value, offset: int) -> Value:
        """The address of the strip in float32, which is written when it is first asked for."""
        k, address = self.k, self.aside + self._layout.floats
        with k.when(k.load(self._has_floats, I64).equals(0)):
            k.store(self._has_floats, k.constant(I64, 1))
            with k.loop(0, depth) as position:
                values = self._scaled_integers(position, offset) + self._line_aside(position)
                k.store(address + position * LINE, values)
        return address


def add_products(k: Kernel, sums: Value, left: Strip, right: Strip) -> None:
    """Add what the product of two strips' integers leaves out."""
    left.multiply(right, sums, with_exceptions=True)
    with k.when(right.entry_count.differs(0)):
        columns = k.buffer(LANES * LINE)
        k.store(columns, k.constant(I8, 0, LANES * LINE))
        right.multiply(left, columns, with_exceptions=False)
        with k.loop(0, LANES, 4) as first:
            pieces = quads.row_pieces(lambda column: k.load(columns + column * LINE + first * 4, I8, 16))
            for number, row in enumerate(quads.transposed(pieces)):
                place = sums + (first + number) * LINE
                k.store(place, k.load(place, F32, LANES) + row.view(F32))
