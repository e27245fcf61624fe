"""A dispatch mode that waits after each operator, so that an error is raised by the call that caused it."""

import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence

import torch

from mxarray.cli import devices
from mxarray.cli.diagnosis import calls
from mxarray.core.torch_internals import Observer, Operator, tree_leaves


class Watch(Observer):
    """Autograd carries the mode to the thread of a backward pass.

    `announce` gets each call on the device before it starts, in case the process does not survive it.
    """

    def __init__(self, device: torch.device, announce: Callable[[calls.Call | None], None]) -> None:
        super().__init__()
        self._device, self._announce = device, announce
        self._thread = threading.get_ident()
        self._raised: list[tuple[Exception, calls.Call]] = []
        self.vendor_calls: list[calls.Call] = []
        """The distinct calls in the namespace `npu`, in order."""

    def culprit(self, error: BaseException | None) -> calls.Call | None:
        """The call that raised `error`, or one that `error` was raised from."""
        while error is not None:
            for raised, call in self._raised:
                if raised is error:
                    return call
            error = error.__cause__
        return None

    def __torch_dispatch__(
        self,
        func: Operator,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not any(map(self._is_there, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        call = calls.describe(func, args, kwargs, self._stack())
        if func.namespace == "npu" and call not in self.vendor_calls:
            self.vendor_calls.append(call)
        devices.synchronize(self._device)  # a launch that is no torch operator must not be blamed on this one
        self._announce(call)
        try:
            result = func(*args, **kwargs)
            devices.synchronize(self._device)
        except Exception as error:
            self._raised.append((error, call))
            raise
        finally:
            self._announce(None)
        return result

    def _is_there(self, value: object) -> bool:
        place = value.device if isinstance(value, torch.Tensor) else value
        return isinstance(place, torch.device) and place.type == self._device.type

    def _stack(self) -> list[str]:
        """In a backward pass on another thread, it goes on in the thread that waits for the gradients."""
        tops = sys._current_frames()
        frames = [
            traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name, lookup_line=False)
            for thread in dict.fromkeys((threading.get_ident(), self._thread))
            for frame, line in traceback.walk_stack(tops[thread])
        ]
        return calls.own_frames(frames)
