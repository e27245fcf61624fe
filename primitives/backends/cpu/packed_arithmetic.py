"""The kinds of arithmetic that a packed product is done in, and the operands that each one takes."""

import functools
import math
from typing import NamedTuple, Protocol

import torch

from mxarray.formats import Element
from mxarray.primitives.backends.cpu import gemm
from mxarray.primitives.backends.cpu.jit import compiler, integers
from mxarray.primitives.backends.cpu.jit.compiler import Target
from mxarray.primitives.backends.cpu.kernels import (
    amx_multiply,
    amx_strips,
    fixed_point,
    multiply,
    pack,
    strips,
)
from mxarray.primitives.backends.cpu.kernels.strips import LANES, RUN, Packing, Storage

_target = compiler.host


class Tiling(NamedTuple):
    tallest: int
    widest: int
    unit: int


class Arithmetic(Protocol):
    @property
    def tiling(self) -> Tiling: ...

    def packer(self, storage: Storage, is_left: bool) -> int:
        """The address of a packing kernel."""

    def multiplier(self, dtype: torch.dtype) -> int: ...

    def scratch_bytes(self, height: int, width: int, depth: int) -> int: ...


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


class InVectors(NamedTuple):
    """Integers or float32, in vector registers."""

    packing: Packing

    @classmethod
    def choose(cls, a: Storage, b: Storage, is_exact: bool) -> "InVectors | None":
        packing = choose_packing(a, b, is_exact, _target())
        return None if packing is None else cls(packing)

    @property
    def tiling(self) -> Tiling:
        """The integer strips of the widest tile take half of a second-level cache of 512 KB."""
        return Tiling(1024, 512, LANES)

    def packer(self, storage: Storage, is_left: bool) -> int:
        return compiler.kernel(
            pack.source, storage, self.packing, is_left and self.packing.offset > 0, _target()
        )

    def multiplier(self, dtype: torch.dtype) -> int:
        return compiler.kernel(multiply.source, self.packing, dtype, _target())

    def scratch_bytes(self, height: int, width: int, depth: int) -> int:
        return multiply.scratch_bytes(self.packing, height, width, depth, _target())


class InAmx(NamedTuple):
    """bfloat16, in Intel's matrix unit. It gives up on huge values."""

    span: int
    """The positions that are summed before they are scaled, or 0 for all."""

    @classmethod
    def choose(cls, a: Storage, b: Storage, is_exact: bool) -> "InAmx | None":
        if is_exact or not gemm.has_amx():
            return None
        left, right = amx_strips.span_apart(a), amx_strips.span_apart(b)
        if left is None or right is None:
            return None
        return cls(math.gcd(left, right, amx_strips.DEPTH) if left or right else 0)

    @property
    def tiling(self) -> Tiling:
        """The strips of the widest tile take half of a second-level cache of 2 MB."""
        return Tiling(2048, 1024, amx_multiply.SIDE)

    def packer(self, storage: Storage, is_left: bool) -> int:
        return compiler.kernel(amx_strips.source, storage, is_left)

    def multiplier(self, dtype: torch.dtype) -> int:
        return compiler.kernel(amx_multiply.source, self.span, dtype)

    def scratch_bytes(self, height: int, width: int, depth: int) -> int:
        return amx_multiply.scratch_bytes(height, width, depth)


def for_operands(a: Storage, b: Storage, is_exact: bool) -> list[Arithmetic]:
    """The fastest first. `is_exact` asks for one integer sum for each result."""
    methods = InAmx.choose(a, b, is_exact), InVectors.choose(a, b, is_exact)
    return [method for method in methods if method is not None]
