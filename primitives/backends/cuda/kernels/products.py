"""The matrix product. Operands are decoded in registers or beforehand, so it needs no block-scaled hardware.

Tensor cores take the values in a narrow type. Any value that would not be exact there makes its sums
infinite or NaN, and a tile with such a sum is done again in float32.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mxarray.primitives.backends.cuda.kernels import decode, floats, tiles
from mxarray.primitives.backends.cuda.kernels.floats import INFINITY_BITS, LARGEST, TINY, narrow, widen
from mxarray.primitives.backends.cuda.kernels.tiles import Place

_PIECE, _FLOAT32_DEPTH = tl.constexpr(64), tl.constexpr(16)


class Work(NamedTuple):
    """The rows of `a`, the columns of `b` and the stretch of the summed axis that one program takes."""

    a_matrix: Any
    b_matrix: Any
    group: Any
    groups: Any
    start: Any
    """The group's first token."""
    top: Any
    bottom: Any
    left: Any
    right: Any
    first: Any
    last: Any


@triton.jit
def _place(work: tl.tuple, k: tl.tensor, IS_A: tl.constexpr, S: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    """Where an operand's tile lies in its stored matrix, and the columns of that."""
    if IS_A:
        matrix, top, bottom, left, right = work.a_matrix, work.top, work.bottom, k, work.last
    else:
        matrix, top, bottom, left, right = work.b_matrix, k, work.last, work.left, work.right
    if S is not None and S.transposed:
        top, bottom, left, right = left, right, top, bottom
    return Place(matrix, work.group, work.start, bottom, bottom, top, left), right


@triton.jit
def _tile(
    x: tl.tuple,
    S: tl.constexpr,
    work: tl.tuple,
    k: tl.tensor,
    IS_A: tl.constexpr,
    PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    at, columns = _place(work, k, IS_A, S)
    if S is None:
        values = tiles.load(x, at, columns, HEIGHT, WIDTH)
    else:
        ROWS: tl.constexpr = WIDTH if S.transposed else HEIGHT
        COLUMNS: tl.constexpr = HEIGHT if S.transposed else WIDTH
        if PRECISION == "float32":
            values = decode.exact(x, at, columns, work.groups, S, LARGEST, ROWS, COLUMNS)
        else:
            values = decode.for_tensor_cores(x, at, columns, S, ROWS, COLUMNS)
        if PRECISION == "bfloat16":
            values = narrow(values, tl.bfloat16)
        if S.transposed:
            values = tl.trans(values)
    if PRECISION != "bfloat16" or floats.INTERPRETED:
        values = widen(values)
    return values


@triton.jit
def _sums(
    a: tl.tuple,
    A: tl.constexpr,
    b: tl.tuple,
    B: tl.constexpr,
    work: tl.tuple,
    PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range((work.last - work.first + (DEPTH - 1)) // DEPTH):
        k = work.first + step * DEPTH
        left = _tile(a, A, work, k, True, PRECISION, HEIGHT, DEPTH)
        right = _tile(b, B, work, k, False, PRECISION, DEPTH, WIDTH)
        sums = tl.dot(left, right, sums, input_precision="ieee" if PRECISION == "float32" else "tf32")
    return sums


@triton.jit
def _global_scale(x: tl.tuple, S: tl.constexpr, work: tl.tuple, IS_A: tl.constexpr) -> tl.tensor:
    scale = 1.0
    if S is not None and x.global_scale is not None:
        at, _ = _place(work, work.first, IS_A, S)
        scale = tl.where(work.first < work.last, decode.global_scale(x, at, work.groups, S), 1.0)
    return scale


@triton.jit
def _scaled(sums: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """In an order in which nothing overflows or vanishes on the way."""
    both = first * second
    is_normal = (tl.abs(both) >= TINY) & (tl.abs(both) <= LARGEST)
    return sums * tl.where(is_normal, both, first) * tl.where(is_normal, 1.0, second)


@triton.jit
def _finish(sums: tl.tensor, bias: tl.tuple, out: tl.tuple, at: tl.tuple, columns: tl.tensor) -> None:
    if bias is not None:
        sums += widen(tiles.load(bias, at, columns, sums.shape[0], sums.shape[1]))
    tiles.store(out, at, columns, narrow(sums, out.start.dtype.element_ty))


@triton.jit
def _work(tiling: tl.tuple, at: tl.tuple, spans: tl.tensor, depth: tl.tensor) -> tl.tuple:
    a_matrix, b_matrix, group, start, first, last = at.matrix, at.matrix, at.group, at.start, 0, depth
    if spans is not None:  # each matrix of the result sums over one group
        a_matrix, b_matrix, group = at.matrix * 0, at.matrix * 0, at.matrix.to(tl.int32)
        start = tl.load(spans + at.matrix * 3 + 1)
        first, last = start, tl.load(spans + at.matrix * 3 + 2)
    elif tiling.table is not None:  # each group has its weight, and rows past the last sum nothing
        b_matrix = tl.minimum(at.group, tiling.groups - 1).to(tl.int64)
        last = tl.where(at.top < at.live_end, depth, 0)
    return Work(
        a_matrix,
        b_matrix,
        group,
        tiling.groups,
        start,
        at.top,
        at.live_end,
        at.left,
        tiling.columns,
        first,
        last,
    )


@triton.jit
def _again(
    a: tl.tuple,
    A: tl.constexpr,
    b: tl.tuple,
    B: tl.constexpr,
    bias: tl.tuple,
    out: tl.tuple,
    tiling: tl.tuple,
    at: tl.tuple,
    spans: tl.tensor,
    depth: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The tile in float32. It goes in pieces, so that this rare path does not set the register count."""
    for down in range(0, tl.minimum(at.end - at.top, HEIGHT), _PIECE):
        for across in range(0, tl.minimum(tiling.columns - at.left, WIDTH), _PIECE):
            piece = Place(at.matrix, at.group, at.start, at.end, at.live_end, at.top + down, at.left + across)
            work = _work(tiling, piece, spans, depth)
            sums = _sums(a, A, b, B, work, "float32", _PIECE, _PIECE, _FLOAT32_DEPTH)
            _finish(sums, bias, out, piece, tiling.columns)


@triton.jit
def product(
    a: tl.tuple,
    A: tl.constexpr,
    b: tl.tuple,
    B: tl.constexpr,
    staged_a: tl.tuple,
    staged_b: tl.tuple,
    bias: tl.tuple,
    out: tl.tuple,
    tiling: tl.tuple,
    spans: tl.tensor,
    depth: tl.tensor,
    PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """An operand is `decode.Parts` with its `specs.Stored`, or `Matrices` with None.

    The staged operands are None, or both are the `Matrices` that tensor cores take in their place.
    """
    at = tiles.locate(tiling, HEIGHT, WIDTH)
    if at.top < at.end:
        work = _work(tiling, at, spans, depth)
        if staged_a is None:
            sums = _sums(a, A, b, B, work, PRECISION, HEIGHT, WIDTH, DEPTH)
        else:
            sums = _sums(staged_a, None, staged_b, None, work, PRECISION, HEIGHT, WIDTH, DEPTH)
        if PRECISION == "float32" or (A is None and B is None):
            _finish(sums, bias, out, at, tiling.columns)
        else:
            sums = _scaled(sums, _global_scale(a, A, work, True), _global_scale(b, B, work, False))
            if tl.max(tl.max(floats.size_bits(sums), 1), 0) < INFINITY_BITS:
                _finish(sums, bias, out, at, tiling.columns)
            else:
                _again(a, A, b, B, bias, out, tiling, at, spans, depth, HEIGHT, WIDTH)
