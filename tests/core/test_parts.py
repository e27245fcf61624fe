import pytest
import torch

import mxarray as mx
from tests.helpers import assert_equal, assert_same_bytes, decoded, varied

from_parts = mx.QuantizedTensor.from_parts


def zeros(*shape, dtype=torch.uint8, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


@pytest.mark.parametrize("format", [mx.mxfp8, mx.mxfp6_e2m3, mx.mxfp4], ids=str)
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("counts", [None, [5, 0, 33]])
def test_the_parts_of_a_value_rebuild_it(format, axis, counts):
    groups = counts and mx.Groups.from_counts(counts)
    q = mx.quantize(varied(2, 40, 35), format, axis, groups=groups)
    twin = from_parts(q.data, q.scales, format, axis=axis, shape=q.shape, dtype=torch.float16, groups=groups)
    assert_same_bytes(twin, q)
    assert (twin.data.data_ptr(), twin.scales.data_ptr()) == (q.data.data_ptr(), q.scales.data_ptr())
    assert twin.dtype == torch.float16
    assert_equal(decoded(twin), decoded(q))


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        (mx.e4m3, torch.float8_e4m3fn),
        (mx.e5m2, torch.float8_e5m2),
        (mx.Minifloat(4, 3, 8, "fnuz"), torch.float8_e4m3fnuz),
        (mx.Minifloat(5, 2, 16, "fnuz"), torch.float8_e5m2fnuz),
    ],
)
def test_torch_float8_dtypes_are_accepted(element, dtype):
    data, scales = torch.randn(32, 2).to(dtype).mT, torch.tensor([[4.0], [0.5]]).to(torch.float8_e8m0fnu)
    assert_equal(decoded(from_parts(data, scales, mx.Format(element))), data.double() * scales.double())


def test_torch_int8_and_packed_fp4_are_accepted():
    one = torch.tensor([127], dtype=torch.uint8)
    assert decoded(from_parts(torch.tensor([64, -32], dtype=torch.int8), one, mx.mxint8)).tolist() == [
        1,
        -0.5,
    ]
    pair = torch.tensor([0xF2], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert decoded(from_parts(pair, one, mx.mxfp4)).tolist() == [1, -6]


def test_garbage_in_padding_and_gaps_has_no_effect(backend):
    groups = mx.Groups.from_counts([5, 0, 30])
    q = mx.quantize(varied(70, 3), mx.mxfp4, -2, groups=groups)
    data, scales = q.data.clone(), q.scales.clone()
    data[:, -1] |= 0xF0
    data[35:] = scales[1] = scales[3:] = 255
    dirty = from_parts(data, scales, mx.mxfp4, axis=-2, shape=q.shape, groups=groups)
    assert_equal(mx.dequantize(dirty), mx.dequantize(q))
    assert_equal(dirty.mT @ dirty, q.mT @ q)
    assert_equal(mx.grouped_matmul(dirty.mT, dirty, groups), mx.grouped_matmul(q.mT, q, groups))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scales": zeros(4, 1)}, ValueError, r"needs scales of shape \(4, 2\), got \(4, 1\)"),
        ({"scales": zeros(8)}, ValueError, "needs scales of shape"),
        ({"axis": 0}, ValueError, r"needs scales of shape \(1, 40\)"),
        ({"axis": 2}, ValueError, "axis must be from -2 to 1"),
        ({"data": zeros()}, ValueError, "at least one dimension"),
        ({"data": zeros(4, 40, dtype=torch.float8_e5m2)}, TypeError, "uint8 or torch.float8_e4m3fn"),
        ({"data": [0] * 40}, TypeError, "data must be a tensor"),
        ({"data": zeros(4, 40).to_sparse()}, TypeError, "data must be a dense tensor"),
        ({"scales": torch.ones(4, 2)}, TypeError, "uint8 or torch.float8_e8m0fnu"),
        ({"scales": zeros(4, 2, device="meta")}, ValueError, "one device"),
        ({"format": mx.e4m3}, TypeError, "format must be"),
        ({"format": mx.mxfp6_e2m3}, ValueError, "whole units of 6-bit codes"),
        ({"shape": (4, 39)}, ValueError, "last dimension packed"),
        ({"shape": (40,)}, ValueError, "last dimension packed"),
        ({"shape": ()}, ValueError, "last dimension packed"),
        ({"dtype": torch.float64}, TypeError, "dtype must be"),
        ({"groups": [2, 2]}, TypeError, "must be an mx.Groups"),
        ({"groups": mx.Groups.from_counts([2, 3])}, ValueError, "fit in the 4 rows"),
        ({"data": zeros(40), "scales": zeros(2), "groups": mx.Groups.from_counts([2])}, ValueError, "2 dim"),
    ],
)
def test_bad_parts_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        from_parts(**{"data": zeros(4, 40), "scales": zeros(4, 2), "format": mx.mxfp8, **changes})
