"""Plans passes over the tiles of a float tensor, with several kernels on each tile while it is in cache."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.row_indices import Span
from mxarray.core.torch_internals import materialized
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler, launch
from mxarray.primitives.backends.cpu.jit.program import Job
from mxarray.primitives.backends.cpu.jit.script import Frame, Script, Slot
from mxarray.primitives.backends.cpu.kernels import rows as row_kernels
from mxarray.primitives.backends.cpu.kernels.tiles import LANES, PIECE, ScaleGrid, Spans, Tiling

T = TypeVar("T")

_TASK_BYTES = 128 << 10
_MOST_KEPT_BANDS = 128

SOURCE, GROUPS, DETAILS = map(Slot, range(3))
"""The inputs of a run: the tensor, its groups, and whatever else the steps need."""


class Step(NamedTuple):
    height: int | None
    """The rows that a band must have, if the kernel cares."""
    unit: int
    """What a strip must be a multiple of."""
    bind: Callable[[Tiling, int], launch.Step]
    """Takes the tiling and the height of its bands."""
    sheet: int = 1
    """What that height must be a multiple of, if the kernel works on sheets of so many rows."""


def _agree(steps: Sequence[Step]) -> bool:
    heights = {step.height for step in steps if step.height}
    return len(heights) < 2 and all(height % step.sheet == 0 for height in heights for step in steps)


def spans_of(geometry: Geometry) -> Spans:
    return Spans(geometry.spans.get(-2, 1), geometry.spans.get(-1, 1))


class Grid:
    """The `ScaleGrid` of a geometry for one call, with the index that it points to."""

    def __init__(self, geometry: Geometry) -> None:
        self._index = None if geometry.split is None else geometry.index_along(-2, torch.device("cpu"))
        rows, columns = geometry.scale_shape[-2:]
        self.arguments = ScaleGrid(rows, columns, memory.address(self._index))


class Passes(Script):
    """For any tensor with the signature of `like`, under any routing into this many groups."""

    def __init__(self, like: torch.Tensor, groups: Groups | None) -> None:
        super().__init__(3)
        self.shape, self.dtype = like.shape, like.dtype
        self.x = self.tensor(lambda frame: materialized(frame[SOURCE]))
        self._split, self._bands, self._indices = None, dict[int, int](), dict[Span, int]()
        if groups is not None:
            ends = self.tensor(lambda frame: materialized(frame[GROUPS].ends))
            self._split = row_kernels.Split(ends.word, len(groups), self.shape[-2])
        self._setup: list[launch.Step] = []

    def _before(self, kernel: int, out: Slot, *arguments: int) -> int:
        """Have a kernel of `kernels/rows.py` run before the next launch."""
        assert self._split is not None
        self._setup.append((kernel, (*self._split, out.word, *arguments)))
        return out.word

    def add_job(self, job: Job) -> None:
        if self._setup:
            super().add_job(Job(self._setup, 1, 0))
            self._setup = []
        super().add_job(job)

    def by_rows(self, width: int, dtype: torch.dtype) -> Slot:
        """A buffer with a row for each of the tensor's. Those past the last group are zero."""
        buffer = self.empty((*self.shape[:-1], width), dtype)
        if self._split is not None:
            kernel = compiler.kernel(row_kernels.clear_source)
            self._before(kernel, buffer, math.prod(self.shape[:-2]), width * dtype.itemsize)
        return buffer

    def grid(self, geometry: Geometry) -> ScaleGrid:
        rows, columns = geometry.scale_shape[-2:]
        if geometry.split is None:
            return ScaleGrid(rows, columns, 0)
        if (span := geometry.spans[-2]) not in self._indices:
            kernel = compiler.kernel(row_kernels.index_source, span)
            self._indices[span] = self._before(kernel, self.empty(self.shape[-2:-1], torch.int64))
        return ScaleGrid(rows, columns, self._indices[span])

    def bands(self, height: int) -> tuple[int, int]:
        """The address of the bands of this height, and their count. A scale row in no group has no rows."""
        rows = self.shape[-2]
        count = -(-rows // height) if self._split is None else rows // height + self._split.groups
        if height not in self._bands:
            self._bands[height] = self._new_bands(height, count)
        return self._bands[height], count

    def _new_bands(self, height: int, count: int) -> int:
        """A plan keeps only a short table. A kernel writes a longer one on each run, as for groups."""
        rows = self.shape[-2]
        if self._split is None and count <= _MOST_KEPT_BANDS:
            edges = [edge for top in range(0, rows, height) for edge in (top, min(top + height, rows))]
            return self.table(edges)
        split = self._split or row_kernels.Split(self.table([rows]), 1, rows)
        out = self.empty((rows // height + split.groups, 2), torch.int64)
        self._setup.append((compiler.kernel(row_kernels.bands_source), (*split, out.word, height)))
        return out.word

    def add_tiles(self, steps: Sequence[launch.Step], tiling: Tiling) -> None:
        tasks = math.prod(self.shape[:-2]) * tiling.band_count * tiling.strip_count
        self.add_job(Job(steps, tasks, self.shape.numel()))

    def _one_pass(self, steps: Sequence[Step]) -> None:
        height = max(step.height or 0 for step in steps)
        (rows, columns), size = self.shape[-2:], self.dtype.itemsize
        sheet = max(step.sheet for step in steps)
        height = height or max(1, _TASK_BYTES // (columns * size * sheet)) * sheet
        # A tall tile leaves the cache anyway, so read long rows. Sheets fetch each other ahead.
        narrowest = 1 if sheet > 1 else 1024 if height <= 64 else PIECE
        strip = max(_TASK_BYTES // (min(height, rows or 1) * size), narrowest)
        unit = math.lcm(LANES, *[step.unit for step in steps])
        strip = min(-(-strip // unit) * unit, columns)
        tiling = Tiling(rows, columns, *self.bands(height), strip, -(-columns // strip))
        self.add_tiles([step.bind(tiling, height) for step in steps], tiling)

    def add(self, steps: Sequence[Step]) -> None:
        """Have the steps run in order. Neighbours that agree on the bands share one pass over memory."""
        together: list[Step] = []
        for step in steps:
            if not _agree([*together, step]):
                self._one_pass(together)
                together = []
            together.append(step)
        if together:
            self._one_pass(together)

    def giving(self, values: Sequence[Callable[[Frame], T]]) -> Callable[..., list[T]]:
        """A function from the inputs of a run to these values of its frame."""
        run = self.finish()

        def results(x: torch.Tensor, groups: Groups | None, details: object) -> list[T]:
            frame = run(x, groups, details)
            return [value(frame) for value in values]

        return results

    def run(self, x: torch.Tensor, groups: Groups | None) -> Frame:
        """For passes that serve one call, whose steps may hold the addresses of its other tensors."""
        return self.finish()(x, groups, None)
