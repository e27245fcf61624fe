"""Runs the kernels of HiF4 and dual-level MXFP4."""

from collections.abc import Sequence

import torch

from mxarray.core import noise
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble, geometry, part_types, parts_of
from mxarray.core.torch_internals import materialized
from mxarray.formats import hif4, mxfp4_dual
from mxarray.formats.request import GIVEN, Encoding, Request
from mxarray.primitives import layouts
from mxarray.primitives.axes import smoothed
from mxarray.primitives.backends.cpu import memory, passes, pieces, rotate
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.kernels import hierarchies as kernels


def takes(encoding: Encoding) -> bool:
    is_measured = encoding.scale_rule not in (GIVEN, "mse") and not encoding.is_outer_given
    return is_measured and encoding.format in (hif4, mxfp4_dual)


def decodes(q: QuantizedTensor) -> bool:
    return q.format == (hif4 if q.global_scale is None else mxfp4_dual)


class _Operands:
    """A float tensor and its plain quantized form. It holds what a kernel's arguments point to."""

    def __init__(self, x: torch.Tensor, q: QuantizedTensor) -> None:
        self.q, self._x, whole = q, x, geometry(q)
        self._parts = {name: materialized(part) for name, part in parts_of(q).items()}
        self._blocks = passes.Grid(whole)
        self._units = self._blocks if q.global_scale is None else passes.Grid(whole.outer)

    def step(self, kernel: int, *seeds: int) -> passes.Step:
        data, unit = self._parts["data"], kernels.unit_of(self.q.format)
        scales = (memory.address(self._parts.get(name)) for name in ("scales", "global_scale"))
        own = kernels.Arguments(data.data_ptr(), data.shape[-1], *scales)
        arguments = (self._x.data_ptr(), *self._blocks.arguments, *self._units.arguments, *own, *seeds)
        height, width = (None, unit) if self.q.axis == -1 else (unit, 1)
        return passes.Step(height, width, lambda tiling, _: (kernel, (*tiling, *arguments)))


def _blank(
    x: torch.Tensor, ends: list[int] | None, groups: Groups | None, encoding: Encoding
) -> QuantizedTensor:
    """Zero wherever the kernels do not write."""
    format, axis = encoding.format, encoding.axis
    types = part_types(format, Geometry(x.shape, format, axis, groups), "plain")
    names = ["data", "scales", *["global_scale"] * encoding.has_outer]
    parts = {name: memory.empty(types[name].shape, types[name].dtype) for name in names}
    if ends:
        for name, part in parts.items():
            (part[..., ends[-1] :, :] if name == "data" else part).zero_()
    return assemble(format=format, axis=axis, source=x, groups=groups, scale_layout="plain", **parts)


def quantize(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> list[QuantizedTensor]:
    if x.numel() == 0:
        return pieces.quantize(x, groups, requests)
    x, ends = materialized(x), None if groups is None else groups.ends.tolist()
    operands, steps = [], []
    for request in requests:
        source, encoding = materialized(smoothed(x, groups, request.smooth)), request.encoding
        if (signs := request.signs(x.device)) is not None:
            source, rotation = rotate.planned(source, signs, encoding.axis, False)
            steps.append(rotation)
        seeds = (0, 0) if request.key is None else noise.seeds(*request.key.tolist())
        operands.append(_Operands(source, _blank(x, ends, groups, encoding)))
        steps.append(
            operands[-1].step(compiler.kernel(kernels.quantize_source, encoding, source.dtype), *seeds)
        )
    passes.run(x, ends, steps)
    return [each.q for each in operands]


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    out, ends = memory.empty(q.shape, dtype), None if q.groups is None else q.groups.ends.tolist()
    if out.numel():
        operands = _Operands(out, layouts.plain(q))
        passes.run(
            out, ends, [operands.step(compiler.kernel(kernels.decode_source, q.format, q.axis, dtype))]
        )
    if ends:
        out[..., ends[-1] :, :] = 0
    return out
