"""The gradient rule of `mx.project`. With `operands.py` it needs only public functions: copy it."""

from typing import Any

import torch

from mxarray.core.groups import Groups
from mxarray.training.operands import copies, input_copies, input_gradient, request, split_keys, weight_copies
from mxarray.training.prepared import PreparedWeight
from mxarray.training.recipe import Recipe
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.rules.products import grouped_matmul, matmul


def _product(a: Any, b: Any, groups: Groups | None, dtype: torch.dtype) -> torch.Tensor:
    return matmul(a, b, out_dtype=dtype) if groups is None else grouped_matmul(a, b, groups, dtype)


def _forward(needs: Any, x: torch.Tensor, w: Any, groups: Groups | None, recipe: Recipe, key: Any) -> Any:
    (need_dx, need_dw), keys = needs, split_keys(key)
    if isinstance(w, PreparedWeight):
        w_k, w_n, w_mask = w.forward, w.dgrad if need_dx else None, None
        for name, rotation_key in w.rotation_keys.items():  # the other operand must turn as the weight did
            keys[name] = (*keys[name][:2], rotation_key)
    else:
        w_k, w_n, w_mask = weight_copies(w, recipe, keys, need_dx, need_dw)
    requests = request(recipe, keys, "forward", 0, -1), need_dw and request(recipe, keys, "wgrad", 0, -2)
    x_rows, x_columns, x_mask = input_copies(x, groups, recipe, *requests, need_dx)
    flipped = isinstance(w, torch.Tensor) and w.stride(-2) < w.stride(-1)
    return _product(x_rows, w_k, groups, x.dtype), (x_columns, w_n, x_mask, w_mask, keys, w.dtype, flipped)


def _backward(needs: Any, groups: Groups | None, recipe: Recipe, _: Any, saved: Any, dy: torch.Tensor) -> Any:
    (need_dx, need_dw), (x_columns, w_n, x_mask, w_mask, keys, w_dtype, flipped) = needs, saved
    requests = (
        need_dx and request(recipe, keys, "dgrad", 0, -1),
        need_dw and request(recipe, keys, "wgrad", 1, -2),
    )
    (dy_rows, dy_columns), dx, dw = copies(dy, groups, *requests), None, None
    if need_dx:
        dx = input_gradient(_product(dy_rows, w_n.mT, groups, dy.dtype), x_mask, groups, recipe, keys, -1)
    if need_dw and flipped:  # a transposed view gets its gradient in its own order
        dw = _product(dy_columns.mT, x_columns, groups, w_dtype)
        dw = input_gradient(dw, None if w_mask is None else w_mask.mT, None, recipe, keys, -1).mT
    elif need_dw:
        dw = input_gradient(
            _product(x_columns.mT, dy_columns, groups, w_dtype), w_mask, None, recipe, keys, -2
        )
    return dx, dw


def _project(x: torch.Tensor, w: Any, groups: Groups | None, recipe: Recipe, key: Any) -> torch.Tensor:
    y: torch.Tensor = _forward((False, False), x, w, groups, recipe, key)[0]
    return y


rule = custom_vjp(_project, nondiff_argnums=(2, 3, 4))
rule.defvjp(_forward, _backward, needs_grad=True)
