"""Running kernels over numbered tasks, on as many threads as torch uses."""

import array
import ctypes
import functools
from collections.abc import Callable, Sequence

import torch

from mxarray.core import forks
from mxarray.core.torch_internals import native_library
from mxarray.primitives.backends.cpu.jit import compiler, own_threads
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import I64

Step = tuple[int, Sequence[int]]
"""A kernel's address and its arguments."""

# Entering the pool takes a few microseconds, in which the fastest kernels get through this many elements.
_SMALLEST_SHARED = 1 << 16


def worker_source() -> str:
    """Claims runs of tasks until none is left, and runs every step of the job on each task.

    A job is int64 words: the next task, the task count, the job's size in bytes, the length of a run,
    and for each step its kernel, its size in bytes and its arguments.
    """
    k = Kernel()
    count, end = k.load(k.address + 8, I64), k.address + k.load(k.address + 16, I64)
    run = k.load(k.address + 24, I64)
    first = k.variable(k.fetch_add(k.address, run))
    with k.repeat(lambda: first.value < count):
        with k.loop(first.value, (first.value + run).min(count)) as task:
            step = k.variable(k.address + 32)
            with k.repeat(lambda: step.value < end):
                k.call_kernel(k.load(step.value, I64), step.value + 16, task)
                step.value += k.load(step.value + 8, I64)
        first.value = k.fetch_add(k.address, run)
    return k.finish()


@functools.cache
def worker() -> Callable[[int], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiler.load(worker_source()))


@functools.cache
def _openmp() -> Callable[..., None] | None:
    """The entry to torch's own thread pool.

    Its threads spin for a while after each torch operation, so a second pool would compete with them.
    LLVM's runtime, which torch uses on macOS, has this entry too.
    """
    parallel = getattr(native_library(), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel


def job(steps: Sequence[Step], tasks: int) -> "array.array[int]":
    words = array.array("q", (0, tasks, 0, tasks))
    for kernel, arguments in steps:
        words.extend((kernel, 8 * len(arguments) + 16, *arguments))
    words[2] = 8 * len(words)
    return words


def launch(steps: Sequence[Step], tasks: int, elements: int) -> None:
    """Run the steps, in order, on each task. `elements` sizes the job, to keep a small one on one thread."""
    run(job(steps, tasks), 0, elements)


def run(words: "array.array[int]", start: int, elements: int) -> None:
    """Run the job that begins at this word, which uses it up."""
    address = words.buffer_info()[0] + 8 * start
    if (
        elements < _SMALLEST_SHARED
        or (tasks := words[start + 1]) < 2
        or (threads := torch.get_num_threads()) < 2
    ):
        worker()(address)
        return
    work = worker()
    # Runs of neighbouring tasks let a kernel prefetch its next task, and still even out the load.
    words[start + 3] = tasks // (8 * threads) + 1
    if not forks.pool_may_be_dead() and (parallel := _openmp()):
        parallel(work, address, threads, 0)
    else:
        own_threads.run(work, address, min(threads, tasks))
