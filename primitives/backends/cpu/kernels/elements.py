"""Kernels that only round, pack or unpack, for scalings that run as torch code. A task is one row."""

from typing import Any, NamedTuple

from mxarray.formats import Element
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I32, Value
from mxarray.primitives.backends.cpu.kernels import codes
from mxarray.primitives.backends.cpu.kernels.tiles import LANES


class Rounding(NamedTuple):
    """All in one row."""

    values: Any
    draws: Any
    codes: Any
    length: Any


class Packing(NamedTuple):
    codes: Any
    length: Any
    data: Any
    row_bytes: Any


def round_source(element: Element, rounding: str) -> str:
    k = Kernel()
    a = k.arguments(Rounding)

    def body(i: Value, count: Value | None) -> None:
        size = None if count is None else count * 4
        bits = k.load(a.values + i * 4, I32, LANES, size)
        draws = k.load(a.draws + i * 4, I32, LANES, size) if rounding == "stochastic" else None
        sizes = bits.view(F32).abs()
        k.store(a.codes + i, codes.encode(k, sizes, bits < 0, sizes > 0, element, rounding, draws), count)

    k.vectors(0, a.length, LANES, body)
    return k.finish()


def packing_source(bits: int, unpack: bool) -> str:
    k = Kernel()
    a = k.arguments(Packing)
    loose, packed = a.codes + k.task * a.length, a.data + k.task * a.row_bytes

    def body(i: Value, count: Value | None) -> None:
        if unpack:
            k.store(
                loose + i,
                (codes.load_codes(k, packed, i, bits, LANES, count) & (1 << bits) - 1).to(I8),
                count,
            )
        else:
            codes.store_codes(k, packed, i, k.load(loose + i, I8, LANES, count), bits, count)

    k.vectors(0, a.length, LANES, body)
    return k.finish()
