"""Triton's interpreter, switched on for one test at a time, with a check of every address.

`TRITON_INTERPRET=1` would have to be set before anything imports Triton, and would then hold for the whole
process, where other tests compile these kernels.
"""

import functools

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from mxarray.primitives.backends import selection
from mxarray.primitives.backends.cuda.kernels import floats

_BUILDER = interpreter.interpreter_builder


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _extent(tensor):
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()


def switch_on(monkeypatch):
    extents = []

    def run(kernel, *arguments, grid, warmup, **options):
        extents[:] = [_extent(x) for x in tree_leaves(arguments) if torch.is_tensor(x) and x.numel()]
        standard_library = interpreter._patch_lang(tl.max.fn)
        try:
            with np.errstate(all="ignore"):
                _interpreted(kernel.fn).run(*arguments, grid=grid, warmup=warmup, **options)
        finally:
            standard_library.restore()

    def checked(name, mask_position):
        access = getattr(_BUILDER, name)

        def checked_access(*arguments):
            pointers = arguments[1 if name == "create_atomic_rmw" else 0].data
            used = pointers[np.broadcast_to(arguments[mask_position].data != 0, pointers.shape)]
            if used.size:
                low, high = int(used.min()), int(used.max())
                assert any(first <= low and high <= last for first, last in extents), f"{name} out of bounds"
            return access(*arguments)

        monkeypatch.setattr(_BUILDER, name, checked_access)

    checked("create_masked_load", 1)
    checked("create_masked_store", 2)
    checked("create_atomic_rmw", 3)
    # The interpreter works out whether each integer operation overflows, and then drops the answer.
    monkeypatch.setattr(_BUILDER, "options", interpreter.InterpreterOptions(sanitize_overflow=False))
    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(JITFunction, "__call__", lambda f, *a, **k: _interpreted(f.fn).rewrite()(*a, **k))
    monkeypatch.setattr(floats, "INTERPRETED", tl.constexpr(True))
    monkeypatch.setattr(selection.load("cuda"), "device_type", "cpu")
