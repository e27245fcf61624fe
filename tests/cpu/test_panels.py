"""Products that take several panels, in both GEMM dtypes."""

import pytest
import torch

import mxarray as mx
from mxarray.primitives import plans
from mxarray.primitives.backends.cpu import few_tokens, gemm, memory, packed, products
from tests.helpers import bfloat16_gemm_is_sound


@pytest.fixture(params=[False, True], ids=["float32 GEMM", "bfloat16 GEMM"], autouse=True)
def small_panels(request, monkeypatch):
    monkeypatch.setattr(gemm, "has_bfloat16_gemm", lambda: request.param and bfloat16_gemm_is_sound())
    monkeypatch.setattr(products, "_PANEL_ELEMENTS", 4096)
    monkeypatch.setattr(products, "_NARROWEST_PANEL", 32)
    monkeypatch.setattr(products, "_SMALL_MATRIX", 0)
    monkeypatch.setattr(few_tokens, "plan", lambda *_: None)
    monkeypatch.setattr(packed, "plan", lambda *_: [])
    plans.clear()
    yield
    plans.clear()


def assert_matches_reference(run):
    with mx.backend("reference"):
        expected = run()
    with mx.backend("cpu"):
        found = run()
    # One step of bfloat16, and float32 noise relative to the row.
    bound = expected.double().abs() * 2**-7 + expected.double().abs().amax(-1, keepdim=True) * 1e-5
    assert ((found.double() - expected.double()).abs() <= bound).all()


@pytest.mark.parametrize("format", [mx.mxfp8, mx.mxfp6_e3m2, mx.mxfp4])
def test_grouped_products(format):
    groups = mx.Groups.from_counts([7, 0, 150, 33])
    x, w, g = (torch.randn(shape).bfloat16() for shape in [(200, 101), (4, 101, 131), (200, 131)])
    for a in (x, mx.quantize(x, format), mx.quantize(x.T, format, -2).mT):
        for b in (w, mx.quantize(w, format, -2), mx.quantize(w.mT, format, -1).mT):
            assert_matches_reference(lambda a=a, b=b: mx.grouped_matmul(a, b, groups))
    a, b = (mx.quantize(t, format, -2, groups=groups) for t in (x, g))
    assert_matches_reference(lambda: mx.grouped_matmul(a.mT, b, groups))


@pytest.mark.parametrize("shapes", [((2, 1, 70, 90), (3, 90, 75)), ((3, 70, 90), (90, 75))])
@pytest.mark.parametrize("bias", [None, (75,), (70, 1)])
def test_batched_products(shapes, bias):
    a, b = (
        mx.quantize(torch.randn(shape).bfloat16(), mx.mxfp8, axis)
        for shape, axis in zip(shapes, (-1, -2), strict=True)
    )
    bias = bias and torch.randn(bias)
    assert_matches_reference(lambda: mx.matmul(a, b, bias))


@pytest.mark.parametrize("swap", [False, True])
def test_panels_with_extreme_scales_take_float32(swap):
    tiny, huge = torch.randn(100, 64), torch.randn(100, 64) * 2.0**60
    tiny[70:] *= 2.0**-134
    a, b = (mx.quantize(t, mx.mxfp8) for t in (tiny, huge))

    def run():
        return (
            mx.matmul(b, a.mT, out_dtype=torch.bfloat16).T
            if swap
            else mx.matmul(a, b.mT, out_dtype=torch.bfloat16)
        )

    assert run()[70:].abs().amax() > 0
    assert_matches_reference(run)


def test_no_buffer_holds_a_decoded_weight_stack(monkeypatch):
    frozen, x = mx.prepare(torch.randn(16, 128, 128)), torch.randn(16, 128, requires_grad=True)
    monkeypatch.setattr(memory, "_scratch", memory._Scratch())
    with torch.profiler.profile(profile_memory=True) as profile:
        mx.project(x, frozen, mx.Groups.from_counts([1] * 16)).sum().backward()
    largest = max(event.cpu_memory_usage for event in profile.events() if event.name.startswith("aten::"))
    assert 0 < largest < 128 * 128 * 4
