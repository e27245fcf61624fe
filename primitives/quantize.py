"""Several quantizations of one tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mxarray.core import packing, scale_layouts
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble, evolve, parts_of
from mxarray.core.torch_internals import tree_leaves
from mxarray.formats.request import Encoding, Given, Job
from mxarray.primitives.axes import smoothed, swap_with_rows, zero_past_groups
from mxarray.primitives.primitive import Context, Primitive, Tensors


def _identity(number: int, job: Job) -> Any:
    """Equal for jobs with equal bytes: square tiles and whole matrices do not depend on the axis."""
    (encoding, given), format = job, job[0].format
    if format.across == format.along != 1 and not encoding.rotation and all(part is None for part in given):
        return encoding._replace(axis=-1)
    return number


def quantize(x: torch.Tensor, groups: Groups | None, jobs: Sequence[Job]) -> list[QuantizedTensor]:
    """Each backend does its share of the jobs in one call, so one without a kernel slows no other."""
    shares: dict[Context, list[int]] = {}
    firsts: dict[Any, int] = {}
    twins = [firsts.setdefault(_identity(number, job), number) for number, job in enumerate(jobs)]
    for number in firsts.values():
        shares.setdefault(_QUANTIZE.context(x, groups, encodings=(jobs[number][0],)), []).append(number)
    results, vectors = {}, x.ndim == 1
    for context, numbers in shares.items():
        encodings, given = zip(*[jobs[number] for number in numbers], strict=True)
        parts = iter(_QUANTIZE.bind(context, x, groups, given, encodings=encodings, vectors=vectors))
        for number, encoding in zip(numbers, encodings, strict=True):
            results[number] = assemble(
                next(parts),
                next(parts),
                encoding.format,
                encoding.axis,
                x,
                groups,
                context.backend.scale_layout(encoding.format),
                global_scale=next(parts) if encoding.has_global_scale else None,
                zero_point=None if encoding.symmetric else next(parts),
            )
    return [
        results[twin] if twin == n else evolve(results[twin], axis=jobs[n][0].axis)
        for n, twin in enumerate(twins)
    ]


def shortcut(x: torch.Tensor, encoding: Encoding) -> Callable[[torch.Tensor], QuantizedTensor] | None:
    return _QUANTIZE.context(x, None, encodings=(encoding,)).backend.shortcut(x, encoding)


def _along_leading_axis(
    context: Context, x: torch.Tensor, groups: Groups | None, job: Job
) -> QuantizedTensor:
    (encoding, given), axis = job, job[0].axis
    moved = zero_past_groups(smoothed(x, groups, given.smooth), groups).transpose(axis, -2)
    given = given.map_scales(lambda part: part.transpose(axis, -2))._replace(smooth=None)
    (q,) = context.backend.quantize(moved, None, [(encoding._replace(axis=-2), given)])
    return swap_with_rows(q, axis, axis)


def _run(
    context: Context,
    x: torch.Tensor,
    groups: Groups | None,
    given: Sequence[Given],
    encodings: Sequence[Encoding],
    vectors: bool,
) -> Tensors:
    if vectors:  # each becomes a matrix of one row, since a scale may cover a whole matrix
        parts = _run(
            context,
            x.unsqueeze(-2),
            None,
            [g.map_scales(lambda part: part[None]) for g in given],
            encodings,
            False,
        )
        return [part.squeeze(x.ndim - 1) if part.ndim > x.ndim else part for part in parts]
    context.check_groups(groups, x.shape[-2])
    jobs = list(zip(encodings, given, strict=True))
    trailing = [job for job in jobs if job[0].axis >= -2]
    fused = iter(context.backend.quantize(x, groups, trailing) if trailing else ())
    results = [
        next(fused) if job[0].axis >= -2 else _along_leading_axis(context, x, groups, job) for job in jobs
    ]
    return [part for q in results for part in parts_of(q).values()]


def _shapes(
    context: Context,
    x: torch.Tensor,
    groups: Groups | None,
    _: Any,
    encodings: Sequence[Encoding],
    vectors: bool,
) -> Tensors:
    results = []
    for encoding in encodings:
        format = encoding.format
        geometry = Geometry(x.shape, format, encoding.axis, groups, vectors)
        width = packing.packed_length(x.shape[-1], format.element.storage_bits)
        scale_shape = scale_layouts.shape(geometry, context.backend.scale_layout(format))
        results += [
            x.new_empty((*x.shape[:-1], width), dtype=torch.uint8),
            x.new_empty(scale_shape, dtype=format.scale_dtype),
        ]
        if encoding.has_global_scale:
            results.append(x.new_empty(geometry.global_shape, dtype=torch.float32))
        if not encoding.symmetric:
            results.append(x.new_empty(geometry.scale_shape, dtype=torch.int8))
    return results


def _fold(operands: tuple[Any, ...], _: list[bool]) -> tuple[Any, ...] | None:
    return operands if all(leaf is None for leaf in tree_leaves(operands[2])) else None


_QUANTIZE = Primitive("quantize", _run, _shapes, _fold)
