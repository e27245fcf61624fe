"""The gradient rule of `mx.project`. Copy this file, change it, and pass the result as `rule=`.

A name's last letter is the axis that its blocks run along: k for inputs, n for outputs and t for tokens.
"""

from typing import Any

import torch

import mxarray as mx


def forward(x: torch.Tensor, w: torch.Tensor, groups: mx.Groups | None, plan: mx.Plan) -> Any:
    x_k, x_t = mx.quantize_many(x, [plan.forward.lhs, plan.wgrad.lhs], groups=groups)
    w_k, w_n = mx.quantize_many(w, [plan.forward.rhs, plan.dgrad.rhs])
    return plan.forward(x_k, w_k, groups), (x_t, w_n)


def backward(groups: mx.Groups | None, plan: mx.Plan, saved: Any, dy: torch.Tensor) -> Any:
    x_t, w_n = saved
    dy_n, dy_t = mx.quantize_many(dy, [plan.dgrad.lhs, plan.wgrad.rhs], groups=groups)
    return plan.dgrad(dy_n, w_n.mT, groups), plan.wgrad(x_t.mT, dy_t, groups)


def project(x: torch.Tensor, w: torch.Tensor, groups: mx.Groups | None, plan: mx.Plan) -> Any:
    return forward(x, w, groups, plan)[0]


rule = mx.custom_vjp(project, nondiff_argnums=(2, 3))
rule.defvjp(forward, backward)
