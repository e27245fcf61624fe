"""Rounding and decoding in 16-bit lanes, which a piece takes only if all its scales are ordinary."""

import pytest
import torch

import mxarray as mx
from tests.helpers import assert_equal, assert_same_bytes, every_bfloat16, packed

ELEMENTS = [mx.e4m3, mx.e5m2, mx.e2m3, mx.e3m2, mx.e2m1, mx.e1m2]
ELEMENTS += [mx.Minifloat(6, 1), mx.Minifloat(4, 3, specials="ieee"), mx.Minifloat(2, 2, -9)]


@pytest.mark.parametrize("element", ELEMENTS, ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
def test_every_value_below_a_maximum_rounds_as_in_the_reference(element, axis):
    format, values = mx.Format(element, 32), every_bfloat16()
    for exponent in [*range(-127, -86, 4), 0, 127]:
        top = torch.tensor(1.99 * 2.0**exponent).bfloat16()
        below = values[values.abs() <= top]
        blocks = torch.nn.functional.pad(below, (0, -len(below) % 31)).view(-1, 31)
        x = torch.cat([top.expand(len(blocks), 1), blocks], 1)
        x[-1] = 0
        x = x if axis == -1 else x.T.contiguous()
        found = mx.quantize(x, format, axis)
        with mx.backend("reference"):
            assert_same_bytes(found, mx.quantize(x, format, axis))


@pytest.mark.parametrize("element", ELEMENTS, ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_code_under_every_scale_decodes_as_in_the_reference(element, axis, dtype):
    # One code and one scale fill a vector, so that no special neighbour sends it the float32 way.
    codes = torch.arange(1 << element.bits, dtype=torch.uint8)[None, :, None].expand(256, -1, 32).contiguous()
    shape = (256, codes.shape[1], 1) if axis == -1 else (256, -(-codes.shape[1] // 32), 32)
    scales = torch.arange(256, dtype=torch.uint8)[:, None, None].expand(shape).contiguous()
    q = mx.QuantizedTensor.from_parts(
        packed(codes, element.storage_bits), scales, mx.Format(element, 32), axis=axis
    )
    found = mx.dequantize(q, dtype)
    with mx.backend("reference"):
        expected = mx.dequantize(q, dtype)
    assert_equal(found, expected)
    assert_equal(found.nan_to_num().signbit(), expected.nan_to_num().signbit())
