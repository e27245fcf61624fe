"""A GEMM that decodes operands straight into the order of its micro-kernels, as integers if it can."""

import array
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.core.torch_internals import materialized
from mxarray.formats import Element
from mxarray.primitives import factors
from mxarray.primitives.backends.cpu import memory, packed_operands
from mxarray.primitives.backends.cpu.jit import compiler, integers
from mxarray.primitives.backends.cpu.jit.compiler import Target
from mxarray.primitives.backends.cpu.jit.program import Job, Program, later
from mxarray.primitives.backends.cpu.kernels import fixed_point, multiply, pack, strips
from mxarray.primitives.backends.cpu.kernels.strips import LANES, RUN, Packing, Storage
from mxarray.primitives.backends.cpu.packed_operands import Source

# The integer strips of the widest tile take half of a second-level cache of 512 KB.
_TALLEST, _WIDEST = 1024, 512
_PRODUCTS_PER_THREAD = 1 << 19
_target = compiler.host


def _suits_integers(element: Element) -> bool:
    """The code zero pads ragged blocks."""
    return element.value(0) == 0 and (strips.whole(element) is not None or fixed_point.takes(element))


@functools.cache
def choose_packing(a: Storage, b: Storage, is_exact: bool, target: Target) -> Packing | None:
    """The narrowest arithmetic that is exact and that this CPU is faster at. None if exact sums have none."""
    along = [x.along(spans) or 0 for x in (a, b) for spans in (x.spans, x.outer_spans) if spans]
    block = math.gcd(RUN, *along)
    in_floats = None if is_exact else Packing(strips.FLOATS, block)
    if block < RUN // 2 or isinstance(a.format, torch.dtype) or isinstance(b.format, torch.dtype):
        return in_floats
    if not (_suits_integers(a.format.grid) and _suits_integers(b.format.grid)):
        return in_floats
    left, right = strips.whole(a.format.grid), strips.whole(b.format.grid)
    if left and right and not (a.has_zero_point or b.has_zero_point):
        fit_pairs = left.largest * right.largest * block // 2 < 2**15
        if integers.has_vnni(target) or target.has("dotprod") or (target.has("avx2") and fit_pairs):
            return Packing(strips.BYTES, block, is_exact, left.largest * integers.takes_unsigned(target))
    # A 16-bit multiplication and its addition beat an FMA as one instruction, or with a third vector unit.
    if is_exact or integers.has_vnni(target) or integers.vector_bytes(target) == 32:
        return Packing(strips.WORDS, block, is_exact, bounds_norms=not (left or right))
    return in_floats


