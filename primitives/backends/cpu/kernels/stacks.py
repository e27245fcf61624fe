"""Float32 products of a stack of narrow matrices, with AVX-512. They need no packing."""

from typing import Any, NamedTuple

from mxarray.primitives.backends.cpu.jit.kernel import Kernel, Variable
from mxarray.primitives.backends.cpu.jit.vector import F32, I64, Number, Value

LANES, BAND = 16, 96
_ROWS_AT_ONCE, _DEPTH = 6, 128


class Arguments(NamedTuple):
    """A task is `BAND` rows of one result. `b` and `out` are contiguous, and strides are in bytes."""

    a: Any
    matrix_stride: Any
    row_stride: Any
    inner_stride: Any
    b: Any
    of_a: Any
    """int64: for each result, the number of its left matrix."""
    of_b: Any
    out: Any
    height: Any
    depth: Any
    width: Any
    band_count: Any


def sums_of_products(
    k: Kernel,
    lefts: list[Value],
    left_stride: Number,
    right: Value,
    right_stride: Number,
    depth: Number,
    vectors: int,
) -> list[list[Variable]]:
    """Some rows of a product, in registers. `lefts` and `right` are the addresses of rows."""
    sums = [[k.variable(k.constant(F32, 0, LANES)) for _ in range(vectors)] for _ in lefts]
    with k.loop(0, depth) as inner:
        parts = [
            k.load(right + inner * right_stride + vector * LANES * 4, F32, LANES) for vector in range(vectors)
        ]
        for left, of_row in zip(lefts, sums, strict=True):
            factor = k.load(left + inner * left_stride, F32).splat(LANES)
            for total, part in zip(of_row, parts, strict=True):
                total.value = total.value.plus_product(factor, part)
    return sums


def source(vectors: int) -> str:
    """The width is a multiple of `vectors` vectors, which are summed side by side."""
    k = Kernel()
    g = k.arguments(Arguments)
    matrix, top = k.task // g.band_count, k.task % g.band_count * BAND
    a = g.a + k.load(g.of_a + matrix * 8, I64) * g.matrix_stride
    b = g.b + k.load(g.of_b + matrix * 8, I64) * g.depth * g.width * 4
    out, bottom = g.out + matrix * g.height * g.width * 4, (top + BAND).min(g.height)

    def multiply(rows: list[Value], start: Value, column: Value) -> None:
        places = [[out + (row * g.width + column + v * LANES) * 4 for v in range(vectors)] for row in rows]
        lefts = [a + row * g.row_stride + start * g.inner_stride for row in rows]
        right, depth = b + (start * g.width + column) * 4, (g.depth - start).min(_DEPTH)
        sums = sums_of_products(k, lefts, g.inner_stride, right, g.width * 4, depth, vectors)
        pairs = [pair for line in zip(places, sums, strict=True) for pair in zip(*line, strict=True)]
        with k.when(start > 0):
            for place, total in pairs:
                total.value += k.load(place, F32, LANES)
        for place, total in pairs:
            k.store(place, total.value)

    with k.loop(0, g.depth, _DEPTH) as start, k.loop(0, g.width, vectors * LANES) as column:
        k.batches(top, bottom, _ROWS_AT_ONCE, lambda rows: multiply(rows, start, column))
    return k.finish()
