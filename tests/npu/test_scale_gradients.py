"""Learned and delayed scales stay on the vector cores, and never make the host wait."""

import pytest
import torch

import mxarray as mx
from mxarray.transforms.rules.quantize import quantize_with_amax
from tests.npu.test_new_formats import FORMATS, K, T, groups_on, on_the_vector_cores, reference

CASES = [(-1, False), (-1, True), (-2, False), (-2, True)]


@pytest.mark.parametrize(
    "format",
    [mx.per_tensor(mx.int8), mx.per_axis(mx.int4), mx.per_block(mx.e4m3, (32, 32)), mx.mxfp4, mx.nvfp4]
    + [FORMATS[name] for name in ("hif4", "dual in 64s", "nf4", "user")],
    ids=str,
)
def test_the_gradients_of_given_parts(format):
    x, cotangent = torch.randn(2, T, K - 6).bfloat16()
    parts = {"scale": torch.tensor(1 / format.grid.max)}
    parts |= {"global_scale": torch.tensor(0.7)} if format.outer else {}
    parts |= {"zero_point": torch.tensor(1.2)} if format.takes_zero_point else {}

    def step(axis, groups, cotangent, *inputs):
        x, *given = inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        q = mx.quantize(
            x, format, axis, groups=groups, gradient="clipped", **dict(zip(parts, given, strict=True))
        )
        return torch.autograd.grad(mx.dequantize(q), inputs, cotangent)

    here = cotangent, x, *parts.values()
    there, groups = [tensor.npu() for tensor in here], groups_on("npu")
    for axis, grouped in CASES:
        with on_the_vector_cores():
            found = step(axis, groups if grouped else None, *there)
        with reference:
            expected = step(axis, groups_on("cpu") if grouped else None, *here)
        torch.testing.assert_close([tensor.cpu() for tensor in found], list(expected), rtol=1e-3, atol=1e-3)


def test_clipping_under_scales_that_the_device_measured():
    x = torch.randn(T, K).bfloat16()

    def mask(x, axis, groups):
        x = x.detach().requires_grad_()
        y = mx.dequantize(mx.quantize(x, mx.mxfp4, axis, groups=groups, gradient="clipped"))
        return torch.autograd.grad(y, x, torch.ones_like(y))[0]

    there, groups = x.npu(), groups_on("npu")
    for axis, grouped in CASES:
        with on_the_vector_cores():
            found = mask(there, axis, groups if grouped else None)
        assert torch.equal(found.cpu(), mask(x, axis, groups_on("cpu") if grouped else None))


@pytest.mark.parametrize(
    "format", [mx.per_tensor(mx.e4m3), mx.per_tensor(mx.hif8), mx.per_tensor(mx.int8), mx.nvfp4], ids=str
)
def test_amax_beside_a_quantization(format):
    x, scale = torch.randn(T, K).bfloat16(), torch.tensor(0.01)
    x[-1, 0], name = torch.nan, "global_scale" if format.outer else "scale"
    there, groups, given = x.npu(), groups_on("npu"), {name: scale.npu()}
    for axis, grouped in CASES:
        with on_the_vector_cores():
            q, amax = quantize_with_amax(there, format, axis, groups=groups if grouped else None, **given)
        with reference:
            expected = quantize_with_amax(
                x, format, axis, groups=groups_on("cpu") if grouped else None, **{name: scale}
            )
        found = mx.dequantize(q).cpu(), amax.cpu()
        torch.testing.assert_close(
            found, (mx.dequantize(expected[0]), expected[1]), rtol=0, atol=0, equal_nan=True
        )
