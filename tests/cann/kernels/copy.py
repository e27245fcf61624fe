"""The kernels behind `copy_`, `clone`, `contiguous` and `to`."""

import ctypes
import threading

import torch

from tests.cann.checks import require
from tests.cann.entry import EntryPoint
from tests.cann.operators import copies, numerics

TORCH_NAMES = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "BF16": "bfloat16",
    "FLOAT8_E8M0": "float8_e8m0fnu",
}

_thread = threading.local()


def aicpu_launches():
    """How many of this thread's copies have used the AICPU."""
    return getattr(_thread, "aicpu_launches", 0)


def copy(dst, src):
    for given in dst, src:
        require(not given.is_nz, "copying, slicing and contiguous() are not supported in an NZ format")
        require(not given.dtype.startswith("FLOAT4"), "copy 4-bit data as uint8")
    if 0 in dst.shape:
        return
    source, target = _view(src), _view(dst)
    units = [
        copies.load(source.dtype, src.shape, src.strides),
        copies.cast(source.dtype, target.dtype),
        copies.store(target.dtype, dst.shape, dst.strides),
    ]
    if src.shape != dst.shape:
        units.append(copies.load(target.dtype, dst.shape, source.expand(dst.shape).stride()))
    _thread.aicpu_launches = aicpu_launches() + ("aicpu" in units)
    target.copy_(numerics.cast(source, target.dtype))


def cast(src, dtype, dst):
    require(dst.dtype == dtype, f"dst must have dtype {dtype}, got {dst.dtype}")
    copy(dst, src)


def _view(given):
    dtype = getattr(torch, TORCH_NAMES.get(given.dtype, given.dtype.lower()))
    memory = (ctypes.c_char * (given.storage[0] * dtype.itemsize)).from_address(given.address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(given.shape, given.strides, given.offset)


ENTRY_POINTS = {
    "Cast": EntryPoint(cast, "src dtype:dtype dst"),
    "InplaceCopy": EntryPoint(copy, "dst src"),
}
