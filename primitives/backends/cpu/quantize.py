"""Plans the kernels of a quantization.

MX blocks along one axis take one fused kernel. For any other format a first pass finds the maxima, the
reference turns those few into scales, and a second pass encodes.
"""

import math
from collections.abc import Sequence

import torch

from mxarray.core import blocking, packing
from mxarray.core.blocking import Geometry
from mxarray.core.encoding import Encoding, Given, Job
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble
from mxarray.core.torch_internals import materialized
from mxarray.primitives.axes import smoothed
from mxarray.primitives.backends import reference
from mxarray.primitives.backends.cpu import memory, passes
from mxarray.primitives.backends.cpu.jit import compiler, launch
from mxarray.primitives.backends.cpu.kernels import encode, measure
from mxarray.primitives.backends.cpu.kernels import quantize as fused
from mxarray.primitives.backends.cpu.kernels.tiles import ScaleGrid, Tiling
from mxarray.primitives.backends.reference import scales

_COLUMN_BAND = 128


class _Maxima:
    """The largest `part` of the values under each scale."""

    def __init__(self, x: torch.Tensor, geometry: Geometry, part: str) -> None:
        self._x, self._geometry, self._part, self._spans = x, geometry, part, passes.spans_of(geometry)
        height = (
            _COLUMN_BAND if self._spans == (None, 1) else None if self._spans.rows == 1 else self._spans.rows
        )
        self.step = passes.Step(height, self._spans.columns or 1, self._bind)

    def _bind(self, tiling: Tiling, height: int) -> launch.Step:
        x, spans, self._height = self._x, self._spans, height
        rows = tiling.rows if spans.rows == 1 else tiling.band_count
        columns = tiling.strip_count if spans.columns is None else self._geometry.scale_shape[-1]
        self._partial = torch.zeros(*x.shape[:-2], rows, columns, dtype=torch.int32, device="cpu")
        arguments = measure.Arguments(self._partial.data_ptr(), rows, columns)
        return compiler.kernel(measure.source, spans, self._part, x.dtype), (
            *tiling,
            x.data_ptr(),
            *arguments,
        )

    def result(self) -> torch.Tensor:
        bits, groups = self._partial, self._geometry.groups
        if self._spans.columns is None:
            bits = bits.amax(-1, keepdim=True)
        if self._spans.rows is None and groups is None:
            bits = bits.amax(-2, keepdim=True)
        elif self._spans.rows is None and groups is not None:
            first = blocking.Slots(self._height).first(groups.starts, torch.arange(len(groups), device="cpu"))
            owner = torch.searchsorted(first, torch.arange(bits.shape[-2], device="cpu"), right=True) - 1
            bits = bits.new_zeros(self._geometry.scale_shape).scatter_reduce_(
                -2, owner[:, None].expand(bits.shape), bits, "amax"
            )
        return bits.view(torch.float32)


class _Plan:
    """One job. Its `measuring` steps run first, then its `encoding_step`."""

    def __init__(self, x: torch.Tensor, groups: Groups | None, encoding: Encoding, given: Given) -> None:
        self._x, self._encoding, self._given = (
            materialized(smoothed(x, groups, given.smooth)),
            encoding,
            given,
        )
        self._source, self._geometry = x, Geometry(x.shape, encoding.format, encoding.axis, groups)
        self._live = x.shape[-2] if groups is None else int(groups.ends[-1])
        self._data = self._buffer(
            (*x.shape[:-1], packing.packed_length(x.shape[-1], encoding.format.element.storage_bits)), True
        )
        parts = () if fused.takes(encoding.format) else scales.extremes_for(encoding, given)
        self._maxima = {part: _Maxima(self._x, self._geometry, part) for part in parts}
        self.measuring = [maxima.step for maxima in self._maxima.values()]

    def _buffer(self, shape: Sequence[int], by_row: bool) -> torch.Tensor:
        result = memory.empty(shape, torch.uint8)
        if by_row and self._live < shape[-2]:
            result.numpy()[..., self._live :, :] = 0
        return result

    def encoding_step(self) -> passes.Step:
        x, encoding, geometry = self._x, self._encoding, self._geometry
        spans, output = passes.spans_of(geometry), (self._data.data_ptr(), self._data.shape[-1])
        if fused.takes(encoding.format):
            self._scales, self._zero_point = self._buffer(geometry.scale_shape, spans.rows == 1), None
            kernel, height = (
                compiler.kernel(fused.source, encoding, x.dtype),
                None if encoding.axis == -1 else spans.rows,
            )
            arguments: Sequence[int] = fused.Arguments(
                *output, self._scales.data_ptr(), *self._scales.shape[-2:]
            )
        else:
            extremes = {part: maxima.result() for part, maxima in self._maxima.items()}
            self._scales, self._zero_point, self._divisors = scales.choose(
                extremes, encoding, self._given, geometry
            )
            self._index = None if geometry.split is None else geometry.index_along(-2, x.device)
            kernel, height = compiler.kernel(encode.source, encoding, spans, x.dtype), None
            grid = ScaleGrid(self._scales.shape[-2], self._scales.shape[-1], memory.address(self._index))
            arguments = (
                *grid,
                *encode.Arguments(*output, self._divisors.data_ptr(), memory.address(self._zero_point)),
            )
        return passes.Step(
            height, spans.columns or 1, lambda tiling, _: (kernel, (*tiling, x.data_ptr(), *arguments))
        )

    def result(self) -> QuantizedTensor:
        format, axis, groups = self._encoding.format, self._encoding.axis, self._geometry.groups
        return assemble(
            self._data, self._scales, format, axis, self._source, groups, zero_point=self._zero_point
        )


def quantize(x: torch.Tensor, groups: Groups | None, jobs: Sequence[Job]) -> list[QuantizedTensor]:
    if math.prod(x.shape) == 0:
        return reference.BACKEND.quantize(x, groups, jobs)
    x, ends = materialized(x), None if groups is None else groups.ends.tolist()
    plans = [_Plan(x, groups, *job) for job in jobs]
    passes.run(x, ends, [step for plan in plans for step in plan.measuring])
    passes.run(x, ends, [plan.encoding_step() for plan in plans])
    return [plan.result() for plan in plans]
