"""Quantizing and decoding. Their gradients are straight-through, in full precision.

Given scales and clipping have a rule of their own, in `scale_gradients.py`.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch

from mxarray.core.blocks import within_groups
from mxarray.core.errors import check_choice, check_dtype, check_float_tensor, describe, negative_axis
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.keys import check_key, required_key
from mxarray.core.tensor import QuantizedTensor, evolve
from mxarray.core.validation import check_axis, check_quantized
from mxarray.formats import Format, Quantizer, Request
from mxarray.formats.hadamard import check_rotation
from mxarray.formats.quantizer import Describable, ScaleRule, as_quantizer, check_options
from mxarray.primitives import dequantize as dequantize_primitive
from mxarray.primitives import given, plans
from mxarray.primitives import quantize as quantize_primitive
from mxarray.primitives.axes import smoothed
from mxarray.primitives.backends.base import Decode, Quantize
from mxarray.primitives.fusion import fuses
from mxarray.primitives.groups import groups_of_rows
from mxarray.transforms.autograd import is_wanted
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.rules import scale_gradients
from mxarray.transforms.rules.quantize_plans import planned
from mxarray.transforms.tracing import traceable


def as_request(request: Request | Sequence[Any], ndim: int) -> Request:
    if isinstance(request, Request):
        return request
    if not isinstance(request, (tuple, list)) or not 2 <= len(request) <= 5:
        raise TypeError(
            "quantize_many: each request must be (quantizer, axis) or (quantizer, axis, key), such as "
            f"(mx.mxfp8, -1), then optionally a rotation and its key, got {describe(request)}."
        )
    parsed = Request(
        as_quantizer("quantize_many", request[0]), negative_axis("quantize", request[1], ndim), *request[2:]
    )
    if parsed.key is not None:
        check_key("quantize", parsed.key)
    check_rotation("quantize_many", parsed.rotation)
    return parsed


def calls_rule(x: torch.Tensor, request: Request) -> bool:
    """Whether a function has to choose the scales before the backend can quantize."""
    quantizer = request.quantizer
    return isinstance(quantizer, Quantizer) and callable(quantizer.scale_rule) and not fuses(x, request)


def for_backend(x: torch.Tensor, groups: Groups | None, quantizer: Describable, request: Request) -> Request:
    """With only the keys that it uses, and with the scales that a user's function wants."""
    use = "stochastic rounding" if quantizer.needs_key else None
    signs = "signs='keyed'" if request.rotation is not None and request.rotation.needs_key else None
    if use or signs or request.key is not None or request.rotation_key is not None:
        request = request.replace(
            key=required_key("quantize", request.key, use, x.device),
            rotation_key=required_key("Hadamard", request.rotation_key, signs, x.device),
        )
    if request.observer is not None:
        request = request.replace(observer=None)
    if isinstance(quantizer, Quantizer) and calls_rule(x, request):
        rule = cast(ScaleRule, quantizer.scale_rule)
        geometry = Geometry(x.shape, quantizer.format, request.axis, groups, x.ndim == 1)
        scale = given.from_rule(rule, x, geometry)
        request = request.replace(quantizer=quantizer.replace(scale_rule=None), scale=scale)
    check_axis("quantize", request.encoding.format, request.axis, request.encoding.has_global_scale)
    return request


def _plan(
    x: torch.Tensor, what: Format | Quantizer, axis: int, rule: str | None, rounding: str
) -> Quantize | None:
    check_float_tensor("quantize", "x", x)
    quantizer = what if isinstance(what, Quantizer) else Quantizer(what, rule, rounding)
    if is_wanted(x) or quantizer.needs_key or callable(quantizer.scale_rule):
        return None
    return planned(x, None, [for_backend(x, None, quantizer, as_request((quantizer, axis), x.ndim))])


def quickly(
    x: torch.Tensor, what: Format | Quantizer, axis: int, rule: object, rounding: str
) -> QuantizedTensor | None:
    """The result of a call without groups, keys or further options, if it has a plan."""
    if not (type(axis) is int and type(rounding) is str and (rule is None or type(rule) is str)):
        return None
    run = plans.eager(_plan, (x,), (what._key, axis, rule, rounding), x, what, axis, rule, rounding)
    return None if run is None else run(x, None, ())[0]


def run_requests(x: torch.Tensor, groups: Groups | None, requests: list[Request]) -> list[QuantizedTensor]:
    return (
        (_quantize if is_wanted(x) else quantize_primitive.quantize)(x, groups, requests) if requests else []
    )


