"""What holds for every format, whether it is built in or a user's own."""

import io
import math
import pickle

import pytest
import torch

import mxarray as mx
from tests.formats.own import Powers, if4, mx6
from tests.helpers import assert_equal, assert_product, assert_same_bytes, decoded, spans, varied

FORMATS = {
    "nf4": mx.per_block(mx.nf4, 64),
    "lopsided codebook": mx.Format(mx.Codebook([3, -1, 0.5, 1.25, -2]), 16, torch.float16),
    "int1": mx.per_block(mx.Integer(1), 32),
    "int3": mx.Format(mx.int3, 32, torch.bfloat16),
    "int6": mx.Format(mx.int6),
    "ue5m3 scales": mx.Format(mx.e2m1, 16, mx.ue5m3, outer=None),
    "nvfp4 by token": mx.nvfp4.replace(outer="axis"),
    "nvfp4 by 32": mx.nvfp4.replace(outer=32),
    "hif4": mx.hif4,
    "dual": mx.mxfp4_dual.replace(outer=64),
    "mx6": mx6,
    "if4": if4,
    "own element": mx.Format(Powers(3.0)),
}
COUNTS = [70, 0, 3, 66]


@pytest.fixture(params=FORMATS)
def format(request):
    return FORMATS[request.param]


def rounded(x, format, axis=-1, **options):
    return mx.dequantize(mx.quantize(x, format, axis, **options))


def test_any_axis_equals_the_last(format):
    x = varied(3, 70, 5)
    for axis in (0, 1):
        expected = rounded(x.movedim(axis, -1), format).movedim(-1, axis)
        if format.outer != "tensor" or axis == 1:  # otherwise the matrices differ
            assert_equal(rounded(x, format, axis), expected)


def test_a_ragged_length_equals_one_padded_with_zeros(format):
    x = varied(3, 77)
    assert_equal(rounded(x, format), rounded(torch.nn.functional.pad(x, (0, 51)), format)[:, :77])
    assert rounded(x[:0], format).shape == (0, 77) and rounded(x[:, :0], format).shape == (3, 0)


@pytest.mark.parametrize("axis", [-1, -2])
def test_each_group_is_quantized_alone(format, axis):
    x = varied(150, 40)
    x[sum(COUNTS) :] = math.nan
    found = rounded(x, format, axis, groups=mx.Groups.from_counts(COUNTS))
    for rows in spans(COUNTS):
        assert_equal(found[rows], rounded(x[rows], format, axis))
    assert not found[sum(COUNTS) :].any()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_what_is_not_finite_spoils_its_block(format, bad):
    x = torch.randn(2, 256)
    x[0, 3] = bad
    found = rounded(x, format)
    assert found[0, : format.block].isnan().all() and found[0, 64:].isfinite().all() == (
        format.outer != "axis"
    )
    assert found[1].isfinite().all()


def test_zeros_and_extremes(format):
    assert not rounded(torch.zeros(2, 70), format).abs().gt(0).any()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        info = torch.finfo(dtype)
        x = torch.tensor([[info.max, -info.max, 1], [info.tiny, -info.tiny / 2, 0]], dtype=dtype)
        found = rounded(x, format)
        assert found.isfinite().all() and found[0, 0] > 0 > found[0, 1]


def test_stochastic_rounding_has_less_bias_than_nearest(format):
    x = torch.randn(1, 64)
    mean = rounded(x.expand(2000, -1), format, rounding="stochastic", key=mx.random.key(0)).mean(0)
    assert (mean - x).abs().median() < (rounded(x, format) - x).abs().median() / 4


def test_products_multiply_the_decoded_values(format):
    x, w, groups = varied(150, 77), varied(4, 77, 9), mx.Groups.from_counts(COUNTS)
    a, b = mx.quantize(x, format, groups=groups), mx.quantize(w, format, -2)
    y, left, right = mx.grouped_matmul(a, b, groups), decoded(a), decoded(b)
    for rows, matrix in zip(spans(COUNTS), right, strict=True):
        assert_product(y[rows], left[rows] @ matrix, left[rows].abs() @ matrix.abs(), 77)


def test_the_gradients_of_a_projection(format):
    x, w, dy = varied(20, 70), varied(70, 9), varied(20, 9)
    recipe = mx.Recipe(*[mx.Dot(format, format)] * 3)
    y, pullback = mx.vjp(lambda x, w: mx.project(x, w, None, recipe), x, w)
    for found, (a, b) in zip((y, *pullback(dy)), [(x, w), (dy, w.T), (x.T, dy)], strict=True):
        a, b = rounded(a, format).double(), rounded(b, format, -2).double()
        assert_product(found, a @ b, a.abs() @ b.abs(), 70)
    assert_equal(mx.grad(lambda x: (rounded(x, format) * 3).sum())(x), torch.full_like(x, 3))


@pytest.mark.parametrize("name", ["nf4", "nvfp4 by token", "hif4", "dual", "if4", "own element"])
def test_compiling_and_vmap(name):
    format = FORMATS[name]
    recipe, groups = mx.Recipe(*[mx.Dot(format, format)] * 3), mx.Groups.from_counts([5, 12])
    x, w = varied(20, 70), varied(2, 70, 9)
    step = mx.grad(lambda x, w: mx.project(x, w, groups, recipe).square().sum(), (0, 1))
    assert_equal(mx.jit(step, backend="aot_eager")(x, w), step(x, w))
    assert_equal(
        mx.vmap(lambda row: rounded(row, format))(x[:3]), torch.stack([rounded(r, format) for r in x[:3]])
    )


