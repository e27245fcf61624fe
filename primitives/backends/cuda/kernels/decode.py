"""The values of a tile of a quantized matrix, in its stored orientation."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mxarray.primitives.backends.cuda.kernels import codes, scales, tiles
from mxarray.primitives.backends.cuda.kernels.floats import LARGEST, from_bits, narrow, saturate
from mxarray.primitives.backends.cuda.kernels.tiles import Matrices

_HUGE = tl.constexpr(2.0**127)


class Parts(NamedTuple):
    """The `Matrices` of codes and of scales, spelled out: Triton 3.6 loses the constants of nested tuples."""

    data: Any
    data_matrix_stride: int
    data_row_stride: int
    data_column_stride: int
    scales: Any
    scale_matrix_stride: int
    scale_row_stride: int
    scale_column_stride: int
    width: int
    global_scale: Any


@triton.jit
def _load(
    q: tl.tuple, at: tl.tuple, columns: tl.tensor, S: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The elements, which are zero outside the group and the matrix, and each block's scale byte."""
    B: tl.constexpr = S.blocks
    E: tl.constexpr = B.codes
    data = Matrices(q.data, q.data_matrix_stride, q.data_row_stride, q.data_column_stride)
    grid = Matrices(q.scales, q.scale_matrix_stride, q.scale_row_stride, q.scale_column_stride)
    tile = codes.load(data, at, q.width, E.storage_bits, HEIGHT, WIDTH)
    if S.padded:
        tile = tl.where((at.left + tl.arange(0, WIDTH) < columns)[None, :], tile, 0)
    row, column, inside = scales.positions(at, at.live_end, columns, B, HEIGHT, WIDTH)
    byte = tl.load(tiles.addresses(grid, at.matrix, row, column), inside, 0).to(tl.int32)
    return codes.decode(tile, E), byte


@triton.jit
def global_scale(q: tl.tuple, at: tl.tuple, groups: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """1 for a tile without rows to read."""
    index = at.matrix * groups + at.group if S.is_grouped else at.matrix
    return tl.load(q.global_scale + index, at.top < at.live_end, 1.0)


@triton.jit
def exact(
    q: tl.tuple,
    at: tl.tuple,
    columns: tl.tensor,
    groups: tl.tensor,
    S: tl.constexpr,
    LIMIT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The reference's float32 values."""
    elements, byte = _load(q, at, columns, S, HEIGHT, WIDTH)
    scale = scales.decode(byte, S.blocks.is_mx)
    if q.global_scale is not None:
        scale = saturate(scale * global_scale(q, at, groups, S), LARGEST)
    values = elements * scales.spread(scale, HEIGHT, WIDTH)
    if S.blocks.codes.specials == "ieee":
        values = tl.where(tl.abs(elements) > LARGEST, values, saturate(values, LIMIT))
    else:
        values = saturate(values, LIMIT)
    return values


@triton.jit
def for_tensor_cores(
    q: tl.tuple, at: tl.tuple, columns: tl.tensor, S: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """The values before any global scale. Each is zero, a normal number and exact, or not finite.

    Under a scale that could give subnormals, all but zeros are made to overflow. So a block of zeros, which
    has the smallest scale, stays usable.
    """
    elements, byte = _load(q, at, columns, S, HEIGHT, WIDTH)
    if S.blocks.is_mx:
        tiny = byte <= max(127 + S.blocks.codes.mantissa_bits - S.blocks.codes.lowest_binade, 0)
        elements *= scales.spread(tl.where(tiny, _HUGE, 1.0), HEIGHT, WIDTH)
        scale = tl.where(tiny, _HUGE, from_bits(byte << 23))  # infinite for NaN's byte
    else:
        scale = scales.decode(byte, S.blocks.is_mx)
    return elements * scales.spread(scale, HEIGHT, WIDTH)


@triton.jit
def dequantize(
    q: tl.tuple,
    S: tl.constexpr,
    out: tl.tuple,
    tiling: tl.tuple,
    LIMIT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    at = tiles.locate(tiling, HEIGHT, WIDTH)
    if at.top < at.end:
        values = exact(q, at, tiling.columns, tiling.groups, S, LIMIT, HEIGHT, WIDTH)
        tiles.store(out, at, tiling.columns, narrow(values, out.start.dtype.element_ty))


@triton.jit
def stage(
    q: tl.tuple, S: tl.constexpr, out: tl.tuple, tiling: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Write out `for_tensor_cores`, for a product that would otherwise decode each tile many times."""
    at = tiles.locate(tiling, HEIGHT, WIDTH)
    if at.top < at.live_end:
        values = for_tensor_cores(q, at, tiling.columns, S, HEIGHT, WIDTH)
        tiles.store(out, at, tiling.columns, narrow(values, tl.bfloat16))
