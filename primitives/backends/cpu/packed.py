"""A GEMM that decodes operands straight into the order of its micro-kernels."""

import array
import ctypes
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.core.torch_internals import materialized
from mxarray.primitives import factors
from mxarray.primitives.backends.cpu import memory, packed_operands
from mxarray.primitives.backends.cpu.jit.program import Job, Program, later
from mxarray.primitives.backends.cpu.kernels import pack, product_tiles
from mxarray.primitives.backends.cpu.packed_arithmetic import Arithmetic, for_operands
from mxarray.primitives.backends.cpu.packed_operands import Source

_PRODUCTS_PER_THREAD = 1 << 19


def _tile(
    method: Arithmetic, height: int, width: int, count: int, threads: int, are_even: bool
) -> tuple[int, int]:
    """The size of a tile, for `count` results of this mean size. Each tile packs its own operands."""
    tallest, widest, unit = method.tiling
    down, across = -(-height // tallest), -(-width // widest)
    while threads > 1 and max(height / down, width / across) > unit:
        tiles = count * down * across
        if tiles >= 6 * threads or (are_even and tiles % threads == 0):
            break
        down, across = (down + 1, across) if height / down > width / across else (down, across + 1)
    tile_height = -(-height // (down * unit)) * unit if are_even or down > 1 else tallest
    return tile_height, -(-width // (across * unit)) * unit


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
        self, layout: _Layout, depth: int, dtype: torch.dtype, sources: list[Source], method: Arithmetic
    ) -> None:
        self.method, self._dtype, self._depth, self._sources = method, dtype, depth, sources
        self._layout = layout
        self._products = math.prod(layout.shape[-2:] if layout.splits_sums else layout.shape) * depth
        self._most_threads = self._products // _PRODUCTS_PER_THREAD + 1
        self._allocate = memory.allocator(layout.shape, dtype)
        self._left_parts, self._right_parts = (source.parts for source in sources)
        self._grouped = [side for side, source in enumerate(sources) if source.storage.has_groups]
        self._programs: dict[int, tuple[Program, int]] = {}

    def _operand_words(self) -> Iterator[int]:
        addresses = map(later, itertools.count(4))
        for source in self._sources:
            for strides in source.strides:
                yield from pack.Part(0, 0, 0) if strides is None else pack.Part(next(addresses), *strides)
            yield source.tile_stride

    def _program(self, threads: int) -> tuple[Program, int]:
        """With the bytes of scratch space that it needs. Kernels are only compiled once they are wanted."""
        method, layout, unit = self.method, self._layout, self.method.tiling.unit
        pack_left, pack_right = (method.packer(x.storage, side == 0) for side, x in enumerate(self._sources))
        (height, width), count = layout.shape[-2:], len(layout.left_matrices)
        mean_height = -(-height // count) if layout.splits_rows else height
        are_even = count == 1 or not (layout.splits_rows or layout.splits_sums)
        tile_height, tile_width = _tile(method, mean_height, width, count, threads, are_even)
        tile_height = min(tile_height, -(-height // unit) * unit)
        size = method.scratch_bytes(tile_height, tile_width, self._depth)
        arguments = product_tiles.Arguments(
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
            alarm=later(3),
        )
        code = method.multiplier(self._dtype)
        job = Job([(code, (*arguments, *self._operand_words()))], threads, self._products)
        self._programs[threads] = result = Program([job]), size * threads
        return result

    def __call__(self, a: Operand, b: Operand, groups: Groups | None) -> torch.Tensor | None:
        """None if an operand has other groups, memory that does not hold its values, or unsuitable values."""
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
        out, scratch, alarm = self._allocate(), memory.workspace("packed", size), ctypes.c_bool()
        of_ends = 0 if ends is None else ends.data_ptr()
        program(out.data_ptr(), of_ends, scratch.data_ptr(), ctypes.addressof(alarm), *addresses)
        return None if alarm.value else out


def plan(a: Operand, b: Operand, count: int | None, dtype: torch.dtype) -> list[Product]:
    """The fastest first. `count` is that of the groups. An empty product gets none, as do awkward blocks."""
    shapes, by_group = (a.shape, b.shape), count is not None and b.ndim == 2
    if any(0 in shape for shape in shapes):
        return []
    left = packed_operands.source(a, -1, None if count is None else -1 if by_group else -2)
    right = packed_operands.source(b, -2, -2 if by_group else None)
    if left is None or right is None:
        return []
    depth = shapes[0][-1]
    if is_exact := factors.are_integers(a, b, by_group):
        assert isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor)
        if depth * factors.largest_term(a, b) >= 2**31:
            return []
    layout, methods = _layout(*shapes, count), for_operands(left.storage, right.storage, is_exact)
    return [Product(layout, depth, dtype, [left, right], method) for method in methods]
