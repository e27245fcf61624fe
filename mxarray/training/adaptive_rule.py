"""Runs a gradient rule on a recipe with adaptive quantizers, and returns their next state as its cotangent.

The forward product's operands are quantized before the rule, so that autograd differentiates their `apply`.
The rule sees every adaptive quantizer as a function, and need not know of variables.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mxarray.core.errors import describe
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.core.torch_internals import tree_leaves, tree_map
from mxarray.formats import Request
from mxarray.training.adaptive import Adaptive, Tensors
from mxarray.training.plan import Plan
from mxarray.training.site import Site, by_expert
from mxarray.training.variables import PLACES, USES, Variables, adaptives, merged, own_state, shapes
from mxarray.transforms.autograd import is_wanted
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.functional import stop_gradient, vjp
from mxarray.transforms.rules.quantize import dequantize

FORWARD = ("forward_lhs", "forward_rhs")


def _request(plan: Plan, name: str) -> Request:
    request: Request = getattr(getattr(plan, PLACES[name].product), PLACES[name].side)
    return request


def _applied(quantizer: Adaptive, x: torch.Tensor, params: Tensors, state: Tensors, site: Site) -> Any:
    """The operand, and the cotangent of the state."""
    if any(
        t.shape[: None if entry == USES else len(site.batch)] != site.batch
        for entry, t in (params | state).items()
    ):
        raise ValueError(
            f"project: needs variables for experts of shape {site.batch}, got {shapes(params | state)}. "
            "Call mx.init with the groups and weight that you pass here."
        )
    pair = quantizer.apply(x, tree_map(torch.Tensor.float, params), stop_gradient(own_state(state)), site)
    q, new = pair if isinstance(pair, tuple) and len(pair) == 2 else (pair, None)
    if not isinstance(q, Operand) or q.shape != x.shape or shapes(new) != shapes(own_state(state)):
        raise TypeError(
            f"{type(quantizer).__name__}.apply: must return a pair, of a tensor or QuantizedTensor of shape "
            f"{tuple(x.shape)} and a state of {shapes(own_state(state))}, got "
            f"{q if isinstance(q, QuantizedTensor) else describe(q)} and {shapes(new)}."
        )
    if not state:
        return q, {}
    tokens = site._tokens
    used = x.new_full((), x.numel() > 0, dtype=torch.bool) if tokens is None else tokens.counts > 0
    for value in new.values():  # If vmap is going to sum the state over a batch, it must sum the count too.
        used = used | value.new_zeros((), dtype=torch.bool)
    seen = {
        entry: torch.where(by_expert(used, new[entry]), new[entry].detach(), 0) for entry in own_state(state)
    }
    return q, tree_map(torch.Tensor.float, seen | {USES: used})


class _Log(NamedTuple):
    """What the quantizers saw, by the name of their operand."""

    states: dict[str, Tensors]
    sources: dict[str, torch.Tensor]
    """Of the backward operands whose parameters want a gradient."""


class _Pass(NamedTuple):
    """The quantizers of one forward or backward pass."""

    plan: Plan
    groups: Groups | None
    variables: Variables
    learning: tuple[str, ...]
    log: _Log

    def _site(self, name: str, x: torch.Tensor) -> Site:
        return Site(PLACES[name].role, PLACES[name].axis, _request(self.plan, name).key, x.shape, self.groups)

    def quantize(self, name: str, x: torch.Tensor, **_: object) -> Operand:
        quantizer, (states, sources) = adaptives(self.plan.recipe)[name], self.log
        params, state = self.variables.params.get(name, {}), self.variables.state.get(name, {})
        q, seen = _applied(quantizer, x, params, state, self._site(name, x))
        if seen:
            states[name] = merged(name, quantizer, states[name], seen) if name in states else seen
        if name in self.learning:
            sources[name] = x
        result: Operand = q
        return result

    def error_gradient(self, name: str) -> Tensors:
        """That of half the squared error of each expert's values over their squared norm."""
        x, quantizer = self.log.sources[name].detach(), self.variables.quantizers[name]
        site, (params, state) = (
            self._site(name, x),
            stop_gradient((self.variables.params, self.variables.state)),
        )
        q, pullback = vjp(lambda own: _applied(quantizer, x, own, state[name], site)[0], params[name])
        error = dequantize(stop_gradient(q)).sub_(x) if isinstance(q, QuantizedTensor) else q.detach() - x
        (gradients,) = pullback(error)
        wide = x.float() if x.dtype == torch.float16 else x  # its norm could overflow
        axis = -2 if site.role == "weight" and x.stride(-2) < x.stride(-1) else -1
        norms = torch.linalg.vector_norm(wide, dim=axis, keepdim=True).float()
        energy = Site(site.role, site.axis, None, norms.shape, self.groups).sum(norms * norms)
        return {entry: (g / by_expert(energy, g)).nan_to_num(0, 0, 0) for entry, g in gradients.items()}

    def bound(self, ready: dict[str, Operand], sources: dict[str, Any]) -> Plan:
        """The plan, with a function for each adaptive quantizer. Those of `ready` hand over their result."""
        changes: dict[str, dict[str, object]] = {}
        for name in adaptives(self.plan.recipe):
            change: dict[str, object] = {"quantizer": functools.partial(self.quantize, name)}
            if name in ready and self.plan.recipe.follows_forward:  # that rule rotates for its own use
                change = {"quantizer": lambda _, name=name, **__: ready[name]}
            elif name in ready:
                change = {"quantizer": _Ready(name, sources[name], ready[name]), "rotation": None}
            changes[f"{PLACES[name].product} {PLACES[name].side}"] = change
        return self.plan._changed(changes)


