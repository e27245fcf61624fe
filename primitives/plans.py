"""The one cache of plans: checks, choices and kernels that are worked out once for each signature.

A signature holds all that its plan depends on, and no values. A plan holds no operand's memory.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from mxarray.core import forks
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, settings
from mxarray.core.torch_internals import is_eager, memory_signature
from mxarray.primitives.backends import selection

T = TypeVar("T")

_MOST = 2048
# Two generations: a plan that is used moves to the new one, and the old one is dropped when that is full.
# Each step is one operation on a dict, so threads need no lock. At worst a plan is made twice.
_new: dict[Hashable, Any] = {}
_old: dict[Hashable, Any] = {}


def find(make: Callable[..., T], signature: Hashable, *arguments: Any) -> T:
    """`make(*arguments)`, or what it gave for the same signature. If it raises, nothing is kept."""
    key = make, signature
    try:
        plan: T = _new[key]
    except KeyError:
        pass
    except TypeError:  # a user's object that cannot be hashed
        return make(*arguments)
    else:
        return plan
    return _keep(key, make, arguments)


def _keep(key: Hashable, make: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    global _new, _old
    old = _old
    plan: T = old[key] if key in old else make(*arguments)
    if len(_new) >= _MOST:
        _new, _old = {}, _new
    _new[key] = plan
    return plan


def clear() -> None:
    global _new, _old
    _new, _old = {}, {}


def _signature(value: Any) -> Hashable | None:
    """All that the checks of an operand look at. None if a kernel could not read it as it is."""
    if value is None:
        return ()
    kind = type(value)
    if kind is Groups:
        return (ends := memory_signature(value.ends)) and (Groups, ends)
    if kind is not QuantizedTensor:
        return memory_signature(value)
    parts: tuple[Hashable, ...] = memory_signature(value.data), memory_signature(value.scales)
    if not (value.global_scale is value.zero_point is value.groups is value._link is None):
        parts += tuple(map(_signature, (value.global_scale, value.zero_point, value.groups, value._link)))
    return None if None in parts else (settings(value), parts)


def eager(
    make: Callable[..., T], operands: tuple[object, ...], options: Hashable, *arguments: Any
) -> T | None:
    """`find` for a public function, whose plan stands for its checks too. None unless the call is eager.

    The signature is that of the operands, the `options`, the forced backend and the grad mode.
    """
    if not is_eager() or forks.pool_may_be_dead():
        return None
    signatures = tuple([() if operand is None else _signature(operand) for operand in operands])
    if None in signatures:
        return None
    return find(make, (signatures, options, selection.choice.value, torch.is_grad_enabled()), *arguments)
