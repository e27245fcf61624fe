import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import mxarray as mx

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]


@pytest.mark.parametrize("name", ["bfloat16", *FLOAT8])
def test_every_code_keeps_its_bits_and_its_value(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    array = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    tensor = mx.from_numpy(array)
    assert tensor.dtype == getattr(torch, name)
    np.testing.assert_array_equal(tensor.float().numpy(), array.astype("float32"))
    back = mx.to_numpy(tensor)
    assert back.dtype == dtype and back.tobytes() == array.tobytes()


def test_any_strides_and_byte_order_give_a_copy():
    a = np.arange(6.0).reshape(2, 3)
    for array in (a, a.T, a[::-1], a[:0], a[0, 1], a.astype(">f4"), np.broadcast_to(a, (2, 2, 3)), a > 2):
        tensor = mx.from_numpy(array)
        back = mx.to_numpy(tensor)
        assert tensor.tolist() == back.tolist() == array.tolist() and back.shape == array.shape
        assert not np.shares_memory(tensor.numpy(), array) and not np.shares_memory(tensor.numpy(), back)
    assert mx.to_numpy(torch.ones(2, 1, requires_grad=True).mT).tolist() == [[1, 1]]


@pytest.mark.parametrize(
    "format",
    [mx.mxfp8, mx.mxfp8_e5m2, mx.mxfp6_e2m3, mx.mxfp6_e3m2, mx.mxfp4, mx.nvfp4, mx.per_block(mx.int4, 32)],
    ids=repr,
)
def test_ml_dtypes_decodes_the_parts(format):
    with mx.backend("reference"):
        q = mx.to_layout(mx.quantize(torch.randn(5, 67), format), mx.NZ).mT
        expected = mx.dequantize(q).numpy()
    parts = mx.to_numpy(q)
    scales = parts["scales"].astype("float32").repeat(format.run, 0)[:67]
    found = parts["codes"].astype("float32") * scales * parts.get("global_scale", 1)
    np.testing.assert_allclose(found, expected, rtol=3e-7)


@pytest.mark.parametrize(
    "quantizer",
    [
        *map(mx.Quantizer, (mx.mxfp6_e2m3, mx.nvfp4_2d, mx.mxint8, mx.per_tensor(mx.hif8))),
        mx.Quantizer(mx.per_block(mx.int4, (4, 8)), symmetric=False),
    ],
)
@pytest.mark.parametrize("groups", [None, mx.Groups.from_counts([3, 0, 15])])
def test_the_way_back(quantizer, groups):
    with mx.backend("reference"):
        for axis in (-1, -2):
            q = quantizer(torch.randn(2, 20, 35).bfloat16(), axis, groups)
            for value in (q, q.mT):
                back = mx.from_numpy(mx.to_numpy(value))
                assert (back.axis, back.group_axis, back.dtype) == (value.axis, value.group_axis, value.dtype)
                assert torch.equal(mx.dequantize(back), mx.dequantize(value))
            assert torch.equal(mx.from_numpy(mx.to_numpy(q)).data, q.data)


def test_refusals(monkeypatch):
    codes = np.array([0.5, -6, 3], ml_dtypes.float4_e2m1fn)
    parts = {"codes": codes, "scales": np.array([2], ml_dtypes.float8_e8m0fnu), "format": mx.mxfp4}
    assert mx.dequantize(mx.from_numpy(parts)).tolist() == [1, -12, 6]
    for value, message in [
        (codes, "torch has no float4_e2m1fn"),
        ([1.0], "needs a NumPy array"),
        (parts | {"scale": 1}, "may have"),
        (parts | {"group_axis": -1}, "needs group_ends"),
        (parts | {"format": mx.mxfp8}, "must be float8_e4m3fn or uint8"),
        (parts | {"codes": np.array([0x21], "uint8")}, "packed codes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mx.from_numpy(value)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    assert mx.to_numpy(torch.ones(1)).tolist() == [1]
    with pytest.raises(ImportError, match=r"mxarray\[numpy\]"):
        mx.to_numpy(torch.ones(1).bfloat16())
