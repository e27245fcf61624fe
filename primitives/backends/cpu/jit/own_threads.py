"""Threads of our own, for a torch whose OpenMP pool cannot be entered, as on Windows."""

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable


class _Pool:
    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[tuple[threading.Lock, Callable[[int], None], int]] = (
            queue.SimpleQueue()
        )
        self._size = 0

    def _help(self) -> None:
        while True:
            turn, work, address = self._requests.get()
            if turn.acquire(blocking=False):
                work(address)
                turn.release()

    def run(self, work: Callable[[int], None], address: int, threads: int) -> None:
        with contextlib.suppress(RuntimeError):  # the system allows no more threads
            while self._size < threads - 1:
                threading.Thread(target=self._help, name="mxarray", daemon=True).start()
                self._size += 1
        turns = [threading.Lock() for _ in range(min(threads - 1, self._size))]
        try:
            for turn in turns:
                self._requests.put((turn, work, address))
            work(address)
        finally:
            for turn in turns:
                turn.acquire()  # waits for a helper that is at work, and keeps a late one out


@functools.cache
def _pool(process: int) -> _Pool:
    """A forked child has none of its parent's threads, so it gets a new pool."""
    return _Pool()


def run(work: Callable[[int], None], address: int, threads: int) -> None:
    """Call `work(address)` on this thread, and on up to `threads - 1` others that are free before it ends."""
    _pool(os.getpid()).run(work, address, threads)
