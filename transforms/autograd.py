"""Runs a pair of gradient rules as one node of torch's autograd graph."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import torch

from mxarray.core.tensor import QuantizedTensor, evolve
from mxarray.core.torch_internals import (
    PyTree,
    TreeSpec,
    is_tracked,
    storage_id,
    tree_flatten,
    tree_unflatten,
)
from mxarray.primitives.backends import selection

T = TypeVar("T")
Forward: TypeAlias = Callable[[list[PyTree]], tuple[PyTree, PyTree]]
Backward: TypeAlias = Callable[[PyTree, PyTree], Sequence[torch.Tensor | None]]


def is_value(node: object) -> bool:
    """A quantized tensor has one cotangent, so to the rules it is one leaf."""
    return isinstance(node, QuantizedTensor)


def carrier(value: object) -> torch.Tensor | None:
    """The tensor through which the cotangent of a leaf flows."""
    if isinstance(value, QuantizedTensor):
        return value._link
    return value if isinstance(value, torch.Tensor) and value.is_floating_point() else None


def is_wanted(value: object) -> bool:
    tensor = carrier(value)
    return tensor is not None and is_tracked(tensor)


def unlinked(value: T) -> T:
    return cast(T, evolve(value, _link=None)) if isinstance(value, QuantizedTensor) else value


class _Skeleton:
    """A pytree without its tensors, which autograd must own for hooks and version checks to work."""

    def __init__(self, leaves: Sequence[object], tree: TreeSpec) -> None:
        self._tree = tree
        self._others = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
        self.size = len(leaves) - len(self._others)

    def fill(self, tensors: Sequence[torch.Tensor]) -> PyTree:
        rest, count = iter(tensors), self.size + len(self._others)
        leaves = [self._others[i] if i in self._others else next(rest) for i in range(count)]
        return tree_unflatten(leaves, self._tree)


def _take_apart(tree: PyTree) -> tuple[list[torch.Tensor], _Skeleton]:
    leaves, spec = tree_flatten(tree)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)], _Skeleton(leaves, spec)


def _positions(values: Sequence[object]) -> list[int | None]:
    """Where each value's carrier is among the tensors of all of them."""
    positions: list[int | None] = []
    count = 0
    for value in values:
        # The link is the last leaf of a quantized tensor.
        count += len(_take_apart(value)[0]) if is_value(value) else isinstance(value, torch.Tensor)
        positions.append(None if carrier(value) is None else count - 1)
    return positions


class _Call:
    """The state of one application. Holds structures, never tensors."""

    inputs: _Skeleton
    input_positions: list[int | None]
    outputs: _Skeleton
    output_tree: TreeSpec
    output_positions: list[int | None]
    output_types: list[tuple[torch.Size, torch.dtype, torch.device] | None]
    residuals: _Skeleton

    def __init__(self, name: str, forward: Forward, backward: Backward, device_type: str) -> None:
        self.name, self.forward, self.backward = name, forward, backward
        self.choice = selection.choice.value
        self._device_type, self._autocast = device_type, _autocast_dtype(device_type)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """The autocast state of the forward pass, which gave the residuals and cotangents their dtypes."""
        if _autocast_dtype(self._device_type) == self._autocast:
            return contextlib.nullcontext()
        return torch.autocast(self._device_type, self._autocast, enabled=self._autocast is not None)


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def _linked(value: PyTree, batched_like: Callable[[torch.device], torch.Tensor]) -> PyTree:
    if not isinstance(value, QuantizedTensor):
        return value
    return evolve(value, _link=batched_like(value.device).to(value.dtype).expand(value.shape))


def _unshared(outputs: list[PyTree], inputs: Sequence[torch.Tensor]) -> list[PyTree]:
    """Copy each float output that shares memory with an input, an earlier output or a captured parameter.

    Autograd takes the outputs for new tensors, so it would not see a write through one reach the other.
    """
    taken, results = {storage_id(tensor) for tensor in inputs}, []
    for value in outputs:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            if value.requires_grad or storage_id(value) in taken:
                value = value.clone()
            taken.add(storage_id(value))
        results.append(value)
    return results


