"""The scales of a value as grids over its axes, so that array operations treat every kind alike."""

from typing import NamedTuple

import torch

from mxarray.core import packing
from mxarray.core.geometry import WHOLE
from mxarray.core.row_indices import Span
from mxarray.core.tensor import QuantizedTensor, evolve, geometry, parts_of
from mxarray.core.torch_internals import is_concrete
from mxarray.primitives.backends import selection
from mxarray.primitives.primitive import Context, Primitive, Tensors

NOUNS = {"scales": "scale", "global_scale": "global scale", "zero_point": "zero point"}


class Grid(NamedTuple):
    """A part with an axis for each of the value's."""

    values: torch.Tensor
    spans: dict[int, Span]
    """For each axis along which elements share an entry, how many do. None stands for all."""


def grids(q: QuantizedTensor) -> dict[str, Grid]:
    """Every part but the codes, of an untransposed value in the plain layouts."""
    blocks, result = geometry(q), {}
    for name, part in parts_of(q).items():
        if name == "global_scale":
            result[name] = Grid(part.reshape(blocks.outer.scale_shape), blocks.outer.spans)
        elif name != "data":
            result[name] = Grid(part, blocks.spans)
    return result


def rebuilt(
    q: QuantizedTensor, data: torch.Tensor, columns: int, parts: dict[str, torch.Tensor], **changes: object
) -> QuantizedTensor:
    """`q` with rows of `columns` codes in `data`, and with the values of its grids replaced by `parts`."""
    padding = (0, packing.padding(columns, q.format.element.storage_bits))
    q = evolve(q, data=data, **parts, **changes, _padding=padding, _link=None)
    if q.global_scale is None or q.format.outer_extent != WHOLE:
        return q
    return evolve(q, global_scale=q.global_scale.reshape(geometry(q).global_shape))


def _is_same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    steps = zip(a.shape, a.stride(), b.stride(), strict=True)
    return a.data_ptr() == b.data_ptr() and all(length == 1 or m == n for length, m, n in steps)


def _run(context: Context, first: torch.Tensor, *others: torch.Tensor, need: str, fix: str) -> Tensors:
    for other in others:
        if _is_same_memory(first, other):
            continue
        if not (first.is_cpu or context.check):
            raise ValueError(
                f"{context.operation}: {need}, and comparing them would make the host wait for "
                f"{first.device}. {fix} Under mx.backend(check=True) they are read and compared."
            )
        a, b = first.cpu(), other.cpu()
        if not ((a == b) | (a.isnan() & b.isnan())).all():
            raise ValueError(f"{context.operation}: {need}, but they differ. {fix}")
    return [first.clone(memory_format=torch.contiguous_format)]


_SHARED = Primitive("shared", _run, lambda _, first, *others, **params: [first.new_empty(first.shape)])


def shared(operation: str, tensors: list[torch.Tensor], need: str, fix: str) -> torch.Tensor:
    """The one value that all of `tensors` hold. In compiled code, a difference raises when the code runs."""
    first = tensors[0]
    if all([tensor is first for tensor in tensors]):
        return first
    context = Context(operation, selection.owner(first.device), selection.choice.value[1])
    (copy,) = _SHARED.bind(context, *tensors, need=need, fix=fix)
    return first if is_concrete(*tensors) else copy
