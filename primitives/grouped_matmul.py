"""One matrix product for each group of rows."""

from typing import Any, cast

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.core.validation import check_operand
from mxarray.primitives import plans
from mxarray.primitives.backends.base import Multiply
from mxarray.primitives.groups import groups_for
from mxarray.primitives.matmul import blocked_axes, check_contraction, for_kernels, is_for_kernels
from mxarray.primitives.primitive import Context, Primitive, Tensors

_NAME = "grouped_matmul"
_REQUANTIZE = "Pass the same groups to mx.quantize and to mx.grouped_matmul."


def check(a: Operand, b: Operand, groups: Groups) -> Groups:
    """Check a call, and return its groups on the operands' device."""
    check_operand(_NAME, "a", a)
    check_operand(_NAME, "b", b)
    if a.ndim != 2 or b.ndim not in (2, 3):
        raise ValueError(
            f"{_NAME}: needs [T, K] x [G, K, N] or [K, T] x [T, N], got shapes {tuple(a.shape)} and "
            f"{tuple(b.shape)}. Flatten the tokens to one axis, or use mx.vmap."
        )
    check_contraction(_NAME, a, b)
    groups = groups_for(_NAME, groups, _rows(a, b), a.device)
    count = groups.ends.shape[0]
    if b.ndim == 3 and b.shape[0] != count:
        raise ValueError(f"{_NAME}: needs one weight for each of the {count} groups, got {b.shape[0]}.")
    token_axes = (-2, None) if b.ndim == 3 else (-1, -2)
    for name, operand, axis in zip("ab", (a, b), token_axes, strict=True):
        if isinstance(operand, QuantizedTensor):
            _check_split(name, operand, axis, count)
    return groups


def _check_split(name: str, q: QuantizedTensor, token_axis: int | None, count: int) -> None:
    if q.groups is None:
        if token_axis in blocked_axes(q) and q.format.block != "tensor":
            raise ValueError(
                f"{_NAME}: {name} is blocked along the tokens without groups, so a block could span two "
                "groups. Quantize the [T, ...] tensor with axis=-2 and groups=groups."
            )
    elif token_axis is None:
        raise ValueError(f"{_NAME}: the weights [G, K, N] must be quantized without groups, but have them.")
    elif q.group_axis != token_axis:
        raise ValueError(
            f"{_NAME}: the tokens of {name} are on axis {token_axis}, but its groups split axis "
            f"{q.group_axis}. Quantize a tensor whose rows are the tokens, then use .mT where needed."
        )
    elif q.groups.ends.shape[0] != count:
        raise ValueError(
            f"{_NAME}: got {count} groups, but {name} was quantized with {len(q.groups)}. {_REQUANTIZE}"
        )


def grouped_matmul(a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
    """The product of operands blocked along either of their last two axes."""
    return _GROUPED_MATMUL(for_kernels(a), for_kernels(b), groups, dtype=dtype)[0]


def plan(a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> Multiply | None:
    """`grouped_matmul` for plain memory of these signatures, if the backend has a plan."""
    if not is_for_kernels(a, b):
        return None
    run = _plan(_GROUPED_MATMUL.context(a, b, groups, dtype=dtype), a, b, groups, dtype)
    if run is None or a.device.type == "cpu":
        return run
    rows, device = _rows(a, b), a.device
    return lambda a, b, groups: run(a, b, groups_for(_NAME, cast(Groups, groups), rows, device))


def _plan(context: Context, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> Multiply | None:
    rows = _rows(a, b)
    if (run := context.backend.plan_product(a, b, groups, dtype)) is None:
        return None

    def checked(a: Operand, b: Operand, groups: Any) -> torch.Tensor:
        _check_sizes(context, a, b, groups, rows)
        return run(a, b, groups)

    return checked


def _rows(a: Operand, b: Operand) -> int:
    return a.shape[0] if b.ndim == 3 else b.shape[0]


def _check_sizes(context: Context, a: Operand, b: Operand, groups: Groups, rows: int) -> None:
    context.check_groups(groups, rows)
    for name, operand in (("a", a), ("b", b)):
        own = operand.groups if isinstance(operand, QuantizedTensor) else None
        if own is None or own is groups:
            continue
        if context.can_read(groups) and own.ends.tolist() != groups.ends.tolist():
            raise ValueError(
                f"{_NAME}: got counts {groups.counts.tolist()}, but {name} was quantized with "
                f"{own.counts.tolist()}. {_REQUANTIZE}"
            )


def _run(context: Context, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> Tensors:
    if run := plans.eager(_plan, (a, b, groups), (context, dtype), context, a, b, groups, dtype):
        return [run(a, b, groups)]
    _check_sizes(context, a, b, groups, _rows(a, b))
    return [context.backend.grouped_matmul(a, b, groups, dtype)]


def _shapes(_: Context, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> Tensors:
    stack = () if b.ndim == 3 else groups.ends.shape
    return [groups.ends.new_empty((*stack, a.shape[0], b.shape[-1]), dtype=dtype)]


_GROUPED_MATMUL = Primitive(_NAME, _run, _shapes)
