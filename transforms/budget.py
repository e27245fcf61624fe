"""Gives each program its own budget of compilations.

Dynamo keeps compiled graphs on a function's code, and refuses the ninth. All closures of one `def` share that
code, as every result of `mx.grad` or `mx.vmap` does, however unrelated the functions inside them are.
"""

import functools
import types
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

import torch

from mxarray.core.record import Record
from mxarray.transforms.custom_vjp import CustomDerivative

P = ParamSpec("P")
T = TypeVar("T")

_CODES: dict[Hashable, types.CodeType] = {}


def _captured(function: types.FunctionType) -> list[object]:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    return values


def _program(value: object, seen: set[int]) -> Hashable:
    """Equal for two functions that differ only in tensors and numbers, which one graph can serve."""
    if isinstance(value, (str, Record, types.BuiltinFunctionType, torch.dtype)):
        return repr(value)
    if id(value) in seen:
        return None
    seen.add(id(value))
    parts: list[object] = []
    if isinstance(value, types.FunctionType):
        return value.__code__, *[_program(part, seen) for part in _captured(value)]
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, CustomDerivative):
        parts = [value._definition.function, value._definition.rules]
    elif isinstance(value, torch.nn.Module):
        parts = [getattr(value, "recipe", None), *value.children()]
    elif isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, (int, float, torch.Tensor)):
        seen.remove(id(value))
    return type(value), *[_program(part, seen) for part in parts]


def with_own_budget(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, with code that it shares only with other closures of the same program."""
    if isinstance(fn, (functools.partial, CustomDerivative)):
        return with_own_budget(lambda *args, **kwargs: fn(*args, **kwargs))
    if not isinstance(fn, types.FunctionType) or not _captured(fn):
        return fn
    code = _CODES.setdefault(_program(fn, set()), fn.__code__.replace())
    copy = types.FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return functools.update_wrapper(copy, fn)
