"""Quantizing and decoding. Their gradients are straight-through, in full precision."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch

from mxarray.core.blocking import Geometry
from mxarray.core.elements import Integer
from mxarray.core.encoding import ROUNDINGS, Encoding, Given, Job
from mxarray.core.errors import (
    as_number,
    check_choice,
    check_dtype,
    check_float_tensor,
    describe,
    negative_axis,
)
from mxarray.core.formats import Format
from mxarray.core.groups import Groups
from mxarray.core.keys import check_key
from mxarray.core.record import Record, record
from mxarray.core.tensor import Operand, QuantizedTensor, evolve
from mxarray.core.validation import check_axis, check_quantized, groups_for
from mxarray.primitives import dequantize as dequantize_primitive
from mxarray.primitives import quantize as quantize_primitive
from mxarray.primitives.axes import smoothed, zero_past_groups
from mxarray.transforms import given
from mxarray.transforms.autograd import is_wanted
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.tracing import traceable


@record
@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class Quantizer(Record):
    """How to quantize: a format, a rule for its scales and a rounding for its elements.

    - `scale_rule` for E8M0 scales is `"floor"` (the OCP rule, the default), `"round_up"` (never clips) or
      `"even"`. For float32 scales it is `"amax"`: the block's largest magnitude over `target_max`.
    - `rounding` is `"nearest"` (the element's own tie rule), `"away"` (ties away from zero) or `"floor"`.
    - `target_max` is what that magnitude is scaled to, by default the element's largest value.
    - `symmetric=False` spreads each block's range, zero included, over all integer codes, with a zero point.
    """

    format: Format
    scale_rule: str
    rounding: str
    target_max: float | None
    symmetric: bool

    def __init__(
        self,
        format: Format,
        scale_rule: str | None = None,
        rounding: str = "nearest",
        *,
        target_max: float | None = None,
        symmetric: bool = True,
    ) -> None:
        if not isinstance(format, Format):
            raise TypeError(
                f"Quantizer: format must be one such as mx.mxfp8, got {describe(format)}. "
                "Make a format of an element with mx.Format(element, 32) or mx.per_tensor(element)."
            )
        scale_rule = format.scale_rules[0] if scale_rule is None else scale_rule
        check_choice("Quantizer", "scale_rule", scale_rule, format.scale_rules)
        check_choice("Quantizer", "rounding", rounding, ROUNDINGS)
        if not isinstance(symmetric, bool):
            raise TypeError(f"Quantizer: symmetric must be True or False, got {describe(symmetric)}.")
        if not symmetric and (format.scale is not torch.float32 or not isinstance(format.element, Integer)):
            raise ValueError(f"Quantizer: a zero point needs integers under float32 scales, got {format}.")
        if target_max is not None:
            target_max = as_number("Quantizer", "target_max", target_max, 1, 2 * format.grid.max)
            if not symmetric or scale_rule in ("floor", "even"):
                raise ValueError(
                    "Quantizer: target_max needs symmetric=True and a rule that aims at it, such as "
                    f"'round_up', got symmetric={symmetric} and scale_rule={scale_rule!r}."
                )
        self._fill(format, scale_rule, rounding, target_max, symmetric)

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


def encoding_of(quantizer: Quantizer, axis: int) -> Encoding:
    check_axis("quantize", quantizer.format, axis)
    return Encoding(
        quantizer.format,
        axis,
        quantizer.scale_rule,
        quantizer.rounding,
        quantizer.target_max,
        quantizer.symmetric,
    )


def _groups_for(x: torch.Tensor, groups: Groups | None) -> Groups | None:
    if groups is None:
        return None
    if x.ndim < 2:
        raise ValueError(f"quantize: groups split the rows of a matrix, got shape {tuple(x.shape)}.")
    return groups_for("quantize", groups, x.shape[-2], x.device)


def _run(x: torch.Tensor, groups: Groups | None, jobs: list[Job]) -> list[QuantizedTensor]:
    return (_quantize if is_wanted(x) else quantize_primitive.quantize)(x, groups, jobs) if jobs else []


@traceable
def quantize(
    x: torch.Tensor,
    format: Format,
    axis: int = -1,
    *,
    groups: Groups | None = None,
    scale_rule: str | None = None,
    rounding: str = "nearest",
    key: torch.Tensor | None = None,
    target_max: float | None = None,
    symmetric: bool | None = None,
    scale: torch.Tensor | float | None = None,
    zero_point: torch.Tensor | int | None = None,
    smooth: torch.Tensor | None = None,
) -> QuantizedTensor:
    """Quantize `x` in blocks along `axis`. `Quantizer` explains the options that it shares.

    - `groups` splits the rows, axis -2. Blocks restart at each group, and rows past the last become zero.
    - `scale`, with an optional `zero_point`, is used in place of float32 scales measured from `x`.
    - `smooth`, `[C]` or with groups `[G, C]`, multiplies `x` in float32. The result stands for that product.
    - A deterministic rounding draws nothing from `key`.
    """
    check_float_tensor("quantize", "x", x)
    if scale is None and zero_point is not None:
        raise ValueError("quantize: zero_point needs a scale. To measure both, use symmetric=False.")
    if scale is not None and (scale_rule, target_max, symmetric) != (None, None, None):
        raise ValueError("quantize: a given scale leaves no use for scale_rule, target_max or symmetric.")
    symmetric = zero_point is None if symmetric is None else symmetric
    quantizer = Quantizer(format, scale_rule, rounding, target_max=target_max, symmetric=symmetric)
    axis, groups = _request((quantizer, axis, key), x.ndim).axis, _groups_for(x, groups)
    encoding, supplied = encoding_of(quantizer, axis), Given()
    if scale is not None:
        supplied = Given(
            *given.static(x, Geometry(x.shape, format, axis, groups, x.ndim == 1), scale, zero_point)
        )
    if smooth is None:
        return _run(x, groups, [(encoding, supplied)])[0]
    smooth = given.smoothing(x, groups, smooth)
    if is_wanted(x) or is_wanted(smooth) or format.scale is not torch.float32:  # no kernel fuses these
        return evolve(_run(smoothed(x, groups, smooth), groups, [(encoding, supplied)])[0], dtype=x.dtype)
    return _run(x, groups, [(encoding, supplied._replace(smooth=smooth))])[0]


@traceable
def quantize_many(
    x: torch.Tensor, requests: Iterable[tuple[Any, ...]], *, groups: Groups | None = None
) -> tuple[Any, ...]:
    """Several quantizations of `x`, which a backend may fuse into one pass.

    Each request is `(quantizer, axis)` or `(quantizer, axis, key)`. The quantizer is a `Format`, a
    `Quantizer`, a function that is called like one, or None for `x` itself.
    """
    check_float_tensor("quantize", "x", x)
    parsed, groups = [_request(request, x.ndim) for request in requests], _groups_for(x, groups)
    jobs = [(encoding_of(q, axis), Given()) for q, axis, _ in parsed if isinstance(q, Quantizer)]
    fused = iter(_run(x, groups, jobs))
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


def _quantize_fwd(x: torch.Tensor, groups: Groups | None, jobs: list[Job]) -> tuple[Any, Any]:
    return quantize_primitive.quantize(x, groups, jobs), None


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
