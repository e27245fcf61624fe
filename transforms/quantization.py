"""Quantizing and decoding. Their gradients are straight-through, in full precision."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch

from mxarray.core.encoding import ROUNDINGS, SCALE_RULES, Encoding
from mxarray.core.errors import check_choice, check_dtype, check_float_tensor, describe, negative_axis
from mxarray.core.formats import Format
from mxarray.core.groups import Groups
from mxarray.core.keys import check_key
from mxarray.core.record import Record, record
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.core.validation import check_quantized, groups_for
from mxarray.primitives import dequantize as dequantize_primitive
from mxarray.primitives import quantize as quantize_primitive
from mxarray.primitives.axes import zero_past_groups
from mxarray.transforms.autograd import is_wanted
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.tracing import traceable


@record
@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class Quantizer(Record):
    """How to quantize: a format, a rule for its scales and a rounding for its elements.

    `scale_rule` is `"floor"` (the OCP rule, the default), `"round_up"` (never clips) or `"even"`.
    `rounding` is `"nearest"` (ties to even), `"away"` (ties away from zero) or `"floor"`.
    """

    format: Format
    scale_rule: str
    rounding: str

    def __init__(self, format: Format, scale_rule: str | None = None, rounding: str = "nearest") -> None:
        if not isinstance(format, Format):
            raise TypeError(
                f"Quantizer: format must be one such as mx.mxfp8, got {describe(format)}. "
                "Make a format of an element with mx.Format(element, 32)."
            )
        scale_rule = "floor" if scale_rule is None else scale_rule
        check_choice("Quantizer", "scale_rule", scale_rule, SCALE_RULES)
        check_choice("Quantizer", "rounding", rounding, ROUNDINGS)
        self._fill(format, scale_rule, rounding)

    def __call__(
        self,
        x: torch.Tensor,
        axis: int = -1,
        groups: Groups | None = None,
        key: torch.Tensor | None = None,
    ) -> QuantizedTensor:
        result: QuantizedTensor = quantize_many(x, [(self, axis, key)], groups=groups)[0]
        return result


QuantizerLike: TypeAlias = Format | Quantizer | Callable[..., Operand] | None
"""A format, a quantizer, any function that is called like one, or None for unquantized."""


def as_quantizer(operation: str, value: QuantizerLike) -> Callable[..., Operand] | None:
    if isinstance(value, Format):
        return Quantizer(value)
    if value is not None and not callable(value):
        raise TypeError(
            f"{operation}: needs a Format, a Quantizer, a function (x, axis=, groups=, key=) or None, "
            f"got {describe(value)}."
        )
    return value


class _Request(NamedTuple):
    quantizer: Callable[..., Operand] | None
    axis: int
    key: torch.Tensor | None


def _request(request: Any, ndim: int) -> _Request:
    if not isinstance(request, (tuple, list)) or len(request) not in (2, 3):
        raise TypeError(
            "quantize_many: each request must be (quantizer, axis) or (quantizer, axis, key), such as "
            f"(mx.mxfp8, -1), got {describe(request)}."
        )
    quantizer, axis = request[:2]
    key = request[2] if len(request) == 3 else None
    if key is not None:
        check_key("quantize", key)
    return _Request(as_quantizer("quantize_many", quantizer), negative_axis("quantize", axis, ndim), key)


def quantize(
    x: torch.Tensor,
    format: Format,
    axis: int = -1,
    *,
    groups: Groups | None = None,
    scale_rule: str | None = None,
    rounding: str = "nearest",
    key: torch.Tensor | None = None,
) -> QuantizedTensor:
    """Quantize `x` in blocks along `axis`. See `Quantizer` for `scale_rule` and `rounding`.

    `groups` splits the rows, axis -2. Blocks restart at each group, and rows past the last become zero.
    A deterministic rounding draws nothing from `key`.
    """
    return Quantizer(format, scale_rule, rounding)(x, axis, groups, key)


@traceable
def quantize_many(
    x: torch.Tensor, requests: Iterable[tuple[Any, ...]], *, groups: Groups | None = None
) -> tuple[Any, ...]:
    """Several quantizations of `x`, which a backend may fuse into one pass.

    Each request is `(quantizer, axis)` or `(quantizer, axis, key)`. The quantizer is a `Format`, a
    `Quantizer`, a function that is called like one, or None for `x` itself.
    """
    check_float_tensor("quantize", "x", x)
    parsed = [_request(request, x.ndim) for request in requests]
    if groups is not None:
        if x.ndim < 2:
            raise ValueError(f"quantize: groups split the rows of a matrix, got shape {tuple(x.shape)}.")
        groups = groups_for("quantize", groups, x.shape[-2], x.device)
    encodings = [
        Encoding(quantizer.format, axis, quantizer.scale_rule, quantizer.rounding)
        for quantizer, axis, _ in parsed
        if isinstance(quantizer, Quantizer)
    ]
    run = _quantize if is_wanted(x) else quantize_primitive.quantize
    fused = iter(run(x, groups, encodings) if encodings else ())
    return tuple(
        next(fused) if isinstance(request.quantizer, Quantizer) else _call_function(x, request, groups)
        for request in parsed
    )


def _call_function(x: torch.Tensor, request: _Request, groups: Groups | None) -> Operand:
    if request.quantizer is None:
        return x
    result = request.quantizer(x, axis=request.axis, groups=groups, key=request.key)
    if not isinstance(result, (torch.Tensor, QuantizedTensor)) or result.shape != x.shape:
        raise TypeError(
            f"quantize: a quantizer function must return a tensor or a QuantizedTensor of its input's shape, "
            f"{tuple(x.shape)}, got {result if isinstance(result, QuantizedTensor) else describe(result)}."
        )
    return result


def _quantize_fwd(x: torch.Tensor, groups: Groups | None, encodings: list[Encoding]) -> tuple[Any, Any]:
    return quantize_primitive.quantize(x, groups, encodings), None


def _quantize_bwd(groups: Groups | None, _: Any, __: None, cotangents: list[torch.Tensor]) -> tuple[Any]:
    return (zero_past_groups(sum(cotangents[1:], cotangents[0]), groups),)


_quantize = custom_vjp(quantize_primitive.quantize, nondiff_argnums=(1, 2))
_quantize.defvjp(_quantize_fwd, _quantize_bwd)


@traceable
def dequantize(q: QuantizedTensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The values of `q` in `dtype`, by default that of its source. Overflow saturates."""
    check_quantized("dequantize", q)
    dtype = q.dtype if dtype is None else dtype
    check_dtype("dequantize", "dtype", dtype)
    return _dequantize(q, dtype) if is_wanted(q) else dequantize_primitive.dequantize(q, dtype)


def _dequantize_fwd(q: QuantizedTensor, dtype: torch.dtype) -> tuple[torch.Tensor, None]:
    return dequantize_primitive.dequantize(q, dtype), None


def _dequantize_bwd(_: torch.dtype, __: None, cotangent: torch.Tensor) -> tuple[torch.Tensor]:
    return (cotangent,)


_dequantize = custom_vjp(dequantize_primitive.dequantize, nondiff_argnums=(1,))
_dequantize.defvjp(_dequantize_fwd, _dequantize_bwd)
