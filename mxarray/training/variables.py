"""The parameters and state of a recipe's adaptive quantizers, as a pytree."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import attrs
import torch

from mxarray import random
from mxarray.core.errors import describe
from mxarray.core.groups import Groups
from mxarray.core.record import from_key
from mxarray.core.torch_internals import assert_on_device, is_concrete, register_node, specialized, tree_map
from mxarray.training.adaptive import Adaptive, Tensors
from mxarray.training.recipe import Recipe
from mxarray.training.site import Site, by_expert
from mxarray.transforms.tracing import traceable

USES = "uses"
"""The entry of a state that is zero, and whose cotangent counts the uses of each expert's state."""


class Place(NamedTuple):
    """One of a recipe's six operands."""

    product: str
    side: str
    role: str
    axis: int


PLACES = {
    "forward_lhs": Place("forward", "lhs", "input", -1),
    "forward_rhs": Place("forward", "rhs", "weight", -2),
    "dgrad_lhs": Place("dgrad", "lhs", "gradient", -1),
    "dgrad_rhs": Place("dgrad", "rhs", "weight", -1),
    "wgrad_lhs": Place("wgrad", "lhs", "input", -2),
    "wgrad_rhs": Place("wgrad", "rhs", "gradient", -2),
}


def adaptives(recipe: Recipe) -> dict[str, Adaptive]:
    """The adaptive quantizers of a recipe, by the name of their operand."""
    parts = {name: getattr(getattr(recipe, place.product), place.side) for name, place in PLACES.items()}
    return {name: part for name, part in parts.items() if isinstance(part, Adaptive)}


@attrs.frozen(init=False, eq=False)
class Variables:
    """From `mx.init`: for each adaptive operand, such as `"forward_lhs"`, a dict of tensors. A pytree."""

    params: dict[str, Tensors]
    """For an optimizer to change."""
    state: dict[str, Tensors]
    """For `mx.advance` to change. Its cotangent is no gradient, but the next state."""
    # The quantizers as plain values, since Dynamo would recompile when equal records are other objects.
    _keys: tuple[tuple[str, Any], ...]

    def __init__(
        self, params: dict[str, Tensors], state: dict[str, Tensors], quantizers: Mapping[str, Any]
    ) -> None:
        keys = [(name, q._key if isinstance(q, Adaptive) else q) for name, q in quantizers.items()]
        object.__setattr__(self, "params", params)
        object.__setattr__(self, "state", state)
        object.__setattr__(self, "_keys", tuple(keys))

    @property
    def quantizers(self) -> dict[str, Adaptive]:
        """The adaptive quantizer of each operand."""
        return {name: from_key(key) for name, key in self._keys}

    def replace(
        self, params: dict[str, Tensors] | None = None, state: dict[str, Tensors] | None = None
    ) -> "Variables":
        """A copy with other `params` or `state`."""
        return Variables(
            self.params if params is None else params,
            self.state if state is None else state,
            dict(self._keys),
        )

    def to(self, device: torch.device | str) -> "Variables":
        result: Variables = tree_map(lambda tensor: tensor.to(device), self)
        return result


def _flatten(variables: Variables) -> tuple[list[Any], Any]:
    return [variables.params, variables.state], specialized(variables._keys)


def _unflatten(children: Iterable[Any], keys: Any) -> Variables:
    params, state = children
    return Variables(params, state, dict(keys))


register_node(Variables, _flatten, _unflatten)


def check_variables(operation: str, recipe: Recipe, variables: object, names: Iterable[str]) -> None:
    """Refuse variables that are missing for the named operands, or were made for other quantizers."""
    if not (variables is None or isinstance(variables, Variables)):
        raise TypeError(f"{operation}: variables must come from mx.init, got {describe(variables)}.")
    wanted = {name: quantizer for name, quantizer in adaptives(recipe).items() if quantizer.has_variables}
    found = {} if variables is None else variables.quantizers
    if variables is None and (missing := {name: wanted[name] for name in names if name in wanted}):
        raise ValueError(
            f"{operation}: the recipe needs variables for {missing}, and got none. Make them with "
            "mx.init(recipe, x, w, groups), and pass them as variables=. For a model, use mx.nn.convert."
        )
    if any(found.get(name) != wanted.get(name) for name in (*names, *found)):
        raise ValueError(
            f"{operation}: the recipe needs variables for {wanted}, but these were made for {found}. Make "
            "new ones with mx.init, or for a model with mx.nn.convert."
        )


def _first(quantizer: Adaptive, x: torch.Tensor, site: Site) -> tuple[Tensors, Tensors]:
    pair, name = quantizer.init(x, site), f"{type(quantizer).__name__}.init"
    if not (isinstance(pair, tuple) and len(pair) == 2 and all(isinstance(part, Mapping) for part in pair)):
        raise TypeError(f"{name}: must return two dicts, (params, state), got {describe(pair)}.")
    if USES in pair[0] or USES in pair[1] or set(pair[0]) & set(pair[1]):
        raise ValueError(f"{name}: needs distinct names other than {USES!r}, got {[*pair[0], *pair[1]]}.")
    for entry, value in (*pair[0].items(), *pair[1].items()):
        if not isinstance(value, torch.Tensor) or value.shape[: len(site.batch)] != site.batch:
            raise ValueError(
                f"{name}: {entry!r} must be a tensor whose shape begins with site.batch, {site.batch}, so "
                f"that each expert has its own, got {describe(value)}. Write torch.full(site.batch, value)."
            )
    params, state = (
        {
            entry: value.detach().to(x.device, torch.float32).clone(memory_format=torch.contiguous_format)
            for entry, value in part.items()
        }
        for part in pair
    )
    return params, state and state | {USES: x.new_zeros(site.batch)}


