"""Buffers. For a large one, the page faults of first use cost more than the kernel that fills it."""

import ctypes
import mmap
import threading
from collections.abc import Sequence

import torch

_HUGE_PAGE = 2 << 20
_LARGEST_KEPT = 64 << 20
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """`torch.empty`, on huge pages where the system grants them."""
    result = torch.empty(shape, dtype=dtype, device="cpu")
    if _madvise is not None and result.nbytes >= 2 * _HUGE_PAGE:
        skip = -result.data_ptr() % mmap.PAGESIZE
        _madvise(
            ctypes.c_void_p(result.data_ptr() + skip),
            ctypes.c_size_t(result.nbytes - skip),
            mmap.MADV_HUGEPAGE,
        )
    return result


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[tuple[str, torch.dtype], torch.Tensor] = {}


_scratch = _Scratch()


def scratch(name: str, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """A matrix that is valid until this thread asks for `name` again. Its rows start on cache lines."""
    line = 64 // dtype.itemsize
    # An odd number of lines keeps the rows out of each other's cache sets.
    stride = (-(-columns // line) | 1) * line
    buffer = _scratch.buffers.get((name, dtype))
    if buffer is None or len(buffer) < rows * stride:
        with torch.inference_mode(False):  # or it could not be written outside that mode
            buffer = empty([rows * stride], dtype)
        if buffer.nbytes <= _LARGEST_KEPT:
            _scratch.buffers[name, dtype] = buffer
    return buffer.as_strided((rows, columns), (stride, 1))
