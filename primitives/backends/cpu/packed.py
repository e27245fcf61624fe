"""A GEMM that decodes operands straight into the order of its micro-kernels, as integers if it can."""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch

from mxarray.core.groups import Groups
from mxarray.core.layouts import ND
from mxarray.core.tensor import Operand, QuantizedTensor, geometry, stored
from mxarray.core.torch_internals import materialized
from mxarray.formats import Element
from mxarray.primitives import factors
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler, integers
from mxarray.primitives.backends.cpu.jit.compiler import Target
from mxarray.primitives.backends.cpu.jit.program import Job, Program, later
from mxarray.primitives.backends.cpu.kernels import fixed_point, multiply, pack, strips
from mxarray.primitives.backends.cpu.kernels.strips import LANES, RUN, Packing, Storage
from mxarray.primitives.backends.cpu.passes import spans_of

_PARTS = ("data", "scales", "global_scale", "zero_point")
# The right operand's strips of the widest tile stay in a second-level cache of 512 KB.
_TALLEST, _WIDEST = 1024, 512
_PRODUCTS_PER_THREAD = 1 << 19
_target = compiler.host


class _Side(NamedTuple):
    storage: Storage
    parts: list[torch.Tensor | None]
    """In the order of `_PARTS`, as stored matrices or one stack of them."""


def _has_dense_rows(part: torch.Tensor) -> bool:
    return part.stride(-1) == 1 or part.shape[-1] == 1


def _side(x: Operand, summed: int, grouped: int | None) -> _Side | None:
    """`grouped` is the axis that the product's groups split."""
    if isinstance(x, torch.Tensor):
        is_turned = not _has_dense_rows(x)
        x = x.mT if is_turned else x
        storage = Storage(x.dtype, (summed == -2) != is_turned)
        return _Side(storage, [x, None, None, None]) if _has_dense_rows(x) else None
    q = stored(x)
    cover, outer, rows = geometry(q), q.global_scale, -1 if x.transposed else -2
    if q.layout != ND or q.scale_layout != "plain" or not (outer is None or outer.is_contiguous()):
        return None
    spans, outer_spans = spans_of(cover), None if outer is None else spans_of(cover.outer)
    storage = Storage(
        q.format, summed == rows, spans, outer_spans, q.zero_point is not None, q.groups is not None
    )
    covers = [spans] if outer_spans is None else [spans, outer_spans]
    if any((storage.along(each) or 0) % LANES for each in covers):
        return None
    if q.groups is not None:
        fits = grouped == rows
    else:  # strips and blocks start where a group does
        fits = grouped is None or (grouped == rows and all(each.rows in (1, None) for each in covers))
    parts = [q.data, q.scales, None if outer is None else outer.view(cover.outer.scale_shape), q.zero_point]
    return _Side(storage, parts) if fits and all(_has_dense_rows(p) for p in parts if p is not None) else None


def _suits_integers(element: Element) -> bool:
    """The code zero pads ragged blocks."""
    return element.value(0) == 0 and (strips.whole(element) is not None or fixed_point.takes(element))


@functools.cache
def choose_packing(a: Storage, b: Storage, is_exact: bool, target: Target) -> Packing | None:
    """The narrowest arithmetic that is exact and that this CPU is faster at. None if exact sums have none."""
    along = [x.along(spans) or 0 for x in (a, b) for spans in (x.spans, x.outer_spans) if spans]
    block = math.gcd(RUN, *along)
    in_floats = None if is_exact else Packing(strips.FLOATS, block)
    if isinstance(a.format, torch.dtype) or isinstance(b.format, torch.dtype):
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


