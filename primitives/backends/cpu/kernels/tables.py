"""Vector code for elements that are defined by their table of values."""

import torch

from mxarray.core import noise
from mxarray.core.derived import constant
from mxarray.formats import Element, Integer
from mxarray.formats.element import _bounds, _ranked_codes, value_table
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I32, Value

_CPU = torch.device("cpu")
_LONGEST_IN_REGISTERS = 64


def takes(element: Element) -> bool:
    """Whether the element leaves encoding and decoding to `Element`."""
    kind = type(element)
    if kind is Integer:
        return element.bits == 1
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
    pieces = [entries.permuted(index.take(range(start, start + 8))) for start in range(0, lanes, 8)]
    while len(pieces) > 1:
        pieces = [low.joined(high) for low, high in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def _floats(k: Kernel, table: torch.Tensor, index: Value) -> Value:
    return look_up(k, table.view(torch.int32).tolist(), index).view(F32)


def encode(k: Kernel, values: Value, element: Element, rounding: str, draws: Value | None) -> Value:
    """The binary search of `Element.encode`. Each stage has a table of only the bounds that it can meet."""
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
    return _floats(k, constant(value_table, _CPU, element), index)
