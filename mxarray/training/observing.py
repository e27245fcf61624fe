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

CURRENT: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)
"""A plan that is made while this is set keeps it, also for its backward pass."""

WATCHERS: dict[torch.nn.Module, Callable[[str], Observer | None]] = {}
"""For each monitored layer, from the name of a weight to the observer of one call."""


@contextlib.contextmanager
def layer(module: torch.nn.Module, weight: str) -> Iterator[None]:
    """Layers enter this around each eager projection while any layer is monitored."""
    token = CURRENT.set(WATCHERS[module](weight) if module in WATCHERS else None)
    try:
        yield
    finally:
        CURRENT.reset(token)