def first_variables(recipe: Recipe, x: torch.Tensor, w: torch.Tensor, groups: Groups | None) -> Variables:
    """For a matrix `x` and checked arguments. A keyed rotation takes the signs of a fixed key."""
    sources = {"input": x, "weight": w, "gradient": x.new_zeros(x.shape[0], w.shape[-1])}
    params, states, quantizers, key = {}, {}, {}, random.key(0)
    for name, quantizer in adaptives(recipe).items():
        if quantizer.has_variables:
            place = PLACES[name]
            source, rotation = sources[place.role].detach().float(), getattr(recipe, place.product).rotation
            site = Site(place.role, place.axis, key, source.shape, groups)
            source = source if rotation is None else rotation(source, site.axis, site.groups, key)
            (params[name], states[name]), quantizers[name] = _first(quantizer, source, site), quantizer
    return Variables(params, states, quantizers)


def own_state(state: Tensors) -> Tensors:
    """The entries that the quantizer knows."""
    return {entry: value for entry, value in state.items() if entry != USES}


def _chosen(mask: torch.Tensor, first: Tensors, second: Tensors) -> Tensors:
    return {
        entry: torch.where(by_expert(mask, value), first[entry], value) for entry, value in second.items()
    }


def refusing_sums(name: str, seen: Tensors) -> Tensors:
    """Where the host cannot look, a device that can stops the program. On others the state becomes NaN."""
    is_valid = (seen[USES] == 0) | (seen[USES] == 1)
    message = (
        f"advance: the state of {name} needs to be used once in a step, but its cotangent was summed or "
        "scaled. Give each use variables of its own, or take each use's gradient alone and pass them all to "
        "mx.advance. Keep grads.state out of gradient clipping and averaging."
    )
    if is_valid.is_cpu and is_concrete(is_valid):
        if not is_valid.all():
            raise ValueError(message)
        return seen
    assert_on_device(is_valid.all(), message)
    spoiled = {entry: torch.full_like(value, torch.nan) for entry, value in own_state(seen).items()}
    return _chosen(is_valid, seen, spoiled) | {USES: (seen[USES] != 0).float()}


def merged(name: str, quantizer: Adaptive, first: Tensors, second: Tensors) -> Tensors:
    """One cotangent of a state from those of two uses."""
    a, b = own_state(first), own_state(second)
    both = a if PLACES[name].role == "weight" else quantizer.combine(a, b)
    if not isinstance(both, Mapping) or shapes(both) != shapes(a):
        raise TypeError(f"{type(quantizer).__name__}.combine: must return {shapes(a)}, got {shapes(both)}.")
    state = _chosen(first[USES] != 0, _chosen(second[USES] != 0, both, a), b)
    return state | {USES: torch.maximum(first[USES], second[USES])}


def shapes(tensors: object) -> object:
    if not isinstance(tensors, Mapping):
        return describe(tensors)
    return {
        name: tuple(t.shape) if isinstance(t, torch.Tensor) else describe(t) for name, t in tensors.items()
    }


def advanced(state: Tensors, seen: Tensors) -> Tensors:
    """The next state, from its cotangent."""
    return _chosen(seen[USES] != 0, seen, own_state(state)) | {USES: torch.zeros_like(state[USES])}


def _uses(name: str, state: Tensors, seen: Tensors) -> list[Tensors]:
    """A cotangent from `vmap` holds one use for each example, and one of None holds none."""
    if all(value is None for value in seen.values()):
        return []
    if isinstance(seen.get(USES), torch.Tensor) and seen[USES].ndim > state[USES].ndim:
        examples = zip(*[value.unbind() for value in seen.values()], strict=True)
        return [use for each in examples for use in _uses(name, state, dict(zip(seen, each, strict=True)))]
    if shapes(seen) != shapes(state):
        raise ValueError(
            f"advance: the state of {name} needs the shapes {shapes(state)}, got {shapes(seen)}."
        )
    return [seen]


@traceable
def advance(variables: Variables, *grads: Variables) -> Variables:
    """`variables` with the state for the next step, from their gradient. The parameters stay as they are.

    Several gradients of one step, such as those of micro-batches or the examples of a `vmap`, are joined by
    each quantizer's `combine`. A gradient in which two uses of a state were summed is refused.
    """
    if not grads or not all(isinstance(value, Variables) for value in (variables, *grads)):
        raise TypeError(
            f"advance: needs variables and their gradient, got {[describe(v) for v in (variables, *grads)]}. "
            "Differentiate with respect to the whole result of mx.init, state included."
        )
    if any(each.quantizers != variables.quantizers for each in grads):
        found = [each.quantizers for each in grads]
        raise ValueError(f"advance: needs gradients of the variables of {variables.quantizers}, got {found}.")
    states = {}
    for name, state in variables.state.items():
        uses = [refusing_sums(name, use) for each in grads for use in _uses(name, state, each.state[name])]
        join = functools.partial(merged, name, variables.quantizers[name])
        states[name] = tree_map(
            torch.Tensor.detach, advanced(state, functools.reduce(join, uses)) if uses else state
        )
    return variables.replace(state=states)
