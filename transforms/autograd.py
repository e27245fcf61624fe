"""Runs a pair of gradient rules as one node of torch's autograd graph, in either mode and to any order."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import torch

from mxarray.core import trees
from mxarray.core.tensor import QuantizedTensor, evolve
from mxarray.core.torch_internals import (
    PyTree,
    gradient_handle,
    has_dual_level,
    is_plain_autograd,
    is_tracked,
    outer_derivatives,
    storage_id,
    tracking_levels,
    untracked,
    version_of,
)
from mxarray.core.trees import Structure
from mxarray.primitives.backends import selection
from mxarray.transforms.linear import Sparse, Tensors, transposed
from mxarray.transforms.replay import Replay, as_output, replayed, replaying, through

T = TypeVar("T")
_Type: TypeAlias = tuple[torch.Size, torch.dtype, torch.device]


_VALUES, _AS_THEY_ARE = (QuantizedTensor,), contextlib.nullcontext()


class Rules(NamedTuple):
    """The rules of one call, on the leaves of its arguments."""

    name: str
    forward: Callable[[list[PyTree]], tuple[PyTree, PyTree]]
    """From the leaves to the output and the residuals."""
    backward: Callable[[PyTree, PyTree], Sparse]
    """From the residuals and the output's cotangent to a cotangent for each leaf."""
    push: Callable[[list[PyTree], Sparse], Sparse] | None
    """From the leaves and their tangents to the output's. Without it, `backward` is transposed."""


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
    is_linked = isinstance(value, QuantizedTensor) and value._link is not None
    return cast(T, evolve(cast(QuantizedTensor, value), _link=None)) if is_linked else value


def straight_through(value: T, source: torch.Tensor | None) -> T:
    """A tensor or quantized tensor, with the derivative of `source`."""
    if isinstance(value, QuantizedTensor):
        return cast(T, evolve(value, _link=source))
    return value if source is None else cast(T, through(cast(torch.Tensor, value), source))


class _Skeleton:
    """A pytree without its tensors, which autograd must own for hooks and version checks to work."""

    def __init__(self, leaves: list[Any], tree: Structure, places: list[int]) -> None:
        self._leaves, self._tree, self._places, self.size = leaves, tree, places, len(places)

    def fill(self, tensors: Sequence[torch.Tensor]) -> PyTree:
        leaves = self._leaves[:]
        for place, tensor in zip(self._places, tensors, strict=True):
            leaves[place] = tensor
        return trees.unflatten(leaves, self._tree)


def take_apart(tree: PyTree) -> tuple[list[torch.Tensor], _Skeleton]:
    leaves, structure = trees.flatten(tree)
    tensors, places = [], []
    for place, leaf in enumerate(leaves):
        if leaf is not None and isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            places.append(place)
            leaves[place] = None
    return tensors, _Skeleton(leaves, structure, places)


def _positions(values: Sequence[object]) -> list[int | None]:
    """Where each value's carrier is among the tensors of all of them."""
    positions: list[int | None] = []
    count = 0
    for value in values:
        # The link is the last leaf of a quantized tensor.
        count += len(take_apart(value)[0]) if is_value(value) else isinstance(value, torch.Tensor)
        positions.append(None if carrier(value) is None else count - 1)
    return positions


def _zeros(kind: _Type) -> torch.Tensor:
    return torch.zeros(kind[0], dtype=kind[1], device=kind[2])


def check_tangents(name: str, tangents: Sparse, shapes: Sequence[torch.Size | None]) -> None:
    """`shapes` has an entry for each leaf of the function's output."""
    found = [None if tangent is None else tangent.shape for tangent in tangents]
    if found != list(shapes):
        wanted, got = ([None if s is None else tuple(s) for s in side] for side in (shapes, found))
        raise TypeError(f"{name}: the rule must return the function's output, of shapes {wanted}, got {got}.")


class _Trace(NamedTuple):
    """What is left of an input that was not saved. It keeps no memory alive."""

    tensor: "weakref.ref[torch.Tensor]"
    version: int
    kind: _Type
    handle: torch.Tensor | None


