"""The Hadamard transform of a tile, as the reference's butterflies. A matrix product sums differently."""

import triton
import triton.language as tl

from mxarray.primitives.backends.cuda.kernels import tiles
from mxarray.primitives.backends.cuda.kernels.floats import bits_of, from_bits, narrow, widen


@triton.jit
def _partners(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Swap the elements that lie `DISTANCE` apart in row-major order. Integer sums wrap, so this is exact."""
    pairs = tl.reshape(bits_of(x), (x.shape[0] * x.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    return from_bits(tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, x.shape))


@triton.jit
def rotated(
    source: tl.tensor,
    signs: tl.tensor,
    at: tl.tuple,
    columns: tl.tensor,
    SIZE: tl.constexpr,
    AXIS: tl.constexpr,
    INVERSE: tl.constexpr,
) -> tl.tensor:
    """In the dtype of `source`, with zeros outside the group and the matrix."""
    row = tl.arange(0, source.shape[0])[:, None]
    column = tl.arange(0, source.shape[1])[None, :]
    if AXIS == -1:
        place, extent = column, columns - at.left
    else:
        place, extent = row, at.live_end - at.top
    sign = tl.load(signs + place % SIZE)
    x = widen(source) if INVERSE else widen(source) * sign
    factor = tl.full(place.shape, 1.0, tl.float32)
    for stage in tl.static_range(8):
        if 2 << stage <= SIZE:
            complete = place | (2 << stage) - 1 < extent
            partner = _partners(x, (1 if AXIS == -1 else source.shape[1]) << stage)
            x = tl.where(complete, partner + x * tl.where(place & 1 << stage != 0, -1.0, 1.0), x)
            factor = tl.where(complete, (2 << stage) ** -0.5, factor)
    x *= factor * sign if INVERSE else factor
    inside = (at.top + row < at.live_end) & (at.left + column < columns)
    return narrow(tl.where(inside, x, 0.0), source.dtype)


@triton.jit
def rotate(
    x: tl.tuple,
    out: tl.tuple,
    tiling: tl.tuple,
    signs: tl.tensor,
    SIZE: tl.constexpr,
    AXIS: tl.constexpr,
    INVERSE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    at = tiles.locate(tiling, HEIGHT, WIDTH)
    if at.top < at.end:
        source = tiles.load(x, at, tiling.columns, HEIGHT, WIDTH)
        tiles.store(out, at, tiling.columns, rotated(source, signs, at, tiling.columns, SIZE, AXIS, INVERSE))
