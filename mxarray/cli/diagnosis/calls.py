"""An operator call as JSON: the descriptor of each argument, and the frames that made it."""

import math
import traceback
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import torch

from mxarray.core.torch_internals import Operator, named_arguments, running_autograd_node
from mxarray.primitives.backends.npu.chips import vendor

_HERE = Path(__file__).parent
_PACKAGE = _HERE.parents[1]


class Call(TypedDict):
    operator: str
    arguments: dict[str, object]
    stack: list[str]
    """mxarray's frames, innermost first."""
    backward_of: str | None
    """The autograd node, if the call is part of a backward pass."""


def describe(
    operator: Operator, args: Sequence[object], kwargs: Mapping[str, object], stack: list[str]
) -> Call:
    arguments = {name: _descriptor(value) for name, value in named_arguments(operator, args, kwargs).items()}
    return Call(
        operator=operator.name(), arguments=arguments, stack=stack, backward_of=running_autograd_node()
    )


def own_frames(frames: Iterable[traceback.FrameSummary]) -> list[str]:
    """The frames in mxarray, in the order given, without those of the diagnosis itself."""
    return [
        f"{path.relative_to(_PACKAGE.parent).as_posix()}:{frame.lineno} in {frame.name}"
        for frame in frames
        if (path := Path(frame.filename)).is_relative_to(_PACKAGE) and path.parent != _HERE
    ]


def _descriptor(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return {
            "shape": list(value.shape),
            "strides": list(value.stride()),
            "storage_offset": value.storage_offset(),
            "dtype": str(value.dtype).removeprefix("torch."),
            "device": str(value.device),
            "npu_format": _npu_format(value),
        }
    if isinstance(value, list | tuple):
        return [_descriptor(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)  # JSON has no infinity or NaN
    return value if value is None or isinstance(value, int | str) else str(value)


def _npu_format(tensor: torch.Tensor) -> str | None:
    if tensor.device.type != "npu":
        return None
    try:
        return str(vendor().get_npu_format(tensor))
    except Exception as error:  # it must not take the place of the fault that is being described
        return f"unknown ({type(error).__name__})"
