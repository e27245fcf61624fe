"""Finer blocks with equal values."""

import itertools

import torch

from mxarray.core import blocking
from mxarray.core.groups import Groups, check_ends
from mxarray.core.tensor import QuantizedTensor, evolve
from mxarray.primitives import layouts
from mxarray.primitives.backends import selection
from mxarray.primitives.primitive import Context, Primitive, Tensors


def refine(q: QuantizedTensor, block: int) -> QuantizedTensor:
    """`q` in blocks of `block`, which divides its own. Its groups stay, and are not read."""
    if q.format.block == block:
        return q
    if q.transposed:
        return refine(q.mT, block).mT
    scales, length = layouts.with_scale_layout(q, "plain").scales, q.shape[q.axis]
    if q.groups is not None and q.axis == -2:
        scales = blocking.regroup(
            scales, q.groups, length, blocking.Slots(q.format.block), blocking.Slots(block)
        )
    else:
        first_rows = torch.arange(0, length, block, device=q.device)
        scales = scales.index_select(q.axis, first_rows // q.format.block)
    return _with_scales(q, scales, block, q.groups)


def _with_scales(
    q: QuantizedTensor, scales: torch.Tensor, block: int, groups: Groups | None
) -> QuantizedTensor:
    result = evolve(
        q, scales=scales, scale_layout="plain", format=q.format.replace(block=block), groups=groups
    )
    return layouts.with_scale_layout(result, q.scale_layout)


def reblock(q: QuantizedTensor, block: int, groups: Groups) -> QuantizedTensor:
    """An untransposed `q` in finer blocks that restart at each group."""
    context = Context("reblock", selection.load("reference"), True)
    (scales,) = _SPLIT.bind(context, layouts.with_scale_layout(q, "plain"), groups, block=block)
    result = _with_scales(q, scales, block, groups)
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
        return [refine(q, block).scales.clone(memory_format=torch.contiguous_format)]
    _check_split(ends, q.format.block, block)
    source = blocking.Slots(q.format.block, restart=False)
    return [blocking.regroup(q.scales, groups, rows, source, blocking.Slots(block)).contiguous()]


def _shapes(_: Context, q: QuantizedTensor, groups: Groups, block: int) -> Tensors:
    return [q.scales.new_empty(blocking.scale_shape(q.shape, q.format.replace(block=block), q.axis, groups))]


_SPLIT = Primitive("reblock", _run, _shapes)
