"""Errors and worked examples that each format's own reference code gives, and bitsandbytes itself."""

import functools

import bitsandbytes.functional
import ml_dtypes
import numpy as np
import pytest
import torch

import mxarray as mx
from mxarray.core import packing
from tests.formats.own import if4, mx6
from tests.helpers import assert_equal, every_bfloat16

NF4 = mx.per_block(mx.nf4, 64)


def nvint(bits):
    return mx.Format(mx.Integer(bits, symmetric=True), 16, mx.e4m3)


@functools.cache
def normal():
    return torch.from_numpy(np.random.default_rng(0).standard_normal((4096, 1024), dtype=np.float32))


# The sources are HiFloat4, fouroversix, bitsandbytes, Quark, microxcaling and auto-round.
@pytest.mark.parametrize(
    ("quantizer", "bits", "error"),
    [
        (mx.hif4, 4.5, 6.888),
        (NF4, 4.5, 8.467),
        (if4, 4.5, 6.162),
        (mx6, 6, 1.481),
        (mx.Quantizer(mx.nvfp4, "mse"), 4.5, 6.60),
        (nvint(4), 4.5, 7.456),
        (mx.Format(mx.int4), 4.25, 17.556),
        (mx.Format(mx.int2), 2.25, 286.05),
        (mx.Format(mx.e2m1, 16, mx.ue5m3, outer=None), 4.5, 9.038),
        (mx.Format(mx.e2m1, 32, mx.ue5m3, outer=None), 4.25, 10.321),
    ],
    ids=repr,
)
def test_the_error_on_normal_values(quantizer, bits, error):
    x = normal()
    q = mx.quantize(x, quantizer)
    found = (mx.dequantize(q) - x).square().sum(dtype=torch.float64) / x.square().sum(dtype=torch.float64)
    assert 1000 * float(found) == pytest.approx(error, rel=1e-3)
    assert 8 * q.nbytes / x.numel() == pytest.approx(bits, abs=1e-4)


def quantized(values, format, **options):
    return mx.quantize(torch.tensor(values, dtype=torch.float32), format, **options)


def test_the_hif4_example(backend):
    q = quantized([10, -3, 0.7, 0.2, 2, 1, -0.4, 0.1, 3.5, 1, 0.3, -0.19], mx.hif4)
    assert mx.dequantize(q).tolist() == [10.5, -3, 0, 0, 2.25, 0.75, -0.75, 0, 3.75, 0.75, 0, 0]
    assert q.scales.tolist() == [0xC2 | 0b01 << 8 | 0b101 << 16]


def test_hif4_follows_its_five_steps_from_tiny_to_saturated_blocks(backend):
    """In NumPy, on bfloat16 values, which have ties."""

    def bfloat16(values):
        return values.astype(ml_dtypes.bfloat16).astype(np.float32)

    x = (torch.randn(20, 86, 64) * 2.0 ** torch.arange(-60, 26)[:, None]).bfloat16().float()
    sizes = x.abs().numpy().reshape(-1, 8, 2, 4)
    t = bfloat16(sizes.max((1, 2, 3), keepdims=True) * np.float32(0.142578125)).clip(2.0**-48, 49152)
    fraction, exponent = np.frexp(t)
    s = np.ldexp(np.rint(fraction * 8) / 8, exponent)
    r = bfloat16(1 / s)
    a = sizes.max((2, 3), keepdims=True) * r >= 4
    b = sizes.max(3, keepdims=True) * r / 2.0**a >= 2
    k = np.minimum(7, np.floor(4 * sizes * r / 2.0**a / 2.0**b + 0.5))
    expected = torch.from_numpy(s * 2.0**a * 2.0**b * k / 4).float().view(x.shape) * x.sign()
    assert_equal(mx.dequantize(mx.quantize(x, mx.hif4)), expected)


def test_the_nf4_example(backend):
    q = quantized([2, -1, 0.5, 0.1], NF4)
    assert packing.unpack(q.data, 4, 4).tolist() == [15, 2, 10, 8]
    assert mx.dequantize(q).tolist() == pytest.approx([2, -1.05015, 0.49222, 0.15916], abs=5e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nf4_equals_bitsandbytes(backend, dtype):
    x = normal()[:1024].to(dtype, copy=True)
    x[3, :64] = 0
    packed, state = bitsandbytes.functional.quantize_4bit(x, blocksize=64, quant_type="nf4")
    q = mx.quantize(x, NF4)
    assert_equal(q.data.flatten(), (packed >> 4 | packed << 4).flatten())  # theirs has the high nibble first
    assert_equal(q.scales.flatten(), state.absmax)
    assert_equal(mx.dequantize(q), bitsandbytes.functional.dequantize_4bit(packed, state))


def test_the_mx6_and_if4_examples(backend):
    assert mx.dequantize(quantized([5.3, 0.7, 1.3, -0.4], mx6)).tolist() == [5.5, 0.5, 1.25, -0.5]
    q = quantized([6, 5.1, -3.4, 0.9], if4)
    assert (q.scales.tolist(), q.data.tolist()) == ([0xFE], [0x67, 0x1C])
    assert mx.dequantize(q).tolist() == pytest.approx([6, 5.1429, -3.4286, 0.8571], abs=5e-5)


def test_the_integer_and_ue5m3_examples(backend):
    values, format = [7.8, 5.1, -3.4, 0.9], mx.Format(mx.int4)
    assert mx.dequantize(quantized(values, format)).tolist() == [7, 5, -3, 1]
    assert mx.dequantize(quantized(values, format, scale_rule="round_up")).tolist() == [8, 6, -4, 0]
    q = quantized([6, 5.1, -3.4, 0.9], nvint(4))
    assert (q.scales.tolist(), packing.unpack(q.data, 4, 4).tolist()) == ([0x7E], [7, 6, 16 - 4, 1])
    q = quantized([0.003, -0.001, 0.0004], mx.Format(mx.e2m1, 32, mx.ue5m3, outer=None))
    assert (q.scales.tolist(), (mx.dequantize(q) * 2**11).tolist()) == ([0x20], [6, -2, 1])


def test_ue5m3_equals_ml_dtypes():
    codes = torch.arange(256, dtype=torch.uint8)
    assert_equal(
        mx.ue5m3.decode(codes), torch.from_numpy(codes.numpy().view(ml_dtypes.float8_e5m3fnu).astype("f"))
    )
    x = every_bfloat16().float()
    expected = x.clamp(0, 114688).abs().numpy().astype(ml_dtypes.float8_e5m3fnu).view(np.uint8)
    assert_equal(mx.ue5m3.encode(x), torch.from_numpy(expected))
