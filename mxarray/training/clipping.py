"""Which values a quantization clipped."""

import torch

from mxarray.core import packing
from mxarray.core.blocks import zero_past_groups
from mxarray.core.errors import check_float_tensor
from mxarray.core.tensor import QuantizedTensor, evolve, stored
from mxarray.core.validation import check_quantized, check_same_device
from mxarray.formats.element import code_of
from mxarray.primitives import clipping, layouts
from mxarray.primitives.dequantize import dequantize
from mxarray.transforms.autograd import unlinked
from mxarray.transforms.tracing import traceable


def _limit(q: QuantizedTensor, value: float) -> torch.Tensor:
    """What `q` would decode to if every code had this value."""
    element = q.format.grid
    codes = torch.full(q.shape[-1:], code_of(element, value), dtype=torch.int32, device=q.device)
    row = packing.pack(codes.to(torch.uint8), element.storage_bits)
    return dequantize(evolve(q, data=torch.zeros_like(q.data).add_(row)), torch.float32).mul_(clipping.SLACK)


def limits(q: QuantizedTensor) -> tuple[torch.Tensor | None, torch.Tensor]:
    """The range of each value of an untransposed `q`. The lower end is None if it mirrors the upper."""
    flat, element = layouts.row_major(unlinked(q)), q.format.grid
    return None if element.min == -element.max else _limit(flat, element.min), _limit(flat, element.max)


@traceable
def clipped(x: torch.Tensor, q: QuantizedTensor) -> torch.Tensor:
    """A bool mask of the values of `x` that lie outside the range of their scale in `q`, its quantization."""
    check_float_tensor("clipped", "x", x)
    check_quantized("clipped", q)
    check_same_device("clipped", x=x, q=q)
    if x.shape != q.shape:
        raise ValueError(f"clipped: needs the source of q, of shape {tuple(q.shape)}, got {tuple(x.shape)}.")
    values = (x.mT if q.transposed else x).detach()
    if (mask := clipping.clipped(values, stored(q))) is None:
        low, high = limits(stored(q))
        mask = values.abs() > high if low is None else (values > high) | (values < low)
        mask = zero_past_groups(mask, q.groups).bool()
    return mask.mT if q.transposed else mask
