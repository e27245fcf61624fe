"""NVFP4 bytes against a NumPy statement of TransformerEngine 2.20's arithmetic, and against torchao."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

import mxarray as mx
from tests.helpers import assert_equal, spans, unpacked, varied

F32 = np.float32
LARGEST = np.finfo(F32).max
E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
ERRORS = {"four_over_six": np.square, "four_over_six_abs": np.abs}


@np.errstate(divide="ignore", over="ignore")
def oracle(x, height=1, rule="amax", cap=None):
    """Codes, scale bytes and global scale of a matrix in blocks of `height` x 16. Every step is float32."""
    rows, columns = x.shape
    blocks = np.pad(x.float().numpy(), [(0, -rows % height), (0, -columns % 16)])
    blocks = blocks.reshape(len(blocks) // height, height, -1, 16)
    peaks = np.abs(blocks).max((1, 3), keepdims=True)
    amax, span = peaks.max(), F32(6 * (cap or (448 if rule == "amax" else 256)))
    encode = np.minimum(span / amax, LARGEST) if amax else F32(1)
    decode = F32(1) / encode

    def under(wanted):
        scales = np.minimum(wanted, F32(448)).astype(E4M3)
        reciprocal = np.minimum(F32(1) / (scales.astype(F32) * decode), LARGEST)
        return (blocks * reciprocal).clip(-6, 6).astype(E2M1), scales

    def error(codes, scales):
        terms = ERRORS[rule](codes.astype(F32) * scales.astype(F32) * amax / span - blocks)
        sums = terms.cumsum(3, dtype=F32)[..., -1:]  # along a row in order, then the rows by halves
        while sums.shape[1] > 1:
            sums = np.add(*np.split(sums, 2, axis=1))
        return sums

    if rule == "amax":
        chosen = under(peaks * (encode * F32(1 / 6)))
    else:
        wanted = peaks / F32(6) * encode
        six, four = under(wanted), under(wanted * F32(1.5))
        chosen = [np.where(error(*four) < error(*six), a, b) for a, b in zip(four, six, strict=True)]
    codes, scales = (torch.from_numpy(part.view(np.uint8)) for part in chosen)
    return codes.flatten(2).flatten(0, 1)[:rows, :columns], scales[:, 0, :, 0], torch.tensor(decode)


def values(codes, scales, global_scale):
    """What the oracle's 1 x 16 blocks decode to."""
    elements = torch.from_numpy(codes.numpy().view(E2M1).astype(F32))
    factors = scales.view(torch.float8_e4m3fn).float() * global_scale
    return elements * factors.repeat_interleave(16, 1)[:, : codes.shape[1]]


def assert_matches(q, expected):
    assert_equal((unpacked(q), q.scales, q.global_scale), expected)


def samples(dtype):
    yield from (torch.randn(64, 128).mul(size).to(dtype) for size in (1, 3e-4, 7e5))
    yield varied(37, 75, dtype=dtype)
    yield (torch.randn(256, 32) * torch.logspace(0, -8, 256)[:, None]).to(dtype)  # subnormal and zero scales
    yield (torch.randint(-24, 25, (32, 64)) / 4).to(dtype)  # ties


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("rule", ["amax", *ERRORS])
@pytest.mark.parametrize(("format", "height"), [(mx.nvfp4, 1), (mx.nvfp4_2d, 16)], ids=str)
def test_bytes_are_transformer_engines(backend, format, height, rule, dtype):
    for x in samples(dtype):
        assert_matches(mx.quantize(x, format, scale_rule=rule), oracle(x, height, rule))


@pytest.mark.parametrize(("rule", "cap"), [("amax", 256), ("four_over_six", 448)])
def test_scale_max_replaces_the_cap(backend, rule, cap):
    x = varied(32, 64)
    assert_matches(mx.quantize(x, mx.nvfp4, scale_rule=rule, scale_max=cap), oracle(x, 1, rule, cap))


@pytest.mark.parametrize("axis", [-1, -2])
def test_each_group_is_quantized_as_if_alone(backend, axis):
    counts = [5, 0, 37, 16]
    x = varied(64, 48) * torch.logspace(-3, 3, 64)[:, None]
    q = mx.quantize(x, mx.nvfp4, axis, groups=mx.Groups.from_counts(counts))
    for index, rows in enumerate(spans(counts)):
        if counts[index]:
            expected = oracle(x[rows].movedim(axis, -1))
            assert_equal(mx.dequantize(q)[rows].movedim(axis, -1), values(*expected))
            assert_equal(q.global_scale[index], expected[2])


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-3)], ids=str)
def test_torchao_differs_only_at_ties(dtype, share):
    """It divides in another order, which moves ties: common in bfloat16, rare in float32."""
    scale_steps, code_changes = [], []
    for x in torch.randn(10, 128, 256).to(dtype):
        scales, data = nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))
        q = mx.quantize(x, mx.nvfp4)
        scale_steps.append(q.scales.int() - scales.view(torch.uint8).int())
        code_changes.append(unpacked(q) != torch.stack([data & 15, data >> 4], -1).flatten(1))
    assert torch.cat(scale_steps).abs().max() <= 1
    assert torch.cat(scale_steps).abs().float().mean() < share
    assert torch.cat(code_changes).float().mean() < share


@pytest.mark.parametrize("rule", ["amax", *ERRORS])
@pytest.mark.parametrize("format", [mx.nvfp4, mx.nvfp4_2d], ids=str)
def test_all_zero_tensor(backend, format, rule):
    q = mx.quantize(torch.zeros(16, 32), format, scale_rule=rule)
    assert not q.data.any() and not q.scales.any()
    assert_equal(mx.dequantize(q), torch.zeros(16, 32))


@pytest.mark.parametrize("size", [1e-3, 1e-30, 1e30])
def test_relative_error_does_not_depend_on_the_tensors_size(backend, size):
    def error(x):
        return float((mx.dequantize(mx.quantize(x, mx.nvfp4)) - x).double().norm() / x.double().norm())

    x = torch.randn(64, 128)
    assert error(x * size) == pytest.approx(error(x), rel=1e-3)


def test_stochastic_rounding_picks_a_neighbour_in_proportion(backend):
    x = torch.tensor([6, *[1.2] * 31]).expand(1000, 32)
    first, again, other = (
        mx.dequantize(mx.quantize(x, mx.mxfp4, rounding="stochastic", key=mx.random.key(seed)))
        for seed in (0, 0, 1)
    )
    assert (first[:, 0] == 6).all() and first[:, 1:].unique().tolist() == [1, 1.5]
    assert float((first[:, 1:] == 1.5).float().mean()) == pytest.approx(0.4, abs=0.01)
    assert torch.equal(first, again) and not torch.equal(first, other)
