"""The device's own NZ storage."""

import torch

from mxarray.core import elements
from mxarray.core.layouts import Layout
from mxarray.core.tensor import QuantizedTensor
from mxarray.primitives.backends.npu import dtypes
from mxarray.primitives.backends.npu.chips import Capabilities, vendor

_ND, _NZ = 2, 29


def available(capabilities: Capabilities, q: QuantizedTensor, layout: Layout) -> bool:
    """Whether some product takes such weights. Other tensors keep their tiles as ordinary bytes."""
    shape, element = q.shape, q.format.element
    if len(shape) > 3 or min(shape[-2:]) <= 2 or 0 in shape or capabilities.lacks("NZ", "4-bit NZ"):
        return False
    if element == elements.e2m1:
        return shape[-2] % 64 == shape[-1] % 64 == 0
    return element == elements.e4m3 and layout.c0 == 32


def _cast(q: QuantizedTensor, data: torch.Tensor, layout: Layout, format: int) -> torch.Tensor:
    dtype, tags = dtypes.DTYPES[q.format.element], {}
    # A tile is 32 bytes wide, unless the cast is told that 4-bit codes will meet 8-bit activations.
    if q.format.element.storage_bits == 4 and layout.c0 == 32:
        tags["input_dtype"] = dtype.code
        if format == _NZ:
            tags["customize_dtype"] = dtypes.DTYPES[elements.e4m3].code
    result: torch.Tensor = vendor().npu_format_cast(data.view(dtype.storage), format, **tags)
    return result.view(torch.uint8)


def to_tiles(q: QuantizedTensor, layout: Layout) -> torch.Tensor:
    # The cast keeps its input's storage offset, and leaves a view of other sizes uncast.
    if q.data.storage_offset() == 0 and q.data.is_contiguous():
        tiles = _cast(q, q.data, layout, _NZ)
        if vendor().get_npu_format(tiles) != _ND:
            return tiles
    return _cast(q, q.data.clone(memory_format=torch.contiguous_format), layout, _NZ)


def from_tiles(q: QuantizedTensor) -> torch.Tensor:
    return _cast(q, q.data, q.layout, _ND)
