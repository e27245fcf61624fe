"""The device's own NZ storage."""

import contextlib
from collections.abc import Iterator

import torch

from mxarray import formats
from mxarray.core.layouts import NZ, Layout
from mxarray.core.tensor import QuantizedTensor
from mxarray.primitives import layouts
from mxarray.primitives.backends.npu import dtypes
from mxarray.primitives.backends.npu.chips import ALL, Capabilities, installed, vendor

_ND, _NZ = 2, 29
FP4_TILES = NZ.replace(c0=64)


def available(capabilities: Capabilities, q: QuantizedTensor, layout: Layout) -> bool:
    """Whether some product takes such weights. Other tensors keep their tiles as ordinary bytes."""
    shape, element = q.shape, q.format.element
    if len(shape) > 3 or min(shape[-2:]) <= 2 or 0 in shape:
        return False
    if q.format == formats.mxfp4_dual:
        return (
            layout == FP4_TILES and len(shape) == 2 and not capabilities.lacks("NZ", "dual-level operators")
        )
    if q.format.outer is not None or not (q.format.is_mx or q.format.scale is torch.float32):
        return False
    if element == formats.int8 and not q.format.is_mx:
        return layout.c0 == 32 and capabilities.chip in ALL
    if capabilities.lacks("NZ", "4-bit NZ"):
        return False
    if element == formats.e2m1 and q.format.is_mx:  # CANN 9.0 cannot cast these back
        return shape[-2] % 64 == shape[-1] % 64 == 0 and capabilities.cann >= (9, 1 if layout.c0 == 32 else 2)
    return layout.c0 == 32 and (
        element == formats.e4m3 or (element == formats.hif8 and capabilities.cann >= (9, 1))
    )


def only_as(w: QuantizedTensor, layout: Layout | None) -> QuantizedTensor:
    """`w` as it is if the device holds it in `layout`, which a kernel takes. Otherwise row-major."""
    return w if w._device_tiles and w.layout == layout else layouts.row_major(w)


@contextlib.contextmanager
def _internal_formats() -> Iterator[None]:
    """Before the 950, a cast to NZ does nothing unless this switch is on. It has no public getter."""
    if installed().chip == "950" or vendor()._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"enable":
        yield
        return
    vendor().npu.config.allow_internal_format = True
    try:
        yield
    finally:
        vendor().npu.config.allow_internal_format = False


def _cast(q: QuantizedTensor, data: torch.Tensor, layout: Layout, format: int) -> torch.Tensor:
    dtype, tags = dtypes.DTYPES[q.format.element], {}
    # A tile is 32 bytes wide, unless the cast is told that 4-bit codes will meet 8-bit activations.
    if q.format.element.storage_bits == 4 and layout.c0 == 32:
        tags["input_dtype"] = dtype.code
        if format == _NZ:
            tags["customize_dtype"] = dtypes.DTYPES[formats.e4m3].code
    storage = torch.int8 if q.format == formats.mxfp4_dual else dtype.storage  # as its product takes them
    result: torch.Tensor = vendor().npu_format_cast(data.view(storage), format, **tags)
    return result.view(torch.uint8)


@_internal_formats()
def to_tiles(q: QuantizedTensor, layout: Layout) -> torch.Tensor:
    # The cast keeps its input's storage offset. Before the 950 it tiles a view in the shape of its base.
    is_safe = installed().chip == "950" and q.data.storage_offset() == 0 and q.data.is_contiguous()
    return _cast(q, q.data if is_safe else q.data.clone(memory_format=torch.contiguous_format), layout, _NZ)


@_internal_formats()
def cast_plain(w: torch.Tensor) -> torch.Tensor:
    """A float matrix in NZ."""
    result: torch.Tensor = vendor().npu_format_cast(w.clone(memory_format=torch.contiguous_format), _NZ)
    return result


def from_tiles(q: QuantizedTensor) -> torch.Tensor:
    return _cast(q, q.data, q.layout, _ND)
