"""The boundary with torch.export.

An exported program holds operators but no gradient rules. So an operation is exported as it runs when no
gradient is wanted, and its results pass through an operator whose derivative is an error. Without that, the
weights of a loaded program would silently get no gradient.
"""

import threading
from collections.abc import Callable
from typing import NoReturn, TypeVar

import torch

from mxarray.core.tensor import QuantizedTensor, evolve
from mxarray.core.torch_internals import PyTree, tree_leaves, tree_map
from mxarray.transforms.autograd import carrier, is_value

T = TypeVar("T")


def _copy(result: torch.Tensor, sources: list[torch.Tensor]) -> torch.Tensor:
    return result.clone()


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError(
        "torch.export: a gradient was requested through an mxarray operation, but an exported program holds "
        "only its forward pass. Train the module itself, eagerly or compiled, and export it afterwards."
    )


_LIBRARY = torch.library.Library("mxarray", "FRAGMENT")
_LIBRARY.define("forward_only(Tensor result, Tensor[] sources) -> Tensor")
_LIBRARY.impl("forward_only", _copy, "CompositeExplicitAutograd")
_forward_only = torch.ops.mxarray.forward_only.default
torch.library.register_autograd(_forward_only, _refuse, lib=_LIBRARY)


class _State(threading.local):
    is_inside = False


_state = _State()


def forward_only(function: Callable[..., T], args: PyTree, kwargs: PyTree) -> T:
    """`function(*args, **kwargs)`, with results that raise when differentiated."""
    if _state.is_inside:
        return function(*args, **kwargs)
    carriers = map(carrier, tree_leaves((args, kwargs), is_leaf=is_value))
    sources = [tensor for tensor in carriers if tensor is not None]

    def mark(value: object) -> object:
        if isinstance(value, QuantizedTensor):
            zero = value.data.new_zeros((), dtype=value.dtype)
            return evolve(value, _link=_forward_only(zero, sources).expand(value.shape))
        is_new = carrier(value) is not None and all(value is not source for source in sources)
        return _forward_only(value, sources) if is_new else value

    _state.is_inside = True
    try:
        result = function(*args, **kwargs)
    finally:
        _state.is_inside = False
    marked: T = tree_map(mark, result, is_leaf=is_value) if sources else result
    return marked
