"""Products of matrices, with batch dimensions."""

from typing import Any

import torch

from mxarray.core.errors import check_float_tensor
from mxarray.core.tensor import Operand, QuantizedTensor, evolve, gridded_parts, stored
from mxarray.core.torch_internals import is_tracked, tree_leaves
from mxarray.core.validation import check_operand, check_same_device
from mxarray.primitives import factors, plans
from mxarray.primitives.axes import unsqueeze
from mxarray.primitives.backends.base import Multiply
from mxarray.primitives.dequantize import dequantize
from mxarray.primitives.primitive import Context, Primitive, Tensors


def blocked_axes(q: QuantizedTensor) -> tuple[int, ...]:
    return (-1, -2) if q.format.across != 1 and not q._vectors else (q.axis,)


def check_integers(operation: str, wish: str, a: Operand, b: Operand, by_group: bool = False) -> None:
    """For an integer result or bias, each result must be one sum of integers that fits in 32 bits."""
    if not (
        isinstance(a, QuantizedTensor)
        and isinstance(b, QuantizedTensor)
        and factors.are_integers(a, b, by_group)
    ):
        kinds = " and ".join(str(x.format if isinstance(x, QuantizedTensor) else x.dtype) for x in (a, b))
        raise TypeError(
            f"{operation}: {wish} needs two integer operands with one float32 scale along the summed axis, "
            f"such as mx.per_axis(mx.int8), got {kinds}."
        )
    if a.shape[-1] > (limit := (2**31 - 1) // factors.largest_term(a, b)):
        raise ValueError(
            f"{operation}: {wish} needs sums of at most {limit} terms, or int32 could overflow, got "
            f"{a.shape[-1]}. Use a floating-point out_dtype and bias."
        )


def check_contraction(operation: str, a: Operand, b: Operand) -> None:
    """Both operands must be valid, on one device, and of one length and blocked along the summed axis."""
    check_operand(operation, "a", a)
    check_operand(operation, "b", b)
    check_same_device(operation, a=a, b=b)
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"{operation}: operands must not be scalars, got shapes {_shapes_of(a, b)}.")
    b_axis = -2 if b.ndim > 1 else -1
    if a.shape[-1] != b.shape[b_axis]:
        raise ValueError(
            f"{operation}: axis -1 of a and axis {b_axis} of b must have one length, got shapes "
            f"{_shapes_of(a, b)}. For weights stored [N, K], pass w.mT."
        )
    for name, operand, axis in (("a", a, -1), ("b", b, b_axis)):
        if isinstance(operand, QuantizedTensor) and axis not in blocked_axes(operand):
            fix = f"Quantize it with axis={axis}"
            if operand.transposed:
                fix = f"It is a transpose, so quantize its source with axis={-3 - axis}"
            raise ValueError(
                f"{operation}: {name} must be blocked along the axis that is summed, {axis}, but is blocked "
                f"along axis {operand.axis}. {fix}."
            )


