"""Vector code for elements that are defined by their table of values."""

import math

import torch

from mxarray.core import noise
from mxarray.core.derived import constant
from mxarray.formats import Element, Integer
from mxarray.formats.element import _bounds, _ranked_codes, value_table
from mxarray.formats.powers import Powers
from mxarray.formats.scaling import TINY
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I32, Value

_CPU = torch.device("cpu")
_LONGEST_IN_REGISTERS = 64


def takes(element: Element) -> bool:
    """Whether the element leaves encoding and decoding to `Element`, or gives the same results."""
    kind = type(element)
    if kind is Integer:
        return element.bits == 1
    if kind is Powers:
        return True
    is_plain = kind.encode is Element.encode and kind.decode is Element.decode
    return is_plain and element.bits <= element.storage_bits <= 8


def look_up(k: Kernel, table: list[int], index: Value) -> Value:
    """`table[index]` in 32-bit lanes. Short tables stay in registers."""
    if len(table) == 1:
        return k.constant(I32, table[0], index.lanes)
    lanes = index.lanes or 1
    if lanes % 8 or len(table) > _LONGEST_IN_REGISTERS or not compiler.host().has("avx2"):
        return k.lookup(I32, table, index)
    if len(table) > 8:
        bit = (len(table) - 1).bit_length() - 1
        low, high = (look_up(k, half, index) for half in (table[: 1 << bit], table[1 << bit :]))
        return (index << 31 - bit < 0).where(high, low)
    entries = k.vector(I32, (table * 8)[:8])
    return _joined([entries.permuted(index.take(range(start, start + 8))) for start in range(0, lanes, 8)])


def _joined(pieces: list[Value]) -> Value:
    while len(pieces) > 1:
        pieces = [low.joined(high) for low, high in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def _floats(k: Kernel, table: torch.Tensor, index: Value) -> Value:
    return look_up(k, table.view(torch.int32).tolist(), index).view(F32)


def _rsqrt(values: Value) -> Value:
    """Good to 11 bits, which places a value within a fifth of a step of a table of 256."""
    lanes, host = values.lanes or 1, compiler.host()
    width = 16 if host.has("avx512f") and lanes % 16 == 0 else 8
    if lanes % width or not host.has("avx"):
        result: Value = 1 / values.sqrt()
        return result
    return _joined([values.take(range(i, i + width)).rough_rsqrt() for i in range(0, lanes, width)])


def _base(k: Kernel, element: Powers, codes: Value) -> Value:
    """Exact, so fusing changes nothing."""
    return k.constant(F32, element.first * element.step, codes.lanes).plus_product(
        codes.to(F32), element.step
    )


def _power(element: Powers, values: Value) -> Value:
    for _ in range(element.exponent // 2):
        values = values * (values.abs() if element.signed else values)
    return values


def _nearest_power(k: Kernel, element: Powers, values: Value) -> Value:
    """`Powers.encode`."""
    values = values.min(1).max(-1 if element.signed else TINY)
    inverse = _rsqrt(values.abs().max(TINY) if element.signed else values)
    root = values * inverse
    if element.exponent == 4:
        root = root * _rsqrt(root.abs().max(TINY)) if element.signed else _rsqrt(inverse)
    first = k.constant(F32, -element.first, values.lanes)
    below = first.plus_product(root, 1 / element.step).max(0).min(element.length - 2).to(I32)
    low = _base(k, element, below)
    middle = (_power(element, low) + _power(element, low + element.step)) * 0.5
    return (below - (values > middle).to(I32, signed=True)).to(I8)


def encode(k: Kernel, values: Value, element: Element, rounding: str, draws: Value | None) -> Value:
    """The binary search of `Element.encode`. Each stage has a table of only the bounds that it can meet."""
    if rounding == "nearest" and type(element) is Powers:
        return _nearest_power(k, element, values)
    bounds = constant(_bounds, _CPU, element, rounding)
    codes = constant(_ranked_codes, _CPU, element).tolist()
    stages, rank = (len(codes) - 1).bit_length(), k.constant(I32, 0, values.lanes)
    for step in (1 << stage for stage in reversed(range(stages))):
        is_above = values >= _floats(k, bounds[step : 1 << stages : 2 * step], rank)
        rank = rank + rank - is_above.to(I32, signed=True)
    if draws is not None:
        low, high = (_floats(k, bounds[start : start + len(codes)], rank) for start in (0, 1))
        rank += ((values - low) / (high - low) >= 1 - draws.to(F32) * 2.0**-noise.BITS).to(I32)
    return (rank if codes == list(range(len(codes))) else look_up(k, codes, rank)).to(I8)


def decode(k: Kernel, codes: Value, element: Element) -> Value:
    index = codes.to(I32) & (1 << element.storage_bits) - 1
    if type(element) is Powers:
        values = _power(element, _base(k, element, index))
        return values if not element.signed else (index < element.length).where(values, math.nan)
    return _floats(k, constant(value_table, _CPU, element), index)
