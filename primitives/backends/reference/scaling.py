"""Quantizing and decoding."""

import functools
import math

import torch

from mxarray.core import noise, packing
from mxarray.core.blocking import Geometry
from mxarray.core.encoding import Encoding, Given
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble, geometry
from mxarray.primitives.axes import blocks, smoothed, zero_past_groups
from mxarray.primitives.backends.reference import codes, rotation, scales, two_level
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


def _block_sums(terms: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Down the rows of a block, then along its columns, one term at a time."""
    tiles = torch.unflatten(
        blocks(terms, geometry), -1, (geometry.spans.get(-2) or 1, geometry.spans.get(-1) or 1)
    )
    sums: torch.Tensor = functools.reduce(torch.add, functools.reduce(torch.add, tiles.unbind(-2)).unbind(-1))
    return sums


class Source:
    """The float32 values that a job quantizes."""

    def __init__(self, x: torch.Tensor, groups: Groups | None, encoding: Encoding, given: Given) -> None:
        self._encoding, self._given = encoding, given
        self._geometry = Geometry(x.shape, encoding.format, encoding.axis, groups)
        x = smoothed(x, groups, given.smooth)
        x = x if given.signs is None else rotation.rotate(x, groups, given.signs, encoding.axis, False)
        self._values = zero_past_groups(x, groups).float()
        self._draws = None if given.key is None else noise.for_tensor(given.key, x.shape, encoding.axis)

    def scaling(self) -> scales.Scaling:
        parts = scales.extremes_for(self._encoding)
        extremes = {name: _block_maxima(_PARTS[name](self._values), self._geometry) for name in parts}
        return scales.choose(extremes, self._encoding, self._given, self._geometry, self._errors)

    def scaled(self, factor: torch.Tensor, zero_point: torch.Tensor | None) -> torch.Tensor:
        """The values in the element's units, not yet rounded."""
        values, geometry, encoding = self._values, self._geometry, self._encoding
        factor = geometry.expand(factor)
        result = values / factor if encoding.format.scale is torch.float32 else values * factor
        if zero_point is not None:
            result = zero_past_groups(result + geometry.expand(zero_point), geometry.groups)
        elif encoding.rounding == "floor":  # a negative value that underflowed must still round down
            result = torch.where((result == 0) & (values < 0), -_TINY, result)
        return torch.where(factor.isnan(), 0, result)

    def codes(self, factor: torch.Tensor, zero_point: torch.Tensor | None) -> torch.Tensor:
        return codes.encode(
            self.scaled(factor, zero_point), self._encoding.format.grid, self._encoding.rounding, self._draws
        )

    def _errors(self, factor: torch.Tensor, scale: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
        encoding, expand = self._encoding, self._geometry.expand
        rounded = codes.decode(self.codes(factor, None), encoding.format.grid) * expand(scale) * expand(amax)
        error = self._values - two_level.divide(rounded, two_level.full_range(encoding))
        return _block_sums(
            error.abs() if encoding.scale_rule.endswith("abs") else error * error, self._geometry
        )


def quantize(x: torch.Tensor, groups: Groups | None, encoding: Encoding, given: Given) -> QuantizedTensor:
    source = Source(x, groups, encoding, given)
    scales, zero_point, global_scale, factor = source.scaling()
    data = packing.pack(source.codes(factor, zero_point), encoding.format.element.storage_bits)
    return assemble(
        data, scales, encoding.format, encoding.axis, x, groups, "plain", zero_point, global_scale
    )


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    q, element = plain(q), q.format.grid
    elements = codes.decode(packing.unpack(q.data, element.storage_bits, q.shape[-1]), element)
    if q.zero_point is not None:
        elements = elements - geometry(q).expand(q.zero_point)
    values = elements * geometry(q).expand(scales.decode(q))
    limit = torch.finfo(dtype).max
    values = torch.where(elements.isinf(), values, values.clamp(-limit, limit))
    return zero_past_groups(values, q.groups).to(dtype).contiguous()