def _tile(height: int, width: int, count: int, threads: int, are_even: bool) -> tuple[int, int]:
    """The size of a tile, for `count` results of this mean size. Each tile packs its own operands."""
    down, across = -(-height // _TALLEST), -(-width // _WIDEST)
    while threads > 1 and max(height / down, width / across) > LANES:
        tiles = count * down * across
        if tiles >= 6 * threads or (are_even and tiles % threads == 0):
            break
        down, across = (down + 1, across) if height / down > width / across else (down, across + 1)
    tile_height = -(-height // (down * LANES)) * LANES if are_even or down > 1 else _TALLEST
    return tile_height, -(-width // (across * LANES)) * LANES


class _Layout(NamedTuple):
    """A product as a sequence of groups, each of which multiplies one matrix of each operand."""

    shape: tuple[int, ...]
    left_matrices: "array.array[int]"
    right_matrices: "array.array[int]"
    splits_rows: bool = False
    splits_sums: bool = False


def _layout(left: torch.Size, right: torch.Size, count: int | None) -> _Layout:
    shape, zeros = (left[-2], right[-1]), array.array("q", [0]) * (count or 1)
    if len(left) == len(right) == 2:
        return _Layout(
            shape if count is None else (count, *shape), zeros, zeros, splits_sums=count is not None
        )
    if count is not None:
        return _Layout(shape, zeros, array.array("q", range(count)), splits_rows=True)
    numbers = (np.arange(math.prod(x[:-2]), dtype=np.int64).reshape(x[:-2]) for x in (left, right))
    of_a, of_b = np.broadcast_arrays(*numbers)
    return _Layout((*of_a.shape, *shape), array.array("q", of_a.tobytes()), array.array("q", of_b.tobytes()))


class Product:
    """A planned `matmul` without bias, or a planned grouped product."""

    def __init__(
        self, layout: _Layout, depth: int, dtype: torch.dtype, sources: list[Source], packing: Packing
    ) -> None:
        self.packing, self._dtype, self._depth, self._sources = packing, dtype, depth, sources
        self._layout = layout
        self._products = math.prod(layout.shape[-2:] if layout.splits_sums else layout.shape) * depth
        self._most_threads = self._products // _PRODUCTS_PER_THREAD + 1
        self._allocate = memory.allocator(layout.shape, dtype)
        self._left_parts, self._right_parts = (source.parts for source in sources)
        self._grouped = [side for side, source in enumerate(sources) if source.storage.has_groups]
        self._programs: dict[int, tuple[Program, int]] = {}

    def _operand_words(self) -> Iterator[int]:
        addresses = map(later, itertools.count(3))
        for source in self._sources:
            for strides in source.strides:
                yield from pack.Part(0, 0, 0) if strides is None else pack.Part(next(addresses), *strides)
            yield source.tile_stride

    def _program(self, threads: int) -> tuple[Program, int]:
        """With the bytes of scratch space that it needs. Kernels are only compiled once they are wanted."""
        packing, layout, target = self.packing, self._layout, _target()
        pack_left, pack_right = (
            compiler.kernel(pack.source, source.storage, packing, side == 0 and packing.offset > 0, target)
            for side, source in enumerate(self._sources)
        )
        (height, width), count = layout.shape[-2:], len(layout.left_matrices)
        mean_height = -(-height // count) if layout.splits_rows else height
        are_even = count == 1 or not (layout.splits_rows or layout.splits_sums)
        tile_height, tile_width = _tile(mean_height, width, count, threads, are_even)
        tile_height = min(tile_height, -(-height // LANES) * LANES)
        size = multiply.scratch_bytes(packing, tile_height, tile_width, self._depth)
        arguments = multiply.Arguments(
            claimed=0,
            pack_left=pack_left,
            pack_right=pack_right,
            out=later(0),
            ends=later(1),
            left_matrices=layout.left_matrices.buffer_info()[0],
            right_matrices=layout.right_matrices.buffer_info()[0],
            group_count=count,
            splits_rows=layout.splits_rows,
            splits_sums=layout.splits_sums,
            height=height,
            depth=self._depth,
            width=width,
            tile_height=tile_height,
            tile_width=tile_width,
            scratch=later(2),
            scratch_bytes=size,
        )
        code = compiler.kernel(multiply.source, packing, self._dtype, target)
        job = Job([(code, (*arguments, *self._operand_words()))], threads, self._products)
        self._programs[threads] = result = Program([job]), size * threads
        return result

    def __call__(self, a: Operand, b: Operand, groups: Groups | None) -> torch.Tensor | None:
        """None if an operand has groups other than the product's, or memory that does not hold its values."""
        ends = None if groups is None else materialized(groups.ends)
        for number in self._grouped:
            own = (a, b)[number].groups.ends  # type: ignore[union-attr]
            if own is not ends and not own.equal(ends):  # type: ignore[arg-type]
                return None
        parts = self._left_parts(a) + self._right_parts(b)
        addresses = [part.data_ptr() for part in parts if not part.is_neg()]
        if len(addresses) < len(parts) or 0 in addresses:
            return None
        threads = 1 if self._most_threads == 1 else min(self._most_threads, torch.get_num_threads())
        program, size = self._programs.get(threads) or self._program(threads)
        out, scratch = self._allocate(), memory.workspace("packed", size)
        program(out.data_ptr(), 0 if ends is None else ends.data_ptr(), scratch.data_ptr(), *addresses)
        return out


def plan(a: Operand, b: Operand, count: int | None, dtype: torch.dtype) -> Product | None:
    """`count` is that of the groups. None for an empty product, and for blocks that do not suit strips."""
    shapes, by_group = (a.shape, b.shape), count is not None and b.ndim == 2
    if any(0 in shape for shape in shapes):
        return None
    left = packed_operands.source(a, -1, None if count is None else -1 if by_group else -2)
    right = packed_operands.source(b, -2, -2 if by_group else None)
    if left is None or right is None:
        return None
    depth = shapes[0][-1]
    if is_exact := factors.are_integers(a, b, by_group):
        assert isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor)
        if depth * factors.largest_term(a, b) >= 2**31:
            return None
    packing = choose_packing(left.storage, right.storage, is_exact, _target())
    return None if packing is None else Product(_layout(*shapes, count), depth, dtype, [left, right], packing)
