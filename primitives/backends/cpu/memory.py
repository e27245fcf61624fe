"""Buffers. For a large one, the page faults of first use cost more than the kernel that fills it."""

import contextlib
import functools
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence

import torch

from mxarray.core.torch_internals import empty_on_cpu

_HUGE_PAGE = 2 << 20
_SMALLEST_POOLED = 1 << 20
_LARGEST_KEPT = 64 << 20
_MOST_IDLE = 512 << 20
# A Python built against old headers, as conda's is, lacks the name although Linux has the advice.
_MADV_FREE: int = getattr(mmap, "MADV_FREE", 8 if sys.platform == "linux" else -1)
# Only a forked child could share the pages. Windows has none, and would reserve memory for the copies too.
_PRIVATE = mmap.ACCESS_COPY if hasattr(os, "fork") else mmap.ACCESS_WRITE


class _Loan(weakref.ref[memoryview]):
    """Watches the view of a block that a tensor's storage keeps alive."""

    __slots__ = ("block",)
    block: mmap.mmap


# A loan may end on any thread at any time, so only single operations touch these containers.
_loans: dict[int, _Loan] = {}
_idle: list[mmap.mmap] = []  # oldest first
# What did not fit in `_idle`. The system takes these pages back whenever it wants them.
_offered: list[mmap.mmap] = []


def _release(loan: _Loan) -> None:
    del _loans[id(loan)]
    _idle.append(loan.block)
    while sum(map(len, _idle[:])) > _MOST_IDLE:
        try:
            surplus = _idle.pop(0 if len(loan.block) <= _MOST_IDLE else -1)
        except IndexError:  # another thread emptied it
            return
        with contextlib.suppress(AttributeError, OSError):  # a system without this advice unmaps it
            surplus.madvise(_MADV_FREE)
            _offered.append(surplus)


def _block(size: int) -> mmap.mmap:
    largest = size + size // 4
    for pool in (_idle, _offered):
        for block in pool[::-1]:
            if size <= len(block) <= largest:
                try:
                    pool.remove(block)
                except ValueError:  # another thread took it
                    continue
                return block
    _offered.clear()  # so that they never add to the peak
    block = mmap.mmap(-1, size, access=_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def allocator(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """A function that does what `empty` does, with the layout worked out."""
    shape, count = tuple(shape), 1
    strides: tuple[int, ...] = ()
    for length in shape[::-1]:
        strides = (count,) + strides  # noqa: RUF005 (unpacking takes twice as long)
        count *= length or 1
    if count * dtype.itemsize < _SMALLEST_POOLED or 0 in shape:
        return functools.partial(empty_on_cpu, shape, strides, dtype)
    return functools.partial(_pooled, shape, strides, dtype, count)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """`torch.empty`. A large one reuses the memory of a result that has been freed."""
    return allocator(shape, dtype)()


def _pooled(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, count: int) -> torch.Tensor:
    block = _block(-(-count * dtype.itemsize // _HUGE_PAGE) * _HUGE_PAGE)
    owner = memoryview(block)
    loan = _Loan(owner, _release)
    loan.block, _loans[id(loan)] = block, loan
    # Not a view of the flat tensor, since autograd treats views specially.
    return torch.frombuffer(owner, dtype=dtype, count=count).as_strided_(shape, strides)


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
