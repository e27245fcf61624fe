"""Products with a plain operand: the other is decoded on the device, for its ordinary matmul."""

import torch

from mxarray.core.tensor import Operand, QuantizedTensor, stored
from mxarray.primitives.backends.npu import calls, dtypes
from mxarray.primitives.backends.reference.scaling import dequantize


def _working_dtype(a: Operand, b: Operand, dtype: torch.dtype) -> torch.dtype:
    """The result's dtype if it holds both operands exactly. The device sums in float32 either way."""
    exact = [torch.bfloat16 if isinstance(x, QuantizedTensor) else x.dtype for x in (a, b)]
    return dtype if exact == [dtype, dtype] else torch.float32


def _values(operand: Operand, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(operand, QuantizedTensor):
        return operand.to(dtype)
    values = dequantize(stored(operand), dtype)
    return values.mT if operand.transposed else values


def decoded(a: Operand, b: Operand, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    working = _working_dtype(a, b, dtype)
    return _values(a, working), _values(b, working)


def matmul(a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    left, right = decoded(a, b, dtype if bias is None else torch.float32)
    with torch.autocast(a.device.type, enabled=False):
        product = left @ right
    return (product if bias is None else product + bias.float()).to(dtype).contiguous()


def grouped_matmul(
    x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    if weight.ndim == 2:
        x, weight = dtypes.dense(x.mT).mT, dtypes.dense(weight)
    else:
        x, weight = (
            dtypes.dense(x),
            dtypes.dense(weight.mT).mT if weight.mT.is_contiguous() else dtypes.dense(weight),
        )
    return calls.grouped_matmul(x, weight, ends).to(dtype)
