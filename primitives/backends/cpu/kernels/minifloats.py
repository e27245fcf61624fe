"""Rounding to a signed minifloat in few instructions, for the hottest loops. `codes.py` takes any element.

A `size` is a scaled float32 magnitude. It may be infinite.
"""

import struct
from typing import TypeGuard

import torch

from mxarray.core import noise
from mxarray.formats import Element, Minifloat
from mxarray.primitives.backends.cpu.jit import compiler, integers
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, I64, Value, call, vector_type
from mxarray.primitives.backends.cpu.kernels import floats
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


class Lanes:
    """The order in which float32 lanes hold a vector of values, and the way from those lanes to bytes."""

    def __init__(self, count: int) -> None:
        self.order = list(range(count))

    def widen(self, bits: Value, dtype: torch.dtype) -> Value:
        return floats.widen(bits, dtype)

    def words(self, numbers: Value) -> Value:
        """Of numbers that fit in 16 bits."""
        return numbers.to(I16)

    def bytes(self, words: Value, most: int) -> Value:
        return words.min(most).to(I8)

    def signs(self, bits: Value) -> Value:
        """Bytes whose top bits are those of the values, which come in their own order."""
        return (bits < 0).to(I8, signed=True)

    def in_order(self, codes: Value) -> Value:
        return codes


def _packed(numbers: Value, first: int = 0) -> Value:
    """Two registers of AVX2, narrowed into one with signed saturation. They alternate every 64 bits."""
    scalar, lanes, name = (I16, 8, "packssdw") if numbers.scalar == I32 else (I8, 16, "packsswb")
    halves = [numbers.take(range(start, start + lanes)).ir for start in (first, first + lanes)]
    result = call(numbers.builder, f"llvm.x86.avx2.{name}", vector_type(scalar, 2 * lanes), *halves)
    return Value(numbers.builder, result)


class _Packing(Lanes):
    """32 lanes with AVX2. One shuffle at the end undoes those of all the packs."""

    def words(self, numbers: Value) -> Value:
        return _packed(numbers).joined(_packed(numbers, 16))

    def bytes(self, words: Value, most: int) -> Value:
        return _packed(words).min(most)

    def signs(self, bits: Value) -> Value:
        if bits.scalar == I32:
            return _packed(self.words(bits))
        return _packed(bits).view(I32).take([0, 4, 2, 6, 1, 5, 3, 7]).view(I8)

    def in_order(self, codes: Value) -> Value:
        return codes.view(I32).take([0, 4, 1, 5, 2, 6, 3, 7]).view(I8)


class _Unpacking(_Packing):
    """For bfloat16. Widening within 128 bits takes one instruction, and the first pack undoes its order."""

    def __init__(self, count: int) -> None:
        self.order = [first + i for first in (0, 8, 4, 12, 16, 24, 20, 28) for i in range(4)]

    def widen(self, bits: Value, dtype: torch.dtype) -> Value:
        zeros = bits.paired(0)[1]
        return zeros.take([lane + half for lane in self.order for half in (0, 32)], bits).view(F32)

    def signs(self, bits: Value) -> Value:
        return _packed(bits)

    def in_order(self, codes: Value) -> Value:
        return codes.view(I64).take([0, 2, 1, 3]).view(I8)


def lanes_for(count: int, dtype: torch.dtype = torch.float32) -> Lanes:
    """The quickest for this many values of `dtype`. For float32 they keep their order."""
    if count != 32 or integers.vector_bytes(compiler.host()) != 32:
        return Lanes(count)
    return (_Unpacking if dtype == torch.bfloat16 else _Packing)(count)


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
