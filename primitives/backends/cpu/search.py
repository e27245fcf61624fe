"""Quantizing with `scale_rule="mse"`: the default rule, a kernel that improves its scales, and encoding."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch

from mxarray.core.blocks import by_block
from mxarray.core.geometry import Extent, Geometry
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble
from mxarray.core.torch_internals import materialized
from mxarray.formats import Quantizer, search
from mxarray.formats.request import GIVEN, Encoding, Request
from mxarray.primitives.axes import smoothed
from mxarray.primitives.backends import reference
from mxarray.primitives.backends.cpu import memory, refusals, rotate
from mxarray.primitives.backends.cpu import quantize as ordinary
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.kernels import search as kernels
from mxarray.primitives.backends.cpu.kernels.tiles import LANES, Tiling
from mxarray.primitives.backends.cpu.passes import Passes, Step, spans_of

_TASK_VALUES = 1 << 15


def takes(encoding: Encoding) -> bool:
    format = encoding.format
    if encoding.scale_rule != "mse":
        return False
    last = encoding._replace(scale_rule=GIVEN)
    if kernels.divides_first(encoding):
        last = last._replace(format=format.replace(outer=None), is_outer_given=False)
    return not refusals.refusal("quantize", (), [encoding._replace(scale_rule=format.scale_rules[0]), last])


def quantize(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> list[QuantizedTensor]:
    if x.numel() == 0:
        return reference.BACKEND.quantize(x, groups, requests)
    return [_quantize(x, groups, request) for request in requests]


def _quantize(source: torch.Tensor, groups: Groups | None, request: Request) -> QuantizedTensor:
    format, x = request.encoding.format, materialized(smoothed(source, groups, request.smooth))
    if (signs := request.signs(x.device)) is not None:
        x = rotate.rotate(x, groups, signs, request.axis, False)
    quantizer = cast(Quantizer, request.quantizer).replace(scale_rule=format.scale_rules[0])
    request = request.replace(quantizer=quantizer, smooth=None, rotation=None, rotation_key=None)
    trial = request.replace(quantizer=quantizer.replace(rounding="nearest"), key=None)
    trial = trial if quantizer.needs_key else request
    (first,) = ordinary.quantize(x, groups, [trial])
    geometry, outer = Geometry(x.shape, format, request.axis, groups), first.global_scale
    bits = _best(x, geometry, trial.encoding, first)
    request = request.replace(**search.given_parts(request, bits, first.zero_point, outer))
    if outer is not None and kernels.divides_first(trial.encoding):
        x, inner = _quotients(x, geometry.outer, outer), quantizer.replace(format=format.replace(outer=None))
        request = request.replace(quantizer=inner, global_scale=None)
    (q,) = ordinary.quantize(x, groups, [request])
    return assemble(q.data, q.scales, format, q.axis, source, groups, "plain", q.zero_point, outer)


def _quotients(x: torch.Tensor, geometry: Geometry, outer: torch.Tensor) -> torch.Tensor:
    out, passes = memory.empty(x.shape, torch.float32), Passes(x, geometry.groups)
    kernel = compiler.kernel(kernels.quotients_source, spans_of(geometry), x.dtype)
    arguments = (x.data_ptr(), *passes.grid(geometry), outer.data_ptr(), out.data_ptr())
    passes.add([Step(None, 1, lambda tiling, _: (kernel, (*tiling, *arguments)))])
    passes.run(x, geometry.groups)
    return out


def _best(x: torch.Tensor, geometry: Geometry, encoding: Encoding, first: QuantizedTensor) -> torch.Tensor:
    format, outer = encoding.format, first.global_scale
    bits = format.scaling._scale_type.to_bits(first.scales).int()
    if outer is not None:
        outer = by_block(outer.reshape(geometry.outer.scale_shape), geometry).expand_as(bits).contiguous()
    parts = (bits, outer, first.zero_point)
    if format.block != "tensor":
        _run(kernels.source, x, geometry, encoding, parts)
        return bits

    def by_row(part: torch.Tensor) -> torch.Tensor:
        return geometry.expand(part).expand(*part.shape[:-2], x.shape[-2], 1).contiguous()

    rows = Geometry(x.shape, Extent(1, None), -1, geometry.groups)
    row_parts = [None if part is None else by_row(part) for part in parts]

    def errors(candidates: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        table = torch.stack([by_row(candidate) for candidate in candidates])
        arguments = kernels.RoundArguments(table.data_ptr(), len(table), table[0].nbytes)
        _run(kernels.round_source, x, rows, encoding, row_parts, *arguments)
        return search.column_sums(table.view(torch.float32), geometry.groups).unbind()

    return search.best(format, bits, errors)


def _run(
    source: Callable[..., str],
    x: torch.Tensor,
    geometry: Geometry,
    encoding: Encoding,
    parts: Sequence[torch.Tensor | None],
    *arguments: int,
) -> None:
    """A task holds whole blocks, however long they are."""
    (rows, columns), spans, passes = x.shape[-2:], spans_of(geometry), Passes(x, geometry.groups)
    height = kernels.lanes(spans) if spans.rows == 1 else spans.rows or rows + 1
    unit = math.lcm(kernels.lanes(spans) * (spans.columns or columns), LANES)
    strip = max(_TASK_VALUES // (height * unit), 1) * unit
    tiling = Tiling(rows, columns, *passes.bands(height), strip, -(-columns // strip))
    words = (*tiling, x.data_ptr(), *passes.grid(geometry), *map(memory.address, parts), *arguments)
    passes.add_tiles([(compiler.kernel(source, encoding, spans, x.dtype), words)], tiling)
    passes.run(x, geometry.groups)
