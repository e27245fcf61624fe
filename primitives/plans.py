"""The one cache of plans: checks, choices and kernels that are worked out once for each signature.

A signature holds all that its plan depends on, and no values. A plan holds no operand's memory.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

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
