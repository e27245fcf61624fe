"""From the extremes of each block to its scale. Every backend's scales are defined here."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from mxarray.core import blocking
from mxarray.core.blocking import Geometry
from mxarray.core.encoding import Encoding, Given
from mxarray.core.formats import NAN_SCALE, Format
from mxarray.primitives.axes import zero_past_groups

_TINY, _SMALLEST = torch.finfo(torch.float32).tiny, 2.0**-149


class Scaling(NamedTuple):
    scales: torch.Tensor
    zero_point: torch.Tensor | None
    divisor: torch.Tensor
    """What the values under each scale are divided by. NaN makes their codes zero."""


@functools.cache
def _powers(device: torch.device) -> torch.Tensor:
    """The value of each E8M0 byte."""
    values = [*(2.0 ** (byte - 127) for byte in range(NAN_SCALE)), math.nan]
    return torch.tensor(values, dtype=torch.float32, device=device)


def decode(scales: torch.Tensor, format: Format) -> torch.Tensor:
    return _powers(scales.device)[scales.long()] if format.is_mx else scales


def extremes_for(encoding: Encoding, given: Given) -> tuple[str, ...]:
    """The maxima that `choose` needs: of the values' size, or of their positive and negative parts."""
    return ("size",) if encoding.symmetric or given.scale is not None else ("positive", "negative")


def divide(a: torch.Tensor, b: float) -> torch.Tensor:
    """Some devices multiply by the reciprocal of a Python number."""
    return a / a.new_full((), b)


def _power_bytes(amax: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    fraction, exponent = torch.frexp(amax)  # amax = fraction * 2**exponent, with fraction from 0.5 to 1
    top_fraction, top_exponent = math.frexp(encoding.target)
    if encoding.scale_rule == "round_up":
        exponent = exponent + (fraction > top_fraction)
    elif encoding.scale_rule == "even":  # amax itself is first rounded to the element's precision
        exponent = exponent + (fraction >= 1 - 2.0 ** -(encoding.format.grid.precision + 2))
    return torch.where(amax == 0, 0, (exponent - top_exponent + 127).clamp(0, NAN_SCALE - 1))


def _ratio(size: torch.Tensor, steps: float) -> torch.Tensor:
    """A subnormal scale is rounded up, or it would clip much of its block."""
    scale = divide(size, steps)
    return torch.where((scale < _TINY) & (size > 0), scale + _SMALLEST, scale).clamp(
        max=torch.finfo(torch.float32).max
    )


def without_gaps(part: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Zeros for the scales or zero points that no group uses."""
    groups, span = geometry.groups, geometry.spans.get(-2, 1)
    if groups is None or span is None:
        return part
    if geometry.split is None:
        return zero_past_groups(part, groups)
    return blocking.regroup(part, groups, geometry.shape[-2], blocking.Slots(span), blocking.Slots(span))


def choose(
    extremes: Mapping[str, torch.Tensor], encoding: Encoding, given: Given, geometry: Geometry
) -> Scaling:
    format, zero_point = encoding.format, None
    amax = functools.reduce(torch.maximum, extremes.values())
    finite = amax.isfinite()
    if format.is_mx:
        scales = torch.where(finite, _power_bytes(amax, encoding), NAN_SCALE).to(torch.uint8)
        return Scaling(scales, None, decode(scales, format))
    if given.scale is not None:
        scales = without_gaps(given.scale, geometry)
        zero_point = None if given.zero_point is None else without_gaps(given.zero_point, geometry)
    elif encoding.symmetric:
        scales = _ratio(amax, encoding.target)
    else:  # The range includes zero, so that the zero point is a code. Halving keeps its width finite.
        low, high = format.element.min, format.element.max
        width = extremes["positive"] + extremes["negative"]
        halves = extremes["positive"] / 2 + extremes["negative"] / 2
        scales = torch.where(width.isfinite(), _ratio(width, high - low), _ratio(halves, (high - low) / 2))
        zero_point = (low + (extremes["negative"] / scales).round()).clamp(low, high)
    scales = torch.where(finite, scales, math.nan)
    usable = scales > 0
    if zero_point is not None:
        zero_point = torch.where(usable, zero_point, 0).to(torch.int8).contiguous()
    return Scaling(scales.contiguous(), zero_point, torch.where(usable, scales, math.nan).contiguous())
