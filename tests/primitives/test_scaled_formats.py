"""Formats with float32 scales, and the elements that come with them."""

import itertools
import math

import en_dtypes
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch

import mxarray as mx
from tests.helpers import DTYPES, ML_DTYPES, assert_equal, assert_same_bytes, spans, unpacked, varied
from tests.transforms.helpers import jit, pull, same

ELEMENTS = [mx.int8, mx.int4, mx.e4m3, mx.e5m2, mx.e1m2, mx.hif8]
BLOCKS = ["tensor", "axis", 16, 128, (8, 16), (128, 128)]
TOKENS, TENSOR = mx.per_axis(mx.int8), mx.per_tensor(mx.int8)


def hif8_codes(x, **options):
    return mx.quantize(x, mx.per_tensor(mx.hif8), scale=1.0, **options).data


def test_hifloat8_has_the_values_of_en_dtypes(backend):
    codes = torch.arange(256).to(torch.uint8)
    q = mx.QuantizedTensor.from_parts(codes, torch.ones(1), mx.per_tensor(mx.hif8))
    assert_equal(
        mx.dequantize(q), torch.from_numpy(codes.numpy().view(en_dtypes.hifloat8).astype(np.float32))
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_hifloat8_rounds_every_16_bit_value_as_en_dtypes(backend, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    x = x[x.isfinite()]
    expected = x.float().clamp(-32768, 32768).numpy().astype(en_dtypes.hifloat8).view(np.uint8)
    assert_equal(hif8_codes(x), torch.from_numpy(expected))


def test_known_answers(backend):
    x = torch.tensor([1, 1.0625, -1.0625, 15, 15.5, 18, 224, 240, 40959, 40960, 2**-23, -0.0])
    assert bytes(hif8_codes(x).tolist()).hex(" ") == "08 09 89 2f 40 41 4f 60 6e 6e 01 00"
    x = torch.tensor([[0.7261, 0.3726, 0.9126], [0.9023, 0.9990, 0.1279], [0.8628, 0.6240, 0.9028]]).half()
    assert mx.quantize(x, TOKENS).data.tolist() == [[101, 52, 127], [115, 127, 16], [121, 88, 127]]
    x = torch.tensor([[0.6680, 0.9492, 0.0845], [0.1924, 0.5278, 0.1484], [0.6631, 0.9497, 0.0957]]).half()
    q = mx.quantize(x, TOKENS, smooth=torch.tensor([0.8042, 0.0884, 0.8901]).half())
    assert q.data.tolist() == [[127, 20, 18], [127, 38, 108], [127, 20, 20]] and q.dtype == torch.float16
    x = torch.tensor([0.26, 0.6782, 0.5024, 0.9492, 1.5332, -0.2123, -0.8354]).half()
    assert mx.quantize(x, TENSOR, scale=1 / 3).data.view(torch.int8).tolist() == [1, 2, 2, 3, 5, -1, -3]
    q = mx.QuantizedTensor.from_parts(
        torch.zeros(3, 1, dtype=torch.uint8), torch.tensor([[1.0], [0.1], [2.5]]), TOKENS
    )
    assert mx.truncate_scales(q).scales.view(torch.int32).flatten().tolist() == [
        0x3F800000,
        0x3DCCC000,
        0x40200000,
    ]


def test_e1m2_steps_by_quarters():
    assert [mx.e1m2.value(code) for code in range(8)] == [i / 4 for i in range(8)]


def cast(values, element):
    values = values.clip(element.min, element.max)
    if element in (mx.int8, mx.int4, mx.e1m2):
        return np.rint(values * 4) / 4 if element == mx.e1m2 else np.rint(values)
    return values.astype(en_dtypes.hifloat8 if element == mx.hif8 else ML_DTYPES[element]).astype(np.float32)


@pytest.mark.parametrize(("element", "block"), list(itertools.product(ELEMENTS, BLOCKS)), ids=str)
def test_each_block_is_scaled_alone(backend, element, block):
    x, counts = varied(2, 150, 139, dtype=torch.bfloat16), [131, 0, 15]
    across, along = {"tensor": (999, 999), "axis": (1, 999)}.get(block) or (
        block if isinstance(block, tuple) else (1, block)
    )
    for axis, (height, width) in ((-1, (across, along)), (-2, (along, across))):
        expected = np.zeros(x.shape, np.float32)
        for group in spans(counts):
            for top, left in itertools.product(range(group.start, group.stop, height), range(0, 139, width)):
                window = np.s_[:, top : min(top + height, group.stop), left : left + width]
                part = x.float().numpy()[window]
                scale = np.abs(part).max((1, 2), keepdims=True) / np.float32(element.max)
                expected[window] = cast(part / scale, element) * scale
        q = mx.quantize(
            x, mx.Format(element, block, torch.float32), axis, groups=mx.Groups.from_counts(counts)
        )
        assert_equal(mx.dequantize(q, torch.float32), torch.from_numpy(expected))


@hypothesis.settings(max_examples=80)
@hypothesis.given(
    st.sampled_from(ELEMENTS),
    st.sampled_from(BLOCKS),
    st.sampled_from(["nearest", "away", "floor"]),
    st.sampled_from(["symmetric", "asymmetric", "target", "e8m0"]),
    st.sampled_from(DTYPES),
    st.lists(st.integers(0, 140), min_size=1, max_size=3),
    st.sampled_from([0, 1, 31, 129, 4200]),
    st.booleans(),
)
def test_the_cpu_gives_the_references_bytes(element, block, rounding, kind, dtype, counts, columns, grouped):
    format = mx.Format(element, block, mx.e8m0 if kind == "e8m0" else torch.float32)
    symmetric = kind != "asymmetric" or element not in (mx.int8, mx.int4)
    quantizer = mx.Quantizer(
        format, None, rounding, symmetric=symmetric, target_max=1.5 if kind == "target" else None
    )
    x = varied(1 + (columns < 200), sum(counts) + 2, columns, dtype=dtype, binades=12)
    x[:, 1::50] *= torch.finfo(dtype).tiny / 64
    x[1:, 3:4, 5:6], x[1:, 90:91, :1], x[:, 7:8] = math.nan, -math.inf, 0
    results = []
    for name in ("cpu", "reference"):
        with mx.backend(name):
            qs = mx.quantize_many(
                x,
                [(quantizer, -1), (quantizer, -2)],
                groups=mx.Groups.from_counts(counts) if grouped else None,
            )
            results.append([(q, mx.dequantize(mx.to_layout(q, mx.NZ))) for q in qs])
    for (found, values), (expected, expected_values) in zip(*results, strict=True):
        assert_same_bytes(found, expected)
        assert_equal(values, expected_values)


@pytest.mark.parametrize("element", ELEMENTS, ids=str)
@pytest.mark.parametrize("size", [0.0, 1e-42, 1e-30, 3e38])
def test_blocks_of_any_size_keep_their_values(backend, element, size):
    x = torch.tensor([[size, -size]] * 2)
    x[1, 0] = math.inf
    for symmetric in {True, element not in (mx.int8, mx.int4)}:
        values = mx.dequantize(mx.quantize(x, mx.per_axis(element), symmetric=symmetric))
        torch.testing.assert_close(values[0], x[0], rtol=0.15, atol=0)
        assert values[1].isnan().all()


@pytest.mark.parametrize("stage", [lambda f: f, mx.jit], ids=["eager", "inductor"])
def test_the_scale_is_a_float32_quotient(backend, stage):
    q = stage(lambda x: mx.quantize(x, mx.per_tensor(mx.e4m3)))(torch.tensor([3.0, 1.0]).bfloat16())
    assert q.scales.tolist() == [np.float32(3) / np.float32(448)]


def test_scales_that_are_not_powers_of_two(backend):
    q = mx.QuantizedTensor.from_parts(
        torch.ones(1, 128).to(torch.float8_e4m3fn), torch.tensor([[1.5]]), mx.per_block(mx.e4m3, 128)
    )
    assert mx.matmul(q, torch.ones(128, 1)).item() == 192


def test_partial_edge_tiles(backend):
    codes, format = torch.ones(576, 128).to(torch.float8_e4m3fn), mx.per_block(mx.e4m3, (128, 128))
    q = mx.QuantizedTensor.from_parts(codes, torch.arange(1.0, 6)[:, None], format)
    assert (mx.dequantize(q)[-64:] == 5).all()
    assert_equal(mx.dequantize(mx.reblock(q, 32)), mx.dequantize(q))
    with pytest.raises(ValueError, match=r"needs scales of shape \(5, 1\)"):
        mx.QuantizedTensor.from_parts(codes, torch.ones(4, 1), format)


@pytest.mark.parametrize("target", [15, 224])
def test_the_target_maximum(backend, target):
    q = mx.quantize(torch.tensor([-3.0, 1.0]), mx.per_tensor(mx.hif8), target_max=target)
    assert mx.hif8.value(int(q.data[0])) == -target


def test_zero_points_use_every_code_and_keep_zero_exact(backend):
    x = torch.tensor([[-1.0, 0, 14, 6], [3, 3, 3, 3], [0, 0, 0, 0], [-30, -2, -2, 0]])
    q = mx.quantize(x, mx.per_axis(mx.int4), symmetric=False)
    assert q.zero_point.flatten().tolist() == [-7, -8, 0, 7] and unpacked(q)[0].tolist() == [8, 9, 7, 15]
    torch.testing.assert_close(mx.dequantize(q), x)
    assert_equal(mx.dequantize(q[1:3].mT), mx.dequantize(q)[1:3].mT)


def test_given_scales_saturate_and_do_not_hide_nan(backend):
    x = torch.tensor([[1.0, -1000, 1000], [1, math.nan, 1], [4, 2, 0]])
    q = mx.quantize(x, TOKENS, scale=torch.tensor([0.5, 1, 2]), zero_point=3)
    assert_equal(mx.dequantize(q), torch.tensor([[1, -65.5, 62], [math.nan] * 3, [4, 2, 0]]))
    for format, axis in itertools.product([mx.per_block(mx.int8, 8), TOKENS], [0, 1, 2]):
        x, groups = varied(9, 20, 16), mx.Groups.from_counts([7, 0, 11])
        measured = mx.quantize(x, format, axis, groups=groups, symmetric=False)
        assert_same_bytes(
            mx.quantize(
                x, format, axis, groups=groups, scale=measured.scales, zero_point=measured.zero_point
            ),
            measured,
        )


def test_smoothing_by_group_and_its_gradients(backend):
    x, smooth, g, groups = varied(9, 16), varied(2, 16), varied(9, 16), mx.Groups.from_counts([4, 5])
    by_row = smooth.repeat_interleave(groups.counts, 0)
    assert_same_bytes(
        mx.quantize(x, TOKENS, groups=groups, smooth=smooth), mx.quantize(x * by_row, TOKENS, groups=groups)
    )
    _, dx, ds = pull(
        lambda x, s: mx.dequantize(mx.quantize(x, TOKENS, groups=groups, smooth=s)), g, x, smooth
    )
    torch.testing.assert_close(
        (dx, ds), (g * by_row, torch.stack([part.sum(0) for part in (g * x).split([4, 5])]))
    )


@pytest.mark.parametrize("shape", [(3, 40), (3, 20, 40)], ids=["vectors", "matrices"])
@pytest.mark.parametrize("format", [TENSOR, mx.per_block(mx.e4m3, (8, 8))], ids=str)
@pytest.mark.parametrize("stage", [lambda f: f, jit], ids=["eager", "jit"])
def test_vmap_scales_each_example_alone(shape, format, stage):
    x, w = varied(*shape), mx.quantize(varied(40, 5), format, -2)
    stacked, each = (
        stage(mx.vmap(lambda x: mx.quantize(x, format)))(x),
        [mx.quantize(one, format) for one in x],
    )
    same(mx.dequantize(stacked), torch.stack([mx.dequantize(q) for q in each]))
    assert_same_bytes(stacked[1], each[1])
    for product in (stacked @ w, stage(mx.vmap(lambda q: mx.matmul(q, w)))(stacked)):
        torch.testing.assert_close(product, torch.stack([q @ w for q in each]))


X = torch.ones(4, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mx.per_block(mx.int8, (1, 2, 3)), "or two such sizes"),
        (lambda: mx.per_block(mx.int8, "row"), "'axis', 'tensor'"),
        (lambda: mx.quantize(X[None], TENSOR, 0), "axis must be -1 or -2"),
        (lambda: mx.quantize(X, TENSOR, scale_rule="floor"), "'amax'"),
        (lambda: mx.quantize(X, mx.mxfp8, target_max=15), "a rule that aims at it"),
        (lambda: mx.quantize(X, TENSOR, target_max=0), "from 1 to 254"),
        (lambda: mx.quantize(X, mx.per_tensor(mx.e4m3), symmetric=False), "needs integers"),
        (lambda: mx.quantize(X, TENSOR, scale=-1.0), "not negative"),
        (lambda: mx.quantize(X, TOKENS, scale=torch.ones(8)), r"broadcast to \(4, 1\)"),
        (lambda: mx.quantize(X, TENSOR, scale=1.0, target_max=7), "no use for"),
        (lambda: mx.quantize(X, TENSOR, zero_point=1), "needs a scale"),
        (lambda: mx.quantize(X, TENSOR, scale=1.0, zero_point=128), "from -128 to 127"),
        (lambda: mx.quantize(X, TENSOR, scale=1.0, zero_point=True), "must hold integers"),
        (lambda: mx.quantize(X, TENSOR, smooth=torch.ones(4)), r"shape \(8,\)"),
        (lambda: mx.quantize(X, TENSOR)[:, 0], "blocked"),
        (lambda: mx.to_scale_layout(mx.quantize(X, TENSOR), "paired"), "single bytes"),
        (lambda: mx.reblock(mx.quantize(X, TOKENS), 4), "must divide"),
        (lambda: mx.truncate_scales(mx.quantize(X, mx.mxfp8)), "needs float32 scales"),
        (lambda: mx.truncate_scales(*[mx.quantize(X, TOKENS)] * 2), "must have one scale"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call()
