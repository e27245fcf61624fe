"""Codes and scales against independent implementations and recorded answers."""

import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

import mxarray as mx
from tests.helpers import (
    ML_DTYPES,
    assert_equal,
    block,
    decoded,
    every_bfloat16,
    fake_quantize,
    magnitudes,
    unpacked,
    varied,
)

TORCHAO_ELEMENTS = {
    mx.mxfp8: torch.float8_e4m3fn,
    mx.mxfp8_e5m2: torch.float8_e5m2,
    mx.mxfp6_e2m3: "fp6_e2m3",
    mx.mxfp6_e3m2: "fp6_e3m2",
    mx.mxfp4: torch.float4_e2m1fn_x2,
}
TORCHAO_RULES = {
    "floor": ScaleCalculationMode.FLOOR,
    "round_up": ScaleCalculationMode.RCEIL,
    "even": ScaleCalculationMode.EVEN,
}
# Mean squared error on N(0, 1), times 1000, under the floor, round_up and even rules.
# Measured with torchao, and with microxcaling for MXINT8.
GAUSSIAN_MSE = {
    mx.mxfp8: (0.864, 0.703, 0.761),
    mx.mxfp8_e5m2: (2.91, 2.79, 2.79),
    mx.mxfp6_e2m3: (0.804, 0.800, 0.795),
    mx.mxfp6_e3m2: (2.91, 2.79, 2.79),
    mx.mxfp4: (13.2, 13.3, 12.5),
    mx.mxint8: (0.0685,),
}


def under_unit_scale(values, element):
    """The values that fit a scale of 1, in blocks whose first element pins the scale there."""
    anchor = 2.0 ** np.floor(np.log2(magnitudes(element)[-1]))
    values = values[values.abs() < 2 * anchor]
    rows = torch.nn.functional.pad(values, (0, -len(values) % 31)).view(-1, 31)
    return torch.nn.functional.pad(rows, (1, 0), value=anchor)


def bfloat16_blocks(element):
    """Every finite value among its neighbours, and again under a scale of 1."""
    values = every_bfloat16()
    return torch.cat([values.view(-1, 32), under_unit_scale(values, element)])


def float32_blocks(element):
    """Each value of the element and each tie, with the float32 numbers on either side of them."""
    sizes = torch.from_numpy(magnitudes(element)).float()
    points = torch.cat([sizes, (sizes[:-1] + sizes[1:]) / 2])
    points = torch.cat([points, points.nextafter(points * 2 + 1), points.nextafter(points * 0)])
    rows = under_unit_scale(torch.cat([points, -points]), element)
    return torch.cat([rows, rows * 2.0**-127, rows * 2.0**60])


@pytest.mark.parametrize(
    ("element", "dtype"), ML_DTYPES.items(), ids=[t.__name__ for t in ML_DTYPES.values()]
)
def test_every_bfloat16_against_ml_dtypes(backend, element, dtype):
    x = bfloat16_blocks(element)
    q = mx.quantize(x, mx.Format(element))
    exponent = (x.double().abs().amax(-1, keepdim=True).log2().floor() - element.emax).clamp(min=-127)
    scaled = (x.double() / 2**exponent).clamp(-element.max, element.max)
    assert_equal(q.scales, (exponent + 127).to(torch.uint8))
    assert_equal(unpacked(q), torch.from_numpy(scaled.numpy().astype(dtype).view(np.uint8)))


def test_every_bfloat16_as_int8(backend):
    x = bfloat16_blocks(mx.int8)
    q = mx.quantize(x, mx.mxint8)
    exponent = x.double().abs().amax(-1, keepdim=True).log2().floor().clamp(min=-127)
    assert_equal(q.scales, (exponent + 127).to(torch.uint8))
    assert_equal(q.data.view(torch.int8), (x.double() / 2**exponent * 64).round().clamp(-127, 127).char())


