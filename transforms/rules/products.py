"""Matrix products. Their gradients are those of the product of the decoded operands.

The cotangent is not quantized here. `mx.project` is the rule that does that.
"""

from typing import Any

import torch

from mxarray.core.errors import FLOAT_DTYPES
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor, evolve
from mxarray.formats import int8
from mxarray.primitives import factors, given, plans
from mxarray.primitives import grouped_matmul as grouped
from mxarray.primitives import matmul as dense
from mxarray.primitives.axes import unsqueeze
from mxarray.primitives.backends.base import Multiply
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.tracing import traceable

Needs = tuple[bool, ...]


def _result_dtype(
    operation: str, a: Operand, out_dtype: torch.dtype | None, *requantization: Any
) -> torch.dtype:
    dtype = a.dtype if out_dtype is None else out_dtype
    if dtype not in (*FLOAT_DTYPES, torch.int32, torch.int8):
        raise TypeError(
            f"{operation}: out_dtype must be torch.float32, torch.bfloat16 or torch.float16, or for integer "
            f"operands torch.int32 or torch.int8, got {dtype!r}."
        )
    if dtype != torch.int8 and any(value is not None for value in requantization):
        raise ValueError(f"{operation}: out_scale and out_zero_point need out_dtype=torch.int8, got {dtype}.")
    return dtype


def _requantization(
    operation: str, b: Any, scale: Any, zero_point: Any
) -> tuple[QuantizedTensor, torch.Tensor]:
    """`b` with its scales in units of the result's, and the result's zero point for each column."""
    shape = (b.shape[-1],)
    if b.transposed and b.groups is not None:
        raise ValueError(
            f"{operation}: out_dtype=torch.int8 needs groups that do not split the columns of b."
        )
    zero_point = given.as_zero_point(
        operation, "out_zero_point", 0 if zero_point is None else zero_point, int8
    )
    if scale is not None:
        scale = given.as_scale(operation, "out_scale", scale, positive=True)
        given.fitted(operation, "out_scale", scale, shape, b.device)
        scales = b.scales / scale.detach().to(b.device)
        if scales.shape != b.scales.shape:  # one scale becomes one for each column
            b = evolve(b, format=b.format.replace(block="axis"), axis=-2)
        b = evolve(
            b, scales=scales, zero_point=None if b.zero_point is None else b.zero_point.expand_as(scales)
        )
    return b, given.fitted(operation, "out_zero_point", zero_point, shape, b.device)


def _plan(a: Operand, b: Operand, groups: Groups | None, out_dtype: torch.dtype | None) -> Multiply | None:
    if not all(isinstance(x, (torch.Tensor, QuantizedTensor)) for x in (a, b)):
        return None
    if groups is None:
        dense.check(a, b, None)
    else:
        groups = grouped.check(a, b, groups)
    if (dtype := a.dtype if out_dtype is None else out_dtype) not in FLOAT_DTYPES:
        return None
    return dense.plan(a, b, dtype) if groups is None else grouped.plan(a, b, groups, dtype)


def planned_product(
    a: Operand, b: Operand, groups: Groups | None, out_dtype: torch.dtype | None
) -> Multiply | None:
    """The plan of a product without further options, if it has one. A differentiated one has none."""
    return plans.eager(_plan, (a, b, groups), out_dtype, a, b, groups, out_dtype)


@traceable
def matmul(
    a: Operand,
    b: Operand,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    out_scale: torch.Tensor | float | None = None,
    out_zero_point: torch.Tensor | int | None = None,
) -> torch.Tensor:
    """`a @ b + bias`, with the shapes and broadcasting of `torch.matmul`.

    Each side is a plain tensor, or a quantized one blocked along the axis that is summed. The sum is
    taken in float32 and rounded to `out_dtype`, by default the dtype of `a`.

    Integer operands with one scale along that axis are summed exactly. For them an int32 `bias` joins the
    sum before it is scaled, `torch.int32` gives the unscaled sum, and `torch.int8` gives
    `round(result / out_scale) + out_zero_point`, saturated. Those two are single numbers or `[N]`.
    """
    if bias is out_scale is out_zero_point is None and (run := planned_product(a, b, None, out_dtype)):
        return run(a, b, None)
    dense.check(a, b, bias)
    dtype = _result_dtype("matmul", a, out_dtype, out_scale, out_zero_point)
    left = unsqueeze(a, 0) if a.ndim == 1 else a
    right = unsqueeze(b, 0).mT if b.ndim == 1 else b
    vector_axes = [axis for axis, operand in ((-1, b), (-2, a)) if operand.ndim == 1]
    for axis in vector_axes:
        bias = bias if bias is None or bias.ndim == 0 else bias.unsqueeze(axis)
    if not dtype.is_floating_point or (bias is not None and bias.dtype == torch.int32):
        left, right = dense.for_kernels(left), dense.for_kernels(right)
        dense.check_integers(
            "matmul", "an int32 bias" if dtype.is_floating_point else f"out_dtype={dtype}", left, right
        )
    if dtype.is_floating_point:
        result = _matmul(left, right, bias, dtype)
    elif bias is not None and bias.is_floating_point():
        raise TypeError(
            f"matmul: out_dtype={dtype} needs an int32 bias, in units of the sum, got {bias.dtype}."
        )
    elif dtype == torch.int32:
        result = dense.matmul(left, right, bias, dtype)
    else:
        right, zero_point = _requantization("matmul", right, out_scale, out_zero_point)
        result = dense.requantized_matmul(left, right, bias, zero_point)
    return result.squeeze(vector_axes) if vector_axes else result


