"""Quantizing and decoding, with operators on whole tensors."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from mxarray.core import noise, packing
from mxarray.core.derived import constant
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble, geometry
from mxarray.formats import Element, Format
from mxarray.formats.request import Encoding, Given, Job
from mxarray.primitives.axes import blocks, smoothed, zero_past_groups
from mxarray.primitives.backends.emulated import codes, rotation, scales, two_level
from mxarray.primitives.backends.emulated.maxima import block_maxima
from mxarray.primitives.layouts import plain

Encoder = Callable[[torch.Tensor, Element, str, torch.Tensor | None], torch.Tensor]

_TINY = torch.finfo(torch.float32).tiny


def _block_sums(terms: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Down the rows of a block, then along its columns, one term at a time."""
    tiles = torch.unflatten(
        blocks(terms, geometry), -1, (geometry.spans.get(-2) or 1, geometry.spans.get(-1) or 1)
    )
    sums: torch.Tensor = functools.reduce(torch.add, functools.reduce(torch.add, tiles.unbind(-2)).unbind(-1))
    return sums


class Values:
    """A tensor in float32, with zeros past the last group. Jobs that quantize the same one share it."""

    def __init__(self, x: torch.Tensor, groups: Groups | None) -> None:
        self.signed = zero_past_groups(x, groups).to(torch.float32, memory_format=torch.contiguous_format)

    @functools.cached_property
    def sizes(self) -> torch.Tensor:
        """Infinite for NaN, which not every device's maximum passes on."""
        return self.signed.abs().nan_to_num_(math.inf, math.inf)

    def part(self, name: str) -> torch.Tensor:
        if name == "size":
            return self.sizes
        return self.sizes.masked_fill(self.signed < 0 if name == "positive" else self.signed > 0, 0)


def values_of(x: torch.Tensor, groups: Groups | None, encoding: Encoding, given: Given) -> Values:
    x = smoothed(x, groups, given.smooth)
    return Values(
        x if given.signs is None else rotation.rotate(x, groups, given.signs, encoding.axis, False), groups
    )


class Source:
    """The steps of one job."""

    def __init__(self, values: Values, groups: Groups | None, job: Job, encode: Encoder) -> None:
        (encoding, given), shape = job, values.signed.shape
        self._encoding, self._given, self._encode = encoding, given, encode
        self._source, self._values = values, values.signed
        self._geometry = Geometry(shape, encoding.format, encoding.axis, groups)
        self._draws = (
            None
            if given.key is None
            else noise.for_tensor(given.key, shape, encoding.axis, values.signed.device)
        )

    def scaling(self) -> scales.Scaling:
        parts = scales.extremes_for(self._encoding)
        extremes = {name: block_maxima(self._source.part(name), self._geometry) for name in parts}
        return scales.choose(extremes, self._encoding, self._given, self._geometry, self._errors)

    def scaled(self, factor: torch.Tensor, zero_point: torch.Tensor | None) -> torch.Tensor:
        """The values in the element's units, not yet rounded. A factor that is NaN gives zero."""
        values, geometry, encoding = self._values, self._geometry, self._encoding
        result = geometry.combine(
            torch.div if encoding.format.scale is torch.float32 else torch.mul, values, factor
        )
        if zero_point is not None:
            result = zero_past_groups(geometry.combine(torch.add, result, zero_point), geometry.groups)
        elif encoding.rounding == "floor":  # a negative value that underflowed must still round down
            result = result.masked_fill((result == 0) & (values < 0), -_TINY)
        return result.nan_to_num_(0)

    def codes(self, factor: torch.Tensor, zero_point: torch.Tensor | None) -> torch.Tensor:
        return self._encode(
            self.scaled(factor, zero_point), self._encoding.format.grid, self._encoding.rounding, self._draws
        )

    def _errors(self, factor: torch.Tensor, scale: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
        encoding, combine = self._encoding, self._geometry.combine
        rounded = codes.decode(self.codes(factor, None), encoding.format.grid)
        rounded = combine(torch.mul, combine(torch.mul, rounded, scale), amax)
        error = self._values - two_level.divide(rounded, two_level.full_range(encoding))
        return _block_sums(
            error.abs() if encoding.scale_rule.endswith("abs") else error * error, self._geometry
        )


def quantize(
    x: torch.Tensor, groups: Groups | None, jobs: Sequence[Job], encode: Encoder
) -> list[QuantizedTensor]:
    shared, results = functools.cache(lambda: Values(x, groups)), []
    for encoding, given in jobs:
        is_plain = given.smooth is None and given.signs is None
        values = shared() if is_plain else values_of(x, groups, encoding, given)
        source = Source(values, groups, (encoding, given), encode)
        chosen, zero_point, outer, factor = source.scaling()
        data = packing.pack(source.codes(factor, zero_point), encoding.format.element.storage_bits)
        results.append(
            assemble(data, chosen, encoding.format, encoding.axis, x, groups, "plain", zero_point, outer)
        )
    return results


def _unpacked(q: QuantizedTensor) -> torch.Tensor:
    return packing.unpack(q.data, q.format.element.storage_bits, q.shape[-1])


def multiplied_out(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    """The definition of decoding, for plain layouts. Rows past the last group are arbitrary."""
    element, combine = q.format.grid, geometry(q).combine
    elements = codes.decode(_unpacked(q), element)
    if q.zero_point is not None:
        elements = combine(torch.sub, elements, q.zero_point)
    values, limit = combine(torch.mul, elements, scales.decode(q)), torch.finfo(dtype).max
    saturated = values.clamp(-limit, limit)
    if any(math.isinf(element.value(code)) for code in range(1 << element.bits)):
        saturated = torch.where(elements.isinf(), values, saturated)
    return saturated.to(dtype)


def _every_value(format: Format, dtype: torch.dtype) -> torch.Tensor:
    """The value of each code under each scale byte."""
    bits = format.element.storage_bits
    every = torch.arange(1 << bits, dtype=torch.uint8).expand(256, -1)
    scale_bytes = torch.arange(256, dtype=torch.uint8)[:, None]
    q = assemble(packing.pack(every, bits), scale_bytes, format.replace(block=1 << bits), -1, every, None)
    return multiplied_out(q, dtype).flatten()


def decode(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    """`multiplied_out`, as one look-up where the scales are single bytes."""
    q = plain(q)
    if q.scales.dtype != torch.uint8 or q.global_scale is not None:
        return multiplied_out(q, dtype)
    add = functools.partial(torch.add, alpha=1 << q.format.element.storage_bits)
    index = geometry(q).combine(add, _unpacked(q), q.scales.int())
    return codes.look_up(constant(_every_value, q.device, q.format, dtype), index)