@traceable
def quantize(
    x: torch.Tensor,
    format: Format | Quantizer,
    axis: int = -1,
    *,
    groups: Groups | None = None,
    scale_rule: str | ScaleRule | None = None,
    rounding: str = "nearest",
    key: torch.Tensor | None = None,
    target_max: float | None = None,
    symmetric: bool | None = None,
    scale_max: float | None = None,
    prescale: float = 1.0,
    scale: torch.Tensor | float | None = None,
    zero_point: torch.Tensor | float | None = None,
    global_scale: torch.Tensor | float | None = None,
    smooth: torch.Tensor | None = None,
    gradient: str = "straight",
) -> QuantizedTensor:
    """Quantize `x` in blocks along `axis`, to a format or with a `Quantizer`, which explains their options.

    - `groups` splits the rows, axis -2. Blocks restart at each group, and rows past the last become zero.
    - `scale`, with an optional `zero_point`, is rounded to the scale type and used in place of measured
      scales.
    - `global_scale` is used in place of a measured one. With it, `scale` is relative to it, as the stored
      scales are. Without it, `scale` is what a code is multiplied by in all, and nothing is measured.
    - These three get the gradients of LSQ. A floating-point `zero_point` is rounded.
    - `gradient="clipped"` gives `x` no gradient where it lies more than half a step beyond the range.
    - `smooth`, `[C]` or with groups `[G, C]`, multiplies `x` in float32. The result stands for that product.
    - A deterministic rounding draws nothing from `key`.
    """
    is_usual = groups is None and key is None and symmetric is None and smooth is None
    is_usual = is_usual and target_max is scale_max is scale is zero_point is global_scale is None
    is_usual = is_usual and prescale == 1 and gradient == "straight"
    if (
        is_usual
        and type(format) is Format
        and (q := quickly(x, format, axis, scale_rule, rounding)) is not None
    ):
        return q
    check_float_tensor("quantize", "x", x)
    check_choice("quantize", "gradient", gradient, ("straight", "clipped"))
    if scale is None and zero_point is not None:
        raise ValueError("quantize: zero_point needs a scale. To measure both, use symmetric=False.")
    if scale is not None and (scale_rule, target_max, symmetric) != (None, None, None):
        raise ValueError("quantize: a given scale leaves no use for scale_rule, target_max or symmetric.")
    if isinstance(format, Quantizer):
        options = scale_rule, rounding, target_max, symmetric, scale_max, prescale
        if options != (None, "nearest", None, None, None, 1):
            raise ValueError(
                "quantize: a Quantizer has its own options, so give none beside it. Use its .replace()."
            )
        quantizer = format if scale is None else _for_given_scale(format, zero_point is None)
    else:
        symmetric = zero_point is None if symmetric is None else symmetric
        quantizer = Quantizer(
            format,
            scale_rule,
            rounding,
            target_max=target_max,
            symmetric=symmetric,
            scale_max=scale_max,
            prescale=prescale,
        )
    request, groups, parts = _with_parts(x, quantizer, axis, groups, key, scale, zero_point, global_scale)
    source, smooth = x, None if smooth is None else given.smoothing(x, groups, smooth)
    if smooth is not None:
        fusible = quantizer.format.scaling._is_plain_factor and not callable(quantizer.scale_rule)
        if is_wanted(x) or is_wanted(smooth) or parts or not fusible:
            source = smoothed(x, groups, smooth)
        else:
            request = request.replace(smooth=smooth)
    request = for_backend(source, groups, quantizer, request)
    if parts or (gradient == "clipped" and is_wanted(source)):
        q, _ = scale_gradients.quantize(source, parts, groups, request, clips=gradient == "clipped")
    else:
        (q,) = run_requests(source, groups, [request])
    return q if source is x else evolve(q, dtype=x.dtype)


