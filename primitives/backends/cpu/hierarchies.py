"""Runs the kernels of HiF4 and dual-level MXFP4."""

from collections.abc import Callable, Sequence

import torch

from mxarray.core import packing
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, geometry, part_types, refiller
from mxarray.core.torch_internals import materialized
from mxarray.formats import Format, hif4, mxfp4_dual
from mxarray.formats.request import GIVEN, Encoding, Request
from mxarray.primitives import layouts
from mxarray.primitives.backends.base import Quantize
from mxarray.primitives.backends.cpu import memory, pieces
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.script import Frame
from mxarray.primitives.backends.cpu.kernels import hierarchies as kernels
from mxarray.primitives.backends.cpu.passes import GROUPS, Passes, Step
from mxarray.primitives.backends.cpu.sources import Source


def takes(encoding: Encoding) -> bool:
    is_measured = encoding.scale_rule not in (GIVEN, "mse") and not encoding.is_outer_given
    return is_measured and encoding.format in (hif4, mxfp4_dual)


def decodes(q: QuantizedTensor) -> bool:
    return q.format == (hif4 if q.global_scale is None else mxfp4_dual)


def _step(
    passes: Passes, kernel: int, cover: Geometry, format: Format, x: int, parts: Sequence[int], *seeds: int
) -> Step:
    """`parts` are the addresses of the codes, the scales and the global scales."""
    width, unit = packing.packed_length(cover.shape[-1], format.element.storage_bits), kernels.unit_of(format)
    blocks = passes.grid(cover)
    units = blocks if format.outer is None else passes.grid(cover.outer)
    arguments = (x, *blocks, *units, *kernels.Arguments(parts[0], width, *parts[1:]), *seeds)
    height, width = (None, unit) if cover.axis == -1 else (unit, 1)
    return Step(height, width, lambda tiling, _: (kernel, (*tiling, *arguments)))


def _planned(
    passes: Passes, groups: Groups | None, number: int, like: Request
) -> tuple[list[Step], Callable[[Frame], QuantizedTensor]]:
    source, encoding, format = Source(passes, number, like), like.encoding, like.encoding.format
    cover = Geometry(passes.shape, format, like.axis, groups)
    types = part_types(format, cover, "plain")
    blank = passes.empty if groups is None else passes.zeros  # the kernels skip the gaps between groups
    data, scales = passes.by_rows(types["data"].shape[-1], torch.uint8), blank(*types["scales"][::-1])
    outer = blank(*types["global_scale"][::-1]) if encoding.has_outer else None
    kernel = compiler.kernel(kernels.quantize_source, encoding, source.dtype)
    parts = data.word, scales.word, 0 if outer is None else outer.word
    step = _step(passes, kernel, cover, format, source.x.word, parts, *source.seeds)
    build = refiller(passes, format, like.axis)
    return [*source.steps, step], lambda frame: build(
        frame[data], frame[scales], outer and frame[outer], None, frame[GROUPS]
    )


def plan(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> Quantize:
    if x.numel() == 0:
        return pieces.quantize
    passes = Passes(x, groups)
    steps, values = zip(*[_planned(passes, groups, *each) for each in enumerate(requests)], strict=True)
    passes.add([step for own in steps for step in own])
    return passes.giving(values)


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    out = memory.empty(q.shape, dtype)
    if out.numel():
        passes, q = Passes(out, q.groups), layouts.plain(q)
        parts = [None if part is None else materialized(part) for part in (q.data, q.scales, q.global_scale)]
        kernel, addresses = (
            compiler.kernel(kernels.decode_source, q.format, q.axis, dtype),
            map(memory.address, parts),
        )
        passes.add([_step(passes, kernel, geometry(q), q.format, out.data_ptr(), [*addresses])])
        passes.run(out, q.groups)
    if q.groups is not None:
        out[..., int(q.groups.ends[-1]) :, :] = 0
    return out
