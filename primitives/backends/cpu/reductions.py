"""Joins the maxima or sums that a kernel's tasks found under each scale."""

import math

import numpy as np
import torch

from mxarray.core import row_indices
from mxarray.core.geometry import Geometry
from mxarray.primitives.backends.cpu.jit import compiler, launch
from mxarray.primitives.backends.cpu.jit.program import Job
from mxarray.primitives.backends.cpu.jit.script import Frame, Slot
from mxarray.primitives.backends.cpu.kernels import join, measure, rules
from mxarray.primitives.backends.cpu.kernels.sheet import Shape
from mxarray.primitives.backends.cpu.kernels.tiles import Partials, Tiling
from mxarray.primitives.backends.cpu.passes import GROUPS, Passes, Step, spans_of
from mxarray.primitives.backends.cpu.sources import Source

_COLUMN_BAND = 128


class _Reduction:
    """Its tasks do not depend on the number of threads, so neither does the order of a sum."""

    def __init__(self, passes: Passes, geometry: Geometry) -> None:
        self._passes, self._geometry, self.spans = passes, geometry, spans_of(geometry)

    @property
    def height(self) -> int | None:
        """Of the bands. If a scale covers all rows, others will do too."""
        rows, columns = self.spans
        return _COLUMN_BAND if (rows, columns) == (None, 1) else None if rows == 1 else rows

    def partials(self, tiling: Tiling, height: int) -> Partials:
        spans, self._tiling, self._height = self.spans, tiling, height
        rows = tiling.rows if spans.rows == 1 else tiling.band_count
        columns = tiling.strip_count if spans.columns is None else self._geometry.scale_shape[-1]
        self._partial = self._buffer((*self._geometry.shape[:-2], rows, columns))
        self.found = Partials(self._partial.word, rows, columns)
        return self.found

    def _buffer(self, shape: tuple[int, ...]) -> Slot:
        return self._passes.zeros(shape, torch.float32)


class Maxima(_Reduction):
    """The largest `part` of the values under each scale. Add `step`, then ask for the `result`."""

    def __init__(self, passes: Passes, x: Slot, dtype: torch.dtype, geometry: Geometry, part: str) -> None:
        super().__init__(passes, geometry)
        self._inputs: tuple[int, ...] = (x.word,)
        self._kernel = compiler.kernel(measure.source, self.spans, part, dtype)

    @property
    def step(self) -> Step:
        return Step(self.height, self.spans.columns or 1, self._bind)

    def _bind(self, tiling: Tiling, height: int) -> launch.Step:
        return self._kernel, (*tiling, *self._inputs, *self.partials(tiling, height))

    def _buffer(self, shape: tuple[int, ...]) -> Slot:
        """The kernel writes to the row of every band, even an empty one."""
        if self.spans.rows == 1:
            return self._passes.by_rows(shape[-1], torch.float32)
        return self._passes.empty(shape, torch.float32)

    def result(self) -> Slot:
        """In the shape of the scales."""
        passes, shape = self._passes, self._geometry.scale_shape
        if self.found[1:] == shape[-2:] and (self.spans.rows is not None or self._geometry.groups is None):
            return self._partial
        out = passes.empty(shape, torch.float32)
        arguments = join.Arguments(self._tiling.bands, out.word, math.prod(shape[-2:]) * 4)
        step = (
            compiler.kernel(join.source, self.spans),
            (*self.found, *passes.grid(self._geometry), *arguments),
        )
        passes.add_job(Job([step], math.prod(shape[:-2]), math.prod((*shape[:-2], *self.found[1:]))))
        return out


class RotatedMaxima(Maxima):
    """The largest magnitude of each matrix or group after a rotation, whose result is not kept."""

    def __init__(self, passes: Passes, source: Source, geometry: Geometry, axis: int, rotation: int) -> None:
        _Reduction.__init__(self, passes, geometry)
        self._inputs, self._extent = (source.x.word, source.signs), Shape.of(axis, rotation).extent(axis)
        self._kernel = compiler.kernel(rules.amax_source, axis, rotation, source.dtype)

    @property
    def step(self) -> Step:
        return Step(None, self._extent[1], self._bind, self._extent[0])


class Sums(_Reduction):
    def result(self, frame: Frame) -> torch.Tensor:
        partial, groups, rows = frame[self._partial], frame[GROUPS], self._geometry.shape[-2]
        if self.spans.columns is None and partial.shape[-1] > 1:
            partial = _summed(partial, -1)
        if self.spans.rows is None and groups is None:
            partial = _summed(partial, -2)
        elif self.spans.rows is None:
            owner = row_indices.slot_groups(groups, rows, self._height)
            partial = partial.new_zeros(self._geometry.scale_shape).index_add_(-2, owner, partial)
        elif self.spans.rows == 1 and self._geometry.split is not None:  # groups leave gaps
            slots = row_indices.Slots(1, restart=False), row_indices.Slots(1)
            partial = row_indices.regroup(partial, groups, rows, *slots).contiguous()
        result: torch.Tensor = partial
        return result


def _summed(partial: torch.Tensor, axis: int) -> torch.Tensor:
    """Torch would add in an order that depends on its threads."""
    with np.errstate(all="ignore"):
        return torch.from_numpy(partial.numpy().sum(axis, keepdims=True))
