"""Products of decoded operands, in float32, and exact products of integer codes."""

import itertools

import torch

from mxarray.core import row_indices
from mxarray.core.groups import Groups
from mxarray.core.packing import extended
from mxarray.core.tensor import Operand
from mxarray.primitives import factors
from mxarray.primitives.backends.emulated import gemm
from mxarray.primitives.backends.emulated.products import Decoder, exact_sums, values


def _product(a: torch.Tensor, b: torch.Tensor, integers: bool) -> torch.Tensor:
    return exact_sums(lambda left, right, _: gemm.dense(left, right), a, b) if integers else gemm.dense(a, b)


def _operands(a: Operand, b: Operand, by_group: bool) -> tuple[factors.Factors, bool]:
    integers = factors.are_integers(a, b, by_group)
    return factors.factored(a, b, by_group) if integers else factors.Factors(a, b, None, None), integers


def matmul(
    decode: Decoder, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    (a, b, rows, columns), integers = _operands(a, b, False)
    return factors.finish(
        _product(values(decode, a), values(decode, b), integers), rows, columns, bias, dtype
    ).contiguous()


def grouped_matmul(
    decode: Decoder, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype
) -> torch.Tensor:
    parts, integers = _operands(a, b, b.ndim == 2)
    left, right = values(decode, parts.a), values(decode, parts.b)
    rows = left.shape[0] if right.ndim == 3 else right.shape[0]
    spans = itertools.starmap(
        slice, itertools.pairwise([0, *row_indices.bounded_ends(groups, rows).tolist()])
    )
    if right.ndim == 2:
        sums = torch.stack([_product(left[:, span], right[span], integers) for span in spans])
    else:
        sums = torch.cat([_product(left[span], w, integers) for w, span in zip(right, spans, strict=True)])
        sums = extended(sums, -2, rows - len(sums))
    return factors.finish_groups(sums, parts, groups, dtype).contiguous()
