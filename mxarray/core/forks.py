"""Keeps a forked child from waiting for OpenMP threads that only its parent has.

GNU OpenMP keeps a pool for each thread that has run a parallel region. A fork copies the pool but not its
threads, so the child's first parallel operation never ends. Hence the pool is shut down before each fork, and
both processes start a new one when they need it. After a fork that came before this import, that is too late:
the thread that forked must then stay out of OpenMP.
"""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterator

import torch

from mxarray.core.torch_internals import native_library

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_OMP_PAUSE_SOFT = 1


def _is_forked() -> bool:
    try:
        with open("/proc/self/stat", "rb") as file:
            return bool(int(file.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, ValueError, IndexError):
        return False


class _Thread(threading.local):
    is_paused = False
    """Whether this thread had no pool at its last fork."""


_library, _thread = native_library(), _Thread()
# The runtimes of LLVM and Intel offer GNU's entry too, but recover from a fork by themselves.
_IS_GNU = hasattr(_library, "GOMP_parallel") and not hasattr(_library, "__kmpc_fork_call")
_inherited = _IS_GNU and _is_forked()


def pool_may_be_dead() -> bool:
    """Whether a parallel region could hang this thread. The one that forked has the child's own id."""
    return _inherited and threading.get_native_id() == os.getpid()


@functools.cache
def _warn() -> None:
    warnings.warn(
        "mxarray runs on one thread in this process, because it was forked with torch's thread pool possibly "
        "in use. Import mxarray before forking, or start processes with 'spawn'. Call "
        "torch.set_num_threads(1) to accept that without a warning.",
        RuntimeWarning,
        stacklevel=1,
    )


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch's operations, and the kernels that follow its thread count, out of the pool."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    _warn()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _before_fork() -> None:
    pause = getattr(_library, "omp_pause_resource_all", None)  # from GCC 9
    _thread.is_paused = pause is not None and not pool_may_be_dead() and pause(_OMP_PAUSE_SOFT) == 0


def _in_child() -> None:
    global _inherited
    _inherited = not _thread.is_paused


if _IS_GNU and hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
