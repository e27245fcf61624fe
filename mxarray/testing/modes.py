"""The pairings of operands that `verify` checks and `doctor` lists, and which of them a backend has."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import mxarray as mx
from mxarray.core.tensor import Operand
from mxarray.formats import Request
from mxarray.primitives.backends.base import Backend

FORMS = ("dense", "grouped", "weight gradient")


class Mode(NamedTuple):
    name: str
    a: mx.Quantizer | None
    b: mx.Quantizer | None
    depth: int
    """A K that meets every alignment of the mode's kernels."""


class Product(NamedTuple):
    """The arguments of `matmul`, or with `groups` of `grouped_matmul`."""

    a: Operand
    b: Operand
    groups: mx.Groups | None


def _mode(name: str, *formats: mx.Format | mx.Quantizer | None, depth: int = 256) -> Mode:
    a, b = (mx.Quantizer(format) if isinstance(format, mx.Format) else format for format in formats)
    return Mode(name, a, b, depth)


def _float8_modes(name: str, element: Any) -> list[Mode]:
    tensor, axis, tiles = mx.per_tensor(element), mx.per_axis(element), mx.per_block(element, (128, 128))
    return [
        _mode(f"{name} per tensor x per channel", tensor, axis),
        _mode(f"{name} per tensor x per tensor", tensor, tensor),
        _mode(f"{name} per token x per channel", axis, axis),
        _mode(f"{name} 1x128 x 128x128", mx.per_block(element, 128), tiles),
        _mode(f"{name} 128x128 x 128x128", tiles, tiles),
    ]


_int4_groups = mx.per_block(mx.int4, 256)

MODES = [
    _mode("MXFP8", mx.mxfp8, mx.mxfp8),
    _mode("MXFP8, E5M2 x E4M3", mx.mxfp8_e5m2, mx.mxfp8),
    _mode("MXFP6", mx.mxfp6_e2m3, mx.mxfp6_e3m2),
    _mode("MXFP4", mx.mxfp4, mx.mxfp4),
    _mode("MXFP4, E1M2", mx.Format(mx.e1m2), mx.Format(mx.e1m2)),
    _mode("MXFP4, dual-level", mx.mxfp4_dual, mx.mxfp4_dual, depth=640),
    _mode("MXINT8", mx.mxint8, mx.mxint8),
    _mode("NVFP4", mx.nvfp4, mx.nvfp4_2d),
    _mode("HiF4", mx.hif4, mx.hif4),
    _mode("MX W4A8", mx.mxfp8, mx.mxfp4),
    _mode("MX W4A8, block 128", mx.Format(mx.e4m3, 128), mx.Format(mx.e2m1, 128)),
    _mode("A8W8 per tensor x per channel", mx.per_tensor(mx.int8), mx.per_axis(mx.int8)),
    _mode("A8W8 per token x per channel", mx.per_axis(mx.int8), mx.per_axis(mx.int8)),
    _mode("A8W8 with zero points", *[mx.Quantizer(mx.per_axis(mx.int8), symmetric=False)] * 2),
    _mode("A4W4 per tensor x per channel", mx.per_tensor(mx.int4), mx.per_axis(mx.int4)),
    _mode("A4W4 per token x per channel", mx.per_axis(mx.int4), mx.per_axis(mx.int4)),
    _mode(
        "A4W4 per token x 256 with zero points",
        mx.per_axis(mx.int4),
        mx.Quantizer(_int4_groups, symmetric=False),
        depth=1024,
    ),
    _mode("A8W4 per token x 256", mx.per_axis(mx.int8), _int4_groups, depth=512),
    _mode("A8W3 per token x per channel", mx.per_axis(mx.int8), mx.per_axis(mx.int3)),
    *_float8_modes("FP8", mx.e4m3),
    _mode("FP8, E5M2 x E4M3", mx.per_axis(mx.e5m2), mx.per_tensor(mx.e4m3)),
    *_float8_modes("HiFloat8", mx.hif8),
    _mode("weight only, MXFP4", None, mx.mxfp4),
    _mode("weight only, INT8 per channel", None, mx.per_axis(mx.int8)),
    _mode("weight only, INT4 in 128s", None, mx.per_block(mx.int4, 128)),
    _mode("weight only, INT4 with zero points", None, mx.Quantizer(mx.per_axis(mx.int4), symmetric=False)),
    _mode("weight only, NF4 in 64s", None, mx.Format(mx.nf4, 64, torch.bfloat16)),
    _mode("unquantized", None, None),
]


def operands(
    mode: Mode,
    form: str,
    make: Callable[..., torch.Tensor],
    sizes: tuple[int, int, int],
    flipped: bool = False,
) -> Product:
    """Operands of `T, K, N = sizes` from `make(*shape)`. With `flipped`, weights are stored `[N, K]`."""
    t, k, n = sizes
    groups = None if form == "dense" else mx.Groups.from_counts([t // 3, 0, t - t // 3 - t // 8])

    def quantized(quantizer: mx.Quantizer | None, x: torch.Tensor, axis: int, split: mx.Groups | None) -> Any:
        return mx.quantize_many(x, [(quantizer, axis)], groups=split)[0]

    with mx.backend("reference"):
        if form == "weight gradient":
            return Product(
                quantized(mode.a, make(t, k), -2, groups).mT,
                quantized(mode.b, make(t, n), -2, groups),
                groups,
            )
        stack = () if groups is None else (len(groups),)
        b = (
            quantized(mode.b, make(*stack, n, k), -1, None).mT
            if flipped
            else quantized(mode.b, make(*stack, k, n), -2, None)
        )
        return Product(quantized(mode.a, make(t, k), -1, groups), b, groups)


def _blank(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def refusals(backend: Backend, mode: Mode) -> dict[str, str | None]:
    """For quantizing and for each form of product, why `backend` has no kernel, or None."""
    encodings = [Request(q).encoding for q in (mode.a, mode.b) if q is not None]  # weights are stored [N, K]
    reasons = {"quantize": backend.emulation("quantize", _blank(256, 1024), None, encodings=encodings)}
    for form in FORMS:
        product = operands(mode, form, _blank, (256, 1024, 256), flipped=True)
        reasons[form] = backend.emulation(
            "matmul" if form == "dense" else "grouped_matmul", *product, dtype=torch.bfloat16
        )
    return reasons
