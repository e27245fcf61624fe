"""Quantizing and decoding. Their gradients are straight-through, in full precision."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch

from mxarray.core.errors import (
    check_dtype,
    check_float_tensor,
    describe,
    negative_axis,
)
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.keys import check_key, required_key
from mxarray.core.record import Record, record
from mxarray.core.tensor import Operand, QuantizedTensor, evolve
from mxarray.core.torch_internals import is_plain_memory, is_tracked
from mxarray.core.validation import check_axis, check_quantized
from mxarray.formats import Format
from mxarray.formats import quantizer as options
from mxarray.formats.quantizer import ScaleRule
from mxarray.formats.request import GIVEN, Encoding, Given, Job
from mxarray.primitives import dequantize as dequantize_primitive
from mxarray.primitives import given
from mxarray.primitives import quantize as quantize_primitive
from mxarray.primitives.axes import smoothed, zero_past_groups
from mxarray.primitives.backends import selection
from mxarray.primitives.groups import groups_of_rows
from mxarray.transforms.autograd import is_wanted
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.rules.rotate import Hadamard, signs_of
from mxarray.transforms.tracing import traceable

_SMALL, _MOST_SHORTCUTS = 1 << 16, 512
_SHORTCUTS: dict[Any, Callable[[torch.Tensor], QuantizedTensor] | None] = {}


@record
@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class Quantizer(Record):
    """How to quantize: a format, a rule for its scales and a rounding for its elements.

    - `scale_rule` for E8M0 scales is `"floor"` (the OCP rule, the default), `"round_up"` (never clips) or
      `"even"`. For others it is `"amax"`: the block's largest magnitude over `target_max`. NVFP4 also has
      `"four_over_six"`, which tries 1.5 times that scale and keeps the smaller squared error, and
      `"four_over_six_abs"`. A function gets float32 blocks `[*scales.shape, block]`, zero-padded, and
      returns the wanted scales; E8M0 rounds them down, and E4M3 to nearest.
    - `rounding` is `"nearest"` (the element's own tie rule), `"away"` (ties away from zero), `"floor"`, or
      `"stochastic"`, which needs a key.
    - `target_max` is what that magnitude is scaled to, by default the element's largest value.
    - `symmetric=False` spreads each block's range, zero included, over all integer codes, with a zero point.
    - `scale_max` is the E4M3 scale of NVFP4's largest block: by default 448, or 256 for four-over-six.
    - `prescale` multiplies MX values once their scale is chosen. The result's `global_scale` undoes it.
    """

    format: Format
    scale_rule: str | ScaleRule
    rounding: str
    target_max: float | None
    symmetric: bool
    scale_max: float | None
    prescale: float

    def __init__(
        self,
        format: Format,
        scale_rule: str | ScaleRule | None = None,
        rounding: str = "nearest",
        *,
        target_max: float | None = None,
        symmetric: bool = True,
        scale_max: float | None = None,
        prescale: float = 1.0,
    ) -> None:
        self._fill(*options.checked(format, scale_rule, rounding, target_max, symmetric, scale_max, prescale))

    @property
    def needs_key(self) -> bool:
        return self.rounding == "stochastic"

    def __call__(
        self,
        x: torch.Tensor,
        axis: int = -1,
        groups: Groups | None = None,
        key: torch.Tensor | None = None,
    ) -> QuantizedTensor:
        eager_and_plain = groups is None and key is None and not torch.compiler.is_dynamo_compiling()
        if eager_and_plain and (run := _shortcut(x, axis, self, self.scale_rule, self.rounding)):
            return run(x)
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
    key: torch.Tensor | None = None
    rotation: Hadamard | None = None
    rotation_key: torch.Tensor | None = None


def _request(request: Any, ndim: int) -> _Request:
    if not isinstance(request, (tuple, list)) or not 2 <= len(request) <= 5:
        raise TypeError(
            "quantize_many: each request must be (quantizer, axis) or (quantizer, axis, key), such as "
            f"(mx.mxfp8, -1), then optionally a rotation and its key, got {describe(request)}."
        )
    parsed = _Request(
        as_quantizer("quantize_many", request[0]), negative_axis("quantize", request[1], ndim), *request[2:]
    )
    if parsed.key is not None:
        check_key("quantize", parsed.key)
    check_rotation("quantize_many", parsed.rotation)
    return parsed


def check_rotation(operation: str, rotation: object) -> None:
    if rotation is not None and not isinstance(rotation, Hadamard):
        raise TypeError(f"{operation}: rotation must be an mx.Hadamard or None, got {describe(rotation)}.")


def encoding_of(q: Quantizer, axis: int) -> Encoding:
    rule = q.scale_rule if isinstance(q.scale_rule, str) else GIVEN
    encoding = Encoding(q.format, axis, rule, q.rounding, q.target_max, q.symmetric, q.scale_max, q.prescale)
    check_axis("quantize", q.format, axis, encoding.has_global_scale)
    return encoding


def _job(x: torch.Tensor, groups: Groups | None, quantizer: Quantizer, request: _Request) -> Job:
    encoding, rotation = encoding_of(quantizer, request.axis), request.rotation
    key = required_key(
        "quantize", request.key, "stochastic rounding" if quantizer.needs_key else None, x.device
    )
    if rotation is not None:
        return encoding._replace(rotation=rotation.size), Given(
            key=key, signs=signs_of(rotation, request.rotation_key, x.device)
        )
    if isinstance(quantizer.scale_rule, str):
        return encoding, Given(key=key)
    geometry = Geometry(x.shape, quantizer.format, request.axis, groups, x.ndim == 1)
    return encoding, Given(given.from_rule(quantizer.scale_rule, x, geometry), key=key)


def _shortcut(
    x: Any, axis: int, what: Format | Quantizer, rule: Any, rounding: str
) -> Callable[[torch.Tensor], QuantizedTensor] | None:
    """A plan that is kept for a small, plain, untracked tensor."""
    if not (type(axis) is int and type(rounding) is str and (rule is None or type(rule) is str)):
        return None
    if not is_plain_memory(x) or x.numel() > _SMALL or is_tracked(x):
        return None
    case = x.shape, x.dtype, axis, what._key, rule, rounding, selection.choice.value
    with contextlib.suppress(KeyError):
        return _SHORTCUTS[case]
    check_float_tensor("quantize", "x", x)
    quantizer = what if isinstance(what, Quantizer) else Quantizer(what, rule, rounding)
    encoding = encoding_of(quantizer, negative_axis("quantize", axis, x.ndim))
    if len(_SHORTCUTS) >= _MOST_SHORTCUTS:
        _SHORTCUTS.clear()
    plan = _SHORTCUTS[case] = None if quantizer.needs_key else quantize_primitive.shortcut(x, encoding)
    return plan


def _run(x: torch.Tensor, groups: Groups | None, jobs: list[Job]) -> list[QuantizedTensor]:
    return (_quantize if is_wanted(x) else quantize_primitive.quantize)(x, groups, jobs) if jobs else []


@traceable
def quantize(
    x: torch.Tensor,
    format: Format,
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
    zero_point: torch.Tensor | int | None = None,
    smooth: torch.Tensor | None = None,
) -> QuantizedTensor:
    """Quantize `x` in blocks along `axis`. `Quantizer` explains the options that it shares.

    - `groups` splits the rows, axis -2. Blocks restart at each group, and rows past the last become zero.
    - `scale`, with an optional `zero_point`, is used in place of float32 scales measured from `x`.
    - `smooth`, `[C]` or with groups `[G, C]`, multiplies `x` in float32. The result stands for that product.
    - A deterministic rounding draws nothing from `key`.
    """
    is_usual = groups is None and key is None and target_max is None and symmetric is None and prescale == 1
    is_usual = is_usual and scale_max is None and scale is None and zero_point is None and smooth is None
    if is_usual and type(format) is Format and (run := _shortcut(x, axis, format, scale_rule, rounding)):
        return run(x)
    check_float_tensor("quantize", "x", x)
    if scale is None and zero_point is not None:
        raise ValueError("quantize: zero_point needs a scale. To measure both, use symmetric=False.")
    if scale is not None and (scale_rule, target_max, symmetric) != (None, None, None):
        raise ValueError("quantize: a given scale leaves no use for scale_rule, target_max or symmetric.")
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
    request, groups = _request((quantizer, axis, key), x.ndim), groups_of_rows("quantize", x, groups)
    source, smooth = x, None if smooth is None else given.smoothing(x, groups, smooth)
    fusible = format.scale is torch.float32 and not callable(scale_rule)
    if smooth is not None and (is_wanted(x) or is_wanted(smooth) or not fusible):
        source, smooth = smoothed(x, groups, smooth), None
    encoding, supplied = _job(source, groups, quantizer, request)
    if scale is not None:
        scales, zero_points = given.static(
            x, format, Geometry(x.shape, format, request.axis, groups, x.ndim == 1), scale, zero_point
        )
        encoding, supplied = (
            encoding._replace(scale_rule=GIVEN),
            supplied._replace(scale=scales, zero_point=zero_points),
        )
    (q,) = _run(source, groups, [(encoding, supplied._replace(smooth=smooth))])
    return q if source is x else evolve(q, dtype=x.dtype)


@traceable
def quantize_many(
    x: torch.Tensor, requests: Iterable[tuple[Any, ...]], *, groups: Groups | None = None
) -> tuple[Any, ...]:
    """Several quantizations of `x`, which a backend may fuse into one pass.

    Each request is `(quantizer, axis, key=None, rotation=None, rotation_key=None)`, as a tuple of two to
    five. The quantizer is a `Format`, a `Quantizer`, a function that is called like one, or None for no
    quantization. A `Hadamard` rotation along the axis comes first.
    """
    check_float_tensor("quantize", "x", x)
    parsed, groups = (
        [_request(request, x.ndim) for request in requests],
        groups_of_rows("quantize", x, groups),
    )
    jobs = {
        number: _job(x, groups, quantizer, request)
        for number, request in enumerate(parsed)
        if isinstance(quantizer := request.quantizer, Quantizer)
        and (request.rotation is None or not (is_wanted(x) or callable(quantizer.scale_rule)))
    }
    fused = iter(_run(x, groups, list(jobs.values())))
    return tuple(
        next(fused) if number in jobs else _call_function(x, request, groups)
        for number, request in enumerate(parsed)
    )


def _call_function(x: torch.Tensor, request: _Request, groups: Groups | None) -> Operand:
    if request.rotation is not None:
        x = request.rotation(x, request.axis, groups, request.rotation_key)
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