def check(a: Operand, b: Operand, bias: torch.Tensor | None) -> None:
    check_contraction("matmul", a, b)
    if not _broadcastable(a.shape[:-2], b.shape[:-2]):
        raise ValueError(f"matmul: batch dimensions must be equal or 1, got shapes {_shapes_of(a, b)}.")
    if bias is None:
        return
    if not (isinstance(bias, torch.Tensor) and bias.dtype == torch.int32):
        check_float_tensor("matmul", "bias", bias)
    check_same_device("matmul", a=a, bias=bias)
    shape = (*_batch_shape(a, b), *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    if bias.ndim > len(shape) or any(
        n not in (m, 1) for n, m in zip(bias.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"matmul: bias must broadcast to the result, {shape}, got {tuple(bias.shape)}.")


def matmul(a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """The product of operands of at least two dimensions, blocked along either of their last two axes."""
    return _MATMUL(for_kernels(a), for_kernels(b), bias, dtype=dtype)[0]


def is_for_kernels(*operands: Operand) -> bool:
    """Whether a backend takes them as they are, and no gradient rule is concerned with them."""
    parts = [x for operand in operands for x in tree_leaves(operand)]
    return not any(map(is_tracked, parts)) and all(for_kernels(x) is x for x in operands)


def plan(a: Operand, b: Operand, dtype: torch.dtype) -> Multiply | None:
    """`matmul` without a bias for plain memory of these signatures, if the backend has a plan."""
    if a.ndim != 2 or b.ndim != 2 or not is_for_kernels(a, b):
        return None
    return _plan(_MATMUL.context(a, b, None, dtype=dtype), a, b, dtype)


def _plan(context: Context, a: Operand, b: Operand, dtype: torch.dtype) -> Multiply | None:
    run = context.backend.plan_product(a, b, None, dtype) if a.ndim == b.ndim == 2 else None
    if run is None or all(isinstance(x, torch.Tensor) or x.groups is None for x in (a, b)):
        return run

    def checked(a: Operand, b: Operand, _: object) -> torch.Tensor:
        _check_groups(context, a, b)
        return run(a, b, None)

    return checked


def requantized_matmul(
    a: Operand, b: Operand, bias: torch.Tensor | None, zero_point: torch.Tensor
) -> torch.Tensor:
    return _REQUANTIZED(for_kernels(a), for_kernels(b), bias, zero_point)[0]


def for_kernels(operand: Operand) -> Operand:
    """Kernels take neither a split for each matrix nor a matrix's scale for each row, as vmap gives."""
    if not isinstance(operand, QuantizedTensor):
        return operand
    if operand.groups is not None and operand.groups.ends.ndim > 1:
        return dequantize(operand, torch.float32)
    if operand._vectors and operand.global_scale is not None and "global_scale" not in gridded_parts(operand):
        if operand.global_scale.shape[-1] != 1:
            return dequantize(operand, torch.float32)
        operand = evolve(operand, global_scale=operand.global_scale.squeeze(-1))
    if operand._vectors:
        return evolve(
            operand, format=operand.format.replace(block=operand.format.along or "axis"), _vectors=False
        )
    return operand


def _shapes_of(a: Operand, b: Operand) -> str:
    return f"{tuple(a.shape)} and {tuple(b.shape)}"


def _broadcastable(first: torch.Size, second: torch.Size) -> bool:
    return all(m == n or m == 1 or n == 1 for m, n in zip(first[::-1], second[::-1], strict=False))


def _batch_shape(a: Operand, b: Operand) -> tuple[int, ...]:
    rank = max(a.ndim, b.ndim, 2) - 2
    first, second = ((*[1] * rank, *x.shape[:-2])[len(x.shape[:-2]) :] for x in (a, b))
    return tuple(n if m == 1 else m for m, n in zip(first, second, strict=True))


def result_shape(a: Operand, b: Operand) -> tuple[int, ...]:
    return (*_batch_shape(a, b), a.shape[-2], b.shape[-1])


def _check_groups(context: Context, *operands: Operand) -> None:
    for operand in operands:
        if isinstance(operand, QuantizedTensor):
            context.check_groups(operand.groups, stored(operand).shape[-2])


def _run(context: Context, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> Tensors:
    if bias is None and (run := plans.eager(_plan, (a, b), (context, dtype), context, a, b, dtype)):
        return [run(a, b, None)]
    _check_groups(context, a, b)
    return [context.backend.matmul(a, b, bias, dtype)]


def _run_requantized(context: Context, a: QuantizedTensor, b: QuantizedTensor, *rest: Any) -> Tensors:
    _check_groups(context, a, b)
    return [context.backend.requantized_matmul(a, b, *rest)]


def _shapes(_: Context, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> Tensors:
    like = a.data if isinstance(a, QuantizedTensor) else a
    return [like.new_empty(result_shape(a, b), dtype=dtype)]


def _fold(operands: tuple[Any, ...], batched: list[bool]) -> tuple[Any, ...] | None:
    if not (batched[0] or batched[1]):
        return None
    rank = max(operands[i].ndim - batched[i] for i in (0, 1)) + 1
    aligned = []
    for operand, is_batched in zip(operands, batched, strict=True):
        while is_batched and operand.ndim < rank:
            operand = unsqueeze(operand, 1)
        aligned.append(operand)
    return tuple(aligned)


_MATMUL = Primitive("matmul", _run, _shapes, _fold)
_REQUANTIZED = Primitive(
    "requantized_matmul", _run_requantized, lambda context, a, b, *_: _shapes(context, a, b, None, torch.int8)
)
