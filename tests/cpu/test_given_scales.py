"""The kernels for given scales, forward and backward, against `reference`."""

import math

import pytest
import torch

import mxarray as mx
from mxarray.core.geometry import Geometry
from mxarray.primitives.backends.cpu import gradients, passes, pieces, routes
from mxarray.primitives.quantize_gradients import gradients as primitive
from mxarray.transforms.rules.quantize import quantize_with_amax
from tests.cpu.agreement import assert_agrees, hard
from tests.helpers import assert_equal

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
GROUPS = mx.Groups.from_counts([0, 5, 0, 131, 11])
CASES = {
    "int8 per tensor": (mx.per_tensor(mx.int8), BF16),
    "hif8 per tensor": (mx.per_tensor(mx.hif8), F32),
    "e5m2 per axis": (mx.per_axis(mx.e5m2), F16),
    "nf4 per axis": (mx.per_axis(mx.nf4), F32),
    "int4 per block": (mx.per_block(mx.int4, 128), BF16),
    "int3 under bfloat16": (mx.Format(mx.int3, 24, BF16), F32),
    "e4m3 under float16": (mx.Format(mx.e4m3, 32, F16), F16),
    "e4m3 tiles": (mx.per_block(mx.e4m3, (32, 128)), BF16),
    "mxfp8": (mx.mxfp8, BF16),
    "mxfp4": (mx.mxfp4, BF16),
    "mxfp6": (mx.mxfp6_e2m3, F32),
    "mxint8 under a tensor": (mx.mxint8.replace(outer="tensor"), BF16),
    "mxfp4 under 64": (mx.mxfp4.replace(outer=64), F32),
    "nvfp4": (mx.nvfp4, BF16),
    "nvfp4 per token": (mx.nvfp4.replace(outer="axis"), F32),
    "nvfp4_2d per token": (mx.nvfp4_2d.replace(outer="axis"), BF16),
    "ue5m3 scales": (mx.Format(mx.e2m1, 16, mx.ue5m3, outer=None), BF16),
}
each_case = pytest.mark.parametrize(("format", "dtype"), CASES.values(), ids=CASES)


def given(x, format, axis, groups, spread):
    """Scales over `spread` binades around those that would fit."""
    cover = Geometry(x.shape, format, axis, groups)
    parts = {"scale": 2 ** (spread * (torch.rand(cover.scale_shape) - 0.5)) * (2 / format.grid.max)}
    if format.outer is not None:
        parts["global_scale"] = 0.5 + torch.rand(cover.global_shape)
    if format.takes_zero_point:
        parts["zero_point"] = torch.randint(-3, 3, cover.scale_shape)
    return parts


@each_case
@pytest.mark.parametrize("axis", [-1, -2])
def test_the_codes_of_given_scales(format, dtype, axis):
    for finite, groups, spread in [(True, GROUPS, 240), (False, GROUPS, 8), (False, None, 40)]:
        x = hard(2, 150, 203, dtype=dtype, finite=finite)
        parts = given(x, format, axis, groups, spread)
        parts["scale"].view(-1)[::7] = 0
        if groups is not None:
            parts.pop("zero_point", None)
        assert_agrees(x, format, axis, groups=groups, **parts)


