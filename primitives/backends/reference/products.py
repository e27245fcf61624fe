"""Products of decoded operands, in float32, and exact products of integer codes."""

import functools
import itertools

import torch

from mxarray.core import blocking
from mxarray.core.groups import Groups
from mxarray.core.packing import extended
from mxarray.core.tensor import Operand, QuantizedTensor, stored
from mxarray.primitives import factors
from mxarray.primitives.backends.reference.scaling import dequantize

# This many products of 9-bit integers sum exactly in float32. Not every device has float64.
_EXACT_TERMS = 256


def values(operand: Operand, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    if not isinstance(operand, QuantizedTensor):
        return operand.to(dtype)
    result = dequantize(stored(operand), dtype)
    return result.mT if operand.transposed else result


def _product(a: torch.Tensor, b: torch.Tensor, integers: bool) -> torch.Tensor:
    with torch.autocast(a.device.type, enabled=False):
        if not integers:
            return a @ b
        pieces = zip(a.split(_EXACT_TERMS, -1), b.split(_EXACT_TERMS, -2), strict=True)
        sums = ((left @ right).long() for left, right in pieces)
        total: torch.Tensor = functools.reduce(torch.add, sums)
        return total


def _operands(a: Operand, b: Operand, by_group: bool) -> tuple[factors.Factors, bool]:
    integers = factors.are_integers(a, b, by_group)
    return factors.factored(a, b, by_group) if integers else factors.Factors(a, b, None, None), integers


def matmul(a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    (a, b, rows, columns), integers = _operands(a, b, False)
    return factors.finish(_product(values(a), values(b), integers), rows, columns, bias, dtype).contiguous()


def grouped_matmul(a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
    parts, integers = _operands(a, b, b.ndim == 2)
    left, right = values(parts.a), values(parts.b)
    rows = left.shape[0] if right.ndim == 3 else right.shape[0]
    spans = itertools.starmap(slice, itertools.pairwise([0, *blocking.bounded_ends(groups, rows).tolist()]))
    if right.ndim == 2:
        sums = torch.stack([_product(left[:, span], right[span], integers) for span in spans])
    else:
        sums = torch.cat([_product(left[span], w, integers) for w, span in zip(right, spans, strict=True)])
        sums = extended(sums, -2, rows - len(sums))
    return factors.finish_groups(sums, parts, groups, dtype).contiguous()
