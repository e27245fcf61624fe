"""Several quantizations of one tensor."""

from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core import packing, scale_layouts
from mxarray.core.encoding import Encoding
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble, map_parts
from mxarray.primitives.axes import swap_with_rows, zero_past_groups
from mxarray.primitives.primitive import Context, Primitive, Tensors


def quantize(x: torch.Tensor, groups: Groups | None, encodings: Sequence[Encoding]) -> list[QuantizedTensor]:
    """Each backend does its share of the encodings in one call, so one without a kernel slows no other."""
    shares: dict[Context, list[int]] = {}
    for number, encoding in enumerate(encodings):
        shares.setdefault(_QUANTIZE.context(x, groups, encodings=(encoding,)), []).append(number)
    results = {}
    for context, numbers in shares.items():
        parts = iter(_QUANTIZE.bind(context, x, groups, encodings=tuple([encodings[n] for n in numbers])))
        for number in numbers:
            format, axis = encodings[number][:2]
            scale_layout = context.backend.scale_layout(format)
            results[number] = assemble(
                next(parts), next(parts), format, axis, x.shape[-1], x.dtype, groups, scale_layout
            )
    return [results[number] for number in range(len(encodings))]


def _run(context: Context, x: torch.Tensor, groups: Groups | None, encodings: Sequence[Encoding]) -> Tensors:
    backend = context.backend
    if x.ndim == 1:
        results = [map_parts(lambda part: part[0], q) for q in backend.quantize(x[None], None, encodings)]
        return [part for q in results for part in (q.data, q.scales)]
    context.check_groups(groups, x.shape[-2])
    trailing = [encoding for encoding in encodings if encoding.axis >= -2]
    fused = iter(backend.quantize(x, groups, trailing) if trailing else ())
    results = []
    for encoding in encodings:
        if encoding.axis >= -2:
            results.append(next(fused))
        else:
            moved = zero_past_groups(x, groups).transpose(encoding.axis, -2)
            (q,) = backend.quantize(moved, None, [encoding._replace(axis=-2)])
            results.append(swap_with_rows(q, encoding.axis, encoding.axis))
    return [part for q in results for part in (q.data, q.scales)]


def _shapes(
    context: Context, x: torch.Tensor, groups: Groups | None, encodings: Sequence[Encoding]
) -> Tensors:
    shapes = []
    for encoding in encodings:
        width = packing.packed_length(x.shape[-1], encoding.format.element.storage_bits)
        shapes.append((*x.shape[:-1], width))
        geometry = scale_layouts.Geometry(x.shape, encoding.format, encoding.axis, groups)
        shapes.append(scale_layouts.shape(geometry, context.backend.scale_layout(encoding.format)))
    return [x.new_empty(shape, dtype=torch.uint8) for shape in shapes]


def _fold(operands: tuple[Any, ...], _: list[bool]) -> tuple[Any, ...]:
    return operands


_QUANTIZE = Primitive("quantize", _run, _shapes, _fold)
