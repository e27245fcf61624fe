"""The quantizer. A program reads one tile, and rotates, measures, rounds and packs it for one or two jobs."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mxarray.primitives.backends.cuda.kernels import codes, noise, rotate, scales, tiles
from mxarray.primitives.backends.cuda.kernels.floats import size_bits, widen
from mxarray.primitives.backends.cuda.kernels.tiles import Matrices


class Buffers(NamedTuple):
    """The contiguous tensors of one job. Those that it has no use for are None."""

    data: Any
    width: int
    scales: Any
    scale_rows: int
    scale_columns: int
    amax: Any
    """The bits of the largest magnitude of each matrix or group. They start as zero."""
    global_scale: Any
    wanted: Any
    key: Any
    signs: Any


@triton.jit
def _values(source: tl.tensor, tiling: tl.tuple, at: tl.tuple, job: tl.tuple, Q: tl.constexpr) -> tl.tensor:
    if Q.rotation != 0:
        source = rotate.rotated(source, job.signs, at, tiling.columns, Q.rotation, Q.axis, False)
    return widen(source)


@triton.jit
def _measure(source: tl.tensor, tiling: tl.tuple, at: tl.tuple, job: tl.tuple, Q: tl.constexpr) -> None:
    if not Q.blocks.is_mx:
        address = job.amax + at.matrix * tiling.groups + at.group
        seen = tl.load(address)  # even a stale value spares most programs the queue at that address
        amax = tl.max(tl.max(size_bits(_values(source, tiling, at, job, Q)), 0), 0)
        tl.atomic_max(address, amax, amax > seen, sem="relaxed")


@triton.jit
def measure(
    x: tl.tuple,
    tiling: tl.tuple,
    first: tl.tuple,
    FIRST: tl.constexpr,
    second: tl.tuple,
    SECOND: tl.constexpr,
    RUN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    at = tiles.locate(tiling, HEIGHT, WIDTH)
    if at.top < at.live_end:
        source = tiles.load_in_runs(x, at, tiling.columns, RUN, HEIGHT, WIDTH)
        _measure(source, tiling, at, first, FIRST)
        if SECOND is not None:
            _measure(source, tiling, at, second, SECOND)


@triton.jit
def _global_scales(
    tiling: tl.tuple, at: tl.tuple, job: tl.tuple, Q: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    index = at.matrix * tiling.groups + at.group
    encode, decode = scales.global_scales(tl.load(job.amax + index, at.group < tiling.groups, 0), Q)
    return encode, decode


@triton.jit
def _store_global_scale(tiling: tl.tuple, at: tl.tuple, job: tl.tuple, Q: tl.constexpr) -> None:
    if not Q.blocks.is_mx:
        _, scale = _global_scales(tiling, at, job, Q)
        tl.store(job.global_scale + at.matrix * tiling.groups + at.group, scale, at.group < tiling.groups)


@triton.jit
def _quantize(source: tl.tensor, tiling: tl.tuple, at: tl.tuple, job: tl.tuple, Q: tl.constexpr) -> None:
    HEIGHT: tl.constexpr = source.shape[0]
    WIDTH: tl.constexpr = source.shape[1]
    B: tl.constexpr = Q.blocks
    E: tl.constexpr = B.codes
    ROUNDING: tl.constexpr = Q.rounding
    x = _values(source, tiling, at, job, Q)
    amax = scales.block_maxima(size_bits(x), B)
    # Rows past the last group have scales only if each row has its own.
    end = at.live_end if B.restart else at.end
    row, column, inside = scales.positions(at, end, tiling.columns, B, HEIGHT, WIDTH)
    index = (at.matrix * job.scale_rows + row)[:, None] * job.scale_columns + column[None, :]
    wanted = tl.load(job.wanted + index, inside & (at.top < at.live_end), 0.0) if Q.is_given else None
    if B.is_mx:
        byte, multiplier = scales.powers_of_two(amax, wanted, Q)
    else:
        encode, global_scale = _global_scales(tiling, at, job, Q)
        byte, multiplier = scales.two_level(amax, wanted, encode, global_scale, Q)
    tl.store(job.scales + index, byte.to(tl.uint8), inside)

    draws = noise.draws(job.key, tiling, at, Q.axis, HEIGHT, WIDTH) if ROUNDING == "stochastic" else None
    result = codes.encode(x, scales.spread(multiplier, HEIGHT, WIDTH), draws, E, ROUNDING)
    data = Matrices(job.data, tl.cast(tiling.rows, tl.int64) * job.width, job.width, 1)
    codes.store(data, at, job.width, result, E.storage_bits)


@triton.jit
def quantize(
    x: tl.tuple,
    tiling: tl.tuple,
    first: tl.tuple,
    FIRST: tl.constexpr,
    second: tl.tuple,
    SECOND: tl.constexpr,
    RUN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    at = tiles.locate(tiling, HEIGHT, WIDTH)
    if (at.top == at.start) & (at.left == 0):  # an empty group has this program too
        _store_global_scale(tiling, at, first, FIRST)
        if SECOND is not None:
            _store_global_scale(tiling, at, second, SECOND)
    if at.top < at.end:
        source = tiles.load_in_runs(x, at, tiling.columns, RUN, HEIGHT, WIDTH)
        _quantize(source, tiling, at, first, FIRST)
        if SECOND is not None:
            _quantize(source, tiling, at, second, SECOND)
