"""Stochastic rounding, global scales, and scale rules of the user's own."""

import itertools
import math

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mxarray as mx
from mxarray.primitives.backends.cpu import gemm
from tests.helpers import (
    DTYPES,
    PRESETS,
    assert_equal,
    assert_same_bytes,
    bfloat16_gemm_is_sound,
    decoded,
    spans,
    varied,
)
from tests.transforms.helpers import counting_jit, jit, pull, same

KEY = mx.random.key(0)


def rms(blocks):
    return blocks.square().mean(-1).sqrt() / 2


QUANTIZERS = [
    *(
        mx.Quantizer(format, rounding="stochastic")
        for format in (*PRESETS, mx.per_axis(mx.hif8), mx.nvfp4_2d)
    ),
    mx.Quantizer(mx.per_block(mx.int4, 16), rounding="stochastic", symmetric=False),
    mx.Quantizer(mx.mxfp4, rounding="stochastic", prescale=0.75),
    mx.Quantizer(mx.nvfp4),
    mx.Quantizer(mx.nvfp4, rounding="stochastic", target_max=5.5, scale_max=300),
    mx.Quantizer(mx.nvfp4, "four_over_six", "stochastic"),
    mx.Quantizer(mx.nvfp4_2d, "four_over_six_abs"),
    mx.Quantizer(mx.Format(mx.int4, 32, mx.e4m3), rounding="floor"),
    *(mx.Quantizer(format, rms) for format in (mx.mxfp4, mx.nvfp4_2d, mx.per_block(mx.int8, 8))),
]


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=lambda q: str(q.format))
@hypothesis.settings(max_examples=6)
@hypothesis.given(
    st.sampled_from(DTYPES),
    st.lists(st.integers(0, 90), min_size=1, max_size=3),
    st.sampled_from([70, 0, 1, 129, 4200]),
    st.booleans(),
    st.sampled_from([None, mx.Hadamard(16, "keyed"), mx.Hadamard(64)]),
)
@hypothesis.example(torch.bfloat16, [37, 0, 50], 70, True, mx.Hadamard(16, "keyed"))
@hypothesis.example(torch.float32, [37, 0, 50], 129, True, None)
def test_the_cpu_gives_the_references_bytes(quantizer, dtype, counts, columns, grouped, rotation):
    x = varied(3 if columns < 200 else 1, sum(counts) + 2, columns, dtype=dtype, binades=9)
    x[1:2, 3:4, 5:6], x[:, 7:8] = math.nan, 0
    x[2:] *= torch.finfo(dtype).tiny
    requests, results = (
        [(quantizer, -1, KEY), (quantizer, -2, KEY, rotation, KEY), (quantizer, -1, KEY, rotation, KEY)],
        [],
    )
    for name in ("cpu", "reference"):
        with mx.backend(name):
            qs = mx.quantize_many(x, requests, groups=mx.Groups.from_counts(counts) if grouped else None)
            results.append([(q, mx.dequantize(q)) for q in qs])
    for (found, values), (expected, expected_values) in zip(*results, strict=True):
        assert_same_bytes(found, expected)
        assert_equal(values, expected_values)


@pytest.mark.parametrize(
    "element", [mx.e4m3, mx.e5m2, mx.e2m3, mx.e3m2, mx.e2m1, mx.e1m2, mx.hif8, mx.int8, mx.int4], ids=str
)
def test_stochastic_rounding_is_unbiased_between_neighbours(backend, element):
    x, options = (
        torch.tensor([0.3, -0.7, 1.01, -1.6, 1.0, 0.0]).repeat(20_000, 1),
        {"format": mx.per_tensor(element), "scale": 1.0},
    )
    found, below = (
        mx.dequantize(mx.quantize(x, rounding=how, key=KEY, **options)) for how in ("stochastic", "floor")
    )
    above = -mx.dequantize(mx.quantize(-x, rounding="floor", **options))
    assert ((found == below) | (found == above)).all()
    assert ((found.mean(0) - x[0]).abs() <= (above - below)[0] * 0.015).all()


def test_neighbours_and_keys_draw_independent_bits():
    def ups(seed):
        q = mx.quantize(
            torch.full((512, 512), 0.5),
            mx.per_tensor(mx.int8),
            scale=1.0,
            rounding="stochastic",
            key=mx.random.key(seed),
        )
        return q.data.float() * 2 - 1

    first = ups(0)
    for other in (
        ups(1),
        ups(2**32),
        first.roll(1, 0),
        first.roll(1, 1),
        first.roll(32, 1),
        first.T.roll(1, 0),
    ):
        assert (first * other).mean().abs() < 0.008
    assert 0.8 < first.sum(0).var() / 512 < 1.2 and 0.8 < first.sum(1).var() / 512 < 1.2


