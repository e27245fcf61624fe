"""Products of decoded operands: one GEMM each, in bfloat16 where that holds the operands exactly."""

import functools
from collections.abc import Callable

import torch

from mxarray.core import row_indices
from mxarray.core.groups import Groups, wrap_ends
from mxarray.core.tensor import Operand, QuantizedTensor, stored
from mxarray.primitives import factors
from mxarray.primitives.backends import selection
from mxarray.primitives.backends.emulated import gemm

Decoder = Callable[[QuantizedTensor, torch.dtype], torch.Tensor]
"""From an untransposed value. Rows past its last group may be arbitrary in a grouped product."""

# This many products of 9-bit integers sum exactly in float32. Not every device has float64.
_EXACT_TERMS = 256


def values(decode: Decoder, operand: Operand, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    if not isinstance(operand, QuantizedTensor):
        return operand.to(dtype)
    result = decode(stored(operand), dtype)
    return result.mT if operand.transposed else result


def _decoded(decode: Decoder, a: Operand, b: Operand, dtype: torch.dtype, by_group: bool) -> factors.Factors:
    """In the result's dtype if that holds both operands exactly. The device sums in float32 either way."""
    parts, working = factors.Factors(a, b, None, None), torch.float32
    if factors.are_integers(a, b, by_group):  # their sums must not be rounded before they are scaled
        parts = factors.factored(a, b, by_group)
    elif dtype == torch.bfloat16 and factors.fit_bfloat16(a, b, by_group):
        parts, working = factors.factored(a, b, by_group), dtype
    elif all(isinstance(x, torch.Tensor) and x.dtype == dtype for x in (a, b)):
        working = dtype
    return parts._replace(a=values(decode, parts.a, working), b=values(decode, parts.b, working))


def exact_sums(
    product: Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor], a: torch.Tensor, b: torch.Tensor
) -> torch.Tensor:
    """The int64 product of integers in float32, from `product(left, right, first term)` of short pieces."""
    pieces = zip(a.split(_EXACT_TERMS, -1), b.split(_EXACT_TERMS, -2), strict=True)
    sums = (product(left, right, n * _EXACT_TERMS).long() for n, (left, right) in enumerate(pieces))
    total: torch.Tensor = functools.reduce(torch.add, sums)
    return total


def matmul(
    decode: Decoder, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    left, right, rows, columns = _decoded(decode, a, b, dtype if bias is None else torch.float32, False)
    if dtype.is_floating_point and (bias is None or bias.is_floating_point()):
        sums = gemm.dense(left, right)
    else:
        sums = exact_sums(lambda x, y, _: gemm.dense(x, y), left, right)
    return factors.finish(sums, rows, columns, bias, dtype).contiguous()


def grouped_matmul(
    decode: Decoder, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype
) -> torch.Tensor:
    parts, multiply = _decoded(decode, a, b, dtype, b.ndim == 2), selection.owner(a.device).grouped_gemm

    def piece(left: torch.Tensor, right: torch.Tensor, first: int) -> torch.Tensor:
        if right.ndim == 3:
            return multiply(left, right, groups)
        return multiply(left, right, wrap_ends(row_indices.bounded_ends(groups, b.shape[0]) - first))

    sums = (
        multiply(parts.a, parts.b, groups) if dtype.is_floating_point else exact_sums(piece, parts.a, parts.b)
    )
    return factors.finish_groups(sums, parts, groups, dtype).contiguous()