@traceable
def quantize_with_amax(
    x: torch.Tensor,
    quantizer: Format | Quantizer,
    axis: int,
    *,
    groups: Groups | None = None,
    key: torch.Tensor | None = None,
    scale: torch.Tensor | float | None = None,
    global_scale: torch.Tensor | float | None = None,
) -> tuple[QuantizedTensor, torch.Tensor]:
    """What `quantize` gives, and the largest magnitude of each trailing matrix or group of `x`.

    That is float32 and has no gradient. It is 0 for an empty group, and not finite if a value is not.
    """
    check_float_tensor("quantize", "x", x)
    quantizer = quantizer if isinstance(quantizer, Quantizer) else Quantizer(quantizer)
    quantizer = quantizer if scale is None else _for_given_scale(quantizer, True)
    request, groups, parts = _with_parts(x, quantizer, axis, groups, key, scale, None, global_scale)
    request = for_backend(x, groups, quantizer, request)
    if not (parts or is_wanted(x)):
        return quantize_primitive.quantize_with_amax(x, groups, request)
    q, (amax,) = scale_gradients.quantize(x, parts, groups, request, with_amax=True)
    return q, amax.detach()


def _for_given_scale(quantizer: Quantizer, symmetric: bool) -> Quantizer:
    """Without the options that measure."""
    measuring = quantizer.scale_rule, quantizer.target_max, quantizer.symmetric
    if measuring == (quantizer.format.scale_rules[0], None, symmetric):
        return quantizer
    return quantizer.replace(scale_rule=None, target_max=None, symmetric=symmetric)


def _with_parts(
    x: torch.Tensor,
    quantizer: Quantizer,
    axis: int,
    groups: Groups | None,
    key: torch.Tensor | None,
    scale: torch.Tensor | float | None,
    zero_point: torch.Tensor | float | None,
    global_scale: torch.Tensor | float | None,
) -> tuple[Request, Groups | None, dict[str, torch.Tensor]]:
    """The checked request and groups, and those of the given parts that want a gradient."""
    format, request = quantizer.format, as_request((quantizer, axis, key), x.ndim)
    groups = groups_of_rows("quantize", x, groups)
    check_axis(
        "quantize", format, request.axis, request.encoding.has_global_scale or global_scale is not None
    )
    geometry = Geometry(x.shape, format, request.axis, groups, x.ndim == 1)
    parts = given.static(x, format, geometry, scale, zero_point, global_scale)
    tracked = {name: part for name, part in parts.items() if is_wanted(part)}
    constants: dict[str, Any] = parts | {name: part.detach() for name, part in tracked.items()}
    if zero_point is not None:
        constants["zero_point"] = given.rounded_zero_point(constants["zero_point"], format.element)
    request = Request(quantizer, request.axis, key, **constants)
    if request.global_scale is not None:
        check_options("quantize", request.encoding)
    return request, groups, tracked


def _quantize_fwd(
    x: torch.Tensor, groups: Groups | None, requests: list[Request]
) -> tuple[list[QuantizedTensor], None]:
    return quantize_primitive.quantize(x, groups, requests), None


def _quantize_bwd(
    groups: Groups | None, _: object, __: None, cotangents: list[torch.Tensor]
) -> tuple[torch.Tensor]:
    return (within_groups(sum(cotangents[1:], cotangents[0]), groups),)


_quantize = custom_vjp(quantize_primitive.quantize, nondiff_argnums=(1, 2))
_quantize.defvjp(_quantize_fwd, _quantize_bwd)


def _checked_dtype(q: QuantizedTensor, dtype: torch.dtype | None) -> torch.dtype:
    check_quantized("dequantize", q)
    dtype = q.dtype if dtype is None else dtype
    check_dtype("dequantize", "dtype", dtype)
    return dtype


def _plan_dequantize(q: QuantizedTensor, dtype: torch.dtype | None) -> Decode | None:
    dtype = _checked_dtype(q, dtype)
    return None if is_wanted(q) else dequantize_primitive.plan(q, dtype)


@traceable
def dequantize(q: QuantizedTensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The values of `q` in `dtype`, by default that of its source. Overflow saturates."""
    if run := plans.eager(_plan_dequantize, (q,), dtype, q, dtype):
        return run(q)
    dtype = _checked_dtype(q, dtype)
    return _dequantize(q, dtype) if is_wanted(q) else dequantize_primitive.dequantize(q, dtype)


def _dequantize_fwd(q: QuantizedTensor, dtype: torch.dtype) -> tuple[torch.Tensor, None]:
    return dequantize_primitive.dequantize(q, dtype), None


def _dequantize_bwd(_: torch.dtype, __: None, cotangent: torch.Tensor) -> tuple[torch.Tensor]:
    return (cotangent,)


_dequantize = custom_vjp(dequantize_primitive.dequantize, nondiff_argnums=(1,))
_dequantize.defvjp(_dequantize_fwd, _dequantize_bwd)
