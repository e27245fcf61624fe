"""Quantizing and decoding."""

import math

import torch

from mxarray.core import packing
from mxarray.core.blocking import Geometry
from mxarray.core.encoding import Encoding, Given
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble, geometry
from mxarray.primitives.axes import smoothed, zero_past_groups
from mxarray.primitives.backends.reference import codes, scales
from mxarray.primitives.layouts import plain

_TINY = torch.finfo(torch.float32).tiny
_PARTS = {"size": torch.abs, "positive": torch.positive, "negative": torch.negative}


def _block_maxima(values: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """At least zero, and infinite for a block that holds NaN."""
    values = torch.where(values.isnan(), math.inf, values)
    for axis in geometry.spans:
        shape, index = list(values.shape), geometry.index_along(axis, values.device)
        shape[axis] = geometry.scale_shape[axis]
        index = (index if axis == -1 else index[:, None]).expand(values.shape)
        values = values.new_zeros(shape).scatter_reduce_(axis, index, values, "amax")
    return values.abs()


def scaled(
    x: torch.Tensor, groups: Groups | None, encoding: Encoding, given: Given
) -> tuple[torch.Tensor, scales.Scaling]:
    """The values in the element's units, not yet rounded, and how they were scaled."""
    geometry = Geometry(x.shape, encoding.format, encoding.axis, groups)
    values = zero_past_groups(smoothed(x, groups, given.smooth), groups).float()
    extremes = {
        name: _block_maxima(_PARTS[name](values), geometry) for name in scales.extremes_for(encoding, given)
    }
    scaling = scales.choose(extremes, encoding, given, geometry)
    divisor = geometry.expand(scaling.divisor)
    result = values / divisor
    if scaling.zero_point is not None:
        result = zero_past_groups(result + geometry.expand(scaling.zero_point), groups)
    elif encoding.rounding == "floor":  # a negative value that underflowed must still round down
        result = torch.where((result == 0) & (values < 0), -_TINY, result)
    return torch.where(divisor.isnan(), 0, result), scaling


def quantize(x: torch.Tensor, groups: Groups | None, encoding: Encoding, given: Given) -> QuantizedTensor:
    values, scaling = scaled(x, groups, encoding, given)
    element = encoding.format.grid
    data = packing.pack(codes.encode(values, element, encoding.rounding), element.storage_bits)
    return assemble(
        data, scaling.scales, encoding.format, encoding.axis, x, groups, zero_point=scaling.zero_point
    )


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    q, element = plain(q), q.format.grid
    elements = codes.decode(packing.unpack(q.data, element.storage_bits, q.shape[-1]), element)
    if q.zero_point is not None:
        elements = elements - geometry(q).expand(q.zero_point)
    values = elements * geometry(q).expand(scales.decode(q.scales, q.format))
    limit = torch.finfo(dtype).max
    values = torch.where(elements.isinf(), values, values.clamp(-limit, limit))
    return zero_past_groups(values, q.groups).to(dtype).contiguous()
