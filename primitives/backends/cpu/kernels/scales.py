"""Vector code that chooses and decodes one-byte scales: E8M0, and E4M3 under a global scale."""

import math
from typing import NamedTuple

from mxarray.formats import NAN_SCALE, Format, e4m3
from mxarray.formats.mx import carry
from mxarray.formats.request import Encoding, float32
from mxarray.formats.scaling import LARGEST
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, Value
from mxarray.primitives.backends.cpu.kernels import codes
from mxarray.primitives.backends.cpu.kernels.floats import INFINITY_BITS

_ONE = 1 << 23


class Choice(NamedTuple):
    byte: Value
    multiplier: Value
    """Finite, also where the block is not `usable`."""
    usable: Value


def _power(byte: Value) -> Value:
    return (byte << 23).max(_ONE >> 1).view(F32)


def powers_of_two(amax: Value, encoding: Encoding) -> Choice:
    bits = exponent = amax.view(I32)
    top = math.frexp(encoding.target)[1]
    if encoding.scale_rule != "floor":
        if top == 1:  # only then does the top binade of the subnormals matter: normalise it
            exponent = (bits < _ONE).where((bits * 2 - _ONE).max(0), bits)
        exponent += carry(encoding)
    byte, usable = ((exponent >> 23) - (top - 1)).max(0).min(NAN_SCALE - 1), bits < INFINITY_BITS
    inverse = _power(NAN_SCALE - 1 - byte)
    return Choice(
        usable.where(byte, NAN_SCALE).to(I8),
        inverse if encoding.prescale == 1 else inverse * encoding.prescale,
        usable,
    )


def two_level(k: Kernel, amax: Value, encode: Value, decode: Value, encoding: Encoding) -> Choice:
    usable = (encode > 0).splat(amax.lanes)
    wanted, never = (
        usable.where(amax * (encode * float32(1 / encoding.target)), 0),
        k.constant(I8, 0, amax.lanes) < 0,
    )
    byte = codes.encode(k, wanted, never, never, e4m3, "nearest", None)
    multiplier = (1 / (codes.decode(k, byte.to(I16), e4m3) * decode)).min(LARGEST)
    return Choice(byte, usable.where(multiplier, 0), usable)


def value(k: Kernel, byte: Value, format: Format) -> Value:
    if format.is_mx:  # the top mantissa bit makes both the subnormal of byte 0 and the NaN of byte 255
        word = byte.to(I16)
        bits = word << 7 | (word + 1 & 0xFE).equals(0).to(I16, signed=True) & 0x40
        return (bits.to(I32) << 16).view(F32)
    if byte.lanes is None:
        return k.lookup(F32, [e4m3.value(code) for code in range(256)], byte)
    return codes.decode(k, byte.to(I16), e4m3)
