"""Launches that are planned once and run many times."""

import array
from collections.abc import Sequence
from typing import NamedTuple

from mxarray.primitives.backends.cpu.jit import launch

_FIRST, _APART = -(1 << 62), 1 << 48


def later(number: int) -> int:
    """Stands for this argument of a `Program`, in a step or as a count of tasks. An offset may be added."""
    return _FIRST + number * _APART


class Job(NamedTuple):
    """The arguments of one `launch`."""

    steps: Sequence[launch.Step]
    tasks: int
    elements: int


class Program:
    """Jobs that run one after the other. `tables` are whatever their fixed addresses point into."""

    def __init__(self, jobs: Sequence[Job], tables: object = None) -> None:
        self._words, self._jobs, self._tables = array.array("q"), list[tuple[int, int]](), tables
        for steps, tasks, elements in jobs:
            self._jobs.append((len(self._words), elements))
            self._words += launch.job(steps, tasks)
        places = [place for place, word in enumerate(self._words) if word < _FIRST // 2]
        self._holes = [(place, *divmod(self._words[place] - _FIRST, _APART)) for place in places]

    def __call__(self, *arguments: int) -> None:
        words = self._words[:]
        for place, number, offset in self._holes:
            words[place] = arguments[number] + offset
        for start, elements in self._jobs:
            launch.run(words, start, elements)