class _Call:
    """The state of one application. Holds structures, never values.

    A second derivative needs a way from the residuals back to the inputs. If one is known to be coming, the
    node saves the inputs. Torch's own autograd does not say so in advance, and there it leaves `traces`.
    Otherwise it saves a token, through which a derivative raises.
    """

    outputs: _Skeleton
    output_tree: Structure
    output_positions: list[int | None]
    output_types: list[_Type | None]
    residuals: _Skeleton
    # For each leaf of the residuals that has a derivative, the input that it is. None if it was computed.
    origins: dict[int, int | None]
    # For each input tensor that is among the saved residuals, its position there.
    saved_inputs: dict[int, int]
    traces: Sequence[_Trace] = ()

    def __init__(
        self,
        rules: Rules,
        values: Sequence[object],
        wanted: Sequence[bool],
        tensors: Tensors,
        inputs: _Skeleton,
    ) -> None:
        self.rules, self.wanted, self.inputs, self.input_positions = rules, wanted, inputs, _positions(values)
        is_plain = is_plain_autograd(*tensors)
        self.saves_inputs = has_dual_level() or (not is_plain and len(tracking_levels(*tensors)) > 1)
        self.has_token = not (is_plain or self.saves_inputs)
        self._choice = selection.choice.value
        self._device_type = next(t.device.type for t in tensors if t.is_floating_point())
        self._autocast = _autocast_dtype(self._device_type)

    def settings(self) -> contextlib.AbstractContextManager[object]:
        """The backend of the forward pass, and the autocast state that gave the residuals their dtypes."""
        is_autocast_same = _autocast_dtype(self._device_type) == self._autocast
        if is_autocast_same and selection.choice.value == self._choice:
            return _AS_THEY_ARE
        stack = contextlib.ExitStack()
        stack.enter_context(selection.backend(*self._choice))
        if not is_autocast_same:
            stack.enter_context(
                torch.autocast(self._device_type, self._autocast, enabled=self._autocast is not None)
            )
        return stack

    def forward(self, tensors: Tensors) -> tuple[Tensors, Tensors]:
        """Runs the forward rule, and returns the tensors of its output and of its residuals."""

        def zero(device: torch.device) -> torch.Tensor:
            # Under vmap this is batched if any input is. An unbatched link would sum the batch's cotangents.
            zeros = [tensor.new_zeros((), dtype=torch.float32).to(device) for tensor in tensors]
            return sum(zeros[1:], zeros[0])

        given = list(map(unlinked, self.inputs.fill(tensors)))
        out, residuals = self.rules.forward(given)
        values, self.output_tree = trees.flatten(out, _VALUES)
        values = [_linked(value, zero) for value in _unshared(values, tensors)]
        self.output_positions = _positions(values)
        self.output_types = [
            None if position is None else (v.shape, v.dtype, v.device)
            for position, v in zip(self.output_positions, values, strict=True)
        ]
        outputs, self.outputs = take_apart(values)
        leaves, tree = trees.flatten(residuals, _VALUES)
        if any([isinstance(leaf, QuantizedTensor) and leaf._link is not None for leaf in leaves]):
            residuals = trees.unflatten(map(unlinked, leaves), tree)
        saved, self.residuals = take_apart(residuals)
        self.note_origins(given, leaves)
        places = {id(tensor): i for i, tensor in enumerate(saved)}
        self.saved_inputs = {i: places[id(t)] for i, t in enumerate(tensors) if id(t) in places}
        return outputs, saved

    def constants(self, outputs: Tensors) -> Tensors:
        return [t for i, t in enumerate(outputs) if i not in self.output_positions]

    def note_origins(self, given: Sequence[object], residuals: Sequence[object]) -> None:
        wanted = {id(value): i for i, value in enumerate(given) if self.wanted[i]}
        fixed = {id(value) for value in given}.difference(wanted)
        self.origins = {
            i: wanted.get(id(leaf))
            for i, leaf in enumerate(residuals)
            if id(leaf) not in fixed and (is_value(leaf) or carrier(leaf) is not None)
        }

    def leave_traces(self, tensors: Tensors) -> None:
        live = {
            position for position, wanted in zip(self.input_positions, self.wanted, strict=True) if wanted
        }
        self.traces = [
            _Trace(
                weakref.ref(t),
                version_of(t),
                (t.shape, t.dtype, t.device),
                gradient_handle(t) if i in live else None,
            )
            for i, t in enumerate(tensors)
        ]

    def recovered_inputs(self, saved: Tensors) -> tuple[Tensors, list[int]]:
        """The inputs, in the graph again, and which of them are zeros because their values are gone."""
        inputs, lost = [], []
        for i, trace in enumerate(self.traces):
            tensor = trace.tensor()
            if i in self.saved_inputs:
                tensor = saved[self.saved_inputs[i]]
            elif tensor is None or version_of(tensor) != trace.version:
                shape, dtype, device = trace.kind
                tensor = torch.zeros((), dtype=dtype, device=device).expand(shape)
                lost.append(i)
            inputs.append(tensor.detach() if trace.handle is None else through(tensor, trace.handle))
        return inputs, lost

    def values(self, inputs: Tensors) -> list[PyTree]:
        """The leaves of the arguments, with a derivative only where one is wanted."""
        return [
            value if wanted else value.detach() if isinstance(value, torch.Tensor) else unlinked(value)
            for value, wanted in zip(self.inputs.fill(inputs), self.wanted, strict=True)
        ]

    def tracked_residuals(self, saved: Tensors, inputs: Tensors) -> PyTree:
        """The saved residuals, with the derivatives that the forward rule gives them."""
        residuals = self.residuals.fill([tensor.detach() for tensor in saved])
        if not (self.origins and any(map(is_tracked, inputs))):
            return residuals
        values, (leaves, tree) = self.values(inputs), trees.flatten(residuals, _VALUES)
        again = leaves
        if None in self.origins.values():
            again = trees.flatten(self.rules.forward(values)[1], _VALUES)[0]
        if len(again) != len(leaves):
            raise RuntimeError(
                f"{self.rules.name}: this derivative runs the forward rule again, so it must repeat, but it "
                f"saved {len(leaves)} values and then {len(again)}. Make it depend only on its arguments."
            )
        for i, origin in self.origins.items():
            leaves[i] = straight_through(leaves[i], carrier(again[i] if origin is None else values[origin]))
        return trees.unflatten(leaves, tree)

    def pull(self, residuals: PyTree, cotangents: Tensors) -> Sparse:
        """The cotangent of each input, from that of each output that has one."""
        rest = iter(cotangents)
        leaves = [None if kind is None else next(rest) for kind in self.output_types]
        return self.rules.backward(residuals, trees.unflatten(leaves, self.output_tree))

    def differentiable(self, results: Sparse, kept: Tensors, cotangents: Tensors) -> Sparse:
        """The results of the backward rule, with the derivatives of both rules."""
        present = [i for i, result in enumerate(results) if result is not None]
        saved, others = kept[: self.residuals.size], kept[self.residuals.size :]
        inputs, lost = self.recovered_inputs(saved) if self.traces else (others, [])
        saved = [tensor.detach() for tensor in saved]
        first, second = len(inputs), len(inputs) + len(saved)

        def again(sources: Tensors) -> Sparse:
            with self.settings(), replaying(self.rules.name, sources[-1]):
                residuals = self.tracked_residuals(
                    sources[first:second], sources[: 0 if self.has_token else first]
                )
                found = self.pull(residuals, sources[second:])
            return [found[i] for i in present]

        name = self.rules.name
        if not self.has_token:
            replay, sources = Replay(name, again, lost), [*inputs, *saved, *cotangents]
        elif has_dual_level() or tracking_levels(*cotangents) - tracking_levels(*inputs):
            replay, sources = Replay(name, again, token=0), [*inputs, *saved, *cotangents]
        else:  # torch.func keeps the graph of every backward pass, which must not hold the cotangents
            replay, sources = Replay(name, None), [*inputs, *cotangents]
        tracked = iter(replayed(replay, [r for r in results if r is not None], sources) if present else ())
        return [None if result is None else next(tracked) for result in results]

    def push(self, saved: Tensors, inputs: Tensors, tangents: Sparse) -> Tensors:
        """The tangent of each output that has one, from that of each input."""
        kinds = [kind for kind in self.output_types if kind is not None]
        if self.rules.push is not None:
            found = self.rules.push(self.values(inputs), tangents)
            check_tangents(self.rules.name, found, [kind and kind[0] for kind in self.output_types])
            return [t for t in found if t is not None]
        with replaying(self.rules.name, inputs[0]):
            residuals = self.tracked_residuals(saved, inputs)
            return transposed(
                lambda cotangents: self.pull(residuals, cotangents),
                [_zeros(kind) for kind in kinds],
                tangents,
                f"{self.rules.name}: forward mode transposes the backward rule, which must be linear in the "
                "cotangent, but this one is not. Use mx.custom_jvp, or take this derivative with mx.grad.",
            )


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
        outputs, saved = call.forward(tensors)
        token = [tensors[0].new_zeros((), dtype=torch.float32)] if call.has_token else []
        # Autograd writes its history into the very objects returned, so each must be a new one. A rule may
        # hand back an input, a view, a captured tensor, or one tensor twice.
        detach = as_output if call.saves_inputs else torch.Tensor.detach
        return *map(detach, outputs), *map(detach, saved), *token

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.call = call = inputs[0]
        count, is_dual = call.outputs.size, call.saves_inputs and has_dual_level()
        needs_inputs = is_dual or (call.saves_inputs and call.origins)
        kept = (*output[count:], *inputs[1:]) if needs_inputs else output[count:]
        ctx.save_for_backward(*kept)
        if is_dual:  # vmap loses the marks below, and then wants a tangent for each float
            ctx.types = [(t.shape, t.dtype, t.device) for t in output]
            ctx.save_for_forward(*kept)
        else:
            constants = call.constants(output[:count])
            ctx.mark_non_differentiable(*constants, *output[count : count + call.residuals.size])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call: _Call = ctx.call
        with call.settings():
            kept = ctx.saved_tensors
            cotangents = [
                _zeros(kind) if (cotangent := given[position]) is None else cotangent
                for position, kind in zip(call.output_positions, call.output_types, strict=True)
                if position is not None and kind is not None
            ]
            saved, plain, is_dual = kept[: call.residuals.size], cotangents, has_dual_level()
            if is_dual:  # torch.func turns tangents on again inside any autograd Function
                saved, plain = [t.detach() for t in saved], [t.detach() for t in cotangents]
            with untracked() if is_dual or torch.is_grad_enabled() else _AS_THEY_ARE:
                results = call.pull(call.residuals.fill(saved), plain)
        if torch.is_grad_enabled() or is_dual:
            results = call.differentiable(results, kept, cotangents)
        gradients: list[torch.Tensor | None] = [None] * call.inputs.size
        for position, result in zip(call.input_positions, results, strict=True):
            if position is not None:
                gradients[position] = result
        return (None, *gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call: _Call = ctx.call
        tangents = [
            given[position] if wanted and position is not None else None
            for position, wanted in zip(call.input_positions, call.wanted, strict=True)
        ]
        with call.settings(), outer_derivatives(ctx.saved_tensors) as kept:
            results = [_zeros(kind) if kind[1].is_floating_point else None for kind in ctx.types]
            found = iter(call.push(kept[: call.residuals.size], kept[call.residuals.size :], tangents))
            for position, kind in zip(call.output_positions, call.output_types, strict=True):
                if position is not None and kind is not None:
                    # A copy, since a write to the output also writes to its tangent.
                    results[position] = next(found).to(kind[1], copy=True)
        return tuple(results)


class _PlainRules(torch.autograd.Function):
    """`_Rules` for torch's own reverse mode. In this older form, torch applies it several times as fast."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.call, (outputs, saved) = call, call.forward(tensors)
        outputs = tuple([t.detach() for t in outputs])
        ctx.save_for_backward(*[t.detach() if t.requires_grad else t for t in saved])
        if constants := call.constants(outputs):
            ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)
        return outputs

    backward = staticmethod(_Rules.backward)


def apply_rules(rules: Rules, values: Sequence[object], wanted: Sequence[bool]) -> PyTree:
    """The output of `rules.forward(values)`, with derivatives by the values that are `wanted`."""
    tensors, inputs = take_apart(values)
    call = _Call(rules, values, wanted, tensors, inputs)
    is_plain = not (call.saves_inputs or call.has_token)
    results = (_PlainRules if is_plain else _Rules).apply(call, *tensors)  # type: ignore[no-untyped-call]
    if call.origins and is_plain:
        call.leave_traces(tensors)
    if call.saves_inputs:
        results = [t if i in call.output_positions else t.detach() for i, t in enumerate(results)]
    return trees.unflatten(call.outputs.fill(results[: call.outputs.size]), call.output_tree)
