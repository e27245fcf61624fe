"""Plans the kernels of a quantization. All requests share two passes over memory.

The first rotates and finds maxima. The second encodes. For blocks along one axis a fused kernel finds the
block scales as it encodes, so only a measured global scale needs a first pass. Other scales are few, and the
format computes them in between.

Given scales need no first pass. They become NaN over a value that is not finite, which is rare. So the second
pass looks for such values in each tile that it has encoded, and if there are any the work is done again.
"""

from collections.abc import Sequence

import torch

from mxarray.core import noise, packing
from mxarray.core.blocks import without_gaps
from mxarray.core.geometry import WHOLE, Geometry
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble
from mxarray.core.torch_internals import materialized
from mxarray.formats import MinifloatScale
from mxarray.formats.mx import prescale_correction
from mxarray.formats.request import Request
from mxarray.formats.scale_type import extremes_for
from mxarray.primitives.axes import smoothed
from mxarray.primitives.backends import reference
from mxarray.primitives.backends.cpu import memory, passes, rotate
from mxarray.primitives.backends.cpu.jit import compiler, launch
from mxarray.primitives.backends.cpu.kernels import choose, encode
from mxarray.primitives.backends.cpu.kernels import quantize as fused
from mxarray.primitives.backends.cpu.kernels.tiles import Tiling
from mxarray.primitives.backends.cpu.reductions import Maxima


def _whole(x: torch.Tensor, groups: Groups | None) -> Maxima:
    return Maxima(x, Geometry(x.shape, WHOLE, -1, groups), "size")


def _by_matrix(whole: Maxima, groups: Groups | None) -> torch.Tensor:
    return whole.result().squeeze((-2, -1) if groups is None else -1)


