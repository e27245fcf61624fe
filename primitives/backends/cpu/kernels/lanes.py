"""From float32 lanes to bytes, in the order that takes a CPU the fewest shuffles."""

import torch

from mxarray.primitives.backends.cpu.jit import compiler, integers
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, I64, Value, call, vector_type
from mxarray.primitives.backends.cpu.kernels import floats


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

    def word_signs(self, bits: Value) -> Value:
        """In the order of `words`: -1 for a value with a sign bit, and else 0."""
        return (bits < 0).to(I16, signed=True)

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

    def _top_words(self, bits: Value) -> Value:
        """With the signs of the values, in the order of `words`."""
        if bits.scalar == I32:
            return self.words(bits)
        return bits.view(I64).take([0, 2, 1, 3, 4, 6, 5, 7]).view(I16)

    def signs(self, bits: Value) -> Value:
        return _packed(self._top_words(bits))

    def word_signs(self, bits: Value) -> Value:
        return self._top_words(bits).shift_signed(15)

    def in_order(self, codes: Value) -> Value:
        return codes.view(I32).take([0, 4, 1, 5, 2, 6, 3, 7]).view(I8)


class _Unpacking(_Packing):
    """For bfloat16. Widening within 128 bits takes one instruction, and the first pack undoes its order."""

    def __init__(self, count: int) -> None:
        self.order = [first + i for first in (0, 8, 4, 12, 16, 24, 20, 28) for i in range(4)]

    def widen(self, bits: Value, dtype: torch.dtype) -> Value:
        zeros = bits.paired(0)[1]
        return zeros.take([lane + half for lane in self.order for half in (0, 32)], bits).view(F32)

    def _top_words(self, bits: Value) -> Value:
        return bits

    def in_order(self, codes: Value) -> Value:
        return codes.view(I64).take([0, 2, 1, 3]).view(I8)


def lanes_for(count: int, dtype: torch.dtype = torch.float32) -> Lanes:
    """The quickest for this many values of `dtype`. For float32 they keep their order."""
    if count != 32 or integers.vector_bytes(compiler.host()) != 32:
        return Lanes(count)
    return (_Unpacking if dtype == torch.bfloat16 else _Packing)(count)
