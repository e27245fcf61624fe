"""The blockwise Hadamard transform."""

from typing import Any

import torch

from mxarray.core.blocks import zero_past_groups
from mxarray.core.groups import Groups
from mxarray.primitives.primitive import Context, Primitive, Tensors


def rotate(
    x: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int, inverse: bool
) -> torch.Tensor:
    """The size of the transform is that of `signs`."""
    if x.ndim == 1:
        return rotate(x[None], None, signs, axis, inverse)[0]
    if axis < -2:
        moved = zero_past_groups(x, groups).transpose(axis, -2)
        return rotate(moved, None, signs, -2, inverse).transpose(axis, -2)
    return _ROTATE(x, groups, signs, axis=axis, inverse=inverse)[0]


def _run(
    context: Context, x: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int, inverse: bool
) -> Tensors:
    context.check_groups(groups, x.shape[-2])
    return [context.backend.rotate(x, groups, signs, axis, inverse)]


def _shapes(_: Context, x: torch.Tensor, *__: Any, **___: Any) -> Tensors:
    return [x.new_empty(x.shape)]


def _fold(operands: tuple[Any, ...], batched: list[bool]) -> tuple[Any, ...] | None:
    return None if batched[2] else operands


_ROTATE = Primitive("rotate", _run, _shapes, _fold)
