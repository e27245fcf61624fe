"""The kernels that decode a window of an operand straight into strips."""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from mxarray.formats import Format, Integer, Minifloat
from mxarray.primitives.backends.cpu.jit import integers
from mxarray.primitives.backends.cpu.jit.compiler import Target
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, I64, Type, Value, width_of
from mxarray.primitives.backends.cpu.kernels import codes, decode, fixed_point, floats, quads, scales, strips
from mxarray.primitives.backends.cpu.kernels.exceptions import MOST, Strip, aside_bytes
from mxarray.primitives.backends.cpu.kernels.strips import LANES, LINE, RUN, Packing, Storage, Window
from mxarray.primitives.backends.cpu.kernels.tiles import Spans

# Between these scales, an int32 sum times one operand's scale is a normal number.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-126, 2.0**90


class Part(NamedTuple):
    """The data, scales, global scales or zero points. Strides are in bytes."""

    address: Any
    matrix_stride: Any
    row_stride: Any


ARGUMENT_COUNT = 4 * len(Part._fields) + 1
"""The four parts, and the bytes from one tile of a row to the next."""


class Run(NamedTuple):
    """Up to `RUN` positions of one strip."""

    strip: Value
    aside: Value
    lane: Value
    lanes: Value
    """How many the window has from `lane` on."""
    position: Value
    """Within the strip."""
    depth: Value
    """How many positions the window has from `position` on."""
    data: Value


