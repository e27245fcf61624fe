"""Quantizing and decoding, by the format's own operators on whole tensors."""

import functools
import math
from collections.abc import Sequence

import torch

from mxarray.core import packing
from mxarray.core.blocks import outer_maxima, zero_past_groups
from mxarray.core.derived import constant
from mxarray.core.geometry import Extent, Geometry
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble, geometry
from mxarray.formats import Format, Request, search
from mxarray.formats.element import Element, look_up
from mxarray.formats.scale_type import ScaleType
from mxarray.formats.source import Encoder, Quantized, Source, Values, own_encoder
from mxarray.primitives.axes import smoothed
from mxarray.primitives.backends.emulated import rotation
from mxarray.primitives.layouts import plain


def prepared(x: torch.Tensor, groups: Groups | None, request: Request) -> torch.Tensor:
    """Smoothed and rotated."""
    x, signs = smoothed(x, groups, request.smooth), request.signs(x.device)
    return x if signs is None else rotation.rotate(x, groups, signs, request.axis, False)


def quantized(source: Source) -> Quantized:
    encoding = source.request.encoding
    return (search.quantize if encoding.scale_rule == "mse" else encoding.format.scaling._quantize)(source)


def _values(x: torch.Tensor, groups: Groups | None) -> Values:
    return Values(zero_past_groups(x, groups), groups, x.dtype)


def _packed(x: torch.Tensor, source: Source) -> QuantizedTensor:
    (codes, scales, *others), (format, axis, *_) = quantized(source), source.request.encoding
    data = packing.pack(codes, format.element.storage_bits)
    return assemble(data, scales.contiguous(), format, axis, x, source.values.groups, "plain", *others)


def quantize(
    x: torch.Tensor, groups: Groups | None, requests: Sequence[Request], encoder: Encoder = own_encoder
) -> list[QuantizedTensor]:
    shared, results = functools.cache(lambda: _values(x, groups)), []
    for request in requests:
        source = prepared(x, groups, request)
        results.append(
            _packed(x, Source(shared() if source is x else _values(source, groups), request, encoder))
        )
    return results


def quantize_with_amax(
    x: torch.Tensor, groups: Groups | None, request: Request, encoder: Encoder = own_encoder
) -> tuple[QuantizedTensor, torch.Tensor]:
    """amax comes from the maxima of the blocks, which even given scales need in order to find NaN."""
    source, format = Source(_values(x, groups), request, encoder), request.encoding.format
    cover = source.geometry._replace(block=Extent(format.across, format.along))
    return _packed(x, source), outer_maxima(source.maxima(), cover).reshape(cover.global_shape)


def unpacked(q: QuantizedTensor) -> torch.Tensor:
    return packing.unpack(q.data, q.format.element.storage_bits, q.shape[-1])


@functools.cache
def _has_infinity(element: Element) -> bool:
    return any(math.isinf(element.value(code)) for code in range(1 << element.bits))


def saturated(q: Quantized, format: Format, geometry: Geometry, dtype: torch.dtype) -> torch.Tensor:
    """The float32 values, within the range of `dtype` unless their code is infinite."""
    element, limit = format.grid, torch.finfo(dtype).max
    values = format.scaling._dequantize(q, element, geometry)
    result = values.clamp(-limit, limit)
    if _has_infinity(element):
        return torch.where(element.decode(q.codes).isinf(), values, result)
    return result


def multiplied_out(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    """The definition of decoding, for plain layouts. Rows past the last group are arbitrary."""
    parts = Quantized(unpacked(q), q.scales, q.zero_point, q.global_scale)
    return saturated(parts, q.format, geometry(q), dtype).to(dtype)


def _every_value(format: Format, dtype: torch.dtype) -> torch.Tensor:
    """The value of each code under each scale byte."""
    bits = format.element.storage_bits
    every = torch.arange(1 << bits, dtype=torch.uint8).expand(256, -1)
    scale_bytes, row = (
        torch.arange(256, dtype=torch.uint8)[:, None],
        format.replace(block=1 << bits, outer=None),
    )
    return multiplied_out(
        assemble(packing.pack(every, bits), scale_bytes, row, -1, every, None), dtype
    ).flatten()


def decode(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    """`multiplied_out`, as one look-up where the scales are single bytes."""
    q = plain(q)
    if not (
        isinstance(q.format.scaling, ScaleType) and q.scales.dtype == torch.uint8 and q.global_scale is None
    ):
        return multiplied_out(q, dtype)
    add = functools.partial(torch.add, alpha=1 << q.format.element.storage_bits)
    index = geometry(q).combine(add, unpacked(q), q.scales.int())
    return look_up(constant(_every_value, q.device, q.format, dtype), index)
