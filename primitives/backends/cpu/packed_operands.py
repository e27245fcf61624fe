"""Where the packing kernels find the parts of an operand."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mxarray.core.layouts import ND
from mxarray.core.tensor import Operand, QuantizedTensor, geometry, map_parts, stored
from mxarray.core.torch_internals import materialized
from mxarray.primitives import layouts
from mxarray.primitives.backends.cpu.kernels.strips import Storage
from mxarray.primitives.backends.cpu.passes import spans_of

_PARTS = ("data", "scales", "global_scale", "zero_point")

Strides = tuple[int, int]
"""The bytes from one stored matrix to the next, and from one stored row to the next."""


class Source(NamedTuple):
    storage: Storage
    strides: list[Strides | None]
    """For the data, scales, global scales and zero points."""
    tile_stride: int
    """The bytes from one tile of a row to the next, in the NZ layout."""
    parts: Callable[[Any], tuple[torch.Tensor, ...]]
    """Those that an operand has, in that order."""


def _strides(part: torch.Tensor) -> Strides | None:
    """None unless the rows are dense and the matrices evenly spaced."""
    shape, strides = part.shape, part.stride()
    stack = [(length, stride) for length, stride in zip(shape[:-2], strides, strict=False) if length > 1]
    if strides[-1] != 1 and shape[-1] > 1:
        return None
    if any(outer != length * inner for (_, outer), (length, inner) in itertools.pairwise(stack)):
        return None
    return (stack[-1][1] if stack else 0) * part.itemsize, strides[-2] * part.itemsize


def _plain(x: torch.Tensor, summed: int) -> Source:
    for is_turned in (False, True):
        if strides := _strides(x.mT if is_turned else x):
            storage = Storage(x.dtype, (summed == -2) != is_turned)
            return Source(storage, [strides, None, None, None], 0, lambda x: (x,))
    dense = _plain(torch.empty(x.shape, dtype=x.dtype, device="meta"), summed)
    return dense._replace(parts=lambda x: (materialized(x),))


def _dense(q: QuantizedTensor) -> QuantizedTensor:
    return map_parts(materialized, layouts.with_scale_layout(stored(q), "plain"))


def _all_strides(q: QuantizedTensor) -> Sequence[Strides | None] | None:
    """None if the parts of this untransposed value cannot be read as they lie."""
    data, outer = q.data, q.global_scale
    if q.scale_layout != "plain" or not (q.layout == ND or data.is_contiguous()):
        return None
    if outer is not None and not outer.is_contiguous():
        return None
    outer = None if outer is None else outer.view(geometry(q).outer.scale_shape)
    parts = (data if q.layout == ND else data.flatten(-4, -2), q.scales, outer, q.zero_point)
    strides = [None if part is None else _strides(part) for part in parts]
    return strides if strides.count(None) == sum(part is None for part in parts) else None


def source(x: Operand, summed: int, grouped: int | None) -> Source | None:
    """`grouped` is the axis that the product's groups split. None if blocks or groups do not suit strips."""
    if isinstance(x, torch.Tensor):
        return _plain(x, summed)
    q, rows = stored(x), -1 if x.transposed else -2
    cover, has_groups = geometry(q), q.groups is not None
    spans, outer = spans_of(cover), None if q.global_scale is None else spans_of(cover.outer)
    storage = Storage(
        q.format, summed == rows, spans, outer, q.zero_point is not None, has_groups, q.layout.c0
    )
    covers = [spans] if outer is None else [spans, outer]
    # Strips and their blocks start where a group does.
    restarts = has_groups or all(each.rows in (1, None) for each in covers)
    fits = not has_groups if grouped is None else grouped == rows and restarts
    if not fits or any((storage.along(each) or 0) % 4 for each in covers):
        return None
    parts = operator.attrgetter(*[name for name in _PARTS if getattr(q, name) is not None])
    is_ready = _all_strides(q) is not None
    q = q if is_ready else _dense(q)
    strides, tile_stride = list(_all_strides(q) or ()), 0 if q.layout == ND else q.data.shape[-3:].numel()
    return Source(storage, strides, tile_stride, parts if is_ready else lambda x: parts(_dense(x)))
