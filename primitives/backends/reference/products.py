"""Products of decoded operands, in float32."""

import itertools

import torch

from mxarray.core import blocking
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor, stored
from mxarray.primitives.backends.reference.scaling import dequantize


def _values(operand: Operand) -> torch.Tensor:
    if not isinstance(operand, QuantizedTensor):
        return operand.float()
    values = dequantize(stored(operand), torch.float32)
    return values.mT if operand.transposed else values


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a @ b


def matmul(a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    product = _product(_values(a), _values(b))
    return (product if bias is None else product + bias.float()).to(dtype).contiguous()


def grouped_matmul(a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
    left, right = _values(a), _values(b)
    rows = left.shape[0] if right.ndim == 3 else right.shape[0]
    spans = itertools.starmap(slice, itertools.pairwise([0, *blocking.bounded_ends(groups, rows).tolist()]))
    if right.ndim == 2:
        return torch.stack([_product(left[:, span], right[span]) for span in spans]).to(dtype)
    result = left.new_zeros(rows, right.shape[-1])
    for weight, span in zip(right, spans, strict=True):
        result[span] = _product(left[span], weight)
    return result.to(dtype)
