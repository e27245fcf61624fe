"""Products of matrices, with batch dimensions."""

from typing import Any

import torch

from mxarray.core.errors import check_float_tensor
from mxarray.core.tensor import Operand, QuantizedTensor, stored
from mxarray.core.validation import check_operand, check_same_device
from mxarray.primitives.axes import unsqueeze
from mxarray.primitives.dequantize import dequantize
from mxarray.primitives.primitive import Context, Primitive, Tensors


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
        if isinstance(operand, QuantizedTensor) and operand.axis != axis:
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
    check_float_tensor("matmul", "bias", bias)
    check_same_device("matmul", a=a, bias=bias)
    shape = (*_batch_shape(a, b), *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    if bias.ndim > len(shape) or any(
        n not in (m, 1) for n, m in zip(bias.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"matmul: bias must broadcast to the result, {shape}, got {tuple(bias.shape)}.")


def matmul(a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """The product of operands of at least two dimensions, blocked along either of their last two axes."""
    return _MATMUL(_with_one_split(a), _with_one_split(b), bias, dtype=dtype)[0]


def _with_one_split(operand: Operand) -> Operand:
    """Kernels take one split for all matrices, and a result of vmap has one for each."""
    if isinstance(operand, QuantizedTensor) and operand.groups is not None and operand.groups.ends.ndim > 1:
        return dequantize(operand, torch.float32)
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


def _run(context: Context, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> Tensors:
    for operand in (a, b):
        if isinstance(operand, QuantizedTensor):
            context.check_groups(operand.groups, stored(operand).shape[-2])
    return [context.backend.matmul(a, b, bias, dtype)]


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
