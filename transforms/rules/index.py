"""Indexing the axes of a quantized tensor that no block or group runs along."""

from typing import Any

import torch

from mxarray.core import packing
from mxarray.core.errors import as_int, describe
from mxarray.core.groups import wrap_ends
from mxarray.core.layouts import ND
from mxarray.core.tensor import QuantizedTensor, evolve, geometry, gridded_parts, map_parts, stored
from mxarray.core.validation import check_quantized
from mxarray.primitives import layouts
from mxarray.transforms.autograd import is_wanted
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.tracing import traceable

_NAME = "QuantizedTensor indexing"

# Gives `q` a link of its own, whose cotangent flows to `source`.
_relink = custom_vjp(lambda q, source: q)
_relink.defvjp(lambda q, source: (q, None), lambda _, g: (None, g))


def _normalized(item: Any) -> Any:
    if isinstance(item, slice) or item is Ellipsis:
        return item
    if isinstance(item, list) or getattr(item, "ndim", 0) > 0:
        item = torch.as_tensor(item) if len(item) else torch.zeros(0, dtype=torch.int64)
        if item.ndim == 1:
            return item
    elif isinstance(item, torch.Tensor):
        if not (item.is_floating_point() or item.dtype == torch.bool):
            return as_int(_NAME, "an index", item)
    elif not isinstance(item, bool) and hasattr(item, "__index__"):
        return as_int(_NAME, "an index", item)
    raise IndexError(
        f"{_NAME}: takes integers, slices, ... and one 1-D list or tensor, got {describe(item)}."
    )


def _by_axis(index: Any, ndim: int) -> list[Any]:
    items = [_normalized(item) for item in (index if isinstance(index, tuple) else (index,))]
    gaps = [position for position, item in enumerate(items) if item is Ellipsis]
    if len(gaps) > 1 or sum(isinstance(item, torch.Tensor) for item in items) > 1:
        raise IndexError(f"{_NAME}: takes at most one ... and one list or tensor. Index in two steps.")
    missing = ndim - len(items) + len(gaps)
    if missing < 0:
        raise IndexError(f"{_NAME}: got {ndim - missing} indices for {ndim} dimensions.")
    gap = gaps[0] if gaps else len(items)
    return [*items[:gap], *[slice(None)] * missing, *items[gap + 1 :]]


def _pick(tensor: torch.Tensor, position: int, item: Any) -> torch.Tensor:
    return tensor[(*[slice(None)] * position, item)]


def _index_axis(q: QuantizedTensor, position: int, item: Any) -> QuantizedTensor:
    axis, drops = position - q.ndim, isinstance(item, int)
    shared = [-3 - own if q.transposed and own >= -2 else own for own in geometry(stored(q)).spans]
    if axis in shared or axis == q.group_axis:
        raise IndexError(
            f"{_NAME}: axis {position} is {'blocked' if axis in shared else 'split into groups'}, so it "
            "must be taken whole. Index the source before quantizing, or the result of mx.dequantize."
        )
    new_axis = q.axis + (drops and axis > q.axis)
    packed_axis = -2 if q.transposed else -1
    is_plain = q.layout == ND and q.scale_layout == "plain"
    if not is_plain and (axis >= -2 or q._device_tiles):
        return layouts.laid_out_like(_index_axis(layouts.plain(q), position, item), q)
    if axis >= -2 and q.global_scale is not None and "global_scale" not in gridded_parts(q):
        outer = _pick(q.global_scale, q.ndim - 2, item) if q._vectors else q.global_scale
        inner = _index_axis(evolve(q, global_scale=None), position, item)
        return evolve(inner, global_scale=outer, _vectors=q._vectors or drops)
    if axis < -2 or (axis != packed_axis and not q.transposed):
        groups = q.groups
        if groups is not None and position < groups.ends.ndim - 1:
            groups = wrap_ends(_pick(groups.ends, position, item))
        return evolve(map_parts(lambda part: _pick(part, position, item), q), axis=new_axis, groups=groups)
    if q.groups is not None:
        if drops:
            span = f"{item}:{item + 1 or ''}"
            raise IndexError(f"{_NAME}: a grouped tensor stays a matrix. Use {span} for {item}.")
        if q.transposed:
            return _index_axis(q.mT, q.ndim - 1, item).mT
    bits = q.format.element.storage_bits
    codes = packing.unpack(q.data, bits, q.shape[packed_axis])
    codes = _pick(codes.mT if q.transposed else codes, position, item)
    return evolve(
        q,
        data=packing.pack(codes, bits),
        **{name: _pick(part, position, item) for name, part in gridded_parts(q).items()},
        axis=new_axis,
        transposed=False,
        _padding=(0, packing.padding(codes.shape[-1], bits)),
        _link=None,
    )


@traceable
def index(q: QuantizedTensor, index: Any) -> QuantizedTensor:
    check_quantized(_NAME, q)
    result, link = q, q._link if is_wanted(q) else None
    for position, item in reversed(list(enumerate(_by_axis(index, q.ndim)))):
        length = q.shape[position]
        if isinstance(item, slice) and item.indices(length) == (0, length, 1):
            continue
        result = _index_axis(result, position, item)
        link = None if link is None else _pick(link, position, item)
    return result if link is None else _relink(result, link)
