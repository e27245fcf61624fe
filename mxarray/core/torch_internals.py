"""Torch's private APIs, but for Dynamo's, which are in `dynamo_internals`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._C import _functorch
from torch.utils import _python_dispatch, _pytree

TreeSpec = _pytree.TreeSpec
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
register_node = _pytree.register_pytree_node
grouped_mm = torch._grouped_mm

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
    for t in tensors:
        if type(t) not in _PLAIN_TYPES or not torch._C._has_storage(t) or t.is_meta:
            return False
    return True


def is_plain_memory(x: object) -> bool:
    """Whether a kernel may read `x` straight from its address on the host."""
    if not (isinstance(x, torch.Tensor) and is_concrete(x) and x.is_cpu):  # a sparse tensor has no storage
        return False
    return not (x.is_nested or x.is_neg() or x._is_zerotensor()) and x.is_contiguous()


def version_of(tensor: torch.Tensor) -> int:
    """A number that changes with each write in place. Inference tensors keep none."""
    return 0 if tensor.is_inference() else int(tensor._version)


def schema_of(operator: Any) -> str:
    return str(operator.default._schema)


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as contiguous memory that holds its values, without lazy negation or lazy zeros."""
    if tensor.is_neg() or tensor._is_zerotensor():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()


def specialized(value: Any) -> Any:
    """Nested tuples with their numbers fixed. Dynamo makes a number symbolic once it has seen two values."""
    if not torch.compiler.is_dynamo_compiling():
        return value
    if isinstance(value, tuple):
        return tuple([specialized(item) for item in value])
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value) if type(value) in (int, float) else value


def with_specialized_context(node: Any) -> Any:
    """A copy of a pytree node in which the numbers of the static fields are fixed."""
    rules = _pytree.SUPPORTED_NODES[type(node)]
    children, context = rules.flatten_fn(node)
    return rules.unflatten_fn(children, specialized(context))


Operator = torch._ops.OpOverload


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A mode for eager code, which spares the seconds that importing Dynamo takes."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def named_arguments(
    operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """Every argument of a call by its name in the schema, with the defaults that the dispatcher left out."""
    return {
        parameter.name: args[i] if i < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for i, parameter in enumerate(operator._schema.arguments)
    }


@contextlib.contextmanager
def unnoticed(mode: DispatchMode) -> Iterator[None]:
    """Enter a mode that only observes, and hide it from `is_concrete` in every thread.

    The library then makes the very calls that it makes without a mode. Otherwise it would wrap them in its
    opaque operators, and keep NZ tiles as ordinary bytes.
    """
    depth = torch._C._len_torch_dispatch_stack
    with mode:
        torch._C._len_torch_dispatch_stack = lambda: max(depth() - 1, 0)
        try:
            yield
        finally:
            torch._C._len_torch_dispatch_stack = depth


def running_autograd_node() -> str | None:
    """The name of the node whose backward pass this thread is in."""
    node = torch._C._current_autograd_node()
    return None if node is None else str(node.name())
