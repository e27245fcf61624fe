"""Plans the kernels of a quantization. All requests share two passes over memory.

The first rotates and finds maxima. The second encodes. For blocks along one axis a fused kernel finds the
block scales as it encodes, so only a measured global scale needs a first pass. Other scales are few. A kernel
chooses them in between if they follow from the maxima alone, and otherwise the format does.

Rotations, small tiles and the rules of the FP4 recipes have a kernel that works on sheets
(`kernels/rules.py`). It rotates again in the second pass, which costs less than storing the result.

Given scales need no first pass. They become NaN over a value that is not finite, which is rare. So the second
pass looks for such values in each tile that it has encoded, and if there are any the work is done again.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mxarray.core import packing
from mxarray.core.blocks import without_gaps
from mxarray.core.geometry import WHOLE, Geometry
from mxarray.core.groups import Groups, count_of, placeholder
from mxarray.core.tensor import QuantizedTensor, refiller
from mxarray.formats import MinifloatScale
from mxarray.formats.deviation import DEVIATION
from mxarray.formats.mx import prescale_correction
from mxarray.formats.request import GIVEN, Encoding, Request
from mxarray.formats.scale_type import Choice, extremes_for
from mxarray.primitives import plans
from mxarray.primitives.backends import reference
from mxarray.primitives.backends.base import Quantize
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.program import Job
from mxarray.primitives.backends.cpu.jit.script import Frame, Slot
from mxarray.primitives.backends.cpu.kernels import choose, encode, rules
from mxarray.primitives.backends.cpu.kernels import quantize as fused
from mxarray.primitives.backends.cpu.kernels.tiles import ScaleGrid
from mxarray.primitives.backends.cpu.passes import GROUPS, SOURCE, Passes, Step, spans_of
from mxarray.primitives.backends.cpu.reductions import Maxima, RotatedMaxima
from mxarray.primitives.backends.cpu.sources import Source

_NO_GRID = ScaleGrid(0, 0, 0)
_FEWEST_ROWS = 32


def _whole(passes: Passes, x: Slot, dtype: torch.dtype, groups: Groups | None) -> Maxima:
    return Maxima(passes, x, dtype, Geometry(passes.shape, WHOLE, -1, groups), "size")


def _by_matrix(maxima: torch.Tensor, groups: Groups | None) -> torch.Tensor:
    return maxima.squeeze((-2, -1) if groups is None else -1)


def _word(slot: Slot | None) -> int:
    return 0 if slot is None else slot.word


def _suits_sheets(encoding: Encoding, rows: int) -> bool:
    """`rows` is the mean size of a group. With few rows, most of a sheet would be empty."""
    if not rules.takes(encoding):
        return False
    is_only_way = not fused.takes(encoding) or encoding.corrected or encoding.scale_rule == DEVIATION
    return bool(is_only_way or (encoding.rotation and rows >= _FEWEST_ROWS))


class _Plan:
    """One request. Call `first_steps`, `second_steps` and `finish`, in this order."""

    _scales: Slot
    _zero_point: Slot | None = None
    _global_scale: Slot | None = None

    def __init__(
        self,
        passes: Passes,
        groups: Groups | None,
        number: int,
        like: Request,
        with_amax: bool = False,
        assumes_finite: bool = True,
    ) -> None:
        self._passes, self._encoding = passes, (encoding := like.encoding)
        self._by_sheets = _suits_sheets(encoding, passes.shape[-2] // (len(groups) if groups else 1))
        self._source = Source(passes, number, like, rotates=not self._by_sheets)
        groups = None if groups is None else placeholder(len(groups))
        self._geometry = geometry = Geometry(passes.shape, encoding.format, encoding.axis, groups)
        self._width = packing.packed_length(passes.shape[-1], encoding.format.element.storage_bits)
        self._data = passes.by_rows(self._width, torch.uint8)
        self._assumes_finite = assumes_finite and encoding.measures_nothing and not fused.takes(encoding)
        is_watched = with_amax or self._assumes_finite
        self._amax = [_whole(passes, self._source.x, self._source.dtype, groups)] if is_watched else []
        if self._assumes_finite:
            self._maxima = {}
        elif not (self._by_sheets or fused.takes(encoding)):
            self._maxima = {part: self._measured(geometry, part) for part in extremes_for(encoding)}
        elif encoding.format.outer is None or encoding.is_outer_given:
            self._maxima = {}
        elif self._by_sheets and encoding.rotation:
            turn = encoding.axis, encoding.rotation
            self._maxima = {"size": RotatedMaxima(passes, self._source, geometry.outer, *turn)}
        else:
            self._maxima = {
                "size": self._measured(geometry.outer, "size" if encoding.format.is_two_level else "finite")
            }

    def _measured(self, geometry: Geometry, part: str) -> Maxima:
        return Maxima(self._passes, self._source.x, self._source.dtype, geometry, part)

    def _geometry_of(self, frame: Frame) -> Geometry:
        return self._geometry._replace(groups=frame[GROUPS])

    def _step(self, kernel: int, is_by_block: bool, *arguments: int) -> Step:
        rows, columns = spans_of(self._geometry)
        start = (self._source.x.word, *self._source.seeds)
        height = rows if is_by_block and -2 in self._geometry.spans else None
        return Step(height, columns or 1, lambda tiling, _: (kernel, (*tiling, *start, *arguments)))

    def first_steps(self) -> list[Step]:
        return (
            [*self._source.steps, *(maxima.step for maxima in self._maxima.values())] if self._maxima else []
        )

    def second_steps(self) -> list[Step]:
        """Also adds the work between the two passes."""
        extremes = {part: maxima.result() for part, maxima in self._maxima.items()}
        encoding = self._encoding
        if self._assumes_finite:
            extremes = {"size": self._passes.zeros(self._geometry.scale_shape, torch.float32)}
        if self._by_sheets:
            steps = [self._sheet_step(extremes.get("size"))]
        elif fused.takes(encoding):
            steps = [self._fused_step(extremes.get("size"))]
        elif choose.takes(encoding, self._geometry.groups is not None):
            steps = [self._chosen_step(extremes["size"])]
        else:
            steps = [self._picked_step(extremes)]
        return [*([] if self._maxima else self._source.steps), *steps, *(amax.step for amax in self._amax)]

    def _correct_prescale(self) -> None:
        if self._encoding.prescale != 1:
            self._global_scale = self._passes.tensor(
                lambda frame: prescale_correction(self._encoding, self._geometry, frame[SOURCE].device)
            )

    def _global_scales(self, maxima: Slot | None) -> tuple[int, int]:
        """The addresses of two grids: the scales that encode, and those that are stored."""
        passes, encoding, geometry = self._passes, self._encoding, self._geometry
        scaling = encoding.format.scaling
        if maxima is not None and encoding.format.is_two_level and encoding.format.outer_extent == WHOLE:
            encode, stored = (passes.empty(geometry.global_shape, torch.float32) for _ in range(2))
            step = compiler.kernel(choose.global_source, encoding), (maxima.word, encode.word, stored.word)
            passes.add_job(Job([step], math.prod(geometry.global_shape), 0))
            self._global_scale = stored
            return encode.word, stored.word

        def grids(frame: Frame) -> tuple[torch.Tensor, torch.Tensor]:
            if maxima is None:
                given = self._source.given(frame, "global_scale")
                stored = given.reshape(geometry.outer.scale_shape).clone(
                    memory_format=torch.contiguous_format
                )
            elif isinstance(scaling, MinifloatScale):
                return scaling.global_scales(frame[maxima], encoding)[1:]
            else:
                stored = scaling._outer_scales(frame[maxima], encoding)
            if isinstance(scaling, MinifloatScale):
                return stored.new_ones(()) / stored, stored
            return stored.masked_fill(stored == 0, 1), stored

        pair = passes.value(grids, lambda pair: memory.address(pair[0]))
        self._global_scale = passes.value(
            lambda frame: without_gaps(frame[pair][1], self._geometry_of(frame).outer).reshape(
                geometry.global_shape
            )
        )
        return pair.word, passes.tensor(lambda frame: frame[pair][1]).word

    def _fused_step(self, maxima: Slot | None) -> Step:
        passes, encoding, geometry = self._passes, self._encoding, self._geometry
        shape, dtype = geometry.scale_shape, encoding.format.scale_dtype
        self._scales = passes.by_rows(shape[-1], dtype) if encoding.axis == -1 else passes.empty(shape, dtype)
        self._correct_prescale()
        grid, outer, given = _NO_GRID, (0, 0), None
        if encoding.has_outer:
            grid, outer = passes.grid(geometry.outer), self._global_scales(maxima)
        if encoding.scale_rule == GIVEN:
            given = passes.tensor(lambda frame: self._source.given(frame, "scale"))
        arguments = fused.Arguments(
            *outer, self._data.word, self._width, self._scales.word, shape[-2], shape[-1], _word(given)
        )
        return self._step(
            compiler.kernel(fused.source, encoding, self._source.dtype), True, *grid, *arguments
        )

    def _chosen_step(self, maxima: Slot) -> Step:
        """A kernel chooses the scales, and the factors replace the maxima."""
        passes, encoding, shape = self._passes, self._encoding, self._geometry.scale_shape
        self._scales = passes.empty(shape, encoding.format.scale_dtype)
        if encoding.has_outer:
            self._global_scale = passes.empty(self._geometry.global_shape, torch.float32)
        arguments = choose.Arguments(
            maxima.word, self._scales.word, _word(self._global_scale), math.prod(shape[-2:])
        )
        step = compiler.kernel(choose.source, encoding), arguments
        passes.add_job(Job([step], math.prod(shape[:-2]), math.prod(shape)))
        self._correct_prescale()
        return self._encoding_step(maxima.word)

    def _errors(self, frame: Frame, *parts: torch.Tensor) -> torch.Tensor:
        out, x, geometry = torch.zeros_like(parts[0]), frame[self._source.x], self._geometry
        factors, *rest = (part.expand_as(out).contiguous() for part in parts)
        passes, (rows, columns) = Passes(x, frame[GROUPS]), spans_of(geometry)
        kernel = compiler.kernel(encode.errors_source, self._encoding, spans_of(geometry), x.dtype)
        seeds = self._source.seeds_of(frame)
        arguments = (
            x.data_ptr(),
            *seeds,
            *passes.grid(geometry),
            *map(memory.address, (factors, out, *rest)),
        )
        height = rows if -2 in geometry.spans else None
        passes.add([Step(height, columns or 1, lambda tiling, _: (kernel, (*tiling, *arguments)))])
        passes.run(x, frame[GROUPS])
        return out

    def _picked_step(self, extremes: dict[str, Slot]) -> Step:
        """The format chooses the scales."""
        passes, scale_type = self._passes, self._encoding.format.scaling._scale_type

        def pick(frame: Frame) -> Choice:
            found, request = (
                {part: frame[slot] for part, slot in extremes.items()},
                self._source.request(frame),
            )
            return scale_type.pick(
                found, request, self._geometry_of(frame), functools.partial(self._errors, frame)
            )

        choice = passes.value(pick)
        self._scales = passes.value(lambda frame: frame[choice].scales)
        self._zero_point = passes.tensor(lambda frame: frame[choice].zero_point)
        self._global_scale = passes.value(lambda frame: frame[choice].global_scale)
        return self._encoding_step(passes.tensor(lambda frame: frame[choice].factor.contiguous()).word)

    def _encoding_step(self, factors: int) -> Step:
        kernel = compiler.kernel(encode.source, self._encoding, spans_of(self._geometry), self._source.dtype)
        output = encode.Arguments(self._data.word, self._width, _word(self._zero_point))
        return self._step(kernel, False, *self._passes.grid(self._geometry), factors, *output)

    def _sheet_step(self, maxima: Slot | None) -> Step:
        passes, encoding, geometry, source = self._passes, self._encoding, self._geometry, self._source
        shape, axis = geometry.scale_shape, rules.axis_of(encoding)
        if axis == -1:
            self._scales = passes.by_rows(shape[-1], torch.uint8)
        else:  # groups leave gaps
            self._scales = (passes.empty if geometry.groups is None else passes.zeros)(shape, torch.uint8)
        self._correct_prescale()
        grid, outer = _NO_GRID, 0
        if encoding.has_outer:
            grid, stored = passes.grid(geometry.outer), self._global_scales(maxima)[1]
            outer = stored if maxima is None else maxima.word
        arguments = (
            source.x.word,
            source.signs,
            *source.seeds,
            *source.scale_seeds,
            *grid,
            *passes.grid(geometry),
            *rules.Arguments(outer, self._data.word, self._width, self._scales.word),
        )
        kernel = compiler.kernel(rules.source, encoding, source.dtype)
        rows, columns = rules.shape_of(encoding).extent(axis)
        return Step(None, columns, lambda tiling, _: (kernel, (*tiling, *arguments)), rows)

    def finish(self) -> "_Result":
        """Also adds what follows the second pass."""
        amax = self._amax[0].result() if self._amax else None
        encoding, data, scales = self._encoding, self._data, self._scales
        zero_point, global_scale = self._zero_point, self._global_scale
        build = refiller(self._passes, encoding.format, encoding.axis)

        def result(frame: Frame) -> QuantizedTensor:
            outer = None if global_scale is None else frame[global_scale]
            return build(frame[data], frame[scales], outer, zero_point and frame[zero_point], frame[GROUPS])

        def checked(frame: Frame) -> QuantizedTensor:
            assert amax is not None
            if math.isfinite(frame[amax].max()):
                return result(frame)
            call = frame[SOURCE], frame[GROUPS], [self._source.request(frame)]
            passes, (again,) = _planned(*call, assumes_finite=False)
            return passes.giving([again.value])(*call)[0]

        return _Result(checked if self._assumes_finite else result, amax)


class _Result(NamedTuple):
    value: Callable[[Frame], QuantizedTensor]
    amax: Slot | None


def _planned(
    x: torch.Tensor,
    groups: Groups | None,
    requests: Sequence[Request],
    with_amax: bool = False,
    assumes_finite: bool = True,
) -> tuple[Passes, list[_Result]]:
    passes = Passes(x, groups)
    parts = [_Plan(passes, groups, *each, with_amax, assumes_finite) for each in enumerate(requests)]
    passes.add([step for part in parts for step in part.first_steps()])
    passes.add([step for part in parts for step in part.second_steps()])
    return passes, [part.finish() for part in parts]


def plan(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> Quantize:
    """See `Backend.plan_quantize`."""
    if x.numel() == 0:
        return reference.BACKEND.quantize
    passes, results = _planned(x, groups, requests)
    return passes.giving([result.value for result in results])


def quantize(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> list[QuantizedTensor]:
    signature = x.shape, x.dtype, count_of(groups), *[request.signature for request in requests]
    return plans.find(plan, signature, x, groups, requests)(x, groups, requests)


def _plan_with_amax(x: torch.Tensor, groups: Groups | None, request: Request) -> Callable[..., list[Any]]:
    passes, ((value, amax),) = _planned(x, groups, [request], with_amax=True)
    assert amax is not None
    return passes.giving([value, operator.itemgetter(amax)])


def quantize_with_amax(
    x: torch.Tensor, groups: Groups | None, request: Request
) -> tuple[QuantizedTensor, torch.Tensor]:
    """amax comes from each tile as it is encoded."""
    signature = x.shape, x.dtype, count_of(groups), request.signature
    q, maxima = plans.find(_plan_with_amax, signature, x, groups, request)(x, groups, [request])
    return q, _by_matrix(maxima, groups)


def amax(x: torch.Tensor, groups: Groups | None) -> torch.Tensor:
    passes = Passes(x, groups)
    whole = _whole(passes, passes.x, x.dtype, groups)
    passes.add([whole.step])
    maxima = whole.result()
    return _by_matrix(passes.run(x, groups)[maxima], groups)
