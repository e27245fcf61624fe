"""The gradient rule of `mx.project`. It uses public functions only: copy it and change it."""

from typing import Any

import torch

from mxarray import random
from mxarray.core.groups import Groups
from mxarray.prepared import PreparedWeight
from mxarray.recipe import Recipe
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.products import grouped_matmul, matmul
from mxarray.transforms.quantization import Quantizer, quantize_many


def _product(a: Any, b: Any, groups: Groups | None, dtype: torch.dtype) -> torch.Tensor:
    return matmul(a, b, out_dtype=dtype) if groups is None else grouped_matmul(a, b, groups, dtype)


def _copies(x: torch.Tensor, groups: Groups | None, *requests: Any) -> list[Any]:
    """One quantization for each `(wanted, quantizer, axis, key)`, or None where it is not wanted."""
    made = iter(quantize_many(x, [request[1:] for request in requests if request[0]], groups=groups))
    return [next(made) if request[0] else None for request in requests]


def _forward(needs: Any, x: torch.Tensor, w: Any, groups: Groups | None, recipe: Recipe, key: Any) -> Any:
    need_dx, need_dw = needs
    keys = [None] * 6 if key is None else random.split(key, 6)
    x_rows, x_columns = _copies(
        x, groups, (True, recipe.forward.lhs, -1, keys[0]), (need_dw, recipe.wgrad.lhs, -2, keys[4])
    )
    # A transposed view is quantized as it lies in memory, and gets its gradient in that order too.
    flipped = isinstance(w, torch.Tensor) and w.stride(-2) < w.stride(-1)
    if isinstance(w, PreparedWeight):
        w_k, w_n = w.forward, w.dgrad if need_dx else None
    else:
        # A user's function always sees [..., K, N].
        swap = flipped and all(isinstance(dot.rhs, Quantizer) for dot in (recipe.forward, recipe.dgrad))
        k, n = (-1, -2) if swap else (-2, -1)
        requests = (True, recipe.forward.rhs, k, keys[1]), (need_dx, recipe.dgrad.rhs, n, keys[3])
        copies = _copies(w.mT if swap else w, None, *requests)
        w_k, w_n = (copy.mT if swap and copy is not None else copy for copy in copies)
    y = _product(x_rows, w_k, groups, x.dtype)
    return y, (x_columns, w_n, keys[2], keys[5], w.dtype, flipped)


def _backward(needs: Any, groups: Groups | None, recipe: Recipe, _: Any, saved: Any, dy: torch.Tensor) -> Any:
    need_dx, need_dw = needs
    x_columns, w_n, dgrad_key, wgrad_key, w_dtype, flipped = saved
    dy_rows, dy_columns = _copies(
        dy, groups, (need_dx, recipe.dgrad.lhs, -1, dgrad_key), (need_dw, recipe.wgrad.rhs, -2, wgrad_key)
    )
    dx = _product(dy_rows, w_n.mT, groups, dy.dtype) if need_dx else None
    if not need_dw:
        return dx, None
    if flipped:
        return dx, _product(dy_columns.mT, x_columns, groups, w_dtype).mT
    return dx, _product(x_columns.mT, dy_columns, groups, w_dtype)


def _project(x: torch.Tensor, w: Any, groups: Groups | None, recipe: Recipe, key: Any) -> torch.Tensor:
    y: torch.Tensor = _forward((False, False), x, w, groups, recipe, key)[0]
    return y


rule = custom_vjp(_project, nondiff_argnums=(2, 3, 4))
rule.defvjp(_forward, _backward, needs_grad=True)