class Packer:
    """The start of a packing kernel, whose strips have these sizes."""

    def __init__(self, storage: Storage, bits: int, strip_bytes: int, aside_bytes: int) -> None:
        self.k = k = Kernel()
        self.storage, self.bits, self._sizes = storage, bits, (strip_bytes, aside_bytes)
        self.data, self.scales, self.global_scales, self.zero_points = (k.arguments(Part) for _ in range(4))
        self.tile_stride = k.argument()
        self.window = Window(*(k.load(k.task + 8 * word, I64) for word in range(len(Window._fields))))

    @contextmanager
    def runs(self) -> Iterator[Run]:
        """Loop over the window in the order of memory, and fetch the next stored rows meanwhile."""
        k, w, sums_rows = self.k, self.window, self.storage.sums_rows
        (rows, height), (columns, width) = [(w.depth, RUN), (w.lanes, LANES)][:: 1 if sums_rows else -1]
        top, left = (w.start, w.first_lane) if sums_rows else (w.first_lane, w.start)
        stride, matrix = self.data.row_stride, self.data.address + w.matrix * self.data.matrix_stride
        with k.loop(0, rows, height) as row, k.loop(0, columns, width) as column:
            data, offset = matrix + (top + row) * stride, left + column
            if c0 := self.storage.c0:
                data, offset = data + offset // c0 * self.tile_stride, offset % c0
            data += offset * self.bits // 8
            # Each step takes its share of the rows, over the bytes that a line's worth of steps will read.
            steps = max(LINE * 8 // (width * self.bits), 1) if self.bits & self.bits - 1 == 0 else 1
            step = column // width % steps
            ahead = (
                data
                + (height + step * (height // steps)) * stride
                + (steps - 1 - step) * width * self.bits // 8
            )
            for number in range(height // steps):
                for offset in range(0, width * self.bits // 8, LINE):
                    k.prefetch(ahead + number * stride + offset)
            position, lane = (row, column) if sums_rows else (column, row)
            yield Run(
                w.strips + lane // LANES * self._sizes[0],
                w.aside + lane // LANES * self._sizes[1],
                w.first_lane + lane,
                w.lanes - lane,
                position,
                w.depth - position,
                data,
            )

    def padded(self, run: Run, is_short: Value) -> tuple[Value, Value]:
        """The address and row stride of a run of plain values, or of a copy with zeros if it `is_short`."""
        k, size = self.k, self.bits // 8
        start, stride = k.variable(run.data), k.variable(self.data.row_stride)
        lanes, depth = run.lanes.min(LANES), run.depth.min(RUN)
        rows, columns, width = (depth, lanes, LANES) if self.storage.sums_rows else (lanes, depth, RUN)
        with k.when(is_short):
            copy = k.buffer(RUN * LANES * size)
            k.clear(copy, k.constant(I64, RUN * LANES * size))
            with k.loop(0, rows) as row:
                values = k.load(run.data + row * stride.value, I8, width * size, columns * size)
                k.store(copy + row * width * size, values)
            start.value, stride.value = copy, k.constant(I64, width * size)
        return start.value, stride.value


def _plain_source(storage: Storage, packing: Packing, dtype: torch.dtype) -> str:
    packer = Packer(storage, 8 * dtype.itemsize, packing.strip_bytes, 0)
    k, size, scalar = packer.k, dtype.itemsize, floats.bits_type(dtype)
    with packer.runs() as run:
        depth, target, is_narrow = run.depth.min(RUN), run.strip + run.position * LINE, run.lanes < LANES
        start, stride = packer.padded(run, is_narrow if storage.sums_rows else is_narrow | (depth < RUN))
        if storage.sums_rows:
            with k.loop(0, depth) as row:
                values = k.load(start + row * stride, scalar, LANES)
                k.store(target + row * LINE, floats.widen(values, dtype))
        else:
            with k.loop(0, depth, 16 // size) as column:
                first = start + column * size
                pieces = quads.row_pieces(lambda row: k.load(first + row * stride, I8, 16))
                lines = quads.transposed(pieces)
                if size == 2:
                    lines = [half.to(I16) for line in lines for half in (line, line >> 16)]
                for number, line in enumerate(lines):
                    k.store(target + (column + number) * LINE, floats.widen(line, dtype))
    return k.finish()


class CodeReader(Packer):
    def __init__(self, storage: Storage, format: Format, strip_bytes: int, aside_bytes: int) -> None:
        super().__init__(storage, format.element.storage_bits, strip_bytes, aside_bytes)
        self.format = format

    def staged(self, run: Run) -> Value:
        """The address of the run's codes, as `quads.load` writes them."""
        staged, stride = self.k.buffer(RUN * LANES), self.data.row_stride
        quads.load(self.k, staged, run.data, stride, self.bits, self.storage.sums_rows, run.lanes, run.depth)
        return staged

    def scales_at(self, run: Run, position: Value) -> tuple[Value, Value | None]:
        """Each lane's scale and global scale."""
        spans, outer = self.storage.spans, self.storage.outer_spans
        assert spans is not None
        stored = self._read(self.scales, scales.stored_type(self.format), spans, run, position)
        of_tensor = None if outer is None else self._read(self.global_scales, F32, outer, run, position)
        return scales.value(self.k, stored, self.format), of_tensor

    def _read(self, part: Part, scalar: Type, spans: Spans, run: Run, position: Value) -> Value:
        """What covers each lane at this position of the strip. Lanes past the window get something valid."""
        k, w, size, sums_rows = self.k, self.window, width_of(scalar) // 8, self.storage.sums_rows
        position += w.start

        def address(lane: Value) -> Value:
            row, column = (position, lane) if sums_rows else (lane, position)
            if spans.rows is None:
                row = w.group if self.storage.has_groups else row * 0
            elif spans.rows > 1 and self.storage.has_groups:
                row = w.group_start // spans.rows + w.group + (row - w.group_start) // spans.rows
            else:
                row //= spans.rows
            start: Value = part.address + w.matrix * part.matrix_stride + row * part.row_stride
            return start if spans.columns is None else start + column // spans.columns * size

        span, first = self.storage.across(spans), address(run.lane)
        if span is None or span % LANES == 0:
            return k.load(first, scalar).splat(LANES)
        result = k.variable(k.constant(scalar, 0, LANES))
        is_regular = (run.lanes >= LANES) & (span == 1)
        with k.when(is_regular):
            if sums_rows:
                result.value = k.load(first, scalar, LANES)
            for lane in range(0 if sums_rows else LANES):
                result.value = result.value.with_lane(lane, k.load(first + lane * part.row_stride, scalar))
        with k.when(~is_regular):
            found = k.buffer(LANES * size)
            with k.loop(0, LANES) as index:
                k.store(found + index * size, k.load(address(run.lane + index.min(run.lanes - 1)), scalar))
            result.value = k.load(found, scalar, LANES)
        return result.value


class _Block(NamedTuple):
    """The values of a run that have one scale in each lane."""

    quads: Value
    scale: Value
    zero_point: Value | None
    position: Value
    depth: Value


class _CodePacker(CodeReader):
    def __init__(
        self, storage: Storage, packing: Packing, format: Format, is_left: bool, target: Target
    ) -> None:
        super().__init__(storage, format, packing.strip_bytes, aside_bytes(packing))
        self.packing, self.element, self.is_left, self.target = packing, format.grid, is_left, target
        self.whole = strips.whole(self.element)

    def source(self) -> str:
        k, w, packing = self.k, self.window, self.packing
        if size := aside_bytes(packing):
            with k.loop(0, (w.lanes + LANES - 1) // LANES) as number:
                Strip(k, packing, w.strips + number * packing.strip_bytes, w.aside + number * size).reset()
        with self.runs() as run:
            staged = self.staged(run)
            with k.loop(0, run.depth.min(RUN), packing.block) as first:
                block = self._block(run, first, staged + first * LANES)
                if packing.size == strips.FLOATS:
                    with k.loop(0, block.depth, 4) as quad:
                        for index in (quad + number for number in range(4)):
                            k.store(run.strip + (block.position + index) * LINE, self._exact(block, index))
                else:
                    self._pack_integers(run, block)
        return k.finish()

    def _block(self, run: Run, first: Value, staged: Value) -> _Block:
        storage, position, zero_point = self.storage, run.position + first, None
        assert storage.spans is not None
        scale, outer = self.scales_at(run, position)
        scale = scale if outer is None else decode.two_scales(scale, outer)
        if storage.has_zero_point:
            zero_point = self._read(self.zero_points, I8, storage.spans, run, position)
        return _Block(staged, scale, zero_point, position, (run.depth - first).min(self.packing.block))

    def _exact(self, block: _Block, index: Value) -> Value:
        """The values that `dequantize` gives at one position of a block."""
        line = self.k.load(block.quads + index // 4 * LINE, I32, LANES)
        elements = codes.decode(self.k, (line >> (index % 4 * 8).to(I32) & 0xFF).to(I16), self.element)
        if block.zero_point is not None:
            elements -= block.zero_point.to(F32)
        return decode.saturated(
            elements, elements * block.scale, self.element, torch.finfo(torch.float32).max
        )

    def _pack_integers(self, run: Run, block: _Block) -> None:
        k, packing = self.k, self.packing
        head = run.strip + LINE + block.position // packing.block * packing.block_bytes
        lines, exceptions = head + packing.block_head, k.constant(I64, 0)
        if self.whole is None:
            unit, exceptions = self._fixed_point(block, lines)
        else:
            unit = k.constant(F32, self.whole.unit, LANES)
            if packing.size == strips.BYTES:
                self._bytes(block, head)
            else:
                self._words(block, lines)
        k.store(head, scale := block.scale * unit)
        if packing.is_exact:
            return
        strip, is_tiny = Strip(k, packing, run.strip, run.aside), scale.abs() < _SMALLEST_SCALE
        is_extreme = is_tiny | ~(scale.abs() <= _LARGEST_SCALE)
        needs_floats = k.variable(strip.entry_count > MOST)
        with k.when(is_extreme.bits().differs(0)):
            # Blocks of zeros have tiny scales, and are common.
            zero = k.constant(I8, packing.offset * self.is_left, LINE).view(I32)
            found = (k.load(lines + line * LINE, I32, LANES) ^ zero for line in range(packing.block_lines))
            is_empty = functools.reduce(operator.or_, found).equals(0) | block.scale.equals(0)
            k.store(head, is_tiny.where(0, scale))
            needs_floats.value |= (is_extreme & ~(is_tiny & is_empty)).bits().differs(0)
        with k.when(needs_floats.value):
            strip.add_block(block.position, block.depth, lambda index: self._exact(block, index))
        if self.whole is None:
            bits = k.variable(needs_floats.value.where(0, exceptions))
            with k.repeat(lambda: bits.value.differs(0)):
                bit = bits.value.lowest_bit()
                bits.value &= bits.value - 1
                index = bit % 8 * 4 + bit // 8
                strip.add(block.position + index, self._exact(block, index))

    def _integers(self, block: _Block, quad: int, offset: int = 0) -> Value:
        """A line of codes as int8, in units of the element."""
        assert self.whole is not None
        k, start, size = self.k, block.quads + quad * LINE, integers.vector_bytes(self.target)
        if type(self.element) is Integer and self.element.bits > 4:
            half = 1 << self.element.bits - 1
            result: Value = (k.load(start, I8, LINE) ^ half) + (offset - half)
            return result
        table = [number + offset for number in (self.whole.table * 16)[:16]]
        parts = [k.load(start + first, I8, size) for first in range(0, LINE, size)]
        return quads.joined([integers.look_up_bytes(self.target, table, part) for part in parts])

    def _bytes(self, block: _Block, head: Value) -> None:
        k, packing, target = self.k, self.packing, self.target
        lines = [
            self._integers(block, quad, packing.offset * self.is_left) for quad in range(packing.block_lines)
        ]
        for number, line in enumerate(lines):
            k.store(head + packing.block_head + number * LINE, line)
        if self.is_left or not packing.offset:
            return
        size = integers.vector_bytes(target)
        offset, in_pairs = k.constant(I8, packing.offset, size), integers.sums_bytes_in_pairs(target)
        for first in range(0, LINE, size):
            total = k.constant(I8, 0, size).view(I16 if in_pairs else I32)
            for part in (line.take(range(first, first + size)) for line in lines):
                if in_pairs:
                    total += integers.byte_pairs(target, offset, part)
                else:
                    total = integers.plus_byte_quads(target, total, offset, part)
            k.store(head + LINE + first, 0 - total)

    def _words(self, block: _Block, lines: Value) -> None:
        k = self.k
        for quad in range(self.packing.block // 4):
            pairs = self._integers(block, quad).view(I16)
            for half, words in enumerate(((pairs << 8).shift_signed(8), pairs.shift_signed(8))):
                if block.zero_point is not None:
                    positions = k.vector(I16, [4 * quad + half, 4 * quad + half + 2] * LANES)
                    words -= _doubled(block.zero_point).to(I16, signed=True)
                    words = (positions < block.depth.to(I16)).where(words, 0)
                k.store(lines + (2 * quad + half) * LINE, words)

    def _fixed_point(self, block: _Block, lines: Value) -> tuple[Value, Value]:
        """Gives what 1 is worth in each lane, and the exceptions, in the order of `Written.inexact`."""
        assert isinstance(self.element, Minifloat)
        parts = [
            fixed_point.write(
                self.k, block.quads + first, lines + first, self.element, self.packing, self.target
            )
            for first in range(0, LINE, integers.vector_bytes(self.target))
        ]
        inexact = functools.reduce(operator.or_, (part.inexact for part in parts))
        return quads.joined([part.unit for part in parts]), inexact.union().to(I64)


def _doubled(values: Value) -> Value:
    return values.take([lane // 2 for lane in range(2 * LANES)])


def source(storage: Storage, packing: Packing, is_left: bool, target: Target) -> str:
    if isinstance(storage.format, torch.dtype):
        return _plain_source(storage, packing, storage.format)
    return _CodePacker(storage, packing, storage.format, is_left, target).source()
