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
def _butterflies(
    x: tl.tensor,
    signs: tl.tensor,
    extent: tl.tensor,
    SIZE: tl.constexpr,
    AXIS: tl.constexpr,
    INVERSE: tl.constexpr,
) -> tl.tensor:
    """The first `extent` places along the axis hold values, or all of them if it is None."""
    index = tl.arange(0, x.shape[2 + AXIS])
    place = tl.expand_dims(index, -1 - AXIS)
    # Signs loaded as a matrix would pull the whole tile into their layout.
    sign = tl.expand_dims(tl.load(signs + index % SIZE), -1 - AXIS)
    if not INVERSE:
        x *= sign
    factor = tl.full(place.shape, 1.0, tl.float32)
    for stage in tl.static_range(8):
        if 2 << stage <= SIZE:
            partner = _partners(x, (1 if AXIS == -1 else x.shape[1]) << stage)
            turned = partner + x * tl.where(place & 1 << stage != 0, -1.0, 1.0)
            complete = True if extent is None else place | (2 << stage) - 1 < extent
            x = tl.where(complete, turned, x)
            factor = tl.where(complete, (2 << stage) ** -0.5, factor)
    return x * (factor * sign if INVERSE else factor)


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
    height, width = at.live_end - at.top, columns - at.left
    if (height >= source.shape[0]) & (width >= source.shape[1]):
        result = narrow(_butterflies(widen(source), signs, None, SIZE, AXIS, INVERSE), source.dtype)
    else:
        x = _butterflies(widen(source), signs, width if AXIS == -1 else height, SIZE, AXIS, INVERSE)
        row, column = tl.arange(0, source.shape[0]), tl.arange(0, source.shape[1])
        inside = (row < height)[:, None] & (column < width)[None, :]
        result = narrow(tl.where(inside, x, 0.0), source.dtype)
    return result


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
