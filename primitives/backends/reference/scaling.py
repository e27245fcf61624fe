"""Block scales, and quantizing and decoding with them."""

import functools
import math

import torch

from mxarray.core import blocking, packing
from mxarray.core.elements import Element
from mxarray.core.encoding import Encoding
from mxarray.core.formats import NAN_SCALE
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble
from mxarray.primitives.axes import zero_past_groups
from mxarray.primitives.backends.reference import codes
from mxarray.primitives.layouts import plain

_TINY = torch.finfo(torch.float32).tiny


@functools.cache
def _powers(device: torch.device) -> torch.Tensor:
    """The value of each E8M0 byte."""
    values = [*(2.0 ** (byte - 127) for byte in range(NAN_SCALE)), math.nan]
    return torch.tensor(values, dtype=torch.float32, device=device)


def _scale_bytes(amax: torch.Tensor, element: Element, rule: str) -> torch.Tensor:
    fraction, exponent = torch.frexp(amax)  # amax = fraction * 2**exponent, with fraction from 0.5 to 1
    if rule == "round_up":
        exponent = exponent + (fraction > math.frexp(element.max)[0])
    elif rule == "even":  # amax itself is first rounded to the element's precision
        exponent = exponent + (fraction >= 1 - 2.0 ** -(element.precision + 2))
    byte = (exponent - 1 - element.emax + 127).clamp(0, NAN_SCALE - 1)
    byte = torch.where(amax == 0, 0, byte)
    return torch.where(amax.isfinite(), byte, NAN_SCALE)


def _scale_index(x: torch.Tensor, block: int, axis: int, groups: Groups | None) -> torch.Tensor:
    return blocking.scale_index(x.shape[axis], block, groups if axis == -2 else None, x.device)


def quantize(x: torch.Tensor, groups: Groups | None, encoding: Encoding) -> QuantizedTensor:
    format, axis, element = encoding.format, encoding.axis, encoding.format.grid
    values = zero_past_groups(x, groups).float()
    index = _scale_index(values, format.block, axis, groups)
    magnitude = torch.where(values.isnan(), math.inf, values.abs())
    amax = values.new_zeros(blocking.scale_shape(x.shape, format, axis, groups))
    amax.scatter_reduce_(axis, (index if axis == -1 else index[:, None]).expand(x.shape), magnitude, "amax")
    scales = _scale_bytes(amax, element, encoding.scale_rule)

    scale = _powers(x.device)[scales.long()].index_select(axis, index)
    scaled = values / scale
    # A negative value that underflows in the division must still round down to a non-zero code.
    scaled = torch.where((scaled == 0) & (values < 0), -_TINY, scaled)
    scaled = torch.where(scale.isnan(), 0, scaled)
    data = packing.pack(codes.encode(scaled, element, encoding.rounding), element.storage_bits)
    return assemble(data, scales.to(torch.uint8), format, axis, x.shape[-1], x.dtype, groups)


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    q, element = plain(q), q.format.grid
    elements = codes.decode(packing.unpack(q.data, element.storage_bits, q.shape[-1]), element)
    index = _scale_index(elements, q.format.block, q.axis, q.groups)
    values = elements * _powers(q.device)[q.scales.long()].index_select(q.axis, index)
    limit = torch.finfo(dtype).max
    values = torch.where(elements.isinf(), values, values.clamp(-limit, limit))
    return zero_past_groups(values, q.groups).to(dtype).contiguous()
