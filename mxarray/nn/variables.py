"""A layer's `Variables`, as parameters and buffers."""

import operator
from collections.abc import Callable

import torch

from mxarray.core.groups import wrap_ends
from mxarray.core.torch_internals import tree_leaves, tree_map
from mxarray.nn.ranks import Shared, shaped_like
from mxarray.nn.stepping import Stepped
from mxarray.training.adaptive import Tensors
from mxarray.training.recipe import Recipe
from mxarray.training.variables import (
    USES,
    Variables,
    advanced,
    first_variables,
    merged,
    own_state,
    refusing_sums,
)


class OperandVariables(torch.nn.Module):
    """Parameters have the weight's dtype and at least one axis, as FSDP needs. The state stays float32."""

    _mxarray_slots = ()

    def __init__(self, params: Tensors, state: Tensors, dtype: torch.dtype) -> None:
        super().__init__()
        self._shapes, self._entries = (
            {name: value.shape for name, value in params.items()},
            list(own_state(state)),
        )
        for name, value in params.items():
            self.register_parameter(name, torch.nn.Parameter(value.to(dtype).reshape(value.shape or 1)))
        for name, value in state.items():
            self.register_buffer(name, value, persistent=name != USES)

    def params(self) -> Tensors:
        return {name: getattr(self, name).reshape(shape) for name, shape in self._shapes.items()}

    def state(self) -> Tensors:
        return {name: getattr(self, name) for name in self._entries + [USES] * bool(self._entries)}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "OperandVariables":
        before = self.state()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, value in self.state().items():
            if value.dtype != torch.float32:
                setattr(self, name, before[name].to(value.device))
        return self


class LayerVariables(Stepped, Shared):
    """Has a child for each adaptive operand of one weight, such as `forward_lhs`."""

    def __init__(self, recipe: Recipe, w: torch.Tensor, old: "LayerVariables | None") -> None:
        """An operand of `old` that has the same quantizer carries over."""
        count = len(w) if w.ndim == 3 else 1
        groups = wrap_ends(torch.arange(1, count + 1, device=w.device)) if w.ndim == 3 else None
        first = first_variables(recipe, w.new_zeros(count, w.shape[-2]), w, groups)
        super().__init__(sum(leaf.numel() for leaf in tree_leaves(first.state)), w.device)
        self.quantizers = first.quantizers
        for name, quantizer in first.quantizers.items():
            if old is not None and old.quantizers.get(name) == quantizer:
                self.add_module(name, getattr(old, name))
            else:
                self.add_module(name, OperandVariables(first.params[name], first.state[name], w.dtype))

    def only(self, name: str) -> "LayerVariables":
        for other in self.quantizers.keys() - {name}:
            delattr(self, other)
        self.quantizers = {name: self.quantizers[name]}
        return self

    def states(self) -> dict[str, Tensors]:
        return {name: state for name in self.quantizers if (state := getattr(self, name).state())}

    def current(self) -> Variables:
        params = {name: getattr(self, name).params() for name in self.quantizers}
        return Variables(
            params, {name: getattr(self, name).state() for name in self.quantizers}, self.quantizers
        )

    def for_step(self, x: torch.Tensor, w: torch.Tensor) -> Variables:
        """The variables, such that a backward pass through their use advances the state."""
        variables = self.current()
        inbox = self.inbox(x, w, *tree_leaves(variables.params)) if self._size else None
        if inbox is None:
            return variables
        return variables.replace(
            state=tree_map(operator.add, variables.state, shaped_like(variables.state, inbox))
        )

    def receive(self, cotangent: torch.Tensor) -> None:
        for name, each in shaped_like(self.states(), cotangent).items():
            seen, earlier = refusing_sums(name, each), self.pending.get(name)
            self.pending[name] = (
                seen if earlier is None else merged(name, self.quantizers[name], earlier, seen)
            )

    def advance(self) -> None:
        """The buffers are replaced and not written, because a graph that is still alive may hold them."""
        for name, seen in self.pending.items():
            operand = getattr(self, name)
            for entry, value in own_state(advanced(operand.state(), seen)).items():
                setattr(operand, entry, value.contiguous())

    def extra_repr(self) -> str:
        return ", ".join(dict.fromkeys(map(repr, self.quantizers.values())))
