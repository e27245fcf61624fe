"""The instructions for integer products, each with a plain form for a CPU that lacks it.

Vectors are 16, 32 or 64 bytes long, and at most `vector_bytes` on x86.
"""

import functools
import operator
from collections.abc import Sequence

from llvmlite import ir

from mxarray.primitives.backends.cpu.jit.compiler import Target
from mxarray.primitives.backends.cpu.jit.vector import I8, I16, I32, Type, Value, call, vector_type, width_of


def is_arm(target: Target) -> bool:
    return target.triple.startswith(("aarch64", "arm64"))


def vector_bytes(target: Target) -> int:
    """The size of a register for integer arithmetic."""
    return 64 if target.has("avx512bw") else 32 if target.has("avx2") else 16


def register_count(target: Target) -> int:
    return 32 if target.has("avx512bw") or is_arm(target) else 16


def has_vnni(target: Target) -> bool:
    return target.has("avx512vnni" if target.has("avx512bw") else "avxvnni")


def takes_unsigned(target: Target) -> bool:
    """Whether the first operand of `plus_byte_quads` is unsigned, as on x86. On Arm it is signed."""
    return not is_arm(target)


def sums_bytes_in_pairs(target: Target) -> bool:
    """Whether it is faster to add up `byte_pairs` in 16 bits than to call `plus_byte_quads`."""
    return target.has("ssse3") and not has_vnni(target)


def _bits(value: Value) -> int:
    return (value.lanes or 0) * width_of(value.scalar)


def _instruction(name: str, scalar: Type, *operands: Value) -> Value:
    """An intrinsic whose result is as long as its last operand."""
    builder, result = operands[0].builder, vector_type(scalar, _bits(operands[-1]) // width_of(scalar))
    return Value(builder, call(builder, name, result, *(operand.ir for operand in operands)))


def _x86(names: tuple[str, str, str], scalar: Type, *operands: Value) -> Value:
    """`names` are those for 128, 256 and 512 bits."""
    return _instruction(f"llvm.x86.{names[_bits(operands[0]) // 256]}", scalar, *operands)


def _sums_of_neighbours(terms: Value, count: int) -> Value:
    parts = (terms.take(range(first, terms.lanes or 0, count)) for first in range(count))
    result: Value = functools.reduce(operator.add, parts)
    return result


def look_up_bytes(target: Target, table: Sequence[int] | Value, indices: Value) -> Value:
    """`table[indices]`, for a table of 16 bytes and byte indices from 0 to 15. Others give any byte."""
    builder, lanes = indices.builder, indices.lanes or 0
    if not isinstance(table, Value):
        table = Value(builder, ir.Constant(ir.VectorType(I8, 16), list(table)))
    if is_arm(target):
        parts = [indices.take(range(first, first + 16)) for first in range(0, lanes, 16)]
        parts = [_instruction("llvm.aarch64.neon.tbl1.v16i8", I8, table, part) for part in parts]
        while len(parts) > 1:
            parts = [low.joined(high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]
    if target.has("ssse3"):
        names = "ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512"
        return _x86(names, I8, table.take([lane % 16 for lane in range(lanes)]), indices)
    result = table.take([0] * lanes)
    for index in range(1, 16):
        result = indices.equals(index).where(table.take([index] * lanes), result)
    return result


def byte_pairs(target: Target, unsigned: Value, signed: Value) -> Value:
    """The int16 sums of two neighbouring byte products. They must fit."""
    if target.has("ssse3"):
        names = "ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"
        return _x86(names, I16, unsigned, signed)
    return _sums_of_neighbours(unsigned.to(I16) * signed.to(I16, signed=True), 2)


def word_pairs(target: Target, a: Value, b: Value) -> Value:
    """The int32 sums of two neighbouring products of signed 16-bit lanes."""
    if target.has("sse2"):
        return _x86(("sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"), I32, a, b)
    return _sums_of_neighbours(a.to(I32, signed=True) * b.to(I32, signed=True), 2)


def widened_pairs(target: Target, words: Value) -> Value:
    """The int32 sums of two neighbouring signed 16-bit lanes."""
    return word_pairs(target, words, words.paired(1)[1])


def plus_word_pairs(target: Target, sums: Value, a: Value, b: Value) -> Value:
    """`sums + word_pairs(a, b)`."""
    if has_vnni(target):
        return _instruction(f"llvm.x86.avx512.vpdpwssd.{_bits(sums)}", I32, sums, a, b)
    result: Value = sums + word_pairs(target, a, b)
    return result


def _sums_of_four(target: Target, words: Value) -> Value:
    """In int32. LLVM does not find NEON's pairwise additions by itself."""
    if not (is_arm(target) and words.lanes == 16):
        return _sums_of_neighbours(words.to(I32, signed=True), 4)
    halves = (words.take(range(first, first + 8)) for first in (0, 8))
    pairs = (_instruction("llvm.aarch64.neon.saddlp.v4i32.v8i16", I32, half) for half in halves)
    return _instruction("llvm.aarch64.neon.addp.v4i32", I32, *pairs)


def plus_byte_quads(target: Target, sums: Value, a: Value, b: Value) -> Value:
    """Add four neighbouring byte products to each int32 lane.

    `b` is signed, and `a` is as `takes_unsigned` says, so values from 0 to 127 suit every CPU.
    Where `sums_bytes_in_pairs`, two neighbouring products must sum to an int16.
    """
    if has_vnni(target):
        return _instruction(f"llvm.x86.avx512.vpdpbusd.{_bits(sums)}", I32, sums, a, b)
    if sums_bytes_in_pairs(target):
        return plus_word_pairs(target, sums, *byte_pairs(target, a, b).paired(1))
    if target.has("dotprod") and sums.lanes == 4:
        return _instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, sums, a, b)
    terms = a.to(I16, signed=not takes_unsigned(target)) * b.to(I16, signed=True)
    result: Value = sums + _sums_of_four(target, terms)
    return result


def with_sign(target: Target, words: Value, signs: Value) -> Value:
    """16-bit lanes, negated where `signs` is negative. They must be zero where `signs` is."""
    if target.has("avx2") and words.lanes == 16:
        return _instruction("llvm.x86.avx2.psign.w", I16, words, signs)
    return (signs < 0).where(0 - words, words)
