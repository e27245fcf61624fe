"""The scale search of the cpu backend, against the reference."""

import functools
from unittest import mock

import pytest
import torch

import mxarray as mx
from mxarray.formats.request import Request
from mxarray.primitives.backends import cpu, reference
from mxarray.primitives.backends.cpu import search
from tests.helpers import assert_same_bytes, varied

FORMATS = [mx.nvfp4, mx.nvfp4_2d, mx.mxfp4, mx.mxfp8, mx.mxint8, mx.Format(mx.e2m1, (8, 24))]
FORMATS += [
    mx.per_block(mx.int4, 32),
    mx.per_block(mx.e4m3, 96),
    mx.per_block(mx.int8, (24, 40)),
    mx.per_axis(mx.int8),
    mx.per_tensor(mx.int4),
]
COUNTS = [35, 0, 1, 70, 0]


def hard(dtype):
    """Ragged matrices that are plain, zero, subnormal, huge, very uneven and not finite."""
    x = torch.randn(7, 109, 141) * torch.tensor([1, 0, 2.0**-133, 2.0**-147, 2.0**126, 1, 1])[:, None, None]
    x[0, 1], x[0, :, 3], x[0, 40:80, :48] = 0, 0, 0
    x[5] *= 2.0 ** torch.randint(-24, 8, (109, 1)) * 2.0 ** torch.randint(-12, 4, (141,))
    x[6, 1, 3], x[6, 30, 40], x[0, 108, 5] = torch.nan, -torch.inf, torch.nan
    limit = torch.finfo(dtype).max
    x[4].clamp_(-limit, limit)
    return x.to(dtype)


def check(x, format, axis=-1, groups=None, key=None, **options):
    call = functools.partial(
        mx.quantize, x, format, axis, groups=groups, scale_rule="mse", key=key, **options
    )
    with mx.backend("reference"):
        expected = call()
    with mx.backend("cpu"), mock.patch.object(search, "_quantize", wraps=search._quantize) as kernel:
        found = call()
    assert kernel.call_count == (x.numel() > 0)
    assert_same_bytes(found, expected)
    assert found.dtype == expected.dtype


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize(("axis", "dtype"), [(-1, torch.bfloat16), (-2, torch.float32)], ids=str)
def test_hard_values_with_and_without_groups(format, axis, dtype):
    check(hard(dtype)[..., :45, :], format, axis)
    check(hard(dtype), format, axis, mx.Groups.from_counts(COUNTS))


@pytest.mark.parametrize(
    ("format", "options"),
    [
        (mx.per_block(mx.int4, 32), {"symmetric": False}),
        (mx.per_tensor(mx.int8), {"symmetric": False, "rounding": "floor"}),
        (mx.mxfp4, {"prescale": 0.75, "rounding": "floor"}),
        (mx.nvfp4, {"scale_max": 256, "rounding": "stochastic"}),
        (mx.per_block(mx.e2m1, 8), {"target_max": 4, "rounding": "away"}),
        (mx.per_block(mx.hif8, 16), {}),
        (mx.Format(mx.Minifloat(3, 0), 8), {}),
    ],
    ids=str,
)
def test_options_and_elements(format, options):
    key = mx.random.key(0) if options.get("rounding") == "stochastic" else None
    check(hard(torch.float16), format, -1, mx.Groups.from_counts(COUNTS), key, **options)


@pytest.mark.parametrize("format", [mx.nvfp4, mx.per_axis(mx.int8), mx.per_tensor(mx.int4)], ids=str)
def test_shapes_from_empty_to_several_tasks(format):
    for shape in [(0, 5), (1, 1), (3, 4500), (1100, 70)]:
        check(varied(*shape, dtype=torch.bfloat16), format, -1)
        check(varied(*shape), format, -2)
    check(varied(50, dtype=torch.bfloat16), format)
    check(varied(40, 33).mT, format, -2)


def test_a_leading_axis():
    check(varied(40, 3, 9), mx.mxfp4, 0)


def test_smoothing():
    x, groups = varied(109, 40, dtype=torch.bfloat16), mx.Groups.from_counts(COUNTS)
    check(x, mx.per_axis(mx.int8), -2, groups, smooth=varied(5, 40).abs())


def test_rotated_and_plain_requests_in_one_call():
    x, groups, quantizer = varied(109, 64), mx.Groups.from_counts(COUNTS), mx.Quantizer(mx.nvfp4, "mse")
    requests = [Request(quantizer, -2, rotation=mx.Hadamard(16)), Request(mx.Quantizer(mx.mxfp8))]
    requests.append(Request(quantizer, -2))
    found, expected = (module.BACKEND.quantize(x, groups, requests) for module in (cpu, reference))
    for pair in zip(found, expected, strict=True):
        assert_same_bytes(*pair)


@pytest.mark.parametrize(
    ("format", "axis"),
    [
        (mx.per_block(mx.nf4, 64), -1),
        (mx.per_block(mx.Codebook([-1.5, -0.25, 0.5, 1]), 24), -1),
        (mx.per_axis(mx.Integer(1)), -2),
        (mx.Format(mx.int3, 16, torch.float16), -2),
        (mx.Format(mx.int2, 32, torch.bfloat16, outer=64), -1),
        (mx.Format(mx.e2m1, 20, outer="axis"), -2),
        (mx.Format(mx.e2m1, 16, mx.ue5m3, outer=None), -1),
        (mx.Format(mx.int4, 8, mx.e2m3, outer=32), -2),
    ],
    ids=str,
)
def test_tables_and_other_scales(format, axis):
    check(hard(torch.float32), format, axis, mx.Groups.from_counts(COUNTS))


@pytest.mark.parametrize("format", [mx.nvfp4, mx.mxfp4, mx.per_block(mx.int4, 32)], ids=str)
def test_a_given_global_scale(format):
    outer = torch.tensor([0.003, 1, 2.0**-120, 1, 2.0**-20, 7, 1])
    check(hard(torch.bfloat16), format, global_scale=outer)
