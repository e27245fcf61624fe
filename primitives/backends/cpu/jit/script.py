"""Buffers, launches and the Python between them, planned once and run many times."""

import array
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit.program import Job, Program, later

Frame: TypeAlias = list[Any]
"""The values of one run, by slot. It keeps them alive until the run ends."""


class Slot(int):
    """A place in a `Frame`."""

    @property
    def word(self) -> int:
        """Stands for the slot's number, or the address of its tensor, among a kernel's arguments."""
        return later(self)


_Step: TypeAlias = tuple[Slot, Callable[[Frame], Any], Callable[[Any], int]]


def _no_word(_: object) -> int:
    return 0


class Script:
    """Steps run in the order in which they were added. Only buffers are all made at the start."""

    def __init__(self, inputs: int) -> None:
        """The arguments of a run fill the first slots. Kernels cannot refer to those."""
        self._inputs = self._count = inputs
        self._buffers: list[tuple[Slot, Callable[[], torch.Tensor]]] = []
        self._stages: list[tuple[list[_Step], list[Job]]] = [([], [])]
        self._tables: list[object] = []

    def _slot(self) -> Slot:
        self._count += 1
        return Slot(self._count - 1)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Slot:
        self._buffers.append((slot := self._slot(), memory.allocator(shape, dtype)))
        return slot

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Slot:
        empty = memory.allocator(shape, dtype)
        self._buffers.append((slot := self._slot(), lambda: empty().zero_()))
        return slot

    def value(self, compute: Callable[[Frame], Any], word: Callable[[Any], int] = _no_word) -> Slot:
        """What Python computes from earlier slots. `word` turns it into a kernel's argument."""
        if self._stages[-1][1]:
            self._stages.append(([], []))
        self._stages[-1][0].append((slot := self._slot(), compute, word))
        return slot

    def tensor(self, compute: Callable[[Frame], torch.Tensor | None]) -> Slot:
        return self.value(compute, memory.address)

    def table(self, words: Sequence[int]) -> int:
        """The address of constant int64 words."""
        self._tables.append(table := array.array("q", words))
        return table.buffer_info()[0]

    def add_job(self, job: Job) -> None:
        self._stages[-1][1].append(job)

    def finish(self) -> Callable[..., Frame]:
        stages = [(steps, Program(jobs, self._tables) if jobs else None) for steps, jobs in self._stages]
        buffers, blanks, zeros = self._buffers, [None] * (self._count - self._inputs), [0] * self._count

        def run(*inputs: object) -> Frame:
            frame: Frame = [*inputs, *blanks]
            words = zeros[:]
            for slot, allocate in buffers:
                frame[slot] = buffer = allocate()
                words[slot] = buffer.data_ptr()
            for steps, program in stages:
                for slot, compute, word in steps:
                    frame[slot] = value = compute(frame)
                    words[slot] = word(value)
                if program:
                    program(*words)
            return frame

        return run
