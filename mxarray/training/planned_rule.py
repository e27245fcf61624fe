"""The steps of `rule.py` for one signature, with the plan of each at hand.

This spares a layer the lookups and the pytrees of a general rule. It saves the same tensors in the same
order, so that a checkpoint may take either way in each of its passes.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand
from mxarray.core.torch_internals import gradient_handle
from mxarray.formats import Request
from mxarray.primitives import plans
from mxarray.primitives.backends import selection
from mxarray.primitives.backends.base import Multiply
from mxarray.training.plan import Plan, Product
from mxarray.transforms.autograd import straight_through, take_apart
from mxarray.transforms.replay import through
from mxarray.transforms.rules.products import planned_product
from mxarray.transforms.rules.quantize_many import Many, Skipped, planned_many, quantize_many


def _multiply(product: Product) -> Multiply:
    """It is planned for the first operands that it gets, since those have yet to be quantized."""
    planned: Multiply | None = None

    def multiply(a: Operand, b: Operand, groups: Groups | None) -> torch.Tensor:
        nonlocal planned
        if planned is None:
            planned = (
                planned_product(a, b, groups, product.dtype) or product._replace(transposed=False).__call__
            )
        return planned(a, b, groups)

    return multiply


def _planned(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request | Skipped]) -> Many:
    with torch.no_grad():
        run = planned_many(x, groups, [request for request in requests if isinstance(request, Request)])
    assert run is not None  # the whole call has a signature
    return run


def _copies(run: Many, x: torch.Tensor, groups: Groups | None, first: Any, second: Any) -> Sequence[Any]:
    """`quantize_many` for two requests, of which one may be skipped."""
    if type(first) is Skipped:
        return first, *run(x, groups, [second])
    return (*run(x, groups, [first]), second) if type(second) is Skipped else run(x, groups, [first, second])


def serving(x: torch.Tensor, groups: Groups | None, plan: Plan) -> Multiply:
    """The product with the forward copy of a prepared weight, for calls without a key or a gradient."""
    requests: list[Any] = [plan.forward.lhs]
    quantize, multiply = _planned(x, groups, requests), _multiply(plan.forward)

    def run(x: Any, w: Operand, groups: Groups | None) -> torch.Tensor:
        return multiply(quantize(x, groups, requests)[0], w, groups)

    return run


@functools.cache
def general() -> Any:
    """The module `rule.py`. It uses the public names, so it is imported after them."""
    return importlib.import_module("mxarray.training.rule")


class PlannedRule:
    def __init__(self, x: torch.Tensor, w: torch.Tensor, groups: Groups | None, plan: Plan) -> None:
        self._quantize_x = _planned(x, groups, [plan.forward.lhs, plan.wgrad.lhs])
        self._quantize_w = _planned(w, None, [plan.forward.rhs, plan.dgrad.rhs])
        self._multiply = _multiply(plan._signature.products[0])
        self._wanted, self.choice = (plan.dgrad.wanted, plan.wgrad.wanted), selection.choice.value

    def __call__(self, x: torch.Tensor, w: torch.Tensor, groups: Groups | None, plan: Plan) -> torch.Tensor:
        if True not in self._wanted:
            return self.forward(x, w, groups, plan)[0]
        # Each gradient depends on the other input, which only a second derivative needs to reach.
        handles = None if False in self._wanted else (gradient_handle(x), gradient_handle(w))
        y: torch.Tensor = _Node.apply(x, w, (self, groups, plan, handles))  # type: ignore[no-untyped-call]
        return y

    def forward(
        self, x: torch.Tensor, w: torch.Tensor, groups: Groups | None, plan: Plan
    ) -> tuple[torch.Tensor, Any]:
        x_k, x_t = _copies(self._quantize_x, x, groups, plan.forward.lhs, plan.wgrad.lhs)
        w_k, w_n = _copies(self._quantize_w, w, None, plan.forward.rhs, plan.dgrad.rhs)
        return self._multiply(x_k, w_k, groups), (x_t, w_n)


class _PlannedBackward:
    """Planned apart, since the cotangent has strides of its own, and a hook may change what was saved."""

    def __init__(self, groups: Groups | None, plan: Plan, dy: torch.Tensor) -> None:
        self._quantize = _planned(dy, groups, [plan.dgrad.lhs, plan.wgrad.rhs])
        self._dgrad, self._wgrad = map(_multiply, plan._signature.products[1:])

    def __call__(self, groups: Groups | None, plan: Plan, saved: Any, dy: torch.Tensor) -> tuple[Any, Any]:
        (x_t, w_n), dgrad, wgrad = saved, plan.dgrad, plan.wgrad
        dy_n, dy_t = _copies(self._quantize, dy, groups, dgrad.lhs, wgrad.rhs)
        dx = self._dgrad(dy_n, w_n.mT, groups) if dgrad.wanted else None
        if not wgrad.wanted:
            return dx, None
        return dx, self._wgrad(dy_t.mT, x_t, groups).mT if wgrad.transposed else self._wgrad(
            x_t.mT, dy_t, groups
        )


def _tracked(copy: Operand, handle: torch.Tensor, request: Any, groups: Groups | None) -> Operand:
    """A saved copy, with the derivative of its input. That passes only through the linear rotation."""
    source = through(handle.new_zeros(()).expand(copy.shape), handle)
    (rotated,) = quantize_many(source, [request.replace(quantizer=None)], groups=groups)
    return straight_through(copy, rotated)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, w: torch.Tensor, call: Any) -> torch.Tensor:
        ctx.rule, groups, plan, ctx.handles = call
        y, saved = ctx.rule.forward(x, w, groups, plan)
        tensors, ctx.skeleton = take_apart((groups, plan, saved))
        ctx.save_for_backward(*[t.detach() if t.requires_grad else t for t in tensors])
        result: torch.Tensor = y.detach()  # autograd would forbid writing to a view
        return result

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
        if selection.choice.value != (rule := ctx.rule).choice:  # also for a checkpoint's second pass
            with selection.backend(*rule.choice):
                return _Node.backward(ctx, dy)
        groups, plan, saved = ctx.skeleton.fill(tensors := ctx.saved_tensors)
        if not torch.is_grad_enabled():
            if run := plans.eager(_PlannedBackward, (dy, *tensors), rule, groups, plan, dy):
                return *run(groups, plan, saved, dy), None
        elif ctx.handles:
            x_t = _tracked(saved[0], ctx.handles[0], plan.wgrad.lhs, groups)
            saved = x_t, _tracked(saved[1], ctx.handles[1], plan.dgrad.rhs, None)
        return *general().backward(groups, plan, saved, dy), None
