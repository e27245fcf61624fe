"""The blockwise Hadamard transform. It is orthogonal, so its gradient is its inverse."""

import torch

from mxarray.core.errors import check_float_tensor, negative_axis
from mxarray.core.groups import Groups
from mxarray.formats import Hadamard
from mxarray.primitives.groups import groups_of_rows
from mxarray.primitives.rotate import rotate
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.tracing import traceable


@traceable
def apply_rotation(
    rotation: Hadamard,
    x: torch.Tensor,
    axis: int,
    groups: Groups | None,
    key: torch.Tensor | None,
    inverse: bool,
) -> torch.Tensor:
    check_float_tensor("Hadamard", "x", x)
    axis, groups = negative_axis("Hadamard", axis, x.ndim), groups_of_rows("Hadamard", x, groups)
    return _rotate(x, groups, rotation.sign_vector(key, x.device), axis, inverse)


_rotate: custom_vjp[torch.Tensor] = custom_vjp(rotate, nondiff_argnums=(1, 2, 3, 4))
_rotate.defvjp(
    lambda *arguments: (rotate(*arguments), None),
    lambda groups, signs, axis, inverse, _, g: (_rotate(g, groups, signs, axis, not inverse),),
)
