"""Several quantizations of one tensor."""

from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core import blocking, packing
from mxarray.core.encoding import Encoding
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble, map_parts
from mxarray.primitives.axes import swap_with_rows, zero_past_groups
from mxarray.primitives.primitive import Context, Primitive, Tensors


def quantize(x: torch.Tensor, groups: Groups | None, encodings: Sequence[Encoding]) -> list[QuantizedTensor]:
    parts = iter(_QUANTIZE(x, groups, encodings=tuple(encodings)))
    return [
        assemble(next(parts), next(parts), encoding.format, encoding.axis, x.shape[-1], x.dtype, groups)
        for encoding in encodings
    ]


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


def _shapes(_: Context, x: torch.Tensor, groups: Groups | None, encodings: Sequence[Encoding]) -> Tensors:
    shapes = []
    for encoding in encodings:
        width = packing.packed_length(x.shape[-1], encoding.format.element.storage_bits)
        shapes.append((*x.shape[:-1], width))
        shapes.append(blocking.scale_shape(x.shape, encoding.format, encoding.axis, groups))
    return [x.new_empty(shape, dtype=torch.uint8) for shape in shapes]


def _fold(operands: tuple[Any, ...], _: list[bool]) -> tuple[Any, ...]:
    return operands


_QUANTIZE = Primitive("quantize", _run, _shapes, _fold)
