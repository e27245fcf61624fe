"""Buffers. For a large one, the page faults of first use cost more than the kernel that fills it."""

import contextlib
import math
import mmap
import sys
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch

_HUGE_PAGE = 2 << 20
_LARGEST_KEPT = 64 << 20
_MOST_IDLE = 512 << 20
# A Python built against old headers, as conda's is, lacks the name although Linux has the advice.
_MADV_FREE: int = getattr(mmap, "MADV_FREE", 8 if sys.platform == "linux" else -1)

# Oldest first. A finalizer may run on any thread at any time, so only single list operations touch them.
_idle: list[mmap.mmap] = []
# What did not fit in `_idle`. The system takes these pages back whenever it wants them.
_offered: list[mmap.mmap] = []


def _release(block: mmap.mmap) -> None:
    _idle.append(block)
    with contextlib.suppress(IndexError):
        while sum(map(len, _idle[:])) > _MOST_IDLE:
            surplus = _idle.pop(0 if len(block) <= _MOST_IDLE else -1)
            with contextlib.suppress(AttributeError, OSError):  # a system without this advice unmaps it
                surplus.madvise(_MADV_FREE)
                _offered.append(surplus)


def _block(size: int) -> mmap.mmap:
    for pool in (_idle, _offered):
        for block in pool[::-1]:
            if size <= len(block) <= size + size // 4:
                with contextlib.suppress(ValueError):  # another thread took it
                    pool.remove(block)
                    return block
    _offered.clear()  # so that they never add to the peak
    block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """`torch.empty`. A large one reuses the memory of a result that has been freed."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE // 2:
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = _block(-(-size // _HUGE_PAGE) * _HUGE_PAGE)
    owner = np.frombuffer(block, np.uint8, size)  # the storage keeps it alive
    weakref.finalize(owner, _release, block).atexit = False
    # Not a view of the byte tensor, since autograd treats views specially.
    return (
        torch.empty(0, dtype=dtype, device="cpu")
        .set_(torch.from_numpy(owner).untyped_storage())
        .resize_(shape)
    )


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class _Buffers(dict[tuple[str, torch.dtype], torch.Tensor]):
    """The scratch space of one thread. Unlike a plain dict, it can be referred to weakly."""


_buffers_by_thread: weakref.WeakValueDictionary[int, _Buffers] = weakref.WeakValueDictionary()


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.buffers = _Buffers()
        _buffers_by_thread[id(self.buffers)] = self.buffers


_scratch = _Scratch()


def scratch(name: str, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """A matrix that is valid until this thread asks for `name` again. Its rows start on cache lines."""
    line = 64 // dtype.itemsize
    # An odd number of lines keeps the rows out of each other's cache sets.
    stride = (-(-columns // line) | 1) * line
    return workspace(name, rows * stride, dtype).as_strided((rows, columns), (stride, 1))


def workspace(name: str, length: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """A vector of at least this length, on a cache line, valid until this thread asks for `name` again."""
    buffer = _scratch.buffers.get((name, dtype))
    if buffer is None or buffer.numel() < length:
        with torch.inference_mode(False):  # or it could not be written outside that mode
            buffer = empty([length], dtype)
        if buffer.nbytes <= _LARGEST_KEPT:
            _scratch.buffers[name, dtype] = buffer
    return buffer


def release_memory() -> None:
    """Unmap the pool and every thread's scratch space. A buffer in use lives on through its tensor."""
    for reference in _buffers_by_thread.valuerefs():
        if buffers := reference():
            buffers.clear()  # into the pool
    _idle.clear()
    _offered.clear()
