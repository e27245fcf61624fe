"""Narrow minifloats under power-of-two scales, as integer work on bfloat16 bits: twice the lanes of float32.

Scaling adds to the exponent field, and over the element's normal range a code is linear in the bits. Each
subnormal binade bends that line by a factor of two. Extreme scales and special codes need float32.
"""

import math

import torch

from mxarray.formats import NAN_SCALE, Format, Minifloat
from mxarray.formats.request import Encoding
from mxarray.primitives.backends.cpu.jit.vector import I8, I16, Value

_BINADE, _STEP = 128, 256


def element_of(format: Format) -> Minifloat | None:
    """The element, if this module handles the format."""
    element = format.grid
    if not (format.is_mx and type(element) is Minifloat and element.signed):
        return None
    fits = 1 <= element.mantissa_bits <= 3 and element.specials != "fnuz" and abs(element.bias) < 32
    return element if fits else None


def encodes(encoding: Encoding, dtype: torch.dtype) -> bool:
    is_plain = encoding.rounding == "nearest" and not encoding.has_global_scale
    return is_plain and dtype == torch.bfloat16 and element_of(encoding.format) is not None


def offsets(byte: Value, amax: Value, element: Minifloat) -> tuple[Value, Value]:
    """What to take from a size for half a step to have exponent field 1, and where that is ordinary."""
    byte = byte.to(I16)
    exponent = byte - (element.bias + element.mantissa_bits + 1)
    ordinary = ((exponent >= 0) | amax.equals(0)) & (exponent < NAN_SCALE) & byte.differs(NAN_SCALE)
    return exponent.max(0) << 7, ordinary


def encode(bits: Value, offset: Value, element: Minifloat) -> Value:
    """The nearest codes, one a byte."""
    bends = element.mantissa_bits + 1
    size = (bits & 0x7FFF).minus_at_most(offset).min((element.max_code << 8 - bends) + bends * _BINADE)
    steps, zero = size << bends, bends * _BINADE << bends  # in fixed point, counted from `zero`
    for bend in reversed(range(bends)):
        steps = steps.max_unsigned(steps.mean(zero + (_STEP << bend)))
    code = (steps + (_STEP // 2 - 1 - zero) + (steps >> 8 & 1) >> 8).to(I8)
    return code | (bits < 0).to(I8, signed=True) & 1 << element.bits - 1


def is_ordinary(byte: Value, element: Minifloat, smallest: float, largest: float) -> Value:
    """Whether a scale keeps every size but zero between two normal powers of two."""
    low = max(127 + math.ceil(math.log2(smallest / element.value(1))), 0)
    high = min(127 + math.floor(math.log2(largest / element.max)), NAN_SCALE - 1)
    return (byte - low).at_most_unsigned(high - low)


def is_number(codes: Value, element: Minifloat) -> Value:
    return codes & (1 << element.bits - 1) - 1 <= element.max_code


def decode(codes: Value, byte: Value, element: Minifloat) -> Value:
    """The bfloat16 bits of scaled codes, which are held in 16-bit lanes."""
    mantissa, sign_bit = element.mantissa_bits, element.bits - 1
    size = (codes & (1 << sign_bit) - 1) << 7 - mantissa
    bits = size
    for bend in range(mantissa):
        bits = bits.min(bits + bits - (1 - bend) * _BINADE)
    bits = size.equals(0).where(0, bits + (byte.to(I16) - element.bias << 7))
    return bits | codes << 15 - sign_bit & -0x8000
