"""Checks of quantizing, decoding and layouts. All compare bytes."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

import mxarray as mx
from mxarray.core.errors import FLOAT_DTYPES
from mxarray.testing import modes
from mxarray.testing.conformance.check import (
    Check,
    Choice,
    Departure,
    Mismatch,
    check,
    expect_close,
    expect_same_bytes,
    varied,
)

_COUNTS = [100, 0, 37, 64]
# Formats that belong to no mode, since their products take the path of another's.
_FURTHER_FORMATS = (
    mx.Format(mx.e2m1, 16, mx.ue5m3, outer=None),
    mx.Format(mx.e2m1, 16, mx.e4m3, outer="axis"),
    mx.Format(mx.e4m3, outer=128),
    mx.Format(mx.Integer(1), 32, torch.float16),
)


def _quantizers() -> list[mx.Quantizer]:
    return list(dict.fromkeys(q for mode in modes.MODES for q in (mode.a, mode.b) if q is not None))


def _formats() -> list[mx.Format]:
    return [*dict.fromkeys(quantizer.format for quantizer in _quantizers()), *_FURTHER_FORMATS]


def _awkward(dtype: torch.dtype) -> torch.Tensor:
    """Short last blocks, zero blocks, NaN and infinity, and NaN in the rows past the last group."""
    x = varied(210, 298, dtype=dtype)
    x[:32, :32], x[40, 40], x[120, 200], x[-1] = 0, torch.nan, -torch.inf, torch.nan
    return x


def _same_but_for_the_last_place(
    x: torch.Tensor, found: mx.QuantizedTensor, wanted: mx.QuantizedTensor
) -> None:
    """The Ascend's dynamic quantizers multiply by a reciprocal, so a tie may fall the other way."""
    found = found.to("cpu")
    expect_close("scales", found.scales, wanted.scales, wanted.scales * 2.0**-22)
    with mx.backend("reference"):
        ours, theirs = (
            (mx.dequantize(q, torch.float32) - x.nan_to_num(0, 0, 0)).abs() for q in (found, wanted)
        )
    expect_close("the rounding error", ours, theirs, x.nan_to_num(0, 0, 0).abs().double() * 2.0**-20)


def _quantize(
    quantizer: mx.Quantizer, dtype: torch.dtype, device: torch.device, choice: Choice, rotation: Any = None
) -> None:
    x, key, departs = _awkward(dtype), mx.random.key(1), False
    if quantizer.format.block == "tensor" or quantizer.format.outer:  # a NaN would hide all else
        x = x[:, :296].nan_to_num(1, 1, 1)
    elif quantizer.format.along is None:
        x = x[:209, :296]
    for axes, groups in itertools.product(([-1], [-2], [-1, -2]), (None, mx.Groups.from_counts(_COUNTS))):
        requests = [(quantizer, axis, key, rotation, key) for axis in axes]
        with choice:
            found = mx.quantize_many(x.to(device), requests, groups=groups)
        with mx.backend("reference"):
            wanted = mx.quantize_many(x, requests, groups=groups)
        for pair in zip(found, wanted, strict=True):
            try:
                expect_same_bytes(*pair)
            except Mismatch:
                if device.type != "npu" or not quantizer.format.scaling._is_plain_factor:
                    raise
                _same_but_for_the_last_place(x, *pair)
                departs = True
    if departs:
        raise Departure("float32 scales")


def _given(device: torch.device, choice: Choice) -> None:
    x, groups = varied(210, 96), mx.Groups.from_counts(_COUNTS)
    cases: list[dict[str, Any]] = [
        {"scale": 0.3, "zero_point": -5},
        {"scale": torch.rand(210)},
        {"smooth": varied(4, 96), "groups": groups},
    ]
    for options in cases:
        there: dict[str, Any] = {
            name: value.to(device) if isinstance(value, torch.Tensor) else value
            for name, value in options.items()
        }
        with choice:
            found = mx.quantize(x.to(device), mx.per_axis(mx.int8), **there)
        with mx.backend("reference"):
            expect_same_bytes(found, mx.quantize(x, mx.per_axis(mx.int8), **options))


def _given_global_scale(format: mx.Format, device: torch.device, choice: Choice) -> None:
    x = varied(40, 96)
    for scale in (None, 0.75):
        with choice:
            found = mx.quantize(x.to(device), format, scale=scale, global_scale=0.3)
        with mx.backend("reference"):
            expect_same_bytes(found, mx.quantize(x, format, scale=scale, global_scale=0.3))


def _dual_level(rounding: str, dtype: torch.dtype, device: torch.device, choice: Choice) -> None:
    """Along rows alone, which is what an Ascend has a kernel for, and over several global scales."""
    x, groups = _awkward(dtype).reshape(42, -1), mx.Groups.from_counts([20, 0, 17])
    with choice:
        found = mx.quantize(x.to(device), mx.mxfp4_dual, rounding=rounding, groups=groups)
    with mx.backend("reference"):
        expect_same_bytes(found, mx.quantize(x, mx.mxfp4_dual, rounding=rounding, groups=groups))


def _tiny_global_scale(device: torch.device, choice: Choice) -> None:
    x = torch.full((1, 32), 2.0**-124, dtype=torch.bfloat16)
    with choice:
        q = mx.quantize(x.to(device), mx.mxfp4_dual)
    with mx.backend("reference"):
        values = mx.dequantize(q.to("cpu"))
    if device.type == "npu" and values.isnan().all():
        raise Departure("tiny global scales")
    expect_close("a tiny run", values, x)


