"""The boundary with torch.compile.

Dynamo silently drops the backward rule of an autograd Function that it traces under `grad` or `vmap`.
So it traces none of the library: a `traceable` function enters the graph whole, and the later stages of
the compiler run it as ordinary Python on fake tensors.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from mxarray.core import forks
from mxarray.core.dynamo_internals import OBJECTS, call_untraced, pinned, require_dynamo
from mxarray.core.record import Record, from_key
from mxarray.core.tensor import QuantizedTensor
from mxarray.core.torch_internals import (
    PyTree,
    is_exporting,
    register_node,
    specialized,
    tree_map,
    with_specialized_context,
)
from mxarray.primitives.backends import selection
from mxarray.transforms.exporting import forward_only

P = ParamSpec("P")
T = TypeVar("T")

_OBJECT = "mx.object"


class _Constant:
    """A pytree without leaves that carries plain values into a graph."""

    def __init__(self, plain: object) -> None:
        self.plain = plain


def _flatten(constant: _Constant) -> tuple[list[object], object]:
    return [], constant.plain


def _unflatten(_: object, plain: object) -> _Constant:
    return _Constant(plain)


register_node(_Constant, _flatten, _unflatten)


def _to_plain(value: object) -> object:
    if isinstance(value, tuple):
        return tuple([_to_plain(item) for item in value])
    if value is None or isinstance(value, (str, int, float, torch.dtype, torch.device)):
        return specialized(value)
    if isinstance(value, slice):
        return specialized(("mx.slice", value.start, value.stop, value.step))
    if isinstance(value, functools.partial):  # Dynamo may have made its numbers symbolic
        return ("mx.partial", _to_plain((value.func, tuple(value.args), tuple(value.keywords.items()))))
    return ("mx.ellipsis",) if value is Ellipsis else (_OBJECT, pinned(value))


def _from_plain(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    if value[:1] == (_OBJECT,):
        return OBJECTS[value[1]]
    if value[:1] == ("mx.slice",):
        return slice(*value[1:])
    if value[:1] == ("mx.partial",):
        function, args, keywords = _from_plain(value[1])
        return functools.partial(function, *args, **dict(keywords))
    return Ellipsis if value == ("mx.ellipsis",) else tuple(_from_plain(item) for item in value)


def _is_leaf(value: object) -> bool:
    return isinstance(value, (Record, QuantizedTensor))


def _pack(leaf: object) -> object:
    if isinstance(leaf, (torch.Tensor, int, float)):
        return specialized(leaf) if isinstance(leaf, float) else leaf
    if isinstance(leaf, QuantizedTensor):
        return with_specialized_context(leaf)
    return _Constant(_to_plain(leaf._key if isinstance(leaf, Record) else leaf))


def _unpack(leaf: object) -> object:
    return from_key(_from_plain(leaf.plain)) if isinstance(leaf, _Constant) else leaf


def _enter(packed: PyTree) -> PyTree:
    function, choice, args, kwargs = tree_map(_unpack, packed, is_leaf=lambda v: isinstance(v, _Constant))
    with selection.backend(*choice):
        return forward_only(function, args, kwargs) if is_exporting() else function(*args, **kwargs)


def traceable(function: Callable[P, T]) -> Callable[P, T]:
    """Let `function`, from pytrees to a pytree of tensors, be called in compiled code."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if not torch.compiler.is_dynamo_compiling():
            if is_exporting():
                return forward_only(function, args, kwargs)
            if forks.pool_may_be_dead():
                with forks.one_thread():
                    return function(*args, **kwargs)
            return function(*args, **kwargs)
        require_dynamo()
        call = (function, selection.choice.value, args, kwargs)
        result: T = call_untraced(_enter, tree_map(_pack, call, is_leaf=_is_leaf))
        return result

    return wrapper
