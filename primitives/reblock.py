"""Finer blocks with equal values."""

import itertools

import torch

from mxarray.core import row_indices
from mxarray.core.blocks import zero_past_groups
from mxarray.core.geometry import WHOLE, Geometry
from mxarray.core.groups import Groups, check_ends
from mxarray.core.tensor import QuantizedTensor, evolve, geometry
from mxarray.primitives import layouts
from mxarray.primitives.backends import selection
from mxarray.primitives.primitive import Context, Primitive, Tensors


def refined(part: torch.Tensor, old: Geometry, block: int) -> torch.Tensor:
    """Something in the shape of plain scales, for runs of `block`."""
    for axis, span in old.spans.items():
        if axis != old.axis:
            part = part.index_select(axis, old.index_along(axis, part.device))
            part = zero_past_groups(part, old.groups if axis == -2 else None)
        elif axis == -2 and old.groups is not None:
            part = row_indices.regroup(
                part, old.groups, old.shape[-2], row_indices.Slots(span or 1), row_indices.Slots(block)
            )
        else:
            part = part.index_select(axis, old.index_along(axis, part.device)[::block])
    return part


def _with_parts(q: QuantizedTensor, parts: Tensors, block: int, groups: Groups | None) -> QuantizedTensor:
    format, zero_point = q.format.replace(block=block), parts[1] if parts[1:] else None
    result = evolve(
        q, scales=parts[0], zero_point=zero_point, scale_layout="plain", format=format, groups=groups
    )
    return layouts.with_scale_layout(
        evolve(result, _vectors=q._vectors and q.global_scale is not None), q.scale_layout
    )


def _parts(q: QuantizedTensor) -> Tensors:
    scales = layouts.with_scale_layout(q, "plain").scales
    return [scales] if q.zero_point is None else [scales, q.zero_point]


def refine(q: QuantizedTensor, block: int) -> QuantizedTensor:
    """`q` in runs of `block`, which divides its own. Its groups stay, and are not read."""
    if q.format.block == block:
        return q
    if q.transposed:
        return refine(q.mT, block).mT
    return _with_parts(q, [refined(part, geometry(q), block) for part in _parts(q)], block, q.groups)


def reblock(q: QuantizedTensor, block: int, groups: Groups) -> QuantizedTensor:
    """An untransposed `q` in finer blocks that restart at each group."""
    context = Context("reblock", selection.load("reference"), True)
    result = _with_parts(q, _SPLIT.bind(context, q, groups, block=block), block, groups)
    if q.groups is None and q.global_scale is not None and q.format.outer_extent == WHOLE:
        result = evolve(
            result, global_scale=q.global_scale[..., None].expand(*q.shape[:-2], len(groups)).contiguous()
        )
    return layouts.without_tail(result) if q.groups is None else result


def _check_split(ends: list[int], old: int, new: int) -> None:
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        boundary = (start // old + 1) * old
        if start % new and end > boundary:
            top = boundary - (boundary - start) % new
            raise ValueError(
                f"reblock: each new block must lie under one old scale, but group {group} starts at row "
                f"{start}, so its block of rows {top} to {min(top + new, end) - 1} spans two. Start the "
                f"groups at multiples of {new}, or use mx.quantize(x, format, axis=-2, groups=groups)."
            )


def _run(_: Context, q: QuantizedTensor, groups: Groups, block: int) -> Tensors:
    ends, rows = groups.ends.tolist(), q.shape[-2]
    check_ends("reblock", ends, rows)
    if q.groups is not None and q.groups.ends.tolist() != ends:
        raise ValueError(
            f"reblock: got counts {groups.counts.tolist()}, but the tensor was quantized with "
            f"{q.groups.counts.tolist()}. Leave out groups, or quantize the source again."
        )
    if q.groups is not None or q.axis != -2:
        return [part.clone(memory_format=torch.contiguous_format) for part in _parts(refine(q, block))]
    q = refine(q, q.format.along or 1)
    _check_split(ends, q.format.run, block)
    source = row_indices.Slots(q.format.run, restart=False)
    return [
        row_indices.regroup(part, groups, rows, source, row_indices.Slots(block)).contiguous()
        for part in _parts(q)
    ]


def _shapes(_: Context, q: QuantizedTensor, groups: Groups, block: int) -> Tensors:
    shape = Geometry(q.shape, q.format.replace(block=block), q.axis, groups).scale_shape
    return [part.new_empty(shape) for part in (q.scales, q.zero_point) if part is not None]


_SPLIT = Primitive("reblock", _run, _shapes)