class _Plan:
    """One request. It holds every buffer whose address its steps use."""

    _zero_point: torch.Tensor | None = None

    def __init__(
        self,
        x: torch.Tensor,
        groups: Groups | None,
        ends: list[int] | None,
        request: Request,
        with_amax: bool = False,
        assumes_finite: bool = True,
    ) -> None:
        encoding, self._source, self._ends = request.encoding, x, ends
        self._encoding, self._request = encoding, request
        self._geometry = geometry = Geometry(x.shape, encoding.format, encoding.axis, groups)
        self._x = materialized(smoothed(x, groups, request.smooth))
        self._seeds = (0, 0) if request.key is None else noise.seeds(*request.key.tolist())
        width = packing.packed_length(x.shape[-1], encoding.format.element.storage_bits)
        self._data = self._buffer((*x.shape[:-1], width), True)
        self._rotation = []
        if (signs := request.signs(x.device)) is not None:
            self._x, step = rotate.planned(self._x, signs, encoding.axis, False)
            self._rotation = [step]
        self._assumes_finite = assumes_finite and encoding.measures_nothing and not fused.takes(encoding)
        self._amax = [_whole(self._x, groups)] if with_amax or self._assumes_finite else []
        if self._assumes_finite or choose.takes_tiles(encoding):
            self._maxima = {}
        elif not fused.takes(encoding):
            self._maxima = {part: Maxima(self._x, geometry, part) for part in extremes_for(encoding)}
        elif encoding.format.outer is None or encoding.is_outer_given:
            self._maxima = {}
        else:
            part = "size" if encoding.format.is_two_level else "finite"
            self._maxima = {"size": Maxima(self._x, geometry.outer, part)}

    def _buffer(self, shape: Sequence[int], by_row: bool, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        result = memory.empty(shape, dtype)
        if by_row and self._ends and self._ends[-1] < shape[-2]:
            result.view(torch.uint8).numpy()[..., self._ends[-1] :, :] = 0
        return result

    def _step(self, kernel: int, is_by_block: bool, *arguments: int) -> passes.Step:
        rows, columns = passes.spans_of(self._geometry)
        start = (self._x.data_ptr(), *self._seeds)
        height = rows if is_by_block and -2 in self._geometry.spans else None
        return passes.Step(height, columns or 1, lambda tiling, _: (kernel, (*tiling, *start, *arguments)))

    def first_steps(self) -> list[passes.Step]:
        return [*self._rotation, *(maxima.step for maxima in self._maxima.values())] if self._maxima else []

    def second_steps(self) -> list[passes.Step]:
        extremes = {part: maxima.result() for part, maxima in self._maxima.items()}
        if self._assumes_finite:
            extremes = {"size": self._x.new_zeros(self._geometry.scale_shape, dtype=torch.float32)}
        if choose.takes_tiles(self._encoding):
            steps = self._tile_steps()
        else:
            steps = [(self._fused_step if fused.takes(self._encoding) else self._picked_step)(extremes)]
        return [*([] if self._maxima else self._rotation), *steps, *(amax.step for amax in self._amax)]

    def _global_scales(self, extremes: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """As grids: the one that encodes, and the one that is stored."""
        scaling, given = self._encoding.format.scaling, self._request.global_scale
        if given is not None:
            stored = given.reshape(self._geometry.outer.scale_shape).clone(
                memory_format=torch.contiguous_format
            )
        elif isinstance(scaling, MinifloatScale):
            return scaling.global_scales(extremes["size"], self._encoding)[1:]
        else:
            stored = scaling._outer_scales(extremes["size"], self._encoding)
        if isinstance(scaling, MinifloatScale):
            return stored.new_ones(()) / stored, stored
        return stored.masked_fill(stored == 0, 1), stored

    def _fused_step(self, extremes: dict[str, torch.Tensor]) -> passes.Step:
        encoding, geometry = self._encoding, self._geometry
        self._scales = self._buffer(geometry.scale_shape, encoding.axis == -1, encoding.format.scale_dtype)
        self._global_scale, outer = prescale_correction(encoding, geometry, self._x.device), [0] * 5
        if encoding.has_outer:
            self._outer, self._grid = self._global_scales(extremes), passes.Grid(geometry.outer)
            self._global_scale = without_gaps(self._outer[1], geometry.outer).reshape(geometry.global_shape)
            outer = [*self._grid.arguments, *map(memory.address, self._outer)]
        self._given = None if self._request.scale is None else materialized(self._request.scale)
        output = (
            self._data.data_ptr(),
            self._data.shape[-1],
            self._scales.data_ptr(),
            *self._scales.shape[-2:],
            memory.address(self._given),
        )
        return self._step(compiler.kernel(fused.source, encoding, self._x.dtype), True, *outer, *output)

    def _errors(self, *parts: torch.Tensor) -> torch.Tensor:
        out = torch.zeros_like(parts[0])
        factors, *rest = (part.expand_as(out).contiguous() for part in parts)
        kernel = compiler.kernel(
            encode.errors_source, self._encoding, passes.spans_of(self._geometry), self._x.dtype
        )
        addresses = (part.data_ptr() for part in (factors, out, *rest))
        passes.run(self._x, self._ends, [self._step(kernel, True, *self._grid.arguments, *addresses)])
        return out

    def _picked_step(self, extremes: dict[str, torch.Tensor]) -> passes.Step:
        encoding, geometry, self._grid = self._encoding, self._geometry, passes.Grid(self._geometry)
        choice = encoding.format.scaling._scale_type.pick(extremes, self._request, geometry, self._errors)
        self._scales, self._zero_point, self._global_scale, factors = choice
        self._factors = factors.contiguous()
        return self._encoding_step(self._factors.data_ptr())

    def _encoding_step(self, factors: int) -> passes.Step:
        kernel = compiler.kernel(
            encode.source, self._encoding, passes.spans_of(self._geometry), self._x.dtype
        )
        output = encode.Arguments(
            self._data.data_ptr(), self._data.shape[-1], memory.address(self._zero_point)
        )
        return self._step(kernel, False, *self._grid.arguments, factors, *output)

    def _tile_steps(self) -> list[passes.Step]:
        """Each tile is measured, gets its scales and is encoded. The factors replace the maxima."""
        geometry, span = self._geometry, self._geometry.spans[-1]
        self._grid, self._outer_grid = passes.Grid(geometry), passes.Grid(geometry.outer)
        self._tiles, self._outer = Maxima(self._x, geometry, "size"), self._global_scales({})
        self._scales = memory.empty(geometry.scale_shape, self._encoding.format.scale_dtype).zero_()
        self._global_scale = self._outer[1].reshape(geometry.global_shape)
        kernel = compiler.kernel(choose.tile_source, self._encoding, span)

        def choosing(tiling: Tiling, _: int) -> launch.Step:
            addresses = map(memory.address, (self._scales, *self._outer))
            return kernel, (*tiling, 0, *self._outer_grid.arguments, *self._tiles.found, *addresses)

        def encoding(tiling: Tiling, height: int) -> launch.Step:
            return self._encoding_step(self._tiles.found.address).bind(tiling, height)

        return [(step := self._tiles.step), step._replace(bind=choosing), step._replace(bind=encoding)]

    def amax(self) -> torch.Tensor:
        return _by_matrix(self._amax[0], self._geometry.groups)

    def result(self) -> QuantizedTensor:
        format, axis, groups = self._encoding.format, self._geometry.axis, self._geometry.groups
        if self._assumes_finite and not self._amax[0].are_finite():
            again = _Plan(self._source, groups, self._ends, self._request, assumes_finite=False)
            return _run(self._source, self._ends, [again])[0]
        return assemble(
            self._data,
            self._scales,
            format,
            axis,
            self._source,
            groups,
            "plain",
            self._zero_point,
            self._global_scale,
        )


def _run(x: torch.Tensor, ends: list[int] | None, plans: Sequence[_Plan]) -> list[QuantizedTensor]:
    passes.run(x, ends, [step for plan in plans for step in plan.first_steps()])
    passes.run(x, ends, [step for plan in plans for step in plan.second_steps()])
    return [plan.result() for plan in plans]


def quantize(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> list[QuantizedTensor]:
    if x.numel() == 0:
        return reference.BACKEND.quantize(x, groups, requests)
    x, ends = materialized(x), None if groups is None else groups.ends.tolist()
    return _run(x, ends, [_Plan(x, groups, ends, request) for request in requests])


def quantize_with_amax(
    x: torch.Tensor, groups: Groups | None, request: Request
) -> tuple[QuantizedTensor, torch.Tensor]:
    """amax comes from each tile as it is encoded."""
    x, ends = materialized(x), None if groups is None else groups.ends.tolist()
    plan = _Plan(x, groups, ends, request, with_amax=True)
    return _run(x, ends, [plan])[0], plan.amax()


def amax(x: torch.Tensor, groups: Groups | None) -> torch.Tensor:
    whole = _whole(materialized(x), groups)
    passes.run(x, None if groups is None else groups.ends.tolist(), [whole.step])
    return _by_matrix(whole, groups)
