"""From the extremes of each block to its scale. Every backend's scales are defined here."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from mxarray.core import row_indices
from mxarray.core.derived import constant
from mxarray.core.geometry import Geometry, as_grid, from_grid
from mxarray.core.tensor import QuantizedTensor, geometry
from mxarray.formats import NAN_SCALE, e4m3
from mxarray.formats.request import GIVEN, Encoding, Given
from mxarray.primitives.axes import zero_past_groups
from mxarray.primitives.backends.emulated import codes, two_level
from mxarray.primitives.backends.emulated.codes import BINADE, EXPONENT
from mxarray.primitives.backends.emulated.maxima import block_maxima

_TINY, _SMALLEST = torch.finfo(torch.float32).tiny, 2.0**-149


class Scaling(NamedTuple):
    scales: torch.Tensor
    zero_point: torch.Tensor | None
    global_scale: torch.Tensor | None
    factor: torch.Tensor
    """What the values are divided by under float32 scales, and else multiplied by. NaN makes codes zero."""


def _powers() -> torch.Tensor:
    """The value of each E8M0 byte."""
    return torch.tensor([*(2.0 ** (byte - 127) for byte in range(NAN_SCALE)), math.nan], dtype=torch.float32)


def _factors(prescale: float) -> torch.Tensor:
    return 1 / _powers() * prescale


def decode(q: QuantizedTensor) -> torch.Tensor:
    """The plain scales of an untransposed value in float32, its global scale included."""
    scales = q.scales
    if q.format.scale is not torch.float32:
        scales = (
            codes.look_up(constant(_powers, q.device), scales)
            if q.format.is_mx
            else codes.decode(scales, e4m3)
        )
    if q.global_scale is None:
        return scales
    outer = as_grid(q.global_scale, q.groups).index_select(-2, geometry(q).scale_groups(q.device))
    return (scales * outer).clamp(-two_level.LARGEST, two_level.LARGEST)


def extremes_for(encoding: Encoding) -> tuple[str, ...]:
    """The maxima that `choose` needs: of the values' size, or of their positive and negative parts."""
    return ("size",) if encoding.symmetric or encoding.scale_rule == GIVEN else ("positive", "negative")


def prescale_correction(encoding: Encoding, geometry: Geometry, device: torch.device) -> torch.Tensor | None:
    if encoding.prescale == 1:
        return None
    return torch.full(geometry.global_shape, 1 / encoding.prescale, dtype=torch.float32, device=device)


def _power_bytes(amax: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """Not yet clamped. A rule is what it adds to the fraction of amax, which may carry into the exponent."""
    fraction, exponent = math.frexp(encoding.target)
    carry = 0
    if encoding.scale_rule == "round_up":
        carry = BINADE - 1 - int((2 * fraction - 1) * BINADE)
    elif encoding.scale_rule == "even":  # amax itself is first rounded to the element's precision
        carry = BINADE >> encoding.format.grid.precision + 1
    bits = amax.view(torch.int32)
    if exponent == 1:  # Only then does a subnormal amax matter. Its fraction lies one place lower.
        bits = torch.where(bits < BINADE, bits * 2 - BINADE, bits)
    return (bits + (carry - (exponent - 1) * BINADE) & -BINADE) // BINADE


def _ratio(size: torch.Tensor, steps: float) -> torch.Tensor:
    """A subnormal scale is rounded up, or it would clip much of its block."""
    scale = two_level.divide(size, steps)
    return torch.where((scale < _TINY) & (size > 0), scale + _SMALLEST, scale).clamp(max=two_level.LARGEST)


def without_gaps(part: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Zeros for the scales or zero points that no group uses."""
    groups, span = geometry.groups, geometry.spans.get(-2, 1)
    if groups is None or span is None:
        return part
    if geometry.split is None:
        return zero_past_groups(part, groups)
    return row_indices.regroup(
        part, groups, geometry.shape[-2], row_indices.Slots(span), row_indices.Slots(span)
    )


def _powers_of_two(
    amax: torch.Tensor, wanted: torch.Tensor | None, encoding: Encoding, geometry: Geometry
) -> Scaling:
    """A wanted scale is rounded down."""
    byte = _power_bytes(amax, encoding) if wanted is None else (wanted.view(torch.int32) & EXPONENT) // BINADE
    byte = byte.clamp(0, NAN_SCALE - 1).masked_fill_(amax.view(torch.int32) >= EXPONENT, NAN_SCALE)
    factor = codes.look_up(constant(_factors, amax.device, encoding.prescale), byte)
    scales = byte.to(torch.uint8, memory_format=torch.contiguous_format)
    return Scaling(scales, None, prescale_correction(encoding, geometry, amax.device), factor)


def _two_level(
    amax: torch.Tensor,
    wanted: torch.Tensor | None,
    encoding: Encoding,
    geometry: Geometry,
    errors: two_level.Errors,
) -> Scaling:
    group = geometry.scale_groups(amax.device)
    split = geometry.split and row_indices.groups_of_slots(
        geometry.split, geometry.shape[-2], geometry.spans[-2] or 1
    )
    largest = block_maxima(
        amax.nan_to_num(math.inf, math.inf),
        geometry.whole._replace(shape=amax.shape, groups=split or geometry.groups),
    )
    outer = two_level.global_scales(largest, encoding)
    by_block = two_level.Global(*(part.index_select(-2, group) for part in outer))
    scales, factor = two_level.block_scales(amax, wanted, by_block, encoding, errors)
    return Scaling(scales.contiguous(), None, from_grid(outer.decode, geometry.groups), factor.contiguous())


def choose(
    extremes: Mapping[str, torch.Tensor],
    encoding: Encoding,
    given: Given,
    geometry: Geometry,
    errors: two_level.Errors,
) -> Scaling:
    format, (wanted, zero_point) = (
        encoding.format,
        given.map_scales(lambda part: without_gaps(part, geometry))[:2],
    )
    amax = functools.reduce(torch.maximum, extremes.values())
    if format.is_mx:
        return _powers_of_two(amax, wanted, encoding, geometry)
    if format.is_two_level:
        return _two_level(amax, wanted, encoding, geometry, errors)
    if wanted is not None:
        scales = wanted
    elif encoding.symmetric:
        scales = _ratio(amax, encoding.target)
    else:  # The range includes zero, so that the zero point is a code. Halving keeps its width finite.
        low, high = format.element.min, format.element.max
        width = extremes["positive"] + extremes["negative"]
        halves = extremes["positive"] / 2 + extremes["negative"] / 2
        scales = torch.where(width.isfinite(), _ratio(width, high - low), _ratio(halves, (high - low) / 2))
        zero_point = (low + (extremes["negative"] / scales).round()).clamp(low, high)
    scales = torch.where(amax.isfinite(), scales, math.nan)
    usable = scales > 0
    if zero_point is not None:
        zero_point = torch.where(usable, zero_point, 0).to(torch.int8).contiguous()
    return Scaling(scales.contiguous(), zero_point, None, torch.where(usable, scales, math.nan).contiguous())
