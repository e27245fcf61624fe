"""Every use of torch's private APIs, so that a torch upgrade touches one file."""

from collections.abc import Callable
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


def is_tracked(tensor: torch.Tensor) -> bool:
    """Whether autograd or any enclosing `torch.func` transform wants a derivative through `tensor`.

    `requires_grad` alone reads False on a tracked tensor inside vmap.
    """
    if not (tensor.is_floating_point() and torch.is_grad_enabled()):
        return False
    while not tensor.requires_grad:
        if not (_functorch.is_batchedtensor(tensor) or _functorch.is_gradtrackingtensor(tensor)):
            # Forward mode has no rule. Entering the autograd Function makes torch say so.
            return torch.autograd.forward_ad._current_level >= 0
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


def nonstrict_trace(function: F) -> F:
    return torch._dynamo.nonstrict_trace(function)
