"""The class of a converted layer, which sees every read and write of its weights."""

import functools
import re
import sys
from typing import Any

import torch
from torch.nn.utils import parametrize

from mxarray.nn import projecting, tracked
from mxarray.nn.packed import Packed
from mxarray.nn.weights import Slot, Weight, held

# These move, shard or wrap the parameter itself while a model runs.
_TOOLS = ("torch.nn.utils", "torch.nn.modules.module", "torch.distributed", "torch._", "torch.export")
_TOOLS += ("accelerate", "deepspeed", "peft")  # type: ignore[assignment]
_RUNNING = re.compile(
    r"__call__|forward|(en|de)code(?!r)|generate|predict|logits|loss|(training|validation|test)_step"
)
"""Methods that run a model. Others, such as `tie_weights`, set one up."""


def _is_read_by_a_running_model() -> bool:
    """Outside a forward pass, optimizers and other tools need the parameter itself."""
    if torch.compiler.is_dynamo_compiling():
        return True
    frame: Any = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_name in ("weight", "__getattr__"):  # a wrapper's
        frame = frame.f_back
    if frame.f_globals.get("__name__", "").startswith(_TOOLS):
        return False
    while frame is not None and not _runs_a_model(frame):
        frame = frame.f_back
    return frame is not None


def _runs_a_model(frame: Any) -> bool:
    if (name := frame.f_code.co_name) in ("forward", "_call_impl"):
        return True
    return bool(_RUNNING.search(name)) and isinstance(frame.f_locals.get("self"), torch.nn.Module)


def guarded(attribute: str, computed: property | None = None) -> property:
    """`computed` is the property of a parametrization, which keeps its way of being set."""

    def read(module: Any) -> Any:
        if (w := held(module, attribute)) is None:
            raise AttributeError(attribute)
        return tracked.stand_in(module, module._slot(attribute), w) if _is_read_by_a_running_model() else w

    def write(module: Any, value: object) -> None:
        vars(module)[attribute] = value

    def delete(module: Any) -> None:
        del vars(module)[attribute]

    return property(read, write, delete) if computed is None else property(read, computed.fset)


class Guarded(torch.nn.Module):
    """A layer with a recipe. Its class has a `guarded` property for each weight."""

    recipe: projecting.Rule
    _mxarray_slots: tuple[Slot, ...]

    def _slot(self, attribute: str) -> Slot:
        return next(slot for slot in self._mxarray_slots if slot.attribute == attribute)

    def __setattr__(self, name: str, value: Any) -> None:
        """A frozen weight stays frozen, also when it is tied to another."""
        frozen, value = vars(self).get("_modules", {}).get(name), tracked.plain(value)
        if isinstance(frozen, Packed) and isinstance(value, torch.Tensor):
            projecting.repack(frozen, name, value)
        else:
            super().__setattr__(name, value)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        """A frozen layer packs a float weight."""
        for name, frozen in self._modules.items():
            if isinstance(frozen, Packed) and isinstance(state_dict.get(prefix + name), torch.Tensor):
                w = state_dict.pop(prefix + name)
                is_assigned = local_metadata.get("assign_to_params_buffers", False)
                projecting.repack(
                    frozen, prefix + name, w if is_assigned else w.to(frozen.device, frozen.dtype)
                )
                state_dict[f"{prefix}{name}._extra_state"] = frozen.get_extra_state()
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot name a class that `guard` has made."""
        made_from, reduced = vars(type(self)).get("_made_from"), super().__reduce_ex__(protocol)
        return reduced if made_from is None else (_blank, made_from, *reduced[2:])

    def extra_repr(self) -> str:
        rule = Weight("", self, self._mxarray_slots[0]).rule
        return ", ".join(filter(None, [super().extra_repr(), f"recipe={projecting.rule_name(rule)}"]))


@functools.cache
def _class(bases: tuple[type, ...], original: type, attributes: tuple[str, ...]) -> type:
    """It keeps the original's name, by which transformers and accelerate know a layer."""
    members = {attribute: guarded(attribute) for attribute in attributes}
    details = {"__module__": original.__module__, "_made_from": (bases, original, attributes)}
    return type(original.__name__, bases, members | details)


def _blank(*made_from: Any) -> object:
    """Pickles name this function, so it cannot move."""
    return object.__new__(_class(*made_from))


def guard(module: torch.nn.Module, slots: tuple[Slot, ...], native: dict[str, type[Guarded]]) -> None:
    """Give the module its class. `native` has ours for the layers that we run, by their full name."""
    attributes, own = tuple(slot.attribute for slot in slots), type(module)
    original: Any = parametrize.type_before_parametrizations(module)
    cls = original
    if not issubclass(original, Guarded):
        base = next((base for base in original.__mro__ if _full_name(base) in native), None)
        ours: Any = Guarded if base is None else native[_full_name(base)]
        if base is None or not issubclass(ours, base):
            bases = (ours, original) if base is original else (Guarded, original)
            cls = _class(bases, original, attributes)
        else:  # a subclass reaches our forward through `super`
            cls = ours if base is original else _class((original, ours), original, attributes)
    if own is not original:  # torch needs the class of a parametrized module to come last
        computed = {name: guarded(name, vars(own)[name]) for name in attributes if name in vars(own)}
        cls = type(own.__name__, (cls,), dict(vars(own)) | computed)
    module.__class__ = cls
    module._mxarray_slots = slots  # type: ignore[assignment]


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"