@pytest.mark.parametrize("format", [mx.nvfp4_2d, mx.Format(mx.int4, (8, 24), mx.ue5m3, outer=None)], ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
def test_tiles_under_a_given_global_scale(format, axis):
    for finite, groups, width in [(True, GROUPS, 203), (False, GROUPS, 203), (False, None, 4500)]:
        x = hard(2, 150, width, dtype=BF16, finite=finite)
        outer = torch.rand(Geometry(x.shape, format, axis, groups).global_shape) / 50 + 0.001
        assert_agrees(x, format, axis, groups=groups, global_scale=outer)


def test_a_search_ends_with_given_scales_however_long_its_blocks_are():
    assert_agrees(hard(8, 9000, dtype=BF16), mx.Format(mx.e2m1, 8192), -1, scale_rule="mse")


def assert_gradients_agree(x, q, wanted):
    cotangent = torch.randn(x.shape).to(x.dtype)
    if q.groups is not None:
        cotangent[..., q.groups.ends[-1] :, :] = math.nan
    with mx.backend("cpu"):
        found = primitive(x, q, cotangent, wanted)
    with mx.backend("reference"):
        expected = primitive(x, q, cotangent, wanted)
    for name, part in expected.items():
        tolerance = 0 if name == "x" else 2e-4 * part.nan_to_num(0).abs().max().item()
        torch.testing.assert_close(found[name], part, rtol=0, atol=tolerance, equal_nan=True)


@each_case
@pytest.mark.parametrize("axis", [-1, -2])
def test_the_gradients(format, dtype, axis):
    for shape, groups in [((2, 150, 203), GROUPS), ((37, 4096 + 203), None)]:
        x = torch.randn(shape).to(dtype)
        parts = given(x, format, axis, groups, 2)
        if groups is not None:
            x[1, 7, 9], x[0, 9, :40], parts["scale"][0, -1, -1] = math.nan, 0, 0
        q = mx.quantize(x, format, axis, groups=groups, **parts)
        assert routes.is_general("quantize_gradients", q)
        assert gradients.takes(q, tuple(parts)) == (format.outer != 64)
        assert_gradients_agree(x, q, ("x", *parts))


@pytest.mark.parametrize("block", [1, (8, 1), 7], ids=str)
def test_short_blocks_of_rows_leave_gaps_between_groups(block):
    x, format = torch.randn(150, 45), mx.per_block(mx.int4, block)
    parts = given(x, format, -2, GROUPS, 2)
    assert_gradients_agree(x, mx.quantize(x, format, -2, groups=GROUPS, **parts), ("x", *parts))
    assert_agrees(x, format, -2, groups=GROUPS, scale=parts["scale"])


@pytest.mark.parametrize("wanted", [("x",), ("scale",), ("global_scale",)])
@pytest.mark.parametrize("axis", [-1, -2])
def test_one_gradient_alone(wanted, axis):
    x = torch.randn(150, 4500).bfloat16()
    assert_gradients_agree(x, mx.quantize(x, mx.nvfp4, axis, groups=GROUPS, global_scale=0.0005), wanted)


@pytest.mark.parametrize("format", [mx.hif4.replace(outer="tensor"), mx.mxfp4_dual], ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
def test_other_formats_go_in_pieces(format, axis, monkeypatch):
    monkeypatch.setattr(pieces, "ELEMENTS", 4096)
    x = torch.randn(2, 150, 600)
    parts = given(x, format, axis, GROUPS, 2)
    q = mx.quantize(x, format, axis, groups=GROUPS, **parts)
    assert_gradients_agree(x, q, ("x", *parts))
    assert_gradients_agree(x, q, ("slopes", "clipped"))


@pytest.mark.parametrize("format", [mx.per_tensor(mx.int8), mx.per_axis(mx.e5m2), mx.nvfp4], ids=str)
def test_sums_do_not_depend_on_the_threads(format):
    x, cotangent = torch.randn(2, 1500, 700).bfloat16()
    parts, threads, results = given(x, format, -2, GROUPS, 2), torch.get_num_threads(), []
    q = mx.quantize(x, format, -2, groups=GROUPS, **parts)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(list(primitive(x, q, cotangent, ("x", *parts)).values()))
    finally:
        torch.set_num_threads(threads)
    assert_equal(*results)


@pytest.mark.parametrize(
    ("format", "parts"),
    [
        (mx.per_tensor(mx.e4m3), {"scale": 0.01}),
        (mx.per_tensor(mx.hif8), {"scale": 0.1}),
        (mx.per_axis(mx.int8), {"scale": 0.1}),
        (mx.mxfp4, {"scale": 0.5}),
        (mx.nvfp4, {"global_scale": 0.001}),
        (mx.nvfp4_2d, {"global_scale": 0.001}),
    ],
    ids=str,
)
@pytest.mark.parametrize("axis", [-1, -2])
def test_given_scales_take_one_pass(format, parts, axis, monkeypatch):
    calls, one_pass = [], passes.Passes._one_pass
    monkeypatch.setattr(passes.Passes, "_one_pass", lambda *args: calls.append(one_pass(*args)))
    x = torch.randn(150, 256).bfloat16()
    mx.quantize(x, format, axis, groups=GROUPS, **parts)
    quantize_with_amax(x, format, axis, groups=GROUPS, **parts)
    assert len(calls) == 2
