"""Decoding of a quantized tensor."""

from typing import Any

import torch

from mxarray.core.blocks import zero_past_groups
from mxarray.core.groups import wrap_ends
from mxarray.core.tensor import QuantizedTensor, evolve, map_parts, stored
from mxarray.primitives.axes import as_matrices, swap_with_rows
from mxarray.primitives.backends.base import Decode
from mxarray.primitives.layouts import plain, row_major
from mxarray.primitives.primitive import Context, Primitive, Tensors


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    (values,) = _DEQUANTIZE(stored(q), dtype=dtype)
    return values.mT if q.transposed else values


def plan(q: QuantizedTensor, dtype: torch.dtype) -> Decode | None:
    """`dequantize` for plain memory of this signature, if the backend has a plan."""
    source = stored(q)
    if q.ndim < 2 or q._vectors or q.groups is not None or q.axis < -2:
        return None
    run = _DEQUANTIZE.context(source, dtype=dtype).backend.plan_dequantize(source, dtype)
    return run if run is None or not q.transposed else lambda q: run(q.mT).mT


def _decode(context: Context, q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    if q.ndim == 1 or q._vectors:
        rows = plain(q) if q.scale_layout == "swizzled" else row_major(q)  # those tiles mix the vectors
        return context.backend.dequantize(as_matrices(rows), dtype).squeeze(-2)
    if q.groups is not None and q.groups.ends.ndim > 1:  # a result of vmap, with a split for each example
        values = q.data.new_empty(q.shape, dtype=dtype)
        for index, ends in enumerate(q.groups.ends):
            example = map_parts(lambda part, index=index: part[index], q)  # type: ignore[misc]
            values[index] = _decode(context, evolve(example, groups=wrap_ends(ends)), dtype)
        return values
    context.check_groups(q.groups, q.shape[-2])
    if q.axis >= -2:
        return context.backend.dequantize(q, dtype)
    values = context.backend.dequantize(swap_with_rows(row_major(q), q.axis, -2), dtype).transpose(q.axis, -2)
    return zero_past_groups(values, q.groups).contiguous()


def _run(context: Context, q: QuantizedTensor, dtype: torch.dtype) -> Tensors:
    return [_decode(context, q, dtype)]


def _shapes(_: Context, q: QuantizedTensor, dtype: torch.dtype) -> Tensors:
    return [q.data.new_empty(q.shape, dtype=dtype)]


def _fold(operands: tuple[Any, ...], _: list[bool]) -> tuple[Any, ...] | None:
    groups = operands[0].groups
    return operands if groups is None or groups.ends.ndim == 1 else None


_DEQUANTIZE = Primitive("dequantize", _run, _shapes, _fold)
