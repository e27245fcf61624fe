"""Results that were computed without a graph, and are computed again only if they are differentiated.

This is what lets a first derivative cost nothing for the sake of a second.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from mxarray.core.torch_internals import Taint, has_dual_level, is_real, outer_derivatives
from mxarray.transforms.linear import Sparse, Tensors, pulled


class _State(threading.local):
    is_replaying = False


_state = _State()


def is_replaying() -> bool:
    """Whether a rule is running in order to be differentiated. It may then see zeros for its values."""
    return _state.is_replaying


def _generator_states(device: torch.device) -> Tensors:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


@contextlib.contextmanager
def replaying(name: str, like: torch.Tensor) -> Iterator[None]:
    """Entered around rules that run to be differentiated, on the device of `like`."""
    before = _generator_states(like.device) if is_real(like) else None
    previous, _state.is_replaying = _state.is_replaying, True
    try:
        yield
    finally:
        _state.is_replaying = previous
    if before is not None and not all(map(torch.equal, before, _generator_states(like.device))):
        raise RuntimeError(
            f"{name}: this derivative runs the rules again, so they must repeat, but they draw from torch's "
            "generator. Draw from a key that is an argument, or draw outside and pass the numbers in."
        )


def as_output(tensor: torch.Tensor) -> torch.Tensor:
    """A new object for an autograd Function to return. A tangent takes its strides, so none may be zero."""
    return tensor.detach().contiguous() if has_dual_level() and 0 in tensor.stride() else tensor.detach()


class _Through(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        return as_output(value)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        ctx.dtype = output.dtype

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, cotangent

    @staticmethod
    def jvp(ctx: Any, _: torch.Tensor, tangent: torch.Tensor) -> torch.Tensor:
        with outer_derivatives(()):
            return tangent.to(ctx.dtype)


def through(value: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`value`, with the derivative of `source`."""
    result: torch.Tensor = _Through.apply(value.detach(), source)  # type: ignore[no-untyped-call]
    return result


class Replay(NamedTuple):
    """How results follow from their sources."""

    name: str
    function: Callable[[Tensors], Sparse] | None
    """None if the sources were not kept."""
    lost: Sequence[int] = ()
    """The sources that are zeros in place of values that no longer exist."""
    token: int | None = None
    """The source that stands for all the inputs of a rule, which cannot be reached from it."""

    def refuse(self) -> NoReturn:
        raise RuntimeError(
            f"{self.name}: this second derivative needs arguments that the forward pass did not keep. Take "
            "both derivatives with mx.grad or mx.jvp. Outside mx.vmap, it is also enough for the forward "
            "rule to return those arguments among its residuals."
        )

    def pull(self, sources: Tensors, chosen: Sequence[int], cotangents: Sparse) -> Tensors:
        """The cotangents of the chosen sources."""
        function = self.function
        if function is None or self.token in chosen:
            self.refuse()

        def of_chosen(point: Tensors) -> Sparse:
            given = dict(zip(chosen, point, strict=True))
            return function([given.get(i, source) for i, source in enumerate(sources)])

        point = [sources[i] for i in chosen]
        if not self.lost:
            return pulled(of_chosen, point, cotangents)
        with Taint([sources[i] for i in self.lost], self.refuse) as taint:
            results = pulled(of_chosen, point, cotangents)
        if any(map(taint.has, results)):
            self.refuse()
        return results


class _Replayed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(replay: Callable[[], Replay], count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(as_output, tensors[:count]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.replay, ctx.count = inputs[0](), inputs[1]
        ctx.types = [(t.shape, t.dtype, t.device) for t in output]
        sources = () if ctx.replay.function is None else inputs[2 + ctx.count :]
        ctx.save_for_backward(*sources)
        if has_dual_level():
            ctx.save_for_forward(*sources)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        needs = ctx.needs_input_grad[2 + ctx.count :]
        chosen = [i for i, need in enumerate(needs) if need and any(g is not None for g in cotangents)]
        found = ctx.replay.pull(ctx.saved_tensors, chosen, cotangents) if chosen else ()
        by_source = dict(zip(chosen, found, strict=True))
        return *[None] * (2 + ctx.count), *map(by_source.get, range(len(needs)))

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        given = {i: t for i, t in enumerate(tangents[2 + ctx.count :]) if t is not None}
        with outer_derivatives(ctx.saved_tensors) as sources:
            zeros = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.types]
            # A pullback is linear, so its own pullback is the derivative in forward mode.
            return tuple(pulled(lambda g: ctx.replay.pull(sources, list(given), g), zeros, [*given.values()]))


def replayed(replay: Replay, results: Tensors, sources: Tensors) -> Tensors:
    """`results`, which equal `replay.function(sources)`, with the derivatives of that."""
    # In a function, since torch.func would take a tuple apart.
    found: Tensors = _Replayed.apply(  # type: ignore[no-untyped-call]
        lambda: replay, len(results), *[result.detach() for result in results], *sources
    )
    return found
