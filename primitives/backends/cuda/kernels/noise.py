"""`mxarray.core.noise` in 32-bit words. The key is read on the device."""

import triton
import triton.language as tl

from mxarray.core import noise

_BITS = tl.constexpr(noise.BITS)
_RUN_STEP, _PLACE_STEP = tl.constexpr(noise.RUN_STEP), tl.constexpr(noise.PLACE_STEP)
_FIRST, _SECOND = (tl.constexpr(multiplier % 2**32) for multiplier in noise.MULTIPLIERS)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ word >> 16) * _FIRST
    return (word ^ word >> 15) * _SECOND


@triton.jit
def draws(
    key: tl.tensor,
    tiling: tl.tuple,
    at: tl.tuple,
    AXIS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    first = tl.load(key).to(tl.uint32)
    second = tl.load(key + 1).to(tl.uint32)
    run_seed = _mix(_mix(first + _RUN_STEP) ^ second)
    place_seed = _mix(_mix(second + _PLACE_STEP) + run_seed ^ first)
    row = (at.top + tl.arange(0, HEIGHT)).to(tl.uint32)[:, None]
    column = (at.left + tl.arange(0, WIDTH)).to(tl.uint32)[None, :]
    if AXIS == -1:
        run, place = (at.matrix * tiling.rows).to(tl.uint32) + row, column
    else:
        run, place = (at.matrix * tiling.columns).to(tl.uint32) + column, row
    word = _mix(run * _RUN_STEP + run_seed ^ place * _PLACE_STEP + place_seed)
    return (word >> 32 - _BITS).to(tl.int32)