def _matmul_fwd(needs: Needs, a: Operand, b: Operand, bias: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    types = [None if value is None else (list(value.shape), value.dtype) for value in (a, b, bias)]
    return dense.matmul(a, b, bias, dtype), (a if needs[1] else None, b if needs[0] else None, types)


def _summed_product(a: Operand, b: Operand, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """`a @ b`, summed in float32 over the batch dimensions that `shape` was broadcast along."""
    if dense.result_shape(a, b) == tuple(shape):
        return _matmul(a, b, None, dtype)
    return _matmul(a, b, None, torch.float32).sum_to_size(shape).to(dtype)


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
    a: Operand,
    b: Operand,
    groups: Groups,
    out_dtype: torch.dtype | None = None,
    *,
    out_scale: torch.Tensor | float | None = None,
    out_zero_point: torch.Tensor | int | None = None,
) -> torch.Tensor:
    """One product for each group of the `T` tokens. The ranks decide the form:

    - `[T, K] x [G, K, N] -> [T, N]` multiplies each group's rows by its weight. With `w.mT` this is the
      input gradient. Rows past the last group give zeros.
    - `[K, T] x [T, N] -> [G, K, N]` sums over each group's tokens: the weight gradient. Quantized
      operands come from `quantize(..., axis=-2, groups=groups)`, the left one through `.mT`.

    Integer results are as in `matmul`.
    """
    is_plain = out_scale is out_zero_point is None and groups is not None
    if is_plain and (run := planned_product(a, b, groups, out_dtype)):
        return run(a, b, groups)
    groups = grouped.check(a, b, groups)
    dtype, by_group = _result_dtype("grouped_matmul", a, out_dtype, out_scale, out_zero_point), b.ndim == 2
    if dtype.is_floating_point:
        return _grouped_matmul(a, b, groups, dtype)
    a, b = dense.for_kernels(a), dense.for_kernels(b)
    dense.check_integers("grouped_matmul", f"out_dtype={dtype}", a, b, by_group)
    sums = grouped.grouped_matmul(a, b, groups, torch.int32)
    if dtype == torch.int32:
        return sums
    b, zero_point = _requantization("grouped_matmul", b, out_scale, out_zero_point)
    parts = factors.factored(a, b, by_group)
    return factors.requantize(sums, parts if by_group else factors.for_each_token(parts, groups), zero_point)


def _grouped_fwd(needs: Needs, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> tuple[Any, Any]:
    residuals = (a if needs[1] else None, b if needs[0] else None, a.dtype, b.dtype)
    return grouped.grouped_matmul(a, b, groups, dtype), residuals


def _grouped_bwd(
    needs: Needs, groups: Groups, _: torch.dtype, residuals: Any, g: torch.Tensor
) -> tuple[Any, Any]:
    a, b, a_dtype, b_dtype = residuals
    da = None
    if needs[0] and g.ndim == 2:
        da = _grouped_matmul(g, b.mT, groups, a_dtype)
    elif needs[0]:
        da = _grouped_matmul(b, g.mT, groups, a_dtype).mT
    return da, _grouped_matmul(a.mT, g, groups, b_dtype) if needs[1] else None


_grouped_matmul = custom_vjp(grouped.grouped_matmul, nondiff_argnums=(2, 3))
_grouped_matmul.defvjp(_grouped_fwd, _grouped_bwd, needs_grad=True)
