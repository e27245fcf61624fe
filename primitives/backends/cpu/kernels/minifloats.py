"""Rounding to a signed minifloat in few instructions, for the hottest loops. `codes.py` takes any element.

A `size` is a scaled float32 magnitude. It may be infinite, but not NaN.
"""

import struct
from typing import TypeGuard

from mxarray.core import noise
from mxarray.formats import Element, Minifloat
from mxarray.primitives.backends.cpu.jit import compiler, integers
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, Value, call, vector_type
from mxarray.primitives.backends.cpu.kernels.floats import INFINITY_BITS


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


class _Narrowing:
    """From 32-bit lanes to bytes, for numbers that fit."""

    def words(self, numbers: Value) -> Value:
        return numbers.to(I16)

    def bytes(self, words: Value) -> Value:
        return words.to(I8)

    def signs(self, bits: Value) -> Value:
        """Bytes whose top bits are those of `bits`."""
        return (bits < 0).to(I8, signed=True)

    def in_order(self, codes: Value) -> Value:
        return codes


class _Packing(_Narrowing):
    """For 32 lanes with AVX2. It packs within 128 bits, so one shuffle at the end restores the order."""

    def _packed(self, name: str, numbers: Value, first: int) -> Value:
        scalar, lanes = (I16, 8) if numbers.scalar == I32 else (I8, 16)
        halves = [numbers.take(range(start, start + lanes)).ir for start in (first, first + lanes)]
        return Value(numbers.builder, call(numbers.builder, name, vector_type(scalar, 2 * lanes), *halves))

    def words(self, numbers: Value) -> Value:
        low, high = (self._packed("llvm.x86.avx2.packssdw", numbers, first) for first in (0, 16))
        return low.joined(high)

    def bytes(self, words: Value) -> Value:
        return self._packed("llvm.x86.avx2.packsswb", words, 0)

    def signs(self, bits: Value) -> Value:
        return self.bytes(self.words(bits))

    def in_order(self, codes: Value) -> Value:
        return codes.view(I32).take([0, 4, 1, 5, 2, 6, 3, 7]).view(I8)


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


def _nearest(size: Value, element: Minifloat, narrowing: _Narrowing) -> Value:
    """The high half of the sum holds the exponent, and its low half the steps from zero."""
    size, mantissa = _saturated(size, element), element.mantissa_bits
    sums = _sums_of_halves(_shifted(size, _binade(size, element), element).view(I32), 1 << 7 - mantissa)
    first = _lowest(element) + 23 - mantissa << mantissa
    return narrowing.bytes((narrowing.words(sums) >> 7 - mantissa) - first)


def _stochastic(size: Value, element: Minifloat, draws: Value, narrowing: _Narrowing) -> Value:
    """In fixed point, a code is linear in a subnormal size, and in the bits of a normal one."""
    mantissa, lowest = element.mantissa_bits, _lowest(element)
    bits, point = _saturated(size, element).view(I32), mantissa + noise.BITS
    subnormal = (bits.min(lowest << 23).view(F32) * 2.0 ** (point + 127 - lowest)).to(I32)
    normal = bits - (lowest - 1 << 23)
    fixed = subnormal.max(normal.shift_signed(23 - point))
    return narrowing.bytes(narrowing.words(fixed + draws >> noise.BITS))


def encode(size: Value, bits: Value, element: Minifloat, draws: Value | None) -> Value:
    """The codes, one a byte, with the signs of the 32-bit `bits`. With `draws` it rounds stochastically."""
    packs = size.lanes == 32 and integers.vector_bytes(compiler.host()) == 32
    narrowing = _Packing() if packs else _Narrowing()
    if draws is None:
        codes = _nearest(size, element, narrowing)
    else:
        codes = _stochastic(size, element, draws, narrowing)
    signs = (narrowing.signs(bits).view(I16) >> 8 - element.bits).view(I8) & 1 << element.bits - 1
    return narrowing.in_order(codes | signs)