def test_the_bits_depend_on_neither_threads_nor_storage_nor_transforms():
    def draw(x, key, axis=-1):
        return mx.dequantize(mx.quantize(x, mx.nvfp4, axis, rounding="stochastic", key=key))

    x, keys, threads = varied(2, 300, 500), mx.random.split(KEY), torch.get_num_threads()
    expected = torch.stack([draw(*pair) for pair in zip(x, keys, strict=True)])
    torch.set_num_threads(3)
    try:
        same(draw(x[0].T.contiguous(), keys[0], -2).T, expected[0])
    finally:
        torch.set_num_threads(threads)
    same(jit(mx.vmap(draw))(x, keys), expected)
    same(mx.vmap(draw, (0, None))(x, keys[1])[1], expected[1])


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4_unbiased", "quartet", "quartet2"])
def test_a_keyed_recipe_repeats_under_every_transform(name):
    def run(x, w, groups, key):
        return mx.project(x, w, groups, getattr(mx.recipes, name), key)

    x, w, dy = varied(70, 48), varied(3, 40, 48).mT, varied(70, 40)
    compiled, graphs = counting_jit(run)
    for seed, counts in enumerate(([33, 0, 30], [1, 60, 9])):
        rest = mx.Groups.from_counts(counts), mx.random.key(seed)
        expected = pull(lambda x, w, rest=rest: run(x, w, *rest), dy, x, w)
        same(pull(lambda x, w, rest=rest: compiled(x, w, *rest), dy, x, w), expected)
    assert len(graphs) == 1
    same(pull(lambda x, w: checkpoint(run, x, w, *rest, use_reentrant=False), dy, x, w), expected)
    gradients = mx.vmap(
        mx.grad(lambda x, w, key: (run(x, w, rest[0], key) * dy).sum(), (0, 1)), (None, None, 0)
    )
    dx, dw = gradients(x, w, torch.stack([KEY, rest[1]]))
    same((dx[1], dw[1]), expected[1:])
    assert not torch.equal(dw[0], dw[1])
    with pytest.raises(ValueError, match="needs a key"):
        run(x.requires_grad_(), w, rest[0], None)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4_unbiased", "quartet"])
def test_a_prepared_weight_keeps_the_signs_that_turned_it(name):
    recipe, x, w, dy = (
        getattr(mx.recipes, name),
        torch.randn(64, 128),
        torch.randn(128, 128),
        torch.randn(64, 128),
    )
    frozen = mx.prepare(w, recipe, KEY)
    same(
        pull(lambda x: mx.project(x, frozen, key=KEY), dy, x),
        pull(lambda x: mx.project(x, w, None, recipe, KEY), dy, x),
    )
    dx = pull(lambda x: mx.project(x, frozen, key=mx.random.key(1)), dy, x)[1]
    assert (dx - dy @ w.T).norm() < 0.5 * (dy @ w.T).norm()


@pytest.mark.parametrize(
    ("format", "axis"), list(itertools.product([mx.nvfp4, mx.nvfp4_2d], [-1, -2])), ids=str
)
@pytest.mark.parametrize("rule", ["amax", "four_over_six"])
def test_each_group_is_quantized_as_if_alone(backend, format, axis, rule):
    counts = [5, 0, 37, *[1] * 70, 16]
    x = varied(130, 40) * torch.logspace(-6, 6, 130)[:, None]
    x[-1], x[3, 3] = math.nan, math.inf
    q = mx.quantize(x, format, axis, groups=mx.Groups.from_counts(counts), scale_rule=rule)
    for number, span in enumerate(spans(counts)):
        alone = mx.quantize(x[span], format, axis, scale_rule=rule)
        same(
            (q.data[span], q.global_scale[number], mx.dequantize(q)[span]),
            (alone.data, alone.global_scale, mx.dequantize(alone)),
        )
    assert mx.dequantize(q)[:5].isnan().all() and not mx.dequantize(q)[128:].any()


