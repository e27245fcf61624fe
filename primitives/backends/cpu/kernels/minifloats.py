"""Rounding to a signed minifloat in few instructions, for the hottest loops. `codes.py` takes any element.

A `size` is a scaled float32 magnitude. It may be infinite.
"""

import struct
from typing import TypeGuard

from mxarray.core import noise
from mxarray.formats import Element, Minifloat
from mxarray.primitives.backends.cpu.jit import compiler, integers
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, Value
from mxarray.primitives.backends.cpu.kernels.floats import INFINITY_BITS
from mxarray.primitives.backends.cpu.kernels.lanes import Lanes, lanes_for


def takes(element: Element, rounding: str) -> TypeGuard[Minifloat]:
    """Without a mantissa, ties depend on the exponent."""
    if type(element) is not Minifloat or rounding not in ("nearest", "stochastic"):
        return False
    return element.signed and element.specials != "fnuz" and element.mantissa_bits > 0


def _lowest(element: Minifloat) -> int:
    """The float32 exponent field of the smallest normal value."""
    return 128 - element.bias


def _saturated(size: Value, element: Minifloat) -> Value:
    """Compared as integers, for which a CPU has more ports."""
    return size.view(I32).min(*struct.unpack("i", struct.pack("f", element.max))).view(F32)


def _binade(size: Value, element: Minifloat) -> Value:
    """The power of two at or below a size. Subnormals round in the first normal binade."""
    return (size.view(I32) & INFINITY_BITS).max(_lowest(element) << 23).view(F32)


def _shifted(size: Value, binade: Value, element: Minifloat) -> Value:
    """A sum whose last place is one step. So the addition rounds, and the low bits count the steps."""
    return size.plus_product(binade, 2.0 ** (23 - element.mantissa_bits))


def rounded(size: Value, element: Minifloat, draws: Value | None) -> Value:
    """The magnitude that `encode` stands for."""
    size, mantissa = _saturated(size, element), element.mantissa_bits
    binade = _binade(size, element)
    if draws is None:
        return _shifted(size, binade, element).plus_product(binade, -(2.0 ** (23 - mantissa)))
    fixed = (size * ((254 + mantissa + noise.BITS << 23) - binade.view(I32)).view(F32)).to(I32)
    return (fixed + draws >> noise.BITS).to(F32) * (binade.view(I32) - (mantissa << 23)).view(F32)


def _sums_of_halves(words: Value, weight: int) -> Value:
    """The high half of each 32-bit lane, plus `weight` times its low half."""
    target, lanes = compiler.host(), words.lanes or 0
    if integers.is_arm(target):
        result: Value = (words >> 16) + words * weight & 0xFFFF
        return result
    if 4 * lanes > integers.vector_bytes(target):
        halves = range(lanes // 2), range(lanes // 2, lanes)
        return Value.joined(*(_sums_of_halves(words.take(half), weight) for half in halves))
    return integers.word_pairs(target, words.view(I16), words.paired(1 << 16 | weight)[1].view(I16))


def _nearest(size: Value, element: Minifloat, lanes: Lanes) -> Value:
    """The high half of the shifted size holds its exponent, and the low half its steps from zero."""
    mantissa = element.mantissa_bits
    sums = _sums_of_halves(_shifted(size, _binade(size, element), element).view(I32), 1 << 7 - mantissa)
    result: Value = (lanes.words(sums) >> 7 - mantissa) - (_lowest(element) + 23 - mantissa << mantissa)
    return result


def _stochastic(size: Value, element: Minifloat, draws: Value, lanes: Lanes) -> Value:
    """In fixed point, a code is linear in a subnormal size, and in the bits of a normal one."""
    bits, lowest, point = size.view(I32), _lowest(element), element.mantissa_bits + noise.BITS
    subnormal = (bits.min(lowest << 23).view(F32) * 2.0 ** (point + 127 - lowest)).to(I32)
    normal = (bits - (lowest - 1 << 23)).shift_signed(23 - point)
    return lanes.words(subnormal.max(normal) + draws >> noise.BITS)


def encode(
    size: Value, bits: Value, element: Minifloat, draws: Value | None, lanes: Lanes | None = None
) -> Value:
    """The codes, one a byte, with the signs of `bits`. With `draws` it rounds stochastically.

    `size` and `draws` are in the order of `lanes`. A NaN gives an arbitrary code.
    """
    lanes = lanes or lanes_for(size.lanes or 0)
    words = _nearest(size, element, lanes) if draws is None else _stochastic(size, element, draws, lanes)
    signs = (lanes.signs(bits).view(I16) >> 8 - element.bits).view(I8) & 1 << element.bits - 1
    return lanes.in_order(lanes.bytes(words, element.max_code) | signs)