def test_given_scales_are_used(format):
    x = torch.randn(4, 128)
    q = mx.quantize(x, format, scale=0.5, global_scale=4.0)
    assert_equal(q.global_scale, torch.full_like(q.global_scale, 4))
    assert_equal(mx.dequantize(q), 4 * rounded(x / 4, format, scale=0.5, global_scale=1.0))
    assert not torch.equal(mx.dequantize(q), rounded(x, format, scale=0.25, global_scale=4.0))


def test_search_is_better_than_the_default_rule(format):
    x = torch.randn(32, 128)
    plain, searched = ((rounded(x, format, scale_rule=rule) - x).square().sum(-1) for rule in (None, "mse"))
    assert (searched <= plain * (1 + 1e-6)).all()
    assert searched.sum() < plain.sum() or format is mx6


@pytest.mark.parametrize("axis", [-1, -2])
def test_saving_and_pickling(format, axis, tmp_path):
    q = mx.quantize(varied(150, 70), format, axis, groups=mx.Groups.from_counts(COUNTS))
    mx.save(tmp_path / "file", q.mT)
    torch.save(q, buffer := io.BytesIO())
    buffer.seek(0)
    for again in (mx.load(tmp_path / "file").mT, pickle.loads(pickle.dumps(q)), torch.load(buffer)):
        assert_same_bytes(again, q)


def test_indexing_layouts_and_parts(format):
    q = mx.quantize(varied(3, 20, 70), format)
    values = mx.dequantize(q)
    assert_equal(mx.dequantize(q[1]), values[1])
    assert_equal(mx.dequantize(q.mT), values.mT)
    assert_equal(mx.dequantize(mx.to_layout(q, mx.NZ)), values)
    again = mx.QuantizedTensor.from_parts(
        q.data, q.scales, format, shape=q.shape, global_scale=q.global_scale
    )
    assert_equal(mx.dequantize(again), values)


def test_analysis_and_display(format):
    x = torch.randn(40, 130)
    q = mx.quantize(x, format)
    report, noise = mx.analyze(x, format), (mx.dequantize(q) - x).square().sum()
    assert report.snr == pytest.approx(10 * math.log10(x.square().sum() / noise), abs=1e-3)
    assert "<table" in q._repr_html_() and "<table" in report._repr_html_()


def test_a_frozen_layer_keeps_its_results(format):
    recipe, x = mx.Recipe(*[mx.Dot(format, format)] * 3), torch.randn(5, 70)
    model = torch.nn.Sequential(torch.nn.Linear(70, 9))
    expected = mx.project(x, model[0].weight.T, None, recipe) + model[0].bias
    frozen = mx.nn.convert(model, recipe, frozen=True)
    other = mx.nn.convert(torch.nn.Sequential(torch.nn.Linear(70, 9)), recipe, frozen=True)
    other.load_state_dict(frozen.state_dict())
    torch.testing.assert_close(other(x), expected)


@pytest.mark.parametrize(("outer", "is_causal"), [("tensor", False), ("axis", True), (32, True)])
def test_later_tokens_change_earlier_ones_only_through_a_shared_global_scale(outer, is_causal):
    x, format = torch.randn(64, 64), mx.nvfp4.replace(outer=outer)
    changed = torch.cat([x[:32], 3.3 * x[32:]])
    assert torch.equal(rounded(x, format)[:32], rounded(changed, format)[:32]) == is_causal


@pytest.mark.parametrize("axis", [-1, -2])
def test_numpy_and_back(format, axis):
    q = mx.quantize(varied(150, 70), format, axis, groups=mx.Groups.from_counts(COUNTS))
    for value in (q, q.mT):
        assert_equal(mx.dequantize(mx.from_numpy(mx.to_numpy(value))), mx.dequantize(value))


def test_finer_blocks_keep_the_values_or_are_refused(format):
    x, groups = varied(150, 70), mx.Groups.from_counts([64, 0, 80])
    for q, split in [(mx.quantize(x, format), None), (mx.quantize(x[:144], format, -2), groups)]:
        if format in (mx.hif4, mx6, if4) or (split and format.outer not in (None, "tensor")):
            with pytest.raises(ValueError, match="reblock: "):
                mx.reblock(q, 8, split)
        else:
            assert_equal(mx.dequantize(mx.reblock(q, 8, split)), mx.dequantize(q))


def test_clipped_marks_what_a_small_scale_cuts_off(format):
    x = torch.tensor([1e4, 0, -1e4]).repeat(2, 30)
    assert_equal(mx.clipped(x, mx.quantize(x, format, scale=1.0, global_scale=1.0)), x != 0)


@pytest.mark.parametrize("outer", ["axis", 64])
def test_eden_under_local_global_scales(outer):
    eden, x = mx.Eden(mx.Quantizer(mx.nvfp4.replace(outer=outer), scale_max=256)), torch.randn(64, 200)
    q = eden(x, key=mx.random.key(0))
    assert (mx.dequantize(q) - x).square().mean() < 0.015


@pytest.mark.parametrize("axis", [-1, -2])
def test_a_given_scale_alone_does_not_depend_on_the_values(format, axis):
    x, groups = torch.randn(150, 70), mx.Groups.from_counts(COUNTS)
    x[1, 1] = 1e4
    for size in (1, 1e-3):
        expected = rounded(x * size, format, axis, groups=groups, scale=0.5, global_scale=1.0)
        assert_equal(rounded(x * size, format, axis, groups=groups, scale=0.5), expected)
    assert_equal(rounded(x[0], format, scale=0.5), rounded(x[:1], format, scale=0.5)[0])
