"""How a monitor sees the operands that a layer quantizes."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand
from mxarray.formats import Request

Observer: TypeAlias = Callable[[str, torch.Tensor, Request, Operand, Groups | None], None]
"""Takes an operand's name, such as "dgrad lhs", then its source, request, result and groups."""

Observers: TypeAlias = Callable[[], Observer]
"""Gives the observer of each projection in one call of a layer, whose rule may make several."""

CURRENT: contextvars.ContextVar[Observers | None] = contextvars.ContextVar("observers", default=None)

WATCHERS: dict[torch.nn.Module, Callable[[str], Observers | None]] = {}
"""For each monitored layer, from the name of a weight to the observers of one call."""


def next_observer() -> Observer | None:
    """Ask once for each projection. Its plan keeps the answer, also for the backward pass."""
    observers = CURRENT.get()
    return None if observers is None else observers()


@contextlib.contextmanager
def layer(module: torch.nn.Module, weight: str) -> Iterator[None]:
    """Layers enter this around each eager projection while any layer is monitored."""
    token = CURRENT.set(WATCHERS[module](weight) if module in WATCHERS else None)
    try:
        yield
    finally:
        CURRENT.reset(token)
