"""What `scale_rule="mse"` promises, on the reference backend."""

import ml_dtypes
import numpy as np
import pytest
import torch

import mxarray as mx
from tests.helpers import assert_equal, assert_same_bytes, decoded, spans, varied

FORMATS = [
    mx.nvfp4,
    mx.nvfp4_2d,
    mx.mxfp4,
    mx.mxint8,
    mx.hif4,
    mx.mxfp4_dual,
    mx.per_block(mx.nf4, 64),
    mx.per_block(mx.int2, 24),
    mx.per_axis(mx.int4),
    mx.per_tensor(mx.e2m1),
    mx.Format(mx.int4, 32, torch.bfloat16),
    mx.Format(mx.int3, 16, torch.float16, outer="axis"),
    mx.Format(mx.e2m1, 16, mx.ue5m3, outer=None),
]
QUANTIZERS = [mx.Quantizer(format) for format in FORMATS] + [
    mx.Quantizer(mx.per_block(mx.int4, 32), symmetric=False),
    mx.Quantizer(mx.mxfp4, prescale=0.75),
    mx.Quantizer(mx.nvfp4, rounding="floor"),
]
COUNTS = [0, 35, 0, 1, 70, 0]


@pytest.fixture(autouse=True)
def _reference():
    with mx.backend("reference"):
        yield


def searching(quantizer):
    return quantizer.replace(scale_rule="mse")


def block_errors(q, x):
    """Of a matrix that is blocked along its rows."""
    errors = (decoded(q) - x.double()).square()
    rows, columns = q.format.across or x.shape[0], q.format.along or x.shape[1]
    return torch.tensor([[tile.sum() for tile in band.split(columns, 1)] for band in errors.split(rows)])


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=str)
def test_no_block_is_worse_than_under_the_default_rule(quantizer):
    x = torch.randn(40, 150) * varied(40, 1)
    default, found = quantizer(x), searching(quantizer)(x)
    before, after = block_errors(default, x), block_errors(found, x)
    assert (after <= before * (1 + 1e-6)).all()
    assert after.sum() < before.sum()
    assert_equal(found.zero_point, default.zero_point)
    assert_equal(found.global_scale, default.global_scale)


@pytest.mark.parametrize(
    "format", [f for f in FORMATS if f.outer or f.scale in (mx.e8m0, torch.float32)], ids=str
)
def test_the_size_of_the_input_does_not_matter(format):
    x, quantizer = varied(20, 70), mx.Quantizer(format, "mse")
    expected = decoded(quantizer(x))
    for factor in (2.0**-60, 2.0**60):
        assert_equal(decoded(quantizer(x * factor)) / factor, expected)


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=str)
def test_zeros_stay_and_the_same_blocks_are_spoiled(quantizer):
    x = torch.randn(4, 20, 70)
    x[0], x[1, 3, 5], x[2, 19, 69] = 0, torch.nan, -torch.inf
    default, found = quantizer(x), searching(quantizer)(x)
    assert_same_bytes(found[0], default[0])
    assert_equal(decoded(found).isnan(), decoded(default).isnan())
    assert_same_bytes(found[3], searching(quantizer)(x[3]))


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
def test_each_group_is_searched_by_itself(format, axis):
    x, quantizer = varied(110, 20), mx.Quantizer(format, "mse")
    x[sum(COUNTS) :] = torch.nan
    found = decoded(quantizer(x, axis, mx.Groups.from_counts(COUNTS)))
    for rows in spans(filter(None, COUNTS)):
        assert_equal(found[rows], decoded(quantizer(x[rows], axis)))


@pytest.mark.parametrize("format", [mx.per_axis(mx.int4), mx.per_tensor(mx.int4)], ids=str)
def test_an_empty_group_keeps_a_scale_of_zero(format):
    q = mx.Quantizer(format, "mse")(varied(110, 20), -2, mx.Groups.from_counts(COUNTS))
    assert (q.scales != 0).any(-1).tolist() == [count > 0 for count in COUNTS]


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0, 4, 32)], ids=str)
@pytest.mark.parametrize("format", [mx.nvfp4, mx.per_axis(mx.int4), mx.per_tensor(mx.int4)], ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
def test_empty_tensors(shape, format, axis):
    x = torch.zeros(shape)
    assert_same_bytes(mx.quantize(x, format, axis, scale_rule="mse"), mx.quantize(x, format, axis))


@pytest.mark.parametrize("format", [mx.nvfp4, mx.per_block(mx.int4, 32)], ids=str)
def test_the_noise_does_not_choose_the_scale_so_rounding_stays_unbiased(format):
    x, nearest = torch.randn(4, 64), mx.Quantizer(format, "mse")
    copies = x.expand(1000, -1, -1)
    found = nearest.replace(rounding="stochastic")(copies, key=mx.random.key(0))
    assert_equal(found.scales, nearest(x).scales.expand_as(found.scales))
    values = decoded(found)
    is_clipped = (values.amin(0) > x) | (values.amax(0) < x)
    assert is_clipped.float().mean() < 0.1
    assert ((values.mean(0) - x).abs() <= 5 * (values.amax(0) - values.amin(0)) / 2 / 1000**0.5)[
        ~is_clipped
    ].all()


@pytest.mark.parametrize(
    ("format", "scale_dtype", "steps"),
    [(mx.nvfp4, ml_dtypes.float8_e4m3fn, range(-2, 7)), (mx.mxfp4, ml_dtypes.float8_e8m0fnu, range(-1, 2))],
    ids=["nvfp4", "mxfp4"],
)
def test_against_brute_force(format, scale_dtype, steps):
    x = torch.randn(64, 256) * varied(64, 1, binades=1)
    default, blocks = mx.quantize(x, format), x.double().numpy().reshape(64, -1, format.block)
    outer, lowest, highest = (default.global_scale.item(), 1, 126) if format.outer else (1, 0, 254)
    errors = []
    for step in steps:
        codes = (default.scales.numpy().astype(int) + step).clip(lowest, highest).astype(np.uint8)
        scales = codes.view(scale_dtype).astype(np.float64)[..., None] * outer
        rounded = (blocks / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float64)
        errors.append(np.square(rounded * scales - blocks).sum(-1))
    found = block_errors(mx.quantize(x, format, scale_rule="mse"), x)
    np.testing.assert_allclose(found.numpy(), np.min(errors, 0), rtol=1e-5)


@pytest.mark.parametrize(
    ("format", "low", "high"),
    [
        (mx.nvfp4, 6.60 * 0.999, 6.60 * 1.001),
        (mx.mxfp4, 12.44 * 0.999, 12.44 * 1.001),
        (mx.per_block(mx.nf4, 64), 0, 7.27),
        (mx.per_axis(mx.int4), 0, 11.7),
        (mx.per_block(mx.int2, 32), 0, 137),
    ],
    ids=str,
)
def test_the_errors_on_a_normal_matrix(format, low, high):
    x = torch.from_numpy(np.random.default_rng(0).standard_normal((4096, 1024), dtype=np.float32))
    with mx.backend("cpu"):  # its bytes are the reference's, in a fraction of the time
        error = mx.dequantize(mx.quantize(x, format, scale_rule="mse"), torch.float32) - x
    assert low <= 1000 * error.double().square().sum() / x.double().square().sum() <= high
