"""The pairings of operands that `verify` checks and `doctor` lists, and which of them a backend has."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import mxarray as mx
from mxarray.core.encoding import Encoding
from mxarray.core.tensor import Operand
from mxarray.primitives.backends.base import Backend

FORMS = ("dense", "grouped", "weight gradient")


class Mode(NamedTuple):
    name: str
    a: mx.Quantizer | None
    b: mx.Quantizer | None


class Product(NamedTuple):
    """The arguments of `matmul`, or with `groups` of `grouped_matmul`."""

    a: Operand
    b: Operand
    groups: mx.Groups | None


def _mx(element: Any, block: int = 32) -> mx.Quantizer:
    return mx.Quantizer(mx.Format(element, block))


MODES = [
    Mode("MXFP8", _mx(mx.e4m3), _mx(mx.e4m3)),
    Mode("MXFP8, E5M2 x E4M3", _mx(mx.e5m2), _mx(mx.e4m3)),
    Mode("MXFP6", _mx(mx.e2m3), _mx(mx.e3m2)),
    Mode("MXFP4", _mx(mx.e2m1), _mx(mx.e2m1)),
    Mode("MXINT8", _mx(mx.int8), _mx(mx.int8)),
    Mode("MX W4A8", _mx(mx.e4m3), _mx(mx.e2m1)),
    Mode("MX W4A8, block 128", _mx(mx.e4m3, 128), _mx(mx.e2m1, 128)),
    Mode("MXFP4 weight only", None, _mx(mx.e2m1)),
    Mode("unquantized", None, None),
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
    sides = ((mode.a, -1), (mode.b, -2))
    encodings = [Encoding(q.format, axis, q.scale_rule, q.rounding) for q, axis in sides if q is not None]
    reasons = {"quantize": backend.refusal("quantize", _blank(256, 1024), None, encodings=encodings)}
    for form in FORMS:
        product = operands(mode, form, _blank, (256, 1024, 256), flipped=True)
        reasons[form] = backend.refusal(
            "matmul" if form == "dense" else "grouped_matmul", *product, dtype=torch.bfloat16
        )
    return reasons
