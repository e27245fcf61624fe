"""Float32 scales that are constant along the summed axis can be applied after a product.

What remains are bare codes, which are exact in bfloat16, and for integers give exact sums.
"""

from typing import Any, NamedTuple

import torch

from mxarray.core import row_indices
from mxarray.core.blocks import zero_past_groups
from mxarray.core.geometry import WHOLE
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor, evolve, geometry, parts_of, stored
from mxarray.formats import Integer
from mxarray.formats.element import significant_bits


class Factors(NamedTuple):
    """`a @ b` is `(self.a @ self.b) * columns * rows`. An operand that has no such scales stays whole."""

    a: Any
    b: Any
    rows: torch.Tensor | None
    """`[..., M or 1, 1]`"""
    columns: torch.Tensor | None
    """`[..., 1, N or 1]`. For a weight gradient, both have the groups, or 1, as their first axis."""


def _has_one_group(q: QuantizedTensor, summed: int, by_group: bool) -> bool:
    """Whether each sum stays within one of the operand's groups."""
    return by_group or q.group_axis != summed


def is_outer(q: Operand, summed: int, by_group: bool) -> bool:
    """Whether the scales of `q` factor out of a sum along axis `summed`, or out of each group's sum."""
    if not (isinstance(q, QuantizedTensor) and q.format.scaling._is_plain_factor and q.global_scale is None):
        return False
    axis = -3 - summed if q.transposed else summed
    return geometry(stored(q)).spans.get(axis, 1) is None and _has_one_group(q, summed, by_group)


def are_integers(a: Operand, b: Operand, by_group: bool = False) -> bool:
    """Whether the product is one sum of integers for each result."""
    pairs = ((a, -1), (b, -2))
    return all(
        isinstance(q, QuantizedTensor)
        and type(q.format.element) is Integer
        and q.format.element.fraction_bits == 0
        and is_outer(q, axis, by_group)
        for q, axis in pairs
    )


def largest_term(a: QuantizedTensor, b: QuantizedTensor) -> int:
    """A bound on the product of two codes, less their zero points."""
    first, second = (1 << q.format.element.bits - (q.zero_point is None) for q in (a, b))
    return first * second


def outer(part: torch.Tensor, q: QuantizedTensor, summed: int, by_group: bool) -> torch.Tensor:
    """The scales or zero points of an operand that `is_outer`, shaped to broadcast against the product."""
    return _broadcast(part.mT if q.transposed else part, q, summed, by_group, q.format.covers_matrix)


def _broadcast(
    part: torch.Tensor, q: QuantizedTensor, summed: int, by_group: bool, is_wide: bool
) -> torch.Tensor:
    """`part` is in the stored orientation. If it `is_wide`, its rows stand for groups."""
    if by_group and q.groups is not None:
        return part.unsqueeze(summed)
    if q.groups is not None and is_wide:
        part = part.index_select(-2, row_indices.scale_index(stored(q).shape[-2], None, q.groups, q.device))
    part = zero_past_groups(part, q.groups)
    part = part.mT if q.transposed else part
    return part[None] if by_group else part


def _global_scale_factors(q: QuantizedTensor, summed: int, by_group: bool) -> bool:
    is_constant = q.format.outer_extent == WHOLE or (q.format.outer_extent == (1, None) and q.axis == summed)
    return is_constant and _has_one_group(q, summed, by_group)


def _factor(q: Operand, summed: int, by_group: bool) -> tuple[Operand, torch.Tensor | None]:
    if not isinstance(q, QuantizedTensor):
        return q, None
    if q.global_scale is not None and _global_scale_factors(q, summed, by_group):
        cover = geometry(stored(q)).outer
        grid = parts_of(stored(q))["global_scale"].reshape(cover.scale_shape)
        return evolve(q, global_scale=None), _broadcast(grid, q, summed, by_group, cover.block.across != 1)
    if not is_outer(q, summed, by_group):
        return q, None
    return evolve(q, scales=torch.ones_like(q.scales)), outer(q.scales, q, summed, by_group)


def factored(a: Operand, b: Operand, by_group: bool = False) -> Factors:
    (left, rows), (right, columns) = _factor(a, -1, by_group), _factor(b, -2, by_group)
    return Factors(left, right, rows, columns)


def _fits_bfloat16(q: Operand, summed: int, by_group: bool) -> bool:
    if not isinstance(q, QuantizedTensor):
        return q.dtype == torch.bfloat16
    if is_outer(q, summed, by_group):
        return significant_bits(q.format.grid) <= 8
    return q.format.fits_bfloat16 and (q.global_scale is None or _global_scale_factors(q, summed, by_group))


def fit_bfloat16(a: Operand, b: Operand, by_group: bool) -> bool:
    """Whether the values that remain after factoring are exact in bfloat16, extreme scales aside."""
    return _fits_bfloat16(a, -1, by_group) and _fits_bfloat16(b, -2, by_group)


def for_each_token(factors: Factors, groups: Groups) -> Factors:
    """The factors of `[T, K] x [G, K, N]`, with each weight's scales on the rows of its group."""
    if factors.columns is None:
        return factors
    index = row_indices.scale_index(factors.a.shape[0], None, groups, groups.device)
    return factors._replace(columns=factors.columns[:, 0].index_select(0, index))


def finish(
    sums: torch.Tensor,
    rows: torch.Tensor | None,
    columns: torch.Tensor | None,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Scale the sums, in the Ascend's order. An integer bias joins them before that, any other after."""
    if bias is not None and not bias.is_floating_point():
        sums, bias = sums.long() + bias, None
        sums = sums.clamp(-(2**31), 2**31 - 1) if dtype == torch.int32 else sums
    if dtype.is_floating_point:
        for scale in (columns, rows):
            sums = sums if scale is None else sums.float() * scale
    return (sums if bias is None else sums.float() + bias.float()).to(dtype)


def finish_groups(sums: torch.Tensor, factors: Factors, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
    if sums.ndim == 3 or (factors.rows is None and factors.columns is None):
        return finish(sums, *factors[2:], None, dtype)
    return zero_past_groups(finish(sums, *for_each_token(factors, groups)[2:], None, dtype), groups)


def requantize(
    sums: torch.Tensor, factors: Factors, zero_point: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """int32 sums as int8. NaN becomes the zero point."""
    sums = sums if bias is None else sums.long() + bias
    scaled = sums.float() * (factors.rows * factors.columns)  # type: ignore[operator]
    return (scaled.nan_to_num(0).round() + zero_point).clamp(-128, 127).to(torch.int8)


def truncated(scales: torch.Tensor) -> torch.Tensor:
    """float32 with 10 mantissa bits, which is what an Ascend's packed 64-bit scale holds."""
    return (scales.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)
