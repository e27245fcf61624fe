"""The kernels behind `copy_`, `clone`, `contiguous` and `to`."""

import ctypes

import torch

from tests.cann.checks import require
from tests.cann.entry import EntryPoint

TORCH_NAMES = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "BF16": "bfloat16",
    "FLOAT8_E8M0": "float8_e8m0fnu",
}


def copy(dst, src):
    for given in dst, src:
        require(not given.is_nz, "copying, slicing and contiguous() are not supported in an NZ format")
        require(not given.dtype.startswith("FLOAT4"), "copy 4-bit data as uint8")
    if 0 not in dst.shape:
        _view(dst).copy_(_view(src))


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
