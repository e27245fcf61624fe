"""The loop over tiles of MXFP8 attention. Scores never leave the first-level cache.

Operands arrive decoded and padded with zeros. A vector runs across queries, so a tile is `[keys, queries]`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mxarray.primitives.backends.cpu.jit.kernel import Kernel, Variable
from mxarray.primitives.backends.cpu.jit.vector import F32, I32, Number, Value

LANES = 16
TILE, QUERIES = 128, 64
"""Keys and queries at a time. Widths are padded to a multiple of `QUERIES` too."""
_VECTORS, _ROWS_AT_ONCE, _ROW, _BLOCK = QUERIES // LANES, 4, QUERIES * 4, 32
_SLACK, _LOWEST, _BINADE = 4, -3e38, 1 << 23
_LEAST_NORMAL = -6
"""The exponent of E4M3 below which its steps stay the same."""


class Sizes(NamedTuple):
    blocks: Any
    """Of queries, in each head."""
    tiles: Any
    keys: Any
    group: Any
    width: Any
    value_width: Any
    reach: Any
    """How far past its own position a query sees."""
    scales: Any
    """The address of two float32: the factor of the scores, and that times log2(e)."""


class Forward(NamedTuple):
    """A task is one block of queries. `q` and `out` are `[blocks, width, QUERIES]`."""

    q: Any
    k: Any
    v: Any
    out: Any
    softmax: Any
    """For each block, its running maxima and then its denominators."""


class Backward(NamedTuple):
    """A task is one head of queries. `q_d`, `do_d` and `dq` are by blocks, and the results start as zeros."""

    q_d: Any
    do_d: Any
    q_t: Any
    do_t: Any
    k_d: Any
    k_t: Any
    v_d: Any
    lse: Any
    delta: Any
    dq: Any
    dk: Any
    dv: Any


def _exp2(x: Value) -> Value:
    magic = 1.5 * _BINADE
    shifted = x.max(-126) + magic
    fraction, series = x - (shifted - magic), [math.log(2) ** n / math.factorial(n) for n in range(8)]
    total = fraction * series[7] + series[6]
    for term in series[5::-1]:
        total = fraction.paired(term)[1].plus_product(total, fraction)
    return (x < -126).where(0, total * ((shifted.view(I32) + 127) << 23).view(F32))


def _to_e4m3(x: Value, scale_field: Number) -> Value:
    """`x` rounded to E4M3 times a scale under which it fits, given as a float's exponent field."""
    field = (x.view(I32) >> 23 & 255).max(scale_field + _LEAST_NORMAL).min(234)
    magic = (field + 20 << 23 | _BINADE // 2).view(F32)
    return x + magic - magic


def _scale_field(amax_bits: Value) -> Value:
    """That of the least power of two under which the maximum is at most 448."""
    return ((amax_bits + (_BINADE // 4 - 1) >> 23) - 8).max(0)


def _sums_of_products(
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


class _Builder:
    def __init__(self, at_once: int) -> None:
        """The registers hold the sums of `at_once` vectors for each row of a product."""
        self.k, self.at_once = Kernel(), at_once
        self.sizes = self.k.arguments(Sizes)
        self.scale, self.scale2 = (self.k.load(self.sizes.scales + offset, F32) for offset in (0, 4))

    def multiply(
        self,
        out: tuple[Value, Number],
        a: tuple[Value, Number, Number],
        b: tuple[Value, Number],
        rows: Number,
        depth: Number,
        adding: bool,
    ) -> None:
        """`QUERIES` columns of `a @ b`. Each operand is an address, then its strides in bytes."""
        k = self.k
        with k.loop(0, _ROW, self.at_once * 64) as left, k.loop(0, rows, _ROWS_AT_ONCE) as top:
            lefts = [a[0] + (top + row) * a[1] for row in range(_ROWS_AT_ONCE)]
            for row, sums in enumerate(
                _sums_of_products(k, lefts, a[2], b[0] + left, b[1], depth, self.at_once)
            ):
                for vector, total in enumerate(sums):
                    place = out[0] + (top + row) * out[1] + left + vector * 64
                    k.store(place, total.value + k.load(place, F32, LANES) if adding else total.value)

    def last_tile(self, block: Value) -> Value:
        end: Value = ((block + 1) * QUERIES + self.sizes.reach + TILE - 1) // TILE
        return end.min(self.sizes.tiles)

    def scorer(self, tile: Value, block: Value, vector: Value) -> Callable[[Value, Value], Value]:
        """From a key's place in the tile and its raw scores to the masked ones, in powers of two."""
        queries = self.k.iota(LANES) + (block * QUERIES + vector * LANES + self.sizes.reach - tile * TILE).to(
            I32
        )
        last = queries.min((self.sizes.keys - 1 - tile * TILE).to(I32))
        return lambda key, raw: (last < key.to(I32)).where(-math.inf, raw * self.scale2)


def forward_source(at_once: int) -> str:
    b = _Builder(at_once)
    k, n, a = b.k, b.sizes, b.k.arguments(Forward)
    block, first_key = k.task % n.blocks, k.task // n.blocks // n.group * n.tiles * TILE
    q, out = a.q + k.task * n.width * _ROW, a.out + k.task * n.value_width * _ROW
    scores, tops, totals = k.buffer(TILE * _ROW), k.buffer(_ROW), k.buffer(_ROW)
    k.store(tops, k.constant(F32, _LOWEST, QUERIES))
    k.store(totals, k.constant(F32, 0, QUERIES))
    k.clear(out, n.value_width * _ROW)

    def rescale(vector: Value, factor: Value) -> None:
        with k.loop(out + vector * 64, out + n.value_width * _ROW, _ROW) as place:
            k.store(place, k.load(place, F32, LANES) * factor)

    with k.loop(0, b.last_tile(block)) as tile:
        keys, values = (
            x + (first_key + tile * TILE) * width * 4 for x, width in ((a.k, n.width), (a.v, n.value_width))
        )
        b.multiply((scores, _ROW), (keys, n.width * 4, 4), (q, _ROW), TILE, n.width, adding=False)
        with k.loop(0, _VECTORS) as vector:
            column, score = scores + vector * 64, b.scorer(tile, block, vector)
            highest, total = (k.variable(k.constant(F32, start, LANES)) for start in (-math.inf, 0))
            with k.loop(0, TILE) as key:
                k.store(column + key * _ROW, s := score(key, k.load(column + key * _ROW, F32, LANES)))
                highest.value = highest.value.max(s)
            old = k.load(tops + vector * 64, F32, LANES)
            top = (highest.value - old > _SLACK).where(highest.value, old)
            with k.loop(column, column + TILE * _ROW, _ROW) as place:
                p = _exp2(k.load(place, F32, LANES) - top)
                total.value += p
                k.store(place, _to_e4m3(p, 127 - 4))
            shrink = _exp2(old - top)
            k.store(tops + vector * 64, top)
            k.store(totals + vector * 64, k.load(totals + vector * 64, F32, LANES) * shrink + total.value)
            rescale(vector, shrink)
        b.multiply(
            (out, _ROW), (values, 4, n.value_width * 4), (scores, _ROW), n.value_width, TILE, adding=True
        )
    k.store(a.softmax + k.task * 2 * _ROW, k.load(tops, F32, QUERIES))
    k.store(a.softmax + (k.task * 2 + 1) * _ROW, k.load(totals, F32, QUERIES))
    return k.finish()


def backward_source(at_once: int) -> str:
    b = _Builder(at_once)
    k, n, a = b.k, b.sizes, b.k.arguments(Backward)
    p, ds, ds_t = (k.buffer(TILE * _ROW) for _ in range(3))
    wide, value_wide = n.width * 4, n.value_width * 4
    with k.loop(0, n.blocks) as block, k.loop(0, b.last_tile(block)) as tile:
        own = k.task * n.blocks + block
        key_row, result_row = ((head * n.tiles + tile) * TILE for head in (k.task // n.group, k.task))
        for out, keys, queries, width in ((p, a.k_d, a.q_d, n.width), (ds, a.v_d, a.do_d, n.value_width)):
            left, right = (keys + key_row * width * 4, width * 4, 4), (queries + own * width * _ROW, _ROW)
            b.multiply((out, _ROW), left, right, TILE, width, adding=False)
        with k.loop(0, _VECTORS) as vector, k.loop(0, TILE, _BLOCK) as start:
            lse, delta = (k.load(x + own * _ROW + vector * 64, F32, LANES) for x in (a.lse, a.delta))
            score, amax = b.scorer(tile, block, vector), k.variable(k.constant(I32, 0, LANES))
            with k.loop(start, start + _BLOCK) as key:
                offset = key * _ROW + vector * 64
                exact = _exp2(score(key, k.load(p + offset, F32, LANES)) - lse)
                gradient = (k.load(ds + offset, F32, LANES) - delta) * exact * b.scale
                amax.value = amax.value.max(gradient.abs().view(I32))
                k.store(p + offset, _to_e4m3(exact, 127 - 8))
                k.store(ds_t + offset, gradient)
            field = _scale_field(amax.value)
            with k.loop(start * _ROW + vector * 64, (start + _BLOCK) * _ROW, _ROW) as offset:
                k.store(ds + offset, _to_e4m3(k.load(ds_t + offset, F32, LANES), field))
        with k.loop(ds_t, ds_t + TILE * _ROW, _BLOCK * 4) as place:
            values = k.load(place, F32, _BLOCK)
            k.store(place, _to_e4m3(values, _scale_field(values.abs().view(I32).largest())))
        b.multiply(
            (a.dq + own * n.width * _ROW, _ROW),
            (a.k_t + key_row * wide, 4, wide),
            (ds, _ROW),
            n.width,
            TILE,
            adding=True,
        )
        for out, tile_values, operand, stride in ((a.dk, ds_t, a.q_t, wide), (a.dv, p, a.do_t, value_wide)):
            with k.loop(0, stride, _ROW) as column:
                target, source = out + result_row * stride + column, operand + own * QUERIES * stride + column
                b.multiply(
                    (target, stride), (tile_values, _ROW, 4), (source, stride), TILE, QUERIES, adding=True
                )
    return k.finish()
