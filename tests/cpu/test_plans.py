"""The plans that are kept for small tensors."""

import pytest
import torch

import mxarray as mx
from mxarray.primitives.backends.cpu import quantize
from tests.helpers import assert_same_bytes, varied

FORMATS = [mx.mxfp8, mx.mxfp6_e2m3, mx.mxint8, mx.nvfp4, mx.nvfp4_2d, mx.Format(mx.e2m1, (32, 32))]
FORMATS += [mx.per_axis(mx.int4), mx.per_tensor(mx.hif8), mx.per_block(mx.e4m3, (16, 24))]


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize(("axis", "dtype"), [(-1, torch.bfloat16), (-2, torch.float32)], ids=str)
@pytest.mark.parametrize("shape", [(37, 45), (2, 4100)], ids=str)
def test_a_small_tensor_is_planned_once(monkeypatch, format, axis, dtype, shape):
    x = varied(7, *shape) * torch.tensor([1, 0, 2.0**-133, 2.0**-149, 2.0**120, 1, 1])[:, None, None]
    x[5, 1, 3], x[6, 0, 40], x[0, 1] = torch.nan, -torch.inf, 0
    x = x.to(dtype)
    with mx.backend("reference"):
        expected = mx.quantize(x, format, axis)
    first = mx.quantize(x.flip(0), format, axis)
    monkeypatch.delattr(quantize, "Passes")
    assert_same_bytes(mx.quantize(x, format, axis), expected)
    assert_same_bytes(first[6], expected[0])


def test_a_kept_plan_skips_no_check_and_no_gradient():
    x = varied(4, 32)
    mx.quantize(x, mx.mxfp8, 1)
    with pytest.raises(TypeError, match="must be an integer"):
        mx.quantize(x, mx.mxfp8, 1.0)
    mx.dequantize(mx.quantize(x.requires_grad_(), mx.mxfp8, 1)).sum().backward()
    assert (x.grad == 1).all()


def test_a_quantizers_options_reach_its_plan():
    x = varied(8, 64)
    for options in ({}, {"rounding": "floor"}, {"target_max": 4}, {"scale_max": 256}):
        quantizer = mx.Quantizer(mx.nvfp4, **options)
        found = quantizer(x)
        with mx.backend("reference"):
            assert_same_bytes(found, quantizer(x))
