"""The general kernels on narrow integers, tables, any scale type and any global scale."""

import math

import pytest
import torch

import mxarray as mx
from mxarray.core.tensor import parts_of
from mxarray.primitives.backends.cpu import gemm, memory
from mxarray.primitives.backends.cpu.kernels import bfloat16_dot, codes, few_rows, lanes16
from tests.cpu import agreement
from tests.cpu.test_kernels import fenced
from tests.helpers import assert_same_bytes


class Logarithmic(mx.Element):
    """It has no zero, an unused code and an infinity."""

    bits = 3

    def value(self, code):
        return (0.25, -0.25, 1.0, -1.0, 4.0, -4.0, math.nan, math.inf)[code]


class Reversed(mx.Codebook):
    def decode(self, codes):
        return super().decode(15 - codes)


class Doubled(mx.Minifloat):
    def value(self, code):
        return 2 * super().value(code)


def shuffled(count, largest):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count))
    return mx.Codebook((values - values.median()) / (values.max() - values.median()) * largest)


def awkward(shape, dtype, finite=False):
    """Ties, and runs along both axes that are zero, subnormal, huge, or hold NaN or infinity."""
    generator, info = torch.Generator().manual_seed(0), torch.finfo(dtype)
    x = torch.randn(shape, generator=generator)
    x[..., ::3, :] = (x[..., ::3, :] * 4).round() / 4
    x *= 2.0 ** torch.randint(-8, 8, (*shape[:-1], 1), generator=generator)
    for start, factor in ((0, 0.0), (32, info.tiny / 64)):
        x[..., start : start + 32, :32] *= factor
    x[..., 1, 40:44] = torch.tensor([info.max, -info.max, info.tiny * info.eps, -info.tiny * info.eps])
    if not finite:
        first = x.view(-1, *shape[-2:])[0]
        first[2, 70], first[40, 50], first[66, 3] = math.nan, math.inf, -math.inf
    return x.to(dtype)


def bits(x):
    if not x.is_floating_point():
        return x
    return x.float().masked_fill(x.isnan(), math.nan).view(torch.int32)


def agree(quantizer, x, axis, groups=None, **given):
    if getattr(quantizer, "needs_key", False):
        given["key"] = mx.random.key(3)

    def run(backend):
        with mx.backend(backend):
            q = mx.quantize(x, quantizer, axis=axis, groups=groups, **given)
            return {**parts_of(q), "values": mx.dequantize(q)}

    found, expected = run("cpu"), run("reference")
    assert found.keys() == expected.keys()
    for name, part in expected.items():
        assert found[name].dtype == part.dtype and torch.equal(bits(found[name]), bits(part)), name


GROUPS = mx.Groups.from_counts([37, 0, 3, 50])
UE2M1 = mx.Minifloat(2, 1, signed=False)
QUANTIZERS = [
    mx.Quantizer(mx.Format(mx.Integer(1), 32), rounding="stochastic"),
    mx.Quantizer(mx.per_block(mx.int2, 32)),
    mx.Quantizer(mx.Format(mx.int3, 32), "round_up", "floor"),
    mx.Quantizer(mx.Format(mx.Integer(5), 24, torch.float16), symmetric=False),
    mx.Quantizer(mx.Format(mx.int6, 16, mx.e4m3, outer=48), rounding="away"),
    mx.Quantizer(mx.Format(mx.Integer(7, symmetric=True), 8, torch.bfloat16), rounding="stochastic"),
    mx.Quantizer(mx.per_block(mx.nf4, 64)),
    mx.Quantizer(mx.Format(shuffled(11, 0.1), 16), "even", "floor"),
    mx.Quantizer(mx.Format(shuffled(200, 3.0), 8, torch.float16), rounding="stochastic"),
    mx.Quantizer(mx.Format(Logarithmic(), 16, mx.e3m2, outer="axis"), "four_over_six"),
    mx.Quantizer(mx.Format(UE2M1, 32)),
    mx.Quantizer(mx.Format(mx.e2m1, 16, mx.ue5m3, outer=None)),
    mx.Quantizer(mx.nvfp4.replace(outer="axis")),
    mx.Quantizer(mx.nvfp4_2d.replace(outer=32)),
    mx.Quantizer(mx.mxfp4.replace(outer=64), rounding="floor"),
    mx.Quantizer(mx.Format(mx.int4, 32, torch.float16, outer="tensor")),
]


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=lambda q: str(q.format)[:60])
def test_bytes_equal_the_reference(quantizer, axis):
    dtype = (torch.bfloat16, torch.float32, torch.float16)[(QUANTIZERS.index(quantizer) + axis) % 3]
    agree(quantizer, awkward((2, 70, 77), dtype), axis)
    agree(quantizer, awkward((99, 1101), dtype, finite=True), axis, GROUPS)


