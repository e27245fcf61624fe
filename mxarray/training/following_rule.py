"""The rule for recipes whose backward pass follows the forward pass, as in the two Quartets.

It sees `x` and `w` after the forward's rotation. With `requantize` it starts from their quantized values, and
with `clip_mask` the values that were clipped get no gradient.
"""

import warnings
from typing import Any, cast

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.core.torch_internals import is_tracked
from mxarray.formats import Hadamard, Request
from mxarray.primitives import clipping
from mxarray.training.clipping import clipped
from mxarray.training.plan import Plan
from mxarray.training.recipe import Recipe
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.rules.quantize import dequantize
from mxarray.transforms.rules.quantize_many import Prequantized, Skipped, quantize_many


def _mask(x: Operand, q: Operand, request: Request) -> torch.Tensor | None:
    if x is q and isinstance(q, QuantizedTensor):  # it came quantized, so nothing was clipped here
        return None
    if isinstance(q, QuantizedTensor):
        return clipped(dequantize(x) if isinstance(x, QuantizedTensor) else x, q)
    if request.quantizer is not None:
        warnings.warn(
            "project: clip_mask needs the range of each scale, but a quantizer of the forward product "
            "returned a plain tensor, so its gradient is not masked. Return the QuantizedTensor, or mask the "
            "gradient in an mx.Adaptive.",
            stacklevel=2,
        )
    return None


def copies(
    x: Any,
    first: Request | Skipped,
    second: Request | Skipped,
    groups: Groups | None,
    recipe: Recipe,
    masked: bool,
) -> tuple[Any, ...]:
    """An input's copy for the forward product, that for the backward pass, and its clipping mask."""
    if not recipe.follows_forward or isinstance(x, Prequantized) or isinstance(first, Skipped):
        return *quantize_many(x, [first, second], groups=groups), None
    if first.transposed:
        results = copies(x.mT, first.mT, second.mT, groups, recipe, masked)
        return tuple(None if result is None else result.mT for result in results)
    if first.rotation is not None or not isinstance(x, torch.Tensor):
        (x,) = quantize_many(x, [first.replace(quantizer=None, observer=None)], groups=groups)
    (q,) = quantize_many(x, [first.replace(rotation=None)], groups=groups)
    mask = _mask(x, q, first) if masked and recipe.clip_mask else None
    if recipe.requantize and isinstance(second, Request):
        x = dequantize(q) if isinstance(q, QuantizedTensor) else q
    return q, *quantize_many(x, [second], groups=groups), mask


def _turned_back(
    g: torch.Tensor, mask: torch.Tensor | None, request: Request, groups: Groups | None
) -> torch.Tensor:
    rotation = cast(Hadamard, request.rotation)
    if mask is not None and g.is_cpu and not is_tracked(g):
        signs = rotation.sign_vector(request.rotation_key, g.device)
        if (result := clipping.pulled_back(g, mask, groups, signs, request.axis)) is not None:
            return result
    g = g if mask is None else g.masked_fill(mask, 0)
    return rotation.inverse(g, request.axis, groups, request.rotation_key)


def _pulled_back(
    g: torch.Tensor | None, mask: torch.Tensor | None, request: Request | Skipped, groups: Groups | None
) -> torch.Tensor | None:
    """A gradient, taken back through the forward's clipping and rotation."""
    if g is None or isinstance(request, Skipped):
        return None
    if request.rotation is None:
        return g if mask is None else g.masked_fill(mask, 0)
    if request.axis == -2 and g.stride(-2) < g.stride(-1):  # the gradient of a transposed view stays one
        return _turned_back(g.mT, None if mask is None else mask.mT, request.mT, None).mT
    return _turned_back(g, mask, request, groups)


def forward(x: Operand, w: Operand | Prequantized, groups: Groups | None, plan: Plan) -> Any:
    w_k, w_n, w_mask = copies(w, plan.forward.rhs, plan.dgrad.rhs, None, plan.recipe, plan.wgrad.wanted)
    x_k, x_t, x_mask = copies(x, plan.forward.lhs, plan.wgrad.lhs, groups, plan.recipe, plan.dgrad.wanted)
    return plan.forward(x_k, w_k, groups), (x_t, w_n, x_mask, w_mask)


def backward(groups: Groups | None, plan: Plan, saved: Any, dy: torch.Tensor) -> Any:
    x_t, w_n, x_mask, w_mask = saved
    dy_n, dy_t = quantize_many(dy, [plan.dgrad.lhs, plan.wgrad.rhs], groups=groups)
    dx, dw = plan.dgrad(dy_n, w_n.mT, groups), plan.wgrad(x_t.mT, dy_t, groups)
    return _pulled_back(dx, x_mask, plan.forward.lhs, groups), _pulled_back(
        dw, w_mask, plan.forward.rhs, None
    )


def project(x: torch.Tensor, w: torch.Tensor, groups: Groups | None, plan: Plan) -> Any:
    return forward(x, w, groups, plan)[0]


rule = custom_vjp(project, nondiff_argnums=(2, 3))
rule.defvjp(forward, backward)
