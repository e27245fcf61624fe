"""Choosing, placing and decoding one-byte scales: E8M0, and E4M3 under a global scale."""

import triton
import triton.language as tl

from mxarray import formats
from mxarray.primitives.backends.cuda import specs
from mxarray.primitives.backends.cuda.kernels import codes
from mxarray.primitives.backends.cuda.kernels.floats import (
    INFINITY_BITS,
    LARGEST,
    NAN_BITS,
    bits_of,
    from_bits,
    quotient,
    saturate,
)

_E4M3 = tl.constexpr(specs.codes(formats.e4m3))
_NAN_SCALE = tl.constexpr(formats.NAN_SCALE)
_ONE = tl.constexpr(1 << 23)


@triton.jit
def block_maxima(sizes: tl.tensor, B: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = sizes.shape[0] // B.height
    COLUMNS: tl.constexpr = sizes.shape[1] // B.width
    if B.width > 1:
        sizes = tl.max(tl.reshape(sizes, (ROWS * B.height, COLUMNS, B.width)), 2)
    if B.height > 1:
        sizes = tl.max(tl.reshape(sizes, (ROWS, B.height, COLUMNS)), 1)
    return sizes


@triton.jit
def spread(grid: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """From one value for each block of a tile to one for each element."""
    ROWS: tl.constexpr = grid.shape[0]
    COLUMNS: tl.constexpr = grid.shape[1]
    if ROWS < HEIGHT:
        grid = tl.reshape(
            tl.broadcast_to(grid[:, None, :], (ROWS, HEIGHT // ROWS, COLUMNS)), (HEIGHT, COLUMNS)
        )
    if COLUMNS < WIDTH:
        grid = tl.reshape(
            tl.broadcast_to(grid[:, :, None], (HEIGHT, COLUMNS, WIDTH // COLUMNS)), (HEIGHT, WIDTH)
        )
    return grid


@triton.jit
def positions(
    at: tl.tuple,
    end: tl.tensor,
    columns: tl.tensor,
    B: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rows and columns of a tile's scales, and which of its blocks begin before `end` and `columns`."""
    down = tl.arange(0, (HEIGHT + B.height - 1) // B.height)
    across = tl.arange(0, (WIDTH + B.width - 1) // B.width)
    if B.restart:
        top = (at.start // B.height + (at.top - at.start) // B.height).to(tl.int64) + at.group
    else:
        top = at.top // B.height
    inside = (at.top + down * B.height < end)[:, None] & (at.left + across * B.width < columns)[None, :]
    return top + down, at.left // B.width + across, inside


@triton.jit
def _power(byte: tl.tensor) -> tl.tensor:
    """The bits of `2**(byte - 127)`."""
    return tl.maximum(byte << 23, _ONE >> 1)


@triton.jit
def decode(byte: tl.tensor, IS_MX: tl.constexpr) -> tl.tensor:
    if IS_MX:
        result = from_bits(tl.where(byte == _NAN_SCALE, NAN_BITS, _power(byte)))
    else:
        E4M3: tl.constexpr = _E4M3.value
        result = codes.decode(byte, E4M3)
    return result


@triton.jit
def powers_of_two(amax: tl.tensor, wanted: tl.tensor, Q: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From the bits of each block's largest magnitude to its scale byte and its values' multiplier."""
    if Q.is_given:
        byte = bits_of(wanted) >> 23
    else:
        bits = tl.minimum(amax, INFINITY_BITS - 1)
        if Q.top_binade == 0 and Q.carry != 0:  # only then can a subnormal step up: normalise its top binade
            bits = tl.where(bits < _ONE, tl.maximum(tl.minimum(bits, _ONE) * 2 - _ONE, 0), bits)
        byte = (bits + Q.carry >> 23) - Q.top_binade
    byte = tl.minimum(tl.maximum(byte, 0), _NAN_SCALE - 1)
    finite = amax < INFINITY_BITS
    multiplier = from_bits(tl.where(finite, _power(254 - byte), NAN_BITS))
    if Q.prescale != 1:
        multiplier *= Q.prescale
    return tl.where(finite, byte, _NAN_SCALE), multiplier


@triton.jit
def global_scales(amax: tl.tensor, Q: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What encodes and what decodes a matrix or group, from the bits of its largest magnitude."""
    encode = tl.where(amax == 0, 1.0, saturate(quotient(Q.full_range, from_bits(amax)), LARGEST))
    encode = from_bits(tl.where(amax < INFINITY_BITS, bits_of(encode), NAN_BITS))
    return encode, quotient(1.0, encode)


@triton.jit
def two_level(
    amax: tl.tensor, wanted: tl.tensor, encode: tl.tensor, global_scale: tl.tensor, Q: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Like `powers_of_two`, in the operation order of the reference."""
    E4M3: tl.constexpr = _E4M3.value
    scale = wanted * encode if Q.is_given else from_bits(amax) * (encode * Q.inverse_target)
    byte = codes.nearest(tl.minimum(tl.where(scale > 0, scale, 0.0), E4M3.largest), 0, E4M3)
    return byte, saturate(quotient(1.0, codes.decode(byte, E4M3) * global_scale), LARGEST)
