"""`npu_anti_mx_quant`, the MX decoder of an Ascend 950."""

import torch

from mxarray import formats
from mxarray.core.tensor import QuantizedTensor
from mxarray.primitives import layouts
from mxarray.primitives.backends.npu import dtypes, mx_products
from mxarray.primitives.backends.npu.chips import Capabilities, vendor

# Not E5M2: the kernel overflows to infinity, and saturating that would also change E5M2's own infinities.
_ELEMENTS = (formats.e4m3, formats.e2m1, formats.e1m2)


def refusal(capabilities: Capabilities, q: QuantizedTensor) -> str | None:
    if reason := capabilities.lacks("the decoding kernel", "MX decoder", since=(9, 1)):
        return reason
    format, is_even = q.format, q.format.element.bits == 8 or q.shape[-1] % 2 == 0
    if not (format.is_mx and format.element in _ELEMENTS and format.run and format.run % 32 == 0):
        return f"the decoding kernel takes MX blocks of E4M3 or FP4, got {format}"
    if q.axis != -1 or q.global_scale is not None or q.ndim > 7 or 0 in q.shape or not is_even:
        return "the decoding kernel needs blocks along stored rows of whole bytes, and no global scale"
    return None


def decode(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    """On the way to 16 bits the kernel turns NaN into zero, unless it goes from FP4 to bfloat16."""
    q, limit = mx_products.paired(layouts.row_major(q)), torch.finfo(dtype).max
    keeps_nan = q.format.element.bits == 4 and dtype == torch.bfloat16
    values: torch.Tensor = vendor().npu_anti_mx_quant(
        dtypes.codes(q),
        dtypes.dense(q.scales),
        dst_type=dtype if keeps_nan else torch.float32,
        src_type=dtypes.DTYPES[q.format.element].code,
    )
    return values.clamp_(-limit, limit).to(dtype)
