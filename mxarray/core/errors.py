"""The library's own exception types, and argument checks that several operations share."""

import operator
from collections.abc import Collection
from typing import Any

import torch

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class CapabilityError(RuntimeError):
    """The backend forced by `mx.backend` has no kernel for a call."""


class FallbackWarning(UserWarning):
    """A call runs on the slow `reference` backend because its device has no kernel for it."""


def describe(value: object) -> str:
    """A short description of a wrong argument."""
    if isinstance(value, torch.Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    if value is None or isinstance(value, (str, int, float, torch.dtype)):
        return repr(value)
    if isinstance(value, type):
        return f"the class {value.__name__} itself"
    return f"a value of type {type(value).__name__}"


def check_dtype(operation: str, name: str, dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{operation}: {name} must be torch.float32, torch.bfloat16 or torch.float16, got {dtype!r}."
        )


def check_float_tensor(operation: str, name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(
            f"{operation}: {name} must be a torch.Tensor, got {describe(value)}. Convert an array with "
            "torch.as_tensor, or a QuantizedTensor with mx.dequantize."
        )
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{operation}: {name} must be float32, bfloat16 or float16, got {describe(value)}. "
            "Convert it with .float()."
        )
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{operation}: {name} must be a dense tensor. Convert it with .to_dense().")


def check_choice(operation: str, name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"{operation}: {name} must be one of {listed}, got {describe(value)}.")


def check_flag(operation: str, name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{operation}: {name} must be True or False, got {describe(value)}.")


def as_int(operation: str, name: str, value: Any) -> int:
    if isinstance(value, (bool, float, str)) or not hasattr(value, "__index__"):
        raise TypeError(f"{operation}: {name} must be an integer, got {describe(value)}.")
    return operator.index(value)


def as_number(operation: str, name: str, value: Any, low: float, high: float) -> float:
    """A number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{operation}: {name} must be a number, got {describe(value)}.")
    if not low <= value <= high:
        raise ValueError(f"{operation}: {name} must be from {low:g} to {high:g}, got {value}.")
    return float(value)


def negative_axis(operation: str, axis: int, ndim: int) -> int:
    """`axis` counted from the end, which adding batch dimensions does not change."""
    axis = as_int(operation, "axis", axis)
    if ndim == 0:
        raise ValueError(f"{operation}: needs at least one dimension, got a scalar. Use .reshape(1).")
    if not -ndim <= axis < ndim:
        raise ValueError(
            f"{operation}: axis must be from {-ndim} to {ndim - 1} for {ndim} dimensions, got {axis}."
        )
    return axis - ndim if axis >= 0 else axis
