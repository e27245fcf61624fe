import pytest
import torch

import mxarray as mx
from tests.helpers import DTYPES, PRESETS, assert_equal, block, code_values, packed

DECLARED = [mx.Minifloat(4, 3, 8, "fnuz"), mx.Minifloat(2, 2), mx.Minifloat(7, 0), mx.Minifloat(1, 1)]


@pytest.mark.parametrize(
    ("format", "dtype", "axis"),
    [
        *[(format, dtype, -1) for format in PRESETS for dtype in DTYPES],
        *[(mx.Format(element), DTYPES[i % 3], -1) for i, element in enumerate(DECLARED)],
        (mx.mxfp8, torch.bfloat16, -2),
        (mx.mxfp4, torch.float32, -2),
    ],
    ids=str,
)
def test_every_code_under_every_scale(backend, format, dtype, axis):
    table = torch.from_numpy(code_values(format.element))
    codes = (torch.arange(256) % len(table)).expand(256, 256)
    scales = torch.arange(256)[:, None].expand(256, 8)
    exact = table[codes] * torch.where(scales == 255, torch.nan, 2 ** (scales.double() - 127))[:, :1]
    limit = torch.finfo(dtype).max
    expected = torch.where(exact.isinf(), exact, exact.clamp(-limit, limit)).to(dtype)

    data = packed(codes.byte().movedim(-1, axis), format.element.storage_bits)
    q = mx.QuantizedTensor.from_parts(data, scales.byte().movedim(-1, axis), format, axis=axis)
    actual = mx.dequantize(q, dtype).movedim(axis, -1)
    assert_equal(actual, expected)
    assert_equal(actual.signbit()[~exact.isnan()], expected.signbit()[~exact.isnan()])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_largest_value_stays_finite_in_the_source_dtype(backend, dtype):
    x = block([torch.finfo(dtype).max, -torch.finfo(dtype).max], dtype)
    assert_equal(mx.dequantize(mx.quantize(x, mx.mxfp8, scale_rule="round_up")), x)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="needs a QuantizedTensor"):
        mx.dequantize(torch.ones(32))
    with pytest.raises(TypeError, match="dtype must be"):
        mx.dequantize(mx.quantize(torch.ones(32), mx.mxfp8), torch.int32)
