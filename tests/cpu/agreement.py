"""Hard inputs, and the comparison of the `cpu` backend with `reference`."""

import math

import torch

import mxarray as mx
from mxarray.formats.quantizer import as_quantizer
from mxarray.formats.request import Request
from tests.helpers import assert_equal, assert_same_bytes, varied


def hard(*shape, dtype, finite=False):
    """Patches of zeros, subnormals, huge values and ties, and unless `finite` a few NaNs and infinities."""
    x, info = varied(*shape, dtype=dtype), torch.finfo(dtype)
    rows, columns = shape[-2:]
    x[..., : rows // 2, : columns // 8] *= 0
    x[..., rows // 2 :, : columns // 8] *= info.tiny / 16
    x[..., 1, :] *= info.tiny / 16
    x[..., 2, :] = torch.randint(-56, 57, (columns,)) / 8
    x[..., -1] = torch.randint(-56, 57, (rows,)) / 8
    if not finite:
        x[..., 3, :] *= 0
        x[..., 4, columns // 2] = -info.max
        x.view(-1, rows, columns)[-1, [5, 6, -1], [columns // 4, -2, columns // 3]] = torch.tensor(
            [math.nan, math.inf, -math.inf], dtype=dtype
        )
    return x


def assert_agrees(x, quantizer, axis, dtypes=(torch.float32,), groups=None, **options):
    results = []
    for name in ("cpu", "reference"):
        with mx.backend(name):
            if "rotation" in options:
                request = Request(as_quantizer("test", quantizer), axis, **options)
                (q,) = mx.quantize_many(x, [request], groups=groups)
            else:
                q = mx.quantize(x, quantizer, axis, groups=groups, **options)
            results.append((q, [mx.dequantize(q, dtype) for dtype in dtypes]))
    (q, values), (expected_q, expected_values) = results
    assert_same_bytes(q, expected_q)
    assert_equal(values, expected_values)
    for found, expected in zip(values, expected_values, strict=True):
        assert_equal(found.nan_to_num(0).signbit(), expected.nan_to_num(0).signbit())