@pytest.mark.parametrize("narrow", [False, True], ids=["float32 GEMM", "bfloat16 GEMM"])
@pytest.mark.parametrize(
    "quantizer", [mx.Quantizer(mx.nvfp4), mx.Quantizer(mx.mxfp4, prescale=0.75)], ids=["nvfp4", "prescale"]
)
def test_products_apply_each_groups_global_scale(monkeypatch, narrow, quantizer):
    monkeypatch.setattr(gemm, "has_bfloat16_gemm", lambda: narrow and bfloat16_gemm_is_sound())
    groups, x, w = mx.Groups.from_counts([20, 0, 19]), varied(40, 48).bfloat16(), varied(3, 48, 24).bfloat16()
    x[20:] *= 64
    columns = quantizer(x, -2, groups)
    for a, b in ((quantizer(x, -1, groups), quantizer(w, -2)), (columns.mT, columns)):
        exact = mx.grouped_matmul(decoded(a).float(), decoded(b).float(), groups)
        torch.testing.assert_close(
            mx.grouped_matmul(a, b, groups).float(), exact, rtol=2**-6, atol=exact.abs().max().item() * 1e-6
        )


def test_views_and_parts_keep_the_global_scale():
    q = mx.quantize(varied(3, 40, 48), mx.nvfp4)
    values = mx.dequantize(q)
    for index in (1, (1, 2), (slice(None), 5), (slice(None), slice(2, 9))):
        assert_equal(mx.dequantize(q[index]), values[index])
    assert_equal(mx.dequantize(q[:, 5][1:]), values[1:, 5])
    torch.testing.assert_close(q[0, 1] @ q[2].mT, values[0, 1] @ values[2].mT)
    scales = q.scales.view(torch.float8_e4m3fn)
    assert_same_bytes(mx.QuantizedTensor.from_parts(q.data, scales, mx.nvfp4, global_scale=q.global_scale), q)
    tiles = mx.quantize(values, mx.nvfp4_2d)
    assert_equal(mx.dequantize(mx.to_scale_layout(mx.reblock(tiles, 16), "swizzled")), mx.dequantize(tiles))
    same(
        mx.vmap(lambda x: mx.quantize(x, mx.nvfp4))(values[0]).global_scale,
        torch.stack([mx.quantize(x, mx.nvfp4).global_scale for x in values[0]]),
    )


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_scale_rule_can_restate_the_built_in_one(backend, axis):
    x, groups = varied(40, 50, 70), mx.Groups.from_counts([33, 0, 9])
    own = mx.quantize(x, mx.mxfp4, axis, groups=groups, scale_rule=lambda blocks: blocks.abs().amax(-1) / 4)
    assert_same_bytes(own, mx.quantize(x, mx.mxfp4, axis, groups=groups))


def test_the_prescale_stops_clipping_and_is_corrected():
    x = torch.tensor([[8.0 - 2**-10, 4, -2, 0]])
    plain, scaled = mx.quantize(x, mx.mxfp4), mx.quantize(x, mx.mxfp4, prescale=0.75)
    assert mx.clipped(x, plain).tolist() == [[True, False, False, False]] and not mx.clipped(x, scaled).any()
    torch.testing.assert_close(mx.dequantize(scaled), torch.tensor([[8.0, 4, -2, 0]]))
    shifted = mx.quantize(x, mx.per_axis(mx.int4), scale=1.0, zero_point=-7)
    assert mx.clipped(x.T, shifted.mT).flatten().tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: mx.quantize(x, mx.mxfp4, rounding="stochastic"), "needs a key"),
        (lambda x: mx.quantize(x, mx.mxfp4, scale_rule="four_over_six"), "'floor', 'round_up', 'even'"),
        (lambda x: mx.quantize(x, mx.mxfp4, scale_max=256), "needs E4M3 scales"),
        (lambda x: mx.quantize(x, mx.nvfp4, prescale=0.75), "needs E8M0 scales"),
        (lambda x: mx.quantize(x[None], mx.nvfp4, 0), "axis must be -1 or -2"),
        (lambda x: mx.quantize(x, mx.mxfp4, scale_rule=lambda blocks: blocks), "one scale for each block"),
        (lambda x: mx.Eden(mx.mxfp4), "E4M3 scales"),
        (lambda x: mx.Eden(mx.nvfp4)(x), "needs a key"),
        (lambda x: mx.Dot(None, None, 16), "must be an mx.Hadamard"),
        (lambda x: mx.clipped(x[1:], mx.quantize(x, mx.mxfp4)), "source of q"),
        (
            lambda x: mx.QuantizedTensor.from_parts(x[:, :8].byte(), x[:, :1].byte(), mx.nvfp4),
            "needs a global_scale",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(4, 32))
