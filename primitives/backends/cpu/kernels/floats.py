"""Vectors of torch's float dtypes, which memory holds as integer bits."""

import math

import torch

from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F16, F32, I8, I16, I32, Type, Value

INFINITY_BITS = 0x7F800000


def bits_type(dtype: torch.dtype) -> Type:
    return I32 if dtype == torch.float32 else I16


def infinity_bits(dtype: torch.dtype) -> int:
    return {torch.float16: 0x7C00, torch.bfloat16: INFINITY_BITS >> 16}.get(dtype, INFINITY_BITS)


def load_bits(
    k: Kernel, row: Value, column: Value, dtype: torch.dtype, lanes: int, count: Value | None
) -> Value:
    size = None if count is None else count * dtype.itemsize
    return k.load(row + column * dtype.itemsize, bits_type(dtype), lanes, size)


def magnitude(bits: Value, dtype: torch.dtype) -> Value:
    """The bits without the sign. As integers they sort by size, with NaN last."""
    return bits & ((1 << 8 * dtype.itemsize - 1) - 1)


def widen(bits: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float16:
        return bits.view(F16).to(F32)
    return (bits.to(I32) << 16 if dtype == torch.bfloat16 else bits).view(F32)


def plain_nan(values: Value) -> Value:
    """A NaN's payload could carry into its sign when it is rounded."""
    return values.equals(values).where(values, math.nan)


def bfloat16_above(values: Value) -> Value:
    """Words whose high halves are the nearest bfloat16 values."""
    bits = values.view(I32)
    result: Value = bits + 0x7FFF + (bits >> 16 & 1)
    return result


def narrow(values: Value, dtype: torch.dtype, any_nan: bool = False) -> Value:
    """Round float32 to nearest, ties to even. Without `any_nan`, a NaN's low 16 bits must be zero."""
    if any_nan and dtype == torch.bfloat16:
        values = plain_nan(values)
    if dtype == torch.int8:
        return values.to(I32).to(I8)
    if dtype == torch.float16:
        return values.to(F16).view(I16)
    return (bfloat16_above(values) >> 16).to(I16) if dtype == torch.bfloat16 else values.view(I32)