class Product:
    """A planned `a @ b` of two matrices, or a grouped product of `count` groups."""

    def __init__(
        self,
        a: Operand,
        b: Operand,
        count: int | None,
        dtype: torch.dtype,
        sides: list[_Side],
        packing: Packing,
    ) -> None:
        self.packing, self._dtype, self._count = packing, dtype, count or 1
        (height, depth), width = a.shape, b.shape[-1]
        self._sizes, self._splits_sums = (height, depth, width), count is not None and b.ndim == 2
        shape = (self._count, height, width) if self._splits_sums else (height, width)
        self._most_threads = height * depth * width // _PRODUCTS_PER_THREAD + 1
        self._storages, self._allocate = [side.storage for side in sides], memory.allocator(shape, dtype)
        self._parts: list[int] = []
        self._readers: list[Callable[[Operand], tuple[torch.Tensor, ...]]] = []
        number = 3
        for x, side in zip((a, b), sides, strict=True):
            for part in side.parts:
                if part is None:
                    self._parts += pack.Part(0, 0, 0)
                    continue
                strides = (0, *part.stride())[-3:-1]
                self._parts += pack.Part(later(number), *(stride * part.itemsize for stride in strides))
                number += 1
            names = [name for name, part in zip(_PARTS, side.parts, strict=True) if part is not None]
            self._readers.append(_alone if isinstance(x, torch.Tensor) else operator.attrgetter(*names))
        self._grouped = [number for number, side in enumerate(sides) if side.storage.has_groups]
        self._programs: dict[int, tuple[Program, int]] = {}

    def _program(self, threads: int) -> tuple[Program, int]:
        """With the bytes of scratch space that it needs. Kernels are only compiled once they are wanted."""
        packing, target = self.packing, _target()
        code = compiler.kernel(multiply.source, packing, self._dtype, target)
        packers = [
            compiler.kernel(pack.source, storage, packing, number == 0 and packing.offset > 0, target)
            for number, storage in enumerate(self._storages)
        ]
        (height, depth, width), count = self._sizes, self._count
        mean_height = height if self._splits_sums else -(-height // count)
        tile_height, tile_width = _tile(mean_height, width, count, threads, count == 1)
        tile_height = min(tile_height, -(-height // LANES) * LANES)
        size = multiply.scratch_bytes(self.packing, tile_height, tile_width, depth)
        arguments = multiply.Arguments(
            claimed=0,
            pack_left=packers[0],
            pack_right=packers[1],
            out=later(0),
            ends=later(1),
            group_count=count,
            splits_sums=self._splits_sums,
            height=height,
            depth=depth,
            width=width,
            tile_height=tile_height,
            tile_width=tile_width,
            scratch=later(2),
            scratch_bytes=size,
        )
        job = Job([(code, (*arguments, *self._parts))], threads, height * depth * width)
        self._programs[threads] = result = Program([job]), size * threads
        return result

    def __call__(self, a: Operand, b: Operand, groups: Groups | None) -> torch.Tensor | None:
        """None if an operand has groups other than the product's, or memory that does not hold its values."""
        ends = None if groups is None else materialized(groups.ends)
        for number in self._grouped:
            own = (a, b)[number].groups.ends  # type: ignore[union-attr]
            if own is not ends and not own.equal(ends):  # type: ignore[arg-type]
                return None
        parts = self._readers[0](a) + self._readers[1](b)
        addresses = [part.data_ptr() for part in parts if not part.is_neg()]
        if len(addresses) < len(parts) or 0 in addresses:
            return None
        threads = 1 if self._most_threads == 1 else min(self._most_threads, torch.get_num_threads())
        program, size = self._programs.get(threads) or self._program(threads)
        out, scratch = self._allocate(), memory.workspace("packed", size)
        program(out.data_ptr(), 0 if ends is None else ends.data_ptr(), scratch.data_ptr(), *addresses)
        return out


def _alone(x: Operand) -> tuple[torch.Tensor, ...]:
    assert isinstance(x, torch.Tensor)
    return (x,)


def plan(a: Operand, b: Operand, count: int | None, dtype: torch.dtype) -> Product | None:
    """None for an empty product, and for layouts and blocks that the packing kernels do not read."""
    by_group = count is not None and b.ndim == 2
    left = _side(a, -1, None if count is None else -1 if by_group else -2)
    right = _side(b, -2, -2 if by_group else None)
    if left is None or right is None or 0 in (*a.shape, *b.shape):
        return None
    if is_exact := factors.are_integers(a, b, by_group):
        assert isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor)
        if a.shape[-1] * factors.largest_term(a, b) >= 2**31:
            return None
    packing = choose_packing(left.storage, right.storage, is_exact, _target())
    return None if packing is None else Product(a, b, count, dtype, [left, right], packing)
