"""Vector code that chooses and decodes scales: E8M0, minifloats under a global scale, and floats."""

import math
from typing import NamedTuple

import torch

from mxarray.formats import NAN_SCALE, FloatScale, Format, Minifloat, MinifloatScale, PowerOfTwo
from mxarray.formats.mx import carry
from mxarray.formats.request import Encoding, float32
from mxarray.formats.scaling import LARGEST, TINY
from mxarray.formats.two_level import full_range
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I1, I8, I16, I32, Type, Value
from mxarray.primitives.backends.cpu.kernels import codes, floats
from mxarray.primitives.backends.cpu.kernels.floats import INFINITY_BITS

_ONE = 1 << 23


class Choice(NamedTuple):
    byte: Value
    """The scale as it is stored, which for a float takes several bytes."""
    multiplier: Value
    """For `scaled`. It keeps zero at zero, also where the block is not `usable`."""
    usable: Value


class Global(NamedTuple):
    """See `mxarray.formats.two_level.Global`."""

    amax: Value
    encode: Value
    decode: Value


def global_scales(amax: Value, encoding: Encoding) -> Global:
    encode = amax.equals(0).where(1, (full_range(encoding) / amax).min(LARGEST))
    encode = (amax.view(I32) < INFINITY_BITS).where(encode, math.nan)
    return Global(amax, encode, 1 / encode)


def takes(format: Format) -> bool:
    scaling = format.scaling
    if type(scaling) is MinifloatScale:
        return type(scaling.element) is Minifloat
    return type(scaling) in (PowerOfTwo, FloatScale)


def stored_type(format: Format) -> Type:
    return I8 if format.scale_dtype == torch.uint8 else floats.bits_type(format.scale_dtype)


def scaled(values: Value, factor: Value, format: Format) -> Value:
    result: Value = values / factor if format.scaling._scale_type.divides else values * factor
    return result


def quotient(size: Value, divisor: Value) -> Value:
    """A magnitude under a global scale that divides first. It keeps their order, and so a block's maximum."""
    result = size / divisor
    return (size < LARGEST).where(result.min(LARGEST), result)


def _is_finite(size: Value) -> Value:
    return size.abs().view(I32) < INFINITY_BITS


def _power(byte: Value) -> Value:
    return (byte << 23).max(_ONE >> 1).view(F32)


def _exponents(amax: Value, encoding: Encoding) -> Value:
    bits, top = amax.view(I32), math.frexp(encoding.target)[1] - 1
    if top < 0 or (top == 0 and encoding.scale_rule != "floor"):  # only then does a subnormal amax matter
        bits = (bits < _ONE).where(bits * 2 - _ONE, bits)
    return ((bits + carry(encoding)).shift_signed(23) - top).max(0)


def powers_of_two(amax: Value, encoding: Encoding, given: Value | None = None) -> Choice:
    exponent = _exponents(amax, encoding) if given is None else given.abs().view(I32) >> 23
    byte, usable = exponent.min(NAN_SCALE - 1), amax.view(I32) < INFINITY_BITS
    inverse = _power(NAN_SCALE - 1 - byte)
    return Choice(
        usable.where(byte, NAN_SCALE).to(I8),
        inverse if encoding.prescale == 1 else inverse * encoding.prescale,
        usable,
    )


def two_level(
    k: Kernel, amax: Value, encode: Value, decode: Value, encoding: Encoding, given: Value | None = None
) -> Choice:
    scaling, never = encoding.format.scaling, k.constant(I1, 0, amax.lanes)
    assert isinstance(scaling, MinifloatScale)
    wanted = amax * (encode * float32(1 / encoding.target)) if given is None else given.abs()
    wanted = (wanted > 0).where(wanted, 0).min(scaling.top)
    byte = codes.encode(k, wanted, never, never, scaling.element, "nearest", None)
    multiplier = (1 / (codes.decode(k, byte.to(I16), scaling.element) * decode)).min(LARGEST)
    usable = multiplier >= 0
    if encoding.format.outer is None or encoding.is_outer_given:  # no global scale has turned NaN
        byte = (~_is_finite(amax) & _is_finite(decode)).where((1 << scaling.bits) - 1, byte)
        usable &= _is_finite(amax)
    return Choice(byte, usable.where(multiplier, 0), usable)


def ratios(amax: Value, encoding: Encoding, given: Value | None = None) -> Choice:
    dtype, scale = encoding.format.scale_dtype, amax / encoding.target
    scale = ((scale < TINY) & (amax > 0)).where(scale + 2.0**-149, scale) if given is None else given
    scale = scale.min(torch.finfo(dtype).max)
    if dtype != torch.float32:
        scale = scale.equals(0).where(0, scale.max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps))
    stored = floats.narrow(_is_finite(amax).where(scale, math.nan), dtype)
    divisor = floats.widen(stored, dtype)
    return Choice(stored, (divisor > 0).where(divisor, 1), divisor > 0)


def choose(
    k: Kernel, amax: Value, outer: list[Value], encoding: Encoding, given: Value | None = None
) -> Choice:
    """`outer` has the global scale, if there is one: as it encodes, and as it is stored.

    A `given` scale is rounded in place of the measured one, and `amax` then only shows what is not finite.
    """
    if encoding.format.is_two_level:
        encode, decode = outer or [k.constant(F32, 1, amax.lanes)] * 2
        return two_level(k, amax, encode, decode, encoding, given)
    amax = quotient(amax, outer[0]) if outer else amax
    return (powers_of_two if encoding.format.is_mx else ratios)(amax, encoding, given)


def value(k: Kernel, stored: Value, format: Format) -> Value:
    """The float32 value of scales of `stored_type`."""
    scaling = format.scaling
    if format.is_mx:  # the top mantissa bit makes both the subnormal of byte 0 and the NaN of byte 255
        word = stored.to(I16)
        bits = word << 7 | (word + 1 & 0xFE).equals(0).to(I16, signed=True) & 0x40
        return (bits.to(I32) << 16).view(F32)
    if not isinstance(scaling, MinifloatScale):
        return floats.widen(stored, format.scale_dtype)
    if stored.lanes is None:
        return k.lookup(F32, scaling.load(torch.arange(256, device="cpu")).tolist(), stored)
    values, spoiled = codes.decode(k, stored.to(I16), scaling.element), (1 << scaling.bits) - 1
    if math.isnan(scaling.element.value(spoiled)):
        return values
    return (stored & spoiled).equals(spoiled).where(math.nan, values)
