"""Indexing a quantized tensor. Along an axis whose values share scales, it takes whole blocks."""

from typing import Any

import torch

from mxarray.core import packing
from mxarray.core.errors import as_int, describe
from mxarray.core.groups import wrap_ends
from mxarray.core.row_indices import Span
from mxarray.core.tensor import QuantizedTensor, evolve, map_parts, own_axes, reaches_across
from mxarray.core.validation import check_quantized
from mxarray.primitives import layouts
from mxarray.primitives.grids import NOUNS, grids, rebuilt
from mxarray.transforms.autograd import is_wanted
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.tracing import traceable

_NAME = "QuantizedTensor indexing"
_FIX = "Index the source before quantizing, or the result of mx.dequantize."

# Gives `q` a link of its own, whose cotangent flows to `source`.
relink = custom_vjp(lambda q, source: q)
relink.defvjp(lambda q, source: (q, None), lambda _, g: (None, g))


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


def _entries(item: Any, length: int, span: Span, is_block: bool) -> Any:
    """The index of the scales that `item` needs, if each covers `span` values. None if there is none."""
    if span == 1:
        return item
    if isinstance(item, int):
        return item % length // span if span else 0
    if span is None:
        return slice(None)
    if not isinstance(item, slice):
        return None
    start, stop, step = item.indices(length)
    if stop <= start:
        return slice(0, 0)
    first, last = start // span, (stop - 1) // span
    if is_block:
        fits = start % span == 0 and (stop % span == 0 or stop == length)
    else:  # a global scale may lose some of its blocks
        fits = start % span == 0 or first == last
    return slice(first, last + 1) if fits and step == 1 else None


def _codes(q: QuantizedTensor, position: int, item: Any) -> tuple[torch.Tensor, int]:
    """The picked data and its number of columns. A view, unless the codes move within their bytes."""
    columns, bits = q.shape[-1], q.format.element.storage_bits
    if position < q.ndim - 1:
        return _pick(q.data, position, item), columns
    if isinstance(item, slice):
        start, stop, step = item.indices(columns)
        is_aligned = not packing.padding(start, bits) and (stop == columns or not packing.padding(stop, bits))
        if step == 1 and start <= stop and is_aligned:
            return q.data[..., start * bits // 8 : packing.packed_length(stop, bits)], stop - start
    codes = _pick(packing.unpack(q.data, bits, columns), position, item)
    return packing.pack(codes, bits), codes.shape[-1]


def _index_stored(q: QuantizedTensor, position: int, item: Any, named: int) -> QuantizedTensor:
    """`q` is untransposed and plain. The caller knows the axis as `named`."""
    axis, length, drops = position - q.ndim, q.shape[position], isinstance(item, int)
    if axis == q.group_axis:
        raise IndexError(f"{_NAME}: axis {named} is split into groups, so it must be taken whole. {_FIX}")
    if drops and axis == q.axis:
        raise IndexError(f"{_NAME}: axis {named} is blocked, so it cannot be dropped. Take a slice. {_FIX}")
    if drops and axis == -1 and q.groups is not None:
        raise IndexError(f"{_NAME}: a grouped tensor stays a matrix. Use {item}:{item + 1 or ''} for {item}.")
    data, columns = _codes(q, position, item)
    parts = {}
    for name, (values, spans) in grids(q).items():
        entries = _entries(item, length, spans.get(axis, 1), name != "global_scale")
        if entries is None:
            asked = f"{item.start}:{item.stop}:{item.step}" if isinstance(item, slice) else "a list"
            raise IndexError(
                f"{_NAME}: axis {named} is blocked, with one {NOUNS[name]} for every {spans[axis]} values, "
                f"so it takes a slice with step 1 between multiples of {spans[axis]}, or to the end, got "
                f"{asked.removesuffix(':None').replace('None', '')}. {_FIX}"
            )
        parts[name] = _pick(values, position, entries)
    loses_matrix = drops and axis >= -2 and reaches_across(q.format, q.global_scale is not None)
    new_axis = q.axis + (drops and axis > q.axis)
    return rebuilt(q, data, columns, parts, axis=new_axis, _vectors=q._vectors or loses_matrix)


def _index_axis(q: QuantizedTensor, position: int, item: Any) -> QuantizedTensor:
    rank, drops = q.ndim, isinstance(item, int)
    if position < rank - own_axes(q) and not q._device_tiles:
        result = map_parts(lambda part: _pick(part, position, item), q)
    else:
        result, is_swapped = layouts.plain(q), q.transposed and position >= rank - 2
        place = 2 * rank - 3 - position if is_swapped else position
        result = _index_stored(result.mT if q.transposed else result, place, item, position)
        result = layouts.laid_out_like(
            result.mT if q.transposed and not (is_swapped and drops) else result, q
        )
    if q.groups is not None and position < q.groups.ends.ndim - 1:
        return evolve(result, groups=wrap_ends(_pick(q.groups.ends, position, item)))
    return result


@traceable
def index(q: QuantizedTensor, index: Any) -> QuantizedTensor:
    check_quantized(_NAME, q)
    result, shape, link = q, q.shape, q._link if is_wanted(q) else None
    for position, item in reversed(list(enumerate(_by_axis(index, len(shape))))):
        if isinstance(item, slice) and item.indices(shape[position]) == (0, shape[position], 1):
            continue
        result = _index_axis(result, position, item)
        link = None if link is None else _pick(link, position, item)
    return result if link is None else relink(result, link)
