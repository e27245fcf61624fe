"""Matrix products. Their gradients are those of the product of the decoded operands.

The cotangent is not quantized here. `mx.project` is the rule that does that.
"""

from typing import Any

import torch

from mxarray.core.errors import check_dtype
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand
from mxarray.primitives import grouped_matmul as grouped
from mxarray.primitives import matmul as dense
from mxarray.primitives.axes import unsqueeze
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.tracing import traceable

Needs = tuple[bool, ...]


def _result_dtype(operation: str, a: Operand, out_dtype: torch.dtype | None) -> torch.dtype:
    dtype = a.dtype if out_dtype is None else out_dtype
    check_dtype(operation, "out_dtype", dtype)
    return dtype


@traceable
def matmul(
    a: Operand, b: Operand, bias: torch.Tensor | None = None, out_dtype: torch.dtype | None = None
) -> torch.Tensor:
    """`a @ b + bias`, with the shapes and broadcasting of `torch.matmul`.

    Each side is a plain tensor, or a quantized one blocked along the axis that is summed. The sum is
    taken in float32 and rounded once, to `out_dtype`, by default the dtype of `a`.
    """
    dense.check(a, b, bias)
    dtype = _result_dtype("matmul", a, out_dtype)
    left = unsqueeze(a, 0) if a.ndim == 1 else a
    right = unsqueeze(b, 0).mT if b.ndim == 1 else b
    vector_axes = [axis for axis, operand in ((-1, b), (-2, a)) if operand.ndim == 1]
    for axis in vector_axes:
        bias = bias if bias is None or bias.ndim == 0 else bias.unsqueeze(axis)
    result = _matmul(left, right, bias, dtype)
    return result.squeeze(vector_axes) if vector_axes else result


def _matmul_fwd(needs: Needs, a: Operand, b: Operand, bias: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    types = [None if value is None else (list(value.shape), value.dtype) for value in (a, b, bias)]
    return dense.matmul(a, b, bias, dtype), (a if needs[1] else None, b if needs[0] else None, types)


def _summed_product(a: Operand, b: Operand, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """`a @ b`, summed in float32 over the batch dimensions that `shape` was broadcast along."""
    if dense.result_shape(a, b) == tuple(shape):
        return dense.matmul(a, b, None, dtype)
    return dense.matmul(a, b, None, torch.float32).sum_to_size(shape).to(dtype)


def _matmul_bwd(needs: Needs, _: torch.dtype, residuals: Any, g: torch.Tensor) -> tuple[Any, ...]:
    a, b, (a_type, b_type, bias_type) = residuals
    return (
        _summed_product(g, b.mT, *a_type) if needs[0] else None,
        _summed_product(a.mT, g, *b_type) if needs[1] else None,
        g.float().sum_to_size(bias_type[0]).to(bias_type[1]) if needs[2] else None,
    )


_matmul = custom_vjp(dense.matmul, nondiff_argnums=(3,))
_matmul.defvjp(_matmul_fwd, _matmul_bwd, needs_grad=True)


@traceable
def grouped_matmul(
    a: Operand, b: Operand, groups: Groups, out_dtype: torch.dtype | None = None
) -> torch.Tensor:
    """One product for each group of the `T` tokens. The ranks decide the form:

    - `[T, K] x [G, K, N] -> [T, N]` multiplies each group's rows by its weight. With `w.mT` this is the
      input gradient. Rows past the last group give zeros.
    - `[K, T] x [T, N] -> [G, K, N]` sums over each group's tokens: the weight gradient. Quantized
      operands come from `quantize(..., axis=-2, groups=groups)`, the left one through `.mT`.
    """
    groups = grouped.check(a, b, groups)
    return _grouped_matmul(a, b, groups, _result_dtype("grouped_matmul", a, out_dtype))


def _grouped_fwd(needs: Needs, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> tuple[Any, Any]:
    residuals = (a if needs[1] else None, b if needs[0] else None, a.dtype, b.dtype)
    return grouped.grouped_matmul(a, b, groups, dtype), residuals


def _grouped_bwd(
    needs: Needs, groups: Groups, _: torch.dtype, residuals: Any, g: torch.Tensor
) -> tuple[Any, Any]:
    a, b, a_dtype, b_dtype = residuals
    da = None
    if needs[0] and g.ndim == 2:
        da = grouped.grouped_matmul(g, b.mT, groups, a_dtype)
    elif needs[0]:
        da = grouped.grouped_matmul(b, g.mT, groups, a_dtype).mT
    return da, grouped.grouped_matmul(a.mT, g, groups, b_dtype) if needs[1] else None


_grouped_matmul = custom_vjp(grouped.grouped_matmul, nondiff_argnums=(2, 3))
_grouped_matmul.defvjp(_grouped_fwd, _grouped_bwd, needs_grad=True)
