"""Every use of torch's private APIs, so that a torch upgrade touches one file."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._C import _functorch
from torch.utils import _pytree

F = TypeVar("F", bound=Callable[..., Any])

TreeSpec = _pytree.TreeSpec
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
register_node = _pytree.register_pytree_node

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def in_forward_mode() -> bool:
    """Whether tangents are being propagated, which `torch.no_grad` does not stop."""
    return torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


def is_tracked(tensor: torch.Tensor) -> bool:
    """Whether autograd or any enclosing `torch.func` transform wants a derivative through `tensor`.

    `requires_grad` alone reads False on a tracked tensor inside vmap.
    """
    if not tensor.is_floating_point():
        return False
    if in_forward_mode():  # It has no rule. Entering the autograd Function makes torch say so.
        return True
    if not torch.is_grad_enabled():
        return False
    while not tensor.requires_grad:
        if not (_functorch.is_batchedtensor(tensor) or _functorch.is_gradtrackingtensor(tensor)):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return True


def is_concrete(*tensors: torch.Tensor) -> bool:
    """Whether the tensors are real memory that no transform, tracer or dispatch mode is watching."""
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        return False
    return all(type(t) in _PLAIN_TYPES and torch._C._has_storage(t) and not t.is_meta for t in tensors)


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as contiguous memory that holds its values, without lazy negation or lazy zeros."""
    if tensor.is_neg() or tensor._is_zerotensor():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()


def constant_under_compile(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def specialized(value: Any) -> Any:
    """Nested tuples with their numbers fixed. Dynamo makes a number symbolic once it has seen two values."""
    if not torch.compiler.is_dynamo_compiling():
        return value
    if isinstance(value, tuple):
        return tuple([specialized(item) for item in value])
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value) if type(value) in (int, float) else value


@contextlib.contextmanager
def errors_kept_while_tracing() -> Iterator[None]:
    """Dynamo replaces an error in a `nonstrict_trace` function with one of its own, but for this type."""
    try:
        yield
    except Exception as error:
        if torch._guards.TracingContext.try_get() is None:
            raise
        from torch.utils._sympy.value_ranges import ValueRangeError  # imports sympy

        raise ValueRangeError(f"{type(error).__name__}: {error}") from error


def nonstrict_trace(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch._dynamo.nonstrict_trace(function)
