"""Advances the state of a model's layers once, at the end of each backward pass.

A step's state arrives as a cotangent, so a recomputed forward pass sees what the first one saw.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from mxarray.core.autograd_internals import in_backward
from mxarray.core.errors import describe
from mxarray.core.torch_internals import after_backward, in_function_transform
from mxarray.nn import ranks
from mxarray.training.adaptive import Tensors
from mxarray.transforms.custom_vjp import custom_vjp


class Stepped(torch.nn.Module):
    """State that a backward pass advances. It adds its `inbox` to something that gets a cotangent."""

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__()
        self._size, self.clock = size, Clock()
        self.clock.members.append(self)
        self.pending: dict[str, Tensors] = {}
        self._open(device)

    def _open(self, device: torch.device) -> None:
        """Compiled code cannot run Python in its backward pass, so there the cotangent goes to this leaf."""
        with torch.inference_mode(False):
            self._leaf = (
                torch.zeros((), dtype=torch.float32, device=device).expand(self._size).requires_grad_()
            )
        self._leaf.register_post_accumulate_grad_hook(self._on_leaf)

    def _on_leaf(self, leaf: torch.Tensor) -> None:
        cotangent, leaf.grad = leaf.grad, None
        if cotangent is not None:
            _backward(self, None, cotangent)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_leaf": self._leaf.new_zeros(()), "pending": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._open(self._leaf.device)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Stepped":
        self._open(fn(self._leaf.new_zeros(())).device)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def inbox(self, *inputs: torch.Tensor) -> torch.Tensor | None:
        """Zeros whose cotangent comes to `receive` in any backward pass that reaches one of `inputs`.

        None if this call is not to change the state.
        """
        if not (self.training and torch.is_grad_enabled()):
            return None
        if torch.compiler.is_compiling():
            return self._leaf
        if in_function_transform():
            return None
        if self._leaf.device != inputs[0].device:  # FSDP and accelerate move parameters one by one
            self._open(inputs[0].device)
        self.clock.begin()
        zeros: torch.Tensor = _inbox(self, [*inputs, self._leaf])
        return zeros

    def receive(self, cotangent: torch.Tensor) -> None:
        """Put what one use saw into `pending`."""

    def advance(self) -> None:
        """Take the next state."""
        raise NotImplementedError


def _zeros(member: Stepped, inputs: list[torch.Tensor]) -> torch.Tensor:
    return inputs[-1].new_zeros(()).expand(inputs[-1].shape)


def _backward(member: Stepped, _: None, cotangent: torch.Tensor) -> tuple[None]:
    member.clock.schedule()
    member.receive(cotangent.detach())
    return (None,)


_inbox = custom_vjp(_zeros, nondiff_argnums=(0,))
_inbox.defvjp(lambda member, inputs: (_zeros(member, inputs), None), _backward)


class Clock:
    """The states that advance together, in an order that all ranks share."""

    def __init__(self, members: Iterable[Stepped] = ()) -> None:
        self.members = list(members)
        self.group: torch.distributed.ProcessGroup | str | None = "default"
        self._is_scheduled = False
        for member in self.members:
            member.clock = self

    def __getstate__(self) -> dict[str, Any]:
        """A copy can keep no process group. Without one it shares nothing, which cannot hang."""
        return vars(self) | {"group": "default" if self.group == "default" else None, "_is_scheduled": False}

    def begin(self) -> None:
        """A reentrant checkpoint recomputes within the outer backward pass, whose end is the right one."""
        if in_backward():
            self.schedule()
        elif self._is_scheduled:  # a backward pass failed
            self._forget()

    def schedule(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            after_backward(self._advance)

    def _forget(self) -> None:
        self._is_scheduled = False
        for member in self.members:
            member.pending = {}

    def _advance(self) -> None:
        try:
            with torch.no_grad():
                ranks.agree([m for m in self.members if isinstance(m, ranks.Shared)], self.group)
                for member in self.members:
                    member.advance()
        finally:
            self._forget()


def _members(model: torch.nn.Module) -> list[Stepped]:
    return [module for module in model.modules() if isinstance(module, Stepped)]


def one_clock(model: torch.nn.Module, like: torch.nn.Module) -> Clock:
    """Let all of the model's states advance together, among the ranks that those of `like` use."""
    group = next((member.clock.group for member in _members(like)), "default")
    clock = Clock(_members(model))
    clock.group = group
    return clock


def share_state(model: torch.nn.Module, group: "torch.distributed.ProcessGroup | None") -> None:
    """Choose the ranks whose adaptive quantizers agree on their state, or with None keep it to each rank.

    By default all ranks do, as data parallelism needs. Where ranks hold different weights or stages, pass the
    data-parallel group.
    """
    if not (group is None or isinstance(group, torch.distributed.ProcessGroup)):
        raise TypeError(f"nn.share_state: group must be a process group or None, got {describe(group)}.")
    if not (isinstance(model, torch.nn.Module) and any(isinstance(m, ranks.Shared) for m in _members(model))):
        raise ValueError(
            f"nn.share_state: needs a model with adaptive quantizers, got {describe(model)} without any. "
            "Call it on the result of mx.nn.convert."
        )
    one_clock(model, model).group = group