@pytest.mark.parametrize(
    "format",
    [
        mx.per_block(mx.nf4, 64),
        mx.Format(mx.int3, (8, 8), torch.bfloat16),
        mx.Format(mx.int2, (8, 8), mx.e5m2, outer=None),
        mx.Format(mx.int6, 16, mx.ue5m3),
    ],
    ids=str,
)
def test_scales_that_a_kernel_chooses(format):
    x = awkward((2, 70, 77), torch.bfloat16)
    with mx.backend("reference"):
        expected = mx.quantize(x, format)
    assert_same_bytes(mx.quantize(x, format), expected)


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize(
    "format", [mx.Format(mx.int3, 8, torch.float16, 24), mx.per_block(mx.nf4, 64)], ids=str
)
def test_kernels_stay_inside_their_buffers(format, at_end, monkeypatch):
    monkeypatch.setattr(memory, "allocator", lambda shape, dtype: lambda: fenced(shape, dtype, at_end))
    for shape in [(1, 1), (3, 31), (33, 33), (5, 4099)]:
        x = fenced(shape, torch.bfloat16, at_end).normal_(generator=torch.Generator().manual_seed(0))
        agree(format, x, -1)
        agree(format, x, -2)


@pytest.mark.parametrize("global_scale", [0.37, 1e-41, 3e38])
@pytest.mark.parametrize("format", [mx.nvfp4, mx.mxfp8], ids=str)
def test_a_given_global_scale(format, global_scale):
    agree(format, awkward((99, 77), torch.float32), -1, GROUPS, global_scale=global_scale)


def test_a_given_global_scale_for_each_channel():
    format, given = mx.nvfp4.replace(outer="axis"), torch.linspace(0.01, 2, 77)
    agree(format, awkward((99, 77), torch.float32), -2, GROUPS, global_scale=given)


@pytest.mark.parametrize("rounding", ["nearest", "away", "floor"])
def test_a_table_rounds_as_defined_at_and_beside_each_bound(rounding):
    values = torch.tensor(mx.nf4.values)
    points = torch.cat([values, (values[1:] + values[:-1]) / 2, torch.tensor([3e38])])
    x = torch.stack([points, points.nextafter(points + 1), points.nextafter(points - 1), -points])
    for scale in (1.0, 1e-3, 1e30):
        agree(mx.Quantizer(mx.per_tensor(mx.nf4), rounding=rounding), x, -1, scale=scale)


@pytest.mark.parametrize(
    "format",
    [
        mx.per_block(mx.nf4, 64),
        mx.Format(mx.int2, 32, torch.bfloat16),
        mx.Format(mx.int3, 32),
        mx.Format(mx.e2m1, 16, mx.ue5m3, outer=None),
        mx.nvfp4.replace(outer="axis"),
    ],
    ids=str,
)
@pytest.mark.parametrize("transposed", [False, True])
def test_products_equal_the_reference(format, transposed):
    generator = torch.Generator().manual_seed(0)
    w = torch.randn(2, 384, 384, generator=generator)
    w = mx.quantize(w, format).mT if transposed else mx.quantize(w, format, axis=-2)
    for counts in ([1, 1], [40, 30]):
        x, groups = torch.randn(sum(counts) + 1, 384, generator=generator), mx.Groups.from_counts(counts)
        with mx.backend("reference"):
            expected = mx.grouped_matmul(x, w, groups)
        with mx.backend("cpu"):
            torch.testing.assert_close(mx.grouped_matmul(x, w, groups), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("element", [mx.Integer(1), mx.int3, mx.Integer(4, 2), mx.Integer(8, 6)], ids=str)
@pytest.mark.parametrize("int8_gemm", [False, True])
def test_integer_products_equal_the_reference(element, int8_gemm, monkeypatch):
    monkeypatch.setattr(gemm, "has_int8_gemm", lambda: int8_gemm and gemm.int8_gemm_is_exact())
    q = mx.quantize(torch.randn(40, 77, generator=torch.Generator().manual_seed(0)), mx.per_axis(element))
    with mx.backend("reference"):
        expected = q @ q.mT
    with mx.backend("cpu"):
        bound = 1e-4 if element.fraction_bits else 0  # fixed-point values are summed in float32
        torch.testing.assert_close(q @ q.mT, expected, rtol=0, atol=bound)


@pytest.mark.parametrize("element", [Reversed(mx.nf4.values), Doubled(2, 1)], ids=["decode", "subclass"])
def test_an_unknown_element_is_refused_by_every_kernel(element):
    format = mx.Format(element, 32)
    assert not (codes.takes(element) or few_rows.decodes(element))
    assert not (lanes16.element_of(format) or bfloat16_dot.takes(format))
    with pytest.raises(TypeError, match="cannot encode or decode"):
        codes.decode(None, None, element)


def test_the_bfloat16_dot_product_declines_what_it_does_not_know():
    formats = [mx.nvfp4.replace(outer="axis"), mx.Format(mx.nf4), mx.Format(mx.ue5m3)]
    assert not any(map(bfloat16_dot.takes, formats))
    assert all(map(bfloat16_dot.takes, [mx.nvfp4, mx.mxfp4, mx.mxfp8, mx.Format(mx.int4)]))


@pytest.mark.parametrize("rule", [None, "mse"])
@pytest.mark.parametrize(
    "format",
    [mx.per_block(mx.int8, (16, 1)), mx.Format(mx.e4m3, 1), mx.Format(mx.e2m1, (16, 1), mx.e4m3)],
    ids=repr,
)
def test_blocks_of_one_row_restart_at_groups(format, rule):
    x, groups = agreement.hard(40, 48, dtype=torch.float32, finite=True), mx.Groups.from_counts([9, 0, 28])
    agreement.assert_agrees(x, mx.Quantizer(format, rule), -2, groups=groups)
