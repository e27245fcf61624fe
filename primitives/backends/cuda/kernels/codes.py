"""Rounding to an element type, decoding it, and packing its codes. Codes are held as int32."""

import triton
import triton.language as tl

from mxarray.core import noise
from mxarray.primitives.backends.cuda.kernels import tiles
from mxarray.primitives.backends.cuda.kernels.floats import INFINITY_BITS, NAN_BITS, bits_of, from_bits

_NOISE_BITS = tl.constexpr(noise.BITS)
_DRAWS = tl.constexpr(2.0**noise.BITS)


@triton.jit
def _binade(size: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The float32 exponent field of the binade that each size rounds in."""
    if E.is_integer:
        field = tl.full(size.shape, E.lowest_binade, tl.int32)
    else:
        field = tl.maximum(bits_of(size) >> 23, E.lowest_binade)
    return field


@triton.jit
def nearest(size: tl.tensor, offset: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The codes of magnitudes within the element's range, plus an even `offset`."""
    # The sum's last place is one step, so the addition rounds, and its low bits are the code.
    BIAS: tl.constexpr = (23 - E.mantissa_bits << 23) - (E.lowest_binade << E.mantissa_bits)
    addend = _binade(size, E) * ((1 << 23) + (1 << E.mantissa_bits)) + (offset + BIAS)
    return bits_of(size + from_bits(addend)) & 255


@triton.jit
def encode(
    x: tl.tensor, multiplier: tl.tensor, draws: tl.tensor, E: tl.constexpr, ROUNDING: tl.constexpr
) -> tl.tensor:
    """The codes of `x * multiplier`, saturated. A NaN multiplier gives zero."""
    negative = bits_of(x) < 0
    if E.largest_negative == E.largest:
        size = tl.minimum(tl.abs(x) * multiplier, E.largest)
    else:
        size = tl.minimum(tl.abs(x) * multiplier, tl.where(negative, E.largest_negative, E.largest))
    # Sums and products, where masks and shifts would do: a card runs those at half the rate.
    sign = 0 if E.is_integer or E.specials == "fnuz" else (bits_of(x) >> 31) * -(1 << E.bits - 1)
    if ROUNDING == "nearest":
        code = nearest(size, sign, E)
    else:
        field = _binade(size, E)
        first = (field - E.lowest_binade) * (1 << E.mantissa_bits) + sign
        steps = size * from_bits((254 + E.mantissa_bits - field) * (1 << 23))
        if ROUNDING == "stochastic":  # in fixed point, the draw carries as often as the fraction says
            code = first + ((steps * _DRAWS).to(tl.int32) + draws >> _NOISE_BITS)
        else:
            whole = steps.to(tl.int32)
            fraction = steps - whole.to(tl.float32)
            # Under "floor", a negative value that underflowed must still round down.
            up = fraction >= 0.5 if ROUNDING == "away" else (x < 0) & ((fraction > 0) | (steps == 0))
            code = first + whole + up.to(tl.int32)
    if E.is_integer:
        code = tl.where(negative, -code, code) & (1 << E.bits) - 1
    elif E.specials == "fnuz":
        code = tl.where(negative & (code != 0), code | 1 << E.bits - 1, code)
    return tl.where(multiplier == multiplier, code, 0)


@triton.jit
def decode(codes: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """float32 values. Bits above a code's own are ignored."""
    top = codes << 32 - E.bits
    if E.is_integer:
        values = (top >> 32 - E.bits).to(tl.float32) * E.step
    else:
        # Lay the fields into a float32, subnormals included, and correct the bias.
        SHIFT: tl.constexpr = 23 - E.mantissa_bits
        MAGNITUDE: tl.constexpr = (1 << E.bits - 1) - 1 << SHIFT
        bits = top >> 32 - E.bits - SHIFT & MAGNITUDE - (1 << 31)
        if E.specials == "nan":
            bits = tl.where(bits & MAGNITUDE == MAGNITUDE, NAN_BITS, bits)
        elif E.specials == "ieee":
            bits = tl.where(bits & MAGNITUDE > E.largest_code << SHIFT, bits | INFINITY_BITS, bits)
        elif E.specials == "fnuz":
            bits = tl.where(top == -(1 << 31), NAN_BITS, bits)
        if E.lowest_binade <= 128:
            values = from_bits(bits) * 2.0 ** (E.lowest_binade - 1)
        else:
            values = from_bits(bits) * 2.0**127 * 2.0 ** (E.lowest_binade - 128)
    return values


@triton.jit
def store(data: tl.tuple, at: tl.tuple, width: tl.tensor, codes: tl.tensor, BITS: tl.constexpr) -> None:
    """Pack a tile into rows of `width` bytes, or of as many words for 6-bit codes in int32."""
    HEIGHT: tl.constexpr = codes.shape[0]
    WIDTH: tl.constexpr = codes.shape[1]
    row = at.top + tl.arange(0, HEIGHT)
    left = at.left // WIDTH * (WIDTH * BITS // 8)
    if BITS == 8:
        packed = codes
        column = left + tl.arange(0, WIDTH)
        wanted = column < width
    elif BITS == 4:
        low, high = tl.split(tl.reshape(codes, (HEIGHT, WIDTH // 2, 2)))
        packed = low + high * 16
        column = left + tl.arange(0, WIDTH // 2)
        wanted = column < width
    elif data.start.dtype.element_ty == tl.int32:  # three words and an idle lane for 16 codes
        even, odd = tl.split(tl.reshape(codes, (HEIGHT, WIDTH // 2, 2)))
        even, odd = tl.split(tl.reshape(even + odd * 64, (HEIGHT, WIDTH // 4, 2)))
        even, odd = tl.split(tl.reshape(even + odd * 4096, (HEIGHT, WIDTH // 16, 2, 2)))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        words = tl.join(tl.join(a + (b << 24), (c >> 16) + (d << 8)), tl.join((b >> 8) + (c << 16), d))
        packed = tl.reshape(words, (HEIGHT, WIDTH // 4))
        index = tl.arange(0, WIDTH // 4)
        column = left // 4 + index // 4 * 3 + index % 4
        wanted = (column < width) & (index % 4 < 3)
    else:  # four lanes for each unit of three bytes
        lane = tl.arange(0, 4)[None, None, :]
        units = tl.sum(tl.reshape(codes, (HEIGHT, WIDTH // 4, 4)) << 6 * lane, 2, keep_dims=True)
        packed = tl.reshape(units >> 8 * lane, (HEIGHT, WIDTH))
        index = tl.arange(0, WIDTH)
        column = left + index // 4 * 3 + index % 4
        wanted = (column < width) & (index % 4 < 3)
    inside = (row < at.end)[:, None] & wanted[None, :]
    tl.store(tiles.addresses(data, at.matrix, row, column), packed.to(data.start.dtype.element_ty), inside)


@triton.jit
def _bytes(
    data: tl.tuple, at: tl.tuple, width: tl.tensor, column: tl.tensor, HEIGHT: tl.constexpr
) -> tl.tensor:
    row = at.top + tl.arange(0, HEIGHT)
    inside = (row < at.live_end)[:, None] & (column < width)[None, :]
    return tl.load(tiles.addresses(data, at.matrix, row, column), inside, 0).to(tl.int32)


@triton.jit
def load(
    data: tl.tuple,
    at: tl.tuple,
    width: tl.tensor,
    BITS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Unpack a tile from rows of `width` bytes. Bits above a code's own are arbitrary."""
    left = at.left // WIDTH * (WIDTH * BITS // 8)
    if BITS == 8:
        codes = _bytes(data, at, width, left + tl.arange(0, WIDTH), HEIGHT)
    elif BITS == 4:
        pairs = _bytes(data, at, width, left + tl.arange(0, WIDTH // 2), HEIGHT)
        codes = tl.reshape(tl.join(pairs, pairs >> 4), (HEIGHT, WIDTH))
    else:
        column = left + 3 * tl.arange(0, WIDTH // 4)
        units = _bytes(data, at, width, column, HEIGHT)
        units |= _bytes(data, at, width, column + 1, HEIGHT) << 8
        units |= _bytes(data, at, width, column + 2, HEIGHT) << 16
        codes = tl.reshape(
            tl.join(tl.join(units, units >> 12), tl.join(units >> 6, units >> 18)), (HEIGHT, WIDTH)
        )
    return codes