@pytest.mark.parametrize(
    ("element", "rounding"),
    [
        *[(e, rounding) for e in (mx.e4m3, mx.e2m1, mx.int8) for rounding in ("nearest", "away", "floor")],
        (mx.e5m2, "floor"),
        (mx.e3m2, "away"),
        (mx.Minifloat(4, 3, 8, "fnuz"), "floor"),
        (mx.Minifloat(1, 0), "nearest"),
        (mx.Minifloat(1, 1), "nearest"),
        (mx.Minifloat(2, 0), "away"),
        (mx.Minifloat(3, 0), "nearest"),
        (mx.Minifloat(4, 0, 6, "nan"), "nearest"),
        (mx.Minifloat(2, 2), "floor"),
        (mx.Minifloat(3, 3), "nearest"),
        (mx.Minifloat(1, 6), "nearest"),
        (mx.Minifloat(7, 0), "nearest"),
        (mx.Minifloat(2, 1, -20), "nearest"),
    ],
    ids=str,
)
def test_roundings_and_odd_elements_against_the_exact_oracle(backend, element, rounding):
    x, format = torch.cat([bfloat16_blocks(element).float(), float32_blocks(element)]), mx.Format(element)
    q = mx.quantize(x, format, rounding=rounding)
    assert_equal(decoded(q).float(), fake_quantize(x, format, rounding=rounding))
    assert int(unpacked(q).max()) < 2**element.bits


def test_every_float16_quantizes_like_its_float32(backend):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).view(-1, 32)
    assert_equal(decoded(mx.quantize(x, mx.mxfp8)).float(), fake_quantize(x, mx.mxfp8))


@pytest.mark.parametrize("format", TORCHAO_ELEMENTS, ids=str)
@pytest.mark.parametrize("rule", TORCHAO_RULES)
def test_codes_and_scales_against_torchao(backend, format, rule):
    x = varied(128, 256, dtype=torch.bfloat16) * 2.0 ** torch.randint(-20, 20, (128, 1)).bfloat16()
    scales, codes = to_mx(x, TORCHAO_ELEMENTS[format], 32, TORCHAO_RULES[rule])
    q = mx.quantize(x, format, scale_rule=rule)
    assert_equal(q.scales, scales.view(torch.uint8))
    assert_equal(unpacked(q) if format.element.bits == 6 else q.data, codes.view(torch.uint8))


@pytest.mark.parametrize("format", GAUSSIAN_MSE, ids=str)
def test_gaussian_error(format):
    x = torch.randn(512, 1024)
    for rule, expected in zip(TORCHAO_RULES, GAUSSIAN_MSE[format], strict=False):
        with mx.backend("reference"):
            error = mx.dequantize(mx.quantize(x, format, scale_rule=rule)) - x
        assert error.square().mean().item() * 1000 == pytest.approx(expected, rel=0.02), rule


def test_ascend_operator_examples(backend):
    """From the CANN examples. They hold the vendor's expected bytes, not a device's output."""
    x, codes = torch.tensor([[0, 8, 64, 512]], dtype=torch.bfloat16), [0, 72, 96, 120]
    rows, columns = mx.quantize_many(x, [(mx.mxfp8, -1), (mx.mxfp8, -2)])
    assert (rows.data.tolist(), rows.scales.tolist()) == ([codes], [[128]])
    assert (columns.data.tolist(), columns.scales.tolist()) == ([[0, 120, 120, 120]], [[0, 122, 125, 128]])
    q = mx.quantize(x.repeat(1, 2).mT, mx.mxfp8, -2, groups=mx.Groups.from_ends([4, 8]))
    assert (q.data.flatten().tolist(), q.scales.tolist()) == (codes * 2, [[128], [128]])


E4M3_INPUT = [500, 448, 1, -1.0625, 17, 19, 2**-10, -0.0]
E2M1_INPUT = [7, 5, 2.5, 0.25, -0.25, 0.75, -1.25, 3.5]


@pytest.mark.parametrize(
    ("quantizer", "values", "scale", "data"),
    [
        (mx.Quantizer(mx.mxfp8), E4M3_INPUT, 127, "7e7e38b8585a0080"),
        (mx.Quantizer(mx.mxfp8, "round_up"), E4M3_INPUT, 128, "787630b050520080"),
        (mx.Quantizer(mx.mxfp4), E2M1_INPUT, 127, "6704286a"),
        (mx.Quantizer(mx.mxfp4, rounding="away"), E2M1_INPUT, 127, "7715296b"),
        (mx.Quantizer(mx.mxfp4, rounding="floor"), E2M1_INPUT, 127, "6704195b"),
    ],
)
def test_answers_computed_from_the_ascend_golden_model(backend, quantizer, values, scale, data):
    q = quantizer(block(values))
    assert q.scales.tolist() == [scale]
    assert bytes(q.data.tolist()).hex() == data.ljust(2 * len(q.data), "0")