def _tiny_blocks(rule: str, device: torch.device, choice: Choice) -> None:
    x = torch.tensor([[2.0**-120, 2.0**-121] * 16], dtype=torch.bfloat16)
    with choice:
        q = mx.quantize(x.to(device), mx.mxfp8, scale_rule=rule)
    with mx.backend("reference"):
        values = mx.dequantize(q.to("cpu"))
    if device.type == "npu" and rule == "floor" and not values.any():
        raise Departure("tiny blocks")
    expect_close("a tiny block", values, x)


def quantize_checks() -> Iterator[Check]:
    for quantizer, dtype in itertools.product(_quantizers(), FLOAT_DTYPES):
        name = f"quantize {quantizer.format} from {dtype}{'' if quantizer.symmetric else ', asymmetric'}"
        yield check(name, _quantize, quantizer, dtype)
    for format in (mx.per_tensor(mx.hif8), mx.per_block(mx.hif8, 128)):
        yield check(
            f"quantize {format} to 15", _quantize, mx.Quantizer(format, target_max=15), torch.bfloat16
        )
    for rule, size in (("amax", 16), ("four_over_six", 128)):
        rotated = functools.partial(_quantize, rotation=mx.Hadamard(size, "keyed"))
        yield check(
            f"quantize nvfp4, {rule}, rotated",
            rotated,
            mx.Quantizer(mx.nvfp4, rule, "stochastic"),
            torch.bfloat16,
        )
    yield check("quantize with given scales and smoothing", _given)
    for format in (mx.mxfp8, mx.mxfp4):
        for rule, dtype in itertools.product(("round_up", "even"), FLOAT_DTYPES):
            yield check(
                f"quantize {format} from {dtype}, {rule}", _quantize, mx.Quantizer(format, rule), dtype
            )
        for rounding in ("away", "floor", "stochastic"):
            quantizer = mx.Quantizer(format, rounding=rounding)
            yield check(f"quantize {format}, rounding {rounding}", _quantize, quantizer, torch.bfloat16)
    for rule in ("floor", "round_up"):
        yield check(f"quantize tiny blocks, {rule}", _tiny_blocks, rule)
    for format in _FURTHER_FORMATS:
        yield check(f"quantize {format}", _quantize, mx.Quantizer(format), torch.bfloat16)
    for format in (mx.mxfp4, mx.nvfp4):
        yield check(f"quantize {format}, mse", _quantize, mx.Quantizer(format, "mse"), torch.bfloat16)
        yield check(f"quantize {format} with a given global scale", _given_global_scale, format)
    for rounding, dtype in itertools.product(("nearest", "away", "floor"), (torch.bfloat16, torch.float16)):
        yield check(f"quantize rows to mxfp4_dual from {dtype}, {rounding}", _dual_level, rounding, dtype)
    yield check("quantize a tiny run to mxfp4_dual", _tiny_global_scale)


def _sample(format: mx.Format, axis: int) -> mx.QuantizedTensor:
    with mx.backend("reference"):
        return mx.quantize(_awkward(torch.float32), format, axis, groups=mx.Groups.from_counts(_COUNTS))


def _dequantize(format: mx.Format, device: torch.device, choice: Choice) -> None:
    for axis, dtype in itertools.product((-1, -2), (torch.float32, torch.bfloat16)):
        q = _sample(format, axis)
        with choice:
            found = mx.dequantize(q.to(device), dtype)
        with mx.backend("reference"):
            expect_close("the decoded tensor", found, mx.dequantize(q, dtype))


def dequantize_checks() -> Iterator[Check]:
    return (check(f"dequantize {format}", _dequantize, format) for format in _formats())


def _codes(format: mx.Format, c0: int, device: torch.device, _: Choice) -> None:
    layout = mx.NZ.replace(c0=c0)
    for shape in ((3, 128, 192), (33, 70)):
        with mx.backend("reference"):
            q = mx.quantize(varied(*shape), format)
        tiled = mx.to_layout(q.to(device), layout)
        if tiled.layout != layout:
            raise Mismatch(f"the layout is {tiled.layout}")
        expect_same_bytes(tiled, mx.to_layout(q, layout))
        expect_same_bytes(mx.to_layout(mx.to_layout(q, layout).to(device), mx.ND), q)


def _scales(name: str, device: torch.device, _: Choice) -> None:
    for q in (_sample(mx.mxfp8, axis) for axis in (-1, -2)):
        converted = mx.to_scale_layout(q.to(device), name)
        expect_same_bytes(converted, mx.to_scale_layout(q, name))
        expect_same_bytes(mx.to_scale_layout(converted, "plain"), q)


def _reblock(device: torch.device, _: Choice) -> None:
    with mx.backend("reference"):
        q, groups = (
            mx.quantize(varied(300, 6), mx.Format(mx.e4m3, 128), -2),
            mx.Groups.from_counts([96, 0, 170]),
        )
    expect_same_bytes(mx.reblock(q.to(device), 32, groups), mx.reblock(q, 32, groups))


def layout_checks() -> Iterator[Check]:
    for format, c0 in (
        (mx.mxfp8, 32),
        (mx.mxfp4, 32),
        (mx.mxfp4, 64),
        (mx.per_axis(mx.int8), 32),
        (mx.per_axis(mx.hif8), 32),
    ):
        yield check(f"layout NZ of {format}, c0 {c0}", _codes, format, c0)
    for name in ("paired", "swizzled"):
        yield check(f"layout of scales, {name}", _scales, name)
    yield check("layout reblock", _reblock)
