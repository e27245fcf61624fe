"""Floats and their bits."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""Triton's interpreter holds bfloat16 as integers: it truncates to that type, and cannot multiply in it."""

INFINITY_BITS = tl.constexpr(0x7F800000)
NAN_BITS = tl.constexpr(0x7FC00000)
LARGEST = tl.constexpr((2 - 2.0**-23) * 2.0**127)
TINY = tl.constexpr(2.0**-126)


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def size_bits(x: tl.tensor) -> tl.tensor:
    """Integers that are ordered like the magnitudes, with NaN above infinity."""
    return bits_of(x) & 0x7FFFFFFF


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.bfloat16:
        result = from_bits(x.to(tl.uint16, bitcast=True).to(tl.int32) << 16)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 to nearest, with ties to even."""
    if INTERPRETED and DTYPE.is_bf16():
        bits = tl.where(x == x, bits_of(x), NAN_BITS)
        result = (bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def saturate(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """NaN stays NaN."""
    return tl.maximum(tl.minimum(x, LIMIT, tl.PropagateNan.ALL), -LIMIT, tl.PropagateNan.ALL)


@triton.jit
def quotient(NUMERATOR: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not on a card."""
    return tl.div_rn(tl.full(x.shape, NUMERATOR, tl.float32), x)
