"""Runs the kernel that finds the maximum under each scale, and joins what its tasks found."""

import torch

from mxarray.core import row_indices
from mxarray.core.geometry import Geometry
from mxarray.primitives.backends.cpu import passes
from mxarray.primitives.backends.cpu.jit import compiler, launch
from mxarray.primitives.backends.cpu.kernels import measure
from mxarray.primitives.backends.cpu.kernels.tiles import Tiling

_COLUMN_BAND = 128


class Maxima:
    """The largest `part` of the values under each scale. Run `step`, then ask for the `result`."""

    def __init__(self, x: torch.Tensor, geometry: Geometry, part: str) -> None:
        self._x, self._geometry, self._part, self._spans = x, geometry, part, passes.spans_of(geometry)

    @property
    def step(self) -> passes.Step:
        rows, columns = self._spans
        height = _COLUMN_BAND if (rows, columns) == (None, 1) else None if rows == 1 else rows
        return passes.Step(height, columns or 1, self._bind)

    def _bind(self, tiling: Tiling, height: int) -> launch.Step:
        x, spans, self._height = self._x, self._spans, height
        rows = tiling.rows if spans.rows == 1 else tiling.band_count
        columns = tiling.strip_count if spans.columns is None else self._geometry.scale_shape[-1]
        self._partial = torch.zeros(*x.shape[:-2], rows, columns, dtype=torch.int32, device="cpu")
        kernel = compiler.kernel(measure.source, spans, self._part, x.dtype)
        return kernel, (*tiling, x.data_ptr(), *measure.Arguments(self._partial.data_ptr(), rows, columns))

    def result(self) -> torch.Tensor:
        bits, groups = self._partial, self._geometry.groups
        if self._spans.columns is None:
            bits = bits.amax(-1, keepdim=True)
        if self._spans.rows is None and groups is None:
            bits = bits.amax(-2, keepdim=True)
        elif self._spans.rows is None and groups is not None:
            owner = row_indices.slot_groups(groups, self._x.shape[-2], self._height)[:, None].expand(
                bits.shape
            )
            bits = bits.new_zeros(self._geometry.scale_shape).scatter_reduce_(-2, owner, bits, "amax")
        elif self._spans.rows == 1 and (split := self._geometry.split) is not None:  # groups leave gaps
            slots = row_indices.Slots(1, restart=False), row_indices.Slots(1)
            bits = row_indices.regroup(bits, split, self._x.shape[-2], *slots).contiguous()
        return bits.view(torch.float32)
