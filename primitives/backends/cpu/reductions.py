"""Joins the maxima or sums that a kernel's tasks found under each scale."""

import numpy as np
import torch

from mxarray.core import row_indices
from mxarray.core.geometry import Geometry
from mxarray.primitives.backends.cpu import memory, passes
from mxarray.primitives.backends.cpu.jit import compiler, launch
from mxarray.primitives.backends.cpu.kernels import measure
from mxarray.primitives.backends.cpu.kernels.floats import INFINITY_BITS
from mxarray.primitives.backends.cpu.kernels.tiles import Partials, Tiling

_COLUMN_BAND = 128


class _Reduction:
    """Its tasks do not depend on the number of threads, so neither does the order of a sum."""

    dtype: torch.dtype

    def __init__(self, geometry: Geometry) -> None:
        self._geometry, self.spans = geometry, passes.spans_of(geometry)

    @property
    def height(self) -> int | None:
        """Of the bands. If a scale covers all rows, others will do too."""
        rows, columns = self.spans
        return _COLUMN_BAND if (rows, columns) == (None, 1) else None if rows == 1 else rows

    def partials(self, tiling: Tiling, height: int) -> Partials:
        spans, self._height = self.spans, height
        rows = tiling.rows if spans.rows == 1 else tiling.band_count
        columns = tiling.strip_count if spans.columns is None else self._geometry.scale_shape[-1]
        self._partial = memory.empty((*self._geometry.shape[:-2], rows, columns), self.dtype).zero_()
        self.found = Partials(self._partial.data_ptr(), rows, columns)
        return self.found

    def _over(self, partial: torch.Tensor, axis: int) -> torch.Tensor:
        raise NotImplementedError

    def _by_group(self, zeros: torch.Tensor, owner: torch.Tensor, partial: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def result(self) -> torch.Tensor:
        partial, groups, rows = self._partial, self._geometry.groups, self._geometry.shape[-2]
        if self.spans.columns is None and partial.shape[-1] > 1:
            partial = self._over(partial, -1)
        if self.spans.rows is None and groups is None:
            partial = self._over(partial, -2)
        elif self.spans.rows is None and groups is not None:
            owner = row_indices.slot_groups(groups, rows, self._height)
            partial = self._by_group(partial.new_zeros(self._geometry.scale_shape), owner, partial)
        elif self.spans.rows == 1 and (split := self._geometry.split) is not None:  # groups leave gaps
            slots = row_indices.Slots(1, restart=False), row_indices.Slots(1)
            partial = row_indices.regroup(partial, split, rows, *slots).contiguous()
        return partial.view(torch.float32)


class Maxima(_Reduction):
    """The largest `part` of the values under each scale. Run `step`, then ask for the `result`."""

    dtype = torch.int32

    def __init__(self, x: torch.Tensor, geometry: Geometry, part: str) -> None:
        super().__init__(geometry)
        self._x, self._part = x, part

    @property
    def step(self) -> passes.Step:
        return passes.Step(self.height, self.spans.columns or 1, self._bind)

    def _bind(self, tiling: Tiling, height: int) -> launch.Step:
        kernel = compiler.kernel(measure.source, self.spans, self._part, self._x.dtype)
        return kernel, (*tiling, self._x.data_ptr(), *self.partials(tiling, height))

    def are_finite(self) -> bool:
        return bool(self._partial.numpy().max() < INFINITY_BITS)

    def _over(self, partial: torch.Tensor, axis: int) -> torch.Tensor:
        return partial.amax(axis, keepdim=True)

    def _by_group(self, zeros: torch.Tensor, owner: torch.Tensor, partial: torch.Tensor) -> torch.Tensor:
        return zeros.scatter_reduce_(-2, owner[:, None].expand(partial.shape), partial, "amax")


class Sums(_Reduction):
    dtype = torch.float32

    def _over(self, partial: torch.Tensor, axis: int) -> torch.Tensor:
        """Torch would add in an order that depends on its threads."""
        with np.errstate(all="ignore"):
            return torch.from_numpy(partial.numpy().sum(axis, keepdims=True))

    def _by_group(self, zeros: torch.Tensor, owner: torch.Tensor, partial: torch.Tensor) -> torch.Tensor:
        return zeros.index_add_(-2, owner, partial)
