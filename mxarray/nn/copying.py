"""A copy of a model's modules, in which nothing leads back to the original's."""

import copy
import functools
import types
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from mxarray.nn.packed import Packed

M = TypeVar("M", bound=torch.nn.Module)
Memo = dict[int, Any]

_STANDARD = frozenset(vars(torch.nn.Module()))
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)


def _shared(model: torch.nn.Module) -> Memo:
    parts: list[object] = [*model.parameters(), *model.buffers()]
    for module in model.modules():
        parts += [module.value] if isinstance(module, Packed) else []
        # Old-style weight_norm and pruning leave a computed weight, which torch refuses to copy.
        parts += [
            part for part in vars(module).values() if isinstance(part, torch.Tensor) and not part.is_leaf
        ]
        hook = vars(module).get("_hf_hook")  # accelerate's, which holds the offloaded weights
        parts += [getattr(each, "weights_map", None) for each in getattr(hook, "hooks", [hook])]
    return {id(part): part for part in parts}


def _uncopyable(model: torch.nn.Module, shared: Memo) -> Memo:
    """Such as a lock or an open file."""
    found, memo = {}, shared | {id(module): module for module in model.modules()}
    for module in model.modules():
        for name in vars(module).keys() - _STANDARD:
            try:
                copy.deepcopy(part := vars(module)[name], memo)
            except Exception:
                found[id(part)] = part
    return found


class _Globals(dict[str, Any]):
    """A function's global names, with some replaced."""

    original: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.original[name]


def _global_names(code: types.CodeType) -> Iterable[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


class _Rebinding:
    """Functions are not copied, so a forward or a hook that closes over a layer would run the original."""

    def __init__(self, twins: Memo, weights: dict[int, str]) -> None:
        self._done, self._weights = dict(twins), weights

    def __call__(self, value: Any) -> Any:
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._weights:
            raise ValueError(
                f"nn.convert: a function on the model holds the parameter {self._weights[id(value)]} "
                "itself, so it would bypass the recipe. Let it read the weight from its layer, or exclude "
                "the layer."
            )
        if isinstance(value, types.MethodType):
            parts = [value.__func__, value.__self__]
            return value if (new := self._changed(parts)) is None else types.MethodType(*new)
        if isinstance(value, functools.partial):
            if (new := self._changed([value.func, *value.args, *value.keywords.values()])) is None:
                return value
            keywords = dict(zip(value.keywords, new[1 + len(value.args) :], strict=True))
            rebound = functools.partial(new[0], *new[1 : 1 + len(value.args)], **keywords)
            return functools.update_wrapper(rebound, value)
        if isinstance(value, types.FunctionType):
            self._done[id(value)] = value, value  # it may name itself
            self._done[id(value)] = value, self._function(value)
            return self(value)
        return value

    def _changed(self, values: list[Any]) -> list[Any] | None:
        new = [self(value) for value in values]
        return new if any(a is not b for a, b in zip(new, values, strict=True)) else None

    def _cell(self, cell: types.CellType) -> types.CellType:
        """An unchanged cell stays shared, because the function may assign to it."""
        new = None if cell == types.CellType() else self._changed([cell.cell_contents])
        return cell if new is None else types.CellType(*new)

    def _function(self, f: Any) -> Any:
        cells, defaults = [self._cell(cell) for cell in f.__closure__ or ()], list(f.__defaults__ or ())
        keywords = f.__kwdefaults__ or {}
        names = _Globals()
        for name in _global_names(f.__code__):
            value = f.__globals__.get(name)
            is_foreign = isinstance(value, types.FunctionType) and value.__globals__ is not f.__globals__
            if not is_foreign and self(value) is not value:
                names[name] = self(value)
        is_same = all(a is b for a, b in zip(cells, f.__closure__ or (), strict=True))
        if is_same and not names and self._changed([*defaults, *keywords.values()]) is None:
            return f
        names.original, scope = f.__globals__, names or f.__globals__
        names.update(
            {name: f.__globals__[name] for name in ("__name__", "__builtins__") if name in f.__globals__}
        )
        new = types.FunctionType(f.__code__, scope, f.__name__, tuple(map(self, defaults)), tuple(cells))
        new.__kwdefaults__ = {name: self(value) for name, value in keywords.items()}
        return functools.update_wrapper(new, f)


def copied(model: M, weights: dict[int, str]) -> M:
    """It shares parameters, buffers, and what cannot be copied. `weights` names the chosen ones by id."""
    shared = _shared(model)
    try:
        result = copy.deepcopy(model, dict(shared))
    except Exception:
        result = copy.deepcopy(model, shared | _uncopyable(model, shared))
    twins = {id(old): (old, new) for old, new in zip(model.modules(), result.modules(), strict=True)}
    rebind, rebind_hook = _Rebinding(twins, weights), _Rebinding(twins, {})
    for module in result.modules():
        own = vars(module)
        own.update({name: _with_functions(rebind, own[name]) for name in own.keys() - _STANDARD})
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            hooks.update({number: rebind_hook(hook) for number, hook in hooks.items()})
    return result


def _with_functions(rebind: _Rebinding, part: Any) -> Any:
    """A function, or a plain container of some, rebound."""
    if type(part) in (list, tuple, dict):
        old = list(part.values() if isinstance(part, dict) else part)
        new = [rebind(item) if isinstance(item, _FUNCTIONS) else item for item in old]
        if any(a is not b for a, b in zip(old, new, strict=True)):
            return type(part)(zip(part, new, strict=True) if isinstance(part, dict) else new)
    return rebind(part) if isinstance(part, _FUNCTIONS) else part


def snapshot(model: torch.nn.Module) -> None:
    """Give the model parameters and buffers of its own. Those that are tied stay tied."""
    memo: Memo = {}
    for module in model.modules():
        stores: list[dict[str, Any]] = [module._parameters, module._buffers]
        for store in () if isinstance(module, Packed) else stores:
            store.update({name: copy.deepcopy(part, memo) for name, part in store.items()})
