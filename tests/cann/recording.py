"""A log of what a program asks the device to do."""

import contextlib
import dataclasses


@dataclasses.dataclass(frozen=True)
class Call:
    """One request.

    `kind` is "kernel" for a CANN kernel, "aten" for an aten operator on device tensors (uploads included,
    views and `empty` not), or "read" for anything that makes the host wait for device data.
    """

    kind: str
    name: str  # without prefix, version or overload: "GroupedMatmul", "clone", "item"
    numel: int  # of the largest tensor among arguments and results
    args: dict = dataclasses.field(default_factory=dict, repr=False)  # a kernel's descriptors and scalars
    unit: str | None = "vector"  # matrix products included; "aicpu" if any part runs there; None for a wait
    dtypes: tuple = ()  # of an aten operator's tensor arguments, then of its results


class Calls(list):
    """Calls in the order they were made."""

    @property
    def kernels(self):
        return Calls(call for call in self if call.kind == "kernel")

    @property
    def aten(self):
        return Calls(call for call in self if call.kind == "aten")

    @property
    def reads(self):
        return Calls(call for call in self if call.kind == "read")

    @property
    def aicpu(self):
        return Calls(call for call in self if call.unit == "aicpu")

    @property
    def names(self):
        return [call.name for call in self]


_open = {}  # not per thread, because autograd runs backward passes in a thread of its own


@contextlib.contextmanager
def record():
    """Collect the calls made inside the block, by any thread."""
    calls = Calls()
    _open[id(calls)] = calls
    try:
        yield calls
    finally:
        del _open[id(calls)]


def note(call):
    for calls in list(_open.values()):
        calls.append(call)