class _Ready(NamedTuple):
    name: str
    source: torch.Tensor
    result: Operand

    def __call__(self, x: torch.Tensor, **_: object) -> Operand:
        if x is not self.source:
            raise ValueError(
                f"project: {self.name} is adaptive, so the rule must quantize that argument itself, but it "
                "changed it first. Make the change before the call, or in the quantizer's apply."
            )
        return self.result


class _Call(NamedTuple):
    rule: Any
    plan: Plan
    groups: Groups | None
    learning: tuple[str, ...]
    states: dict[str, Tensors]

    def new_pass(self, variables: Variables, log: _Log | None = None) -> _Pass:
        states, sources = log or (self.states, {})
        return _Pass(self.plan, self.groups, variables, self.learning, _Log(dict(states), dict(sources)))

    def rules(self) -> list[Callable[..., Any]]:
        definition = self.rule._definition
        needs = [(self.plan.dgrad.wanted, self.plan.wgrad.wanted)] * definition.needs_grad
        return [functools.partial(rule, *needs) for rule in definition.rules]


def _project(x: torch.Tensor, w: Any, ready: dict[str, Operand], variables: Variables, call: _Call) -> Any:
    plan = call.new_pass(variables).bound(ready, dict(zip(FORWARD, (x, w), strict=True)))
    return call.rule(x, w, call.groups, plan)


def _forward(x: torch.Tensor, w: Any, ready: dict[str, Operand], variables: Variables, call: _Call) -> Any:
    this = call.new_pass(variables)
    y, saved = call.rules()[0](x, w, call.groups, this.bound(ready, dict(zip(FORWARD, (x, w), strict=True))))
    return y, (saved, variables, this.log, tuple(ready))


def _backward(call: _Call, residuals: Any, dy: torch.Tensor) -> Any:
    saved, variables, log, ready = residuals
    this = call.new_pass(variables, log)
    gradients = dict(zip(FORWARD, call.rules()[1](call.groups, this.bound({}, {}), saved, dy), strict=True))
    of_ready = {name: _rotated(gradients.pop(name), name, call.plan, call.groups) for name in ready}
    params: Any = {
        name: this.error_gradient(name) if name in this.log.sources else None for name in variables.params
    }
    states: Any = {name: this.log.states.get(name) for name in variables.state}
    return *map(gradients.get, FORWARD), of_ready, Variables(params, states, variables.quantizers)


_adaptive_project = custom_vjp(_project, nondiff_argnums=(4,))
_adaptive_project.defvjp(_forward, _backward)


def _rotated(x: torch.Tensor | None, name: str, plan: Plan, groups: Groups | None) -> Any:
    request = _request(plan, name)
    if x is None or request.rotation is None:
        return x
    return request.rotation(x, request.axis, groups if name == "forward_lhs" else None, request.rotation_key)


def bound(plan: Plan, groups: Groups | None, variables: Variables | None) -> Plan:
    """A plan whose adaptive quantizers read their variables, and whose next state nobody collects."""
    return _Pass(plan, groups, variables or Variables({}, {}, {}), (), _Log({}, {})).bound({}, {})


def project(
    rule: Any, x: torch.Tensor, w: Any, groups: Groups | None, plan: Plan, variables: Variables | None
) -> torch.Tensor:
    if not isinstance(rule, custom_vjp) or rule._definition.nondiff != (2, 3) or not rule._definition.rules:
        raise TypeError(
            "project: with adaptive quantizers, rule must be an mx.custom_vjp with nondiff_argnums=(2, 3) "
            f"and both of its rules, as the built-in one is, got {describe(rule)}."
        )
    variables = variables or Variables({}, {}, {})
    first = _Pass(plan, groups, variables, (), _Log({}, {}))
    ready = {
        name: first.quantize(name, _rotated(source, name, plan, groups))
        for name, source in zip(FORWARD, (x, w), strict=True)
        if name in adaptives(plan.recipe) and isinstance(source, torch.Tensor)
    }
    plan = plan._wanting(*[is_wanted(ready.get(name)) for name in FORWARD])
    learning = [name for name, own in variables.params.items() if any(map(is_wanted, tree_leaves(own)))]
    call = _Call(
        rule, plan, groups, tuple(name for name in learning if name not in FORWARD), first.log.states
    )
    result: torch.Tensor = _adaptive_project(x, w, ready, variables, call)
    return result