class _Rules(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        def zero(device: torch.device) -> torch.Tensor:
            # Under vmap this is batched if any input is. An unbatched link would sum the batch's cotangents.
            zeros = [tensor.new_zeros((), dtype=torch.float32).to(device) for tensor in tensors]
            return sum(zeros[1:], zeros[0])

        out, residuals = call.forward([unlinked(value) for value in call.inputs.fill(tensors)])
        values, call.output_tree = tree_flatten(out, is_leaf=is_value)
        values = [_linked(value, zero) for value in _unshared(values, tensors)]
        call.output_positions = _positions(values)
        call.output_types = [None if carrier(v) is None else (v.shape, v.dtype, v.device) for v in values]
        outputs, call.outputs = _take_apart(values)
        leaves, tree = tree_flatten(residuals, is_leaf=is_value)
        saved, call.residuals = _take_apart(tree_unflatten([unlinked(leaf) for leaf in leaves], tree))
        token = tensors[0].new_zeros((), dtype=torch.float32)
        # Autograd writes its history into the very objects returned, so each must be a new one. A rule may
        # hand back an input, a view, a captured tensor, or one tensor twice.
        return tuple(tensor.detach() for tensor in (*outputs, token, *saved))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.call = call = inputs[0]
        count = call.outputs.size
        constants = [t for i, t in enumerate(output[:count]) if i not in call.output_positions]
        ctx.mark_non_differentiable(*constants, *output[count + 1 :])
        ctx.save_for_backward(*output[count:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call: _Call = ctx.call
        with selection.backend(*call.choice):
            token, *saved = ctx.saved_tensors
            leaves = []
            for position, kind in zip(call.output_positions, call.output_types, strict=True):
                cotangent = None if position is None else cotangents[position]
                if cotangent is None and kind is not None:
                    cotangent = torch.zeros(kind[0], dtype=kind[1], device=kind[2])
                leaves.append(cotangent)
            with torch.no_grad(), call.autocast():
                results = call.backward(call.residuals.fill(saved), tree_unflatten(leaves, call.output_tree))
        sources = [token, *[cotangent for cotangent in cotangents if cotangent is not None]]
        gradients: list[torch.Tensor | None] = [None] * call.inputs.size
        for position, result in zip(call.input_positions, results, strict=True):
            if position is not None and result is not None:
                if torch.is_grad_enabled():
                    result = _FirstOrder.apply(call.name, result, *sources)  # type: ignore[no-untyped-call]
                gradients[position] = result
        return (None, *gradients)


class _FirstOrder(torch.autograd.Function):
    """An identity on a gradient that raises when differentiated, where torch would give zero.

    It depends on the rule's cotangents and, through the token, on all its inputs.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, gradient: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.rule_name = inputs[0]

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> None:
        raise RuntimeError(
            f"{ctx.rule_name}: a second derivative was requested, but a custom_vjp defines only the first. "
            "Use mx.stop_gradient on the gradient, or write this step with plain torch operations."
        )


def apply_rules(name: str, forward: Forward, backward: Backward, values: Sequence[object]) -> PyTree:
    """Call `forward(values) -> (out, residuals)` and return `out`.

    Autograd later calls `backward(residuals, cotangent)`, which returns a cotangent or None for each value.
    """
    tensors, inputs = _take_apart(values)
    call = _Call(name, forward, backward, next(t.device.type for t in tensors if t.is_floating_point()))
    call.inputs, call.input_positions = inputs, _positions(values)
    results = _Rules.apply(call, *tensors)  # type: ignore[no-untyped-call]
    return tree_unflatten(call.outputs.fill(results[: call.outputs.size]), call.output_tree)
