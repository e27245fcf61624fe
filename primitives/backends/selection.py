"""Which backend runs a call."""

import functools
import importlib
import threading
import warnings
from typing import Any

import torch

from mxarray.core.errors import CapabilityError, FallbackWarning, check_choice, describe
from mxarray.primitives.backends.base import Backend

NAMES = ("reference", "cpu", "npu", "cuda", "emulated")


class _Choice(threading.local):
    """The forced backend and the `check` flag. Not a ContextVar, which Dynamo cannot guard on."""

    def __init__(self) -> None:
        self.value: tuple[str | None, bool] = (None, False)
        self.outer: list[tuple[str | None, bool]] = []


choice = _Choice()
_warned: set[str] = set()


class backend:
    """A context in which one backend runs every call, also in the backward pass of those calls.

    `name` is `"reference"`, `"cpu"`, `"npu"`, `"cuda"`, `"emulated"`, or None to let the tensors' device
    decide. A forced backend raises `mx.CapabilityError` for a call that it has no kernel for, instead of
    falling back. The `"cuda"` kernels run only when forced.
    With `check=True`, group sizes on an accelerator are read and checked, which makes the host wait.
    """

    def __init__(self, name: str | None = None, check: bool = False) -> None:
        if name is not None:
            check_choice("backend", "name", name, NAMES)
        if not isinstance(check, bool):
            raise TypeError(f"backend: check must be True or False, got {describe(check)}.")
        self._value = (name, check)

    def __enter__(self) -> None:
        choice.outer.append(choice.value)
        choice.value = self._value

    def __exit__(self, *_: object) -> None:
        choice.value = choice.outer.pop()


@functools.cache
def load(name: str) -> Backend:
    """Import a backend on first use."""
    result: Backend = importlib.import_module(f"mxarray.primitives.backends.{name}").BACKEND
    return result


def owner(device: torch.device) -> Backend:
    """The backend that knows a device's storage, whichever one is forced."""
    return load("npu" if device.type == "npu" else "emulated")


def select(primitive: str, device: torch.device, *operands: Any, **params: Any) -> Backend:
    """An accelerator emulates what it has no kernel for. On a CPU that is slow, and worth a warning."""
    forced = choice.value[0]
    if not forced and device.type not in ("cpu", "npu"):
        return load("emulated")
    candidate = load(forced or device.type)
    if candidate.device_type in (None, device.type):
        reason = candidate.refusal(primitive, *operands, **params)
    else:
        reason = f"the {candidate.name} backend needs {candidate.device_type} tensors, got them on {device}"
    if reason is None:
        return candidate
    if forced or device.type == "cpu":
        _fall_back(
            primitive, reason, "on the slow 'reference' backend" if device.type == "cpu" else "emulated"
        )
    return load("reference" if device.type == "cpu" else "emulated")


def fused(operation: str, device: torch.device, *operands: Any) -> Backend | None:
    """The backend with one kernel for a whole operation. None means that it is composed from primitives."""
    if device.type == "cpu" and choice.value[0] in (None, "cpu"):  # whose primitives are all fast
        return None if load("cpu").refusal(operation, *operands) else load("cpu")
    if device.type != "npu" or choice.value[0] not in (None, "npu"):
        return None
    if reason := load("npu").refusal(operation, *operands):
        _fall_back(operation, reason, "step by step")
    return None if reason else load("npu")


def _fall_back(operation: str, reason: str | None, how: str) -> None:
    if forced := choice.value[0]:
        raise CapabilityError(f"{operation}: {reason}. Remove mx.backend({forced!r}) to run this call {how}.")
    message = (
        f"{operation} runs {how}: {reason}. "
        "Use `with mx.backend('reference')` to accept that without a warning."
    )
    if message not in _warned:
        warnings.warn(message, FallbackWarning, stacklevel=3)
        _warned.add(message)
