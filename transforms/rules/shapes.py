"""Reshaping a quantized tensor and permuting its axes. Every value keeps its code and its scale."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core import packing
from mxarray.core.errors import as_int, negative_axis
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups, wrap_ends
from mxarray.core.tensor import QuantizedTensor, evolve, link_of, own_axes, reaches_across, stored
from mxarray.core.validation import check_quantized
from mxarray.primitives import layouts
from mxarray.primitives.axes import reshape_rows
from mxarray.primitives.grids import NOUNS, Grid, grids, rebuilt
from mxarray.transforms.autograd import is_wanted, unlinked
from mxarray.transforms.rules.index import relink
from mxarray.transforms.tracing import traceable

Shape = tuple[int, ...]

_PER_TOKEN = "Scales along one axis, as in mx.nvfp4.replace(outer='axis'), have no such limit"


class InexactError(ValueError):
    """No value of the same format holds the result."""


def _inexact(operation: str, q: QuantizedTensor, reason: str) -> InexactError:
    return InexactError(
        f"{operation}: cannot be exact for {q}, because {reason}. Apply it to the source before quantizing, "
        "or to the result of mx.dequantize."
    )


def _integers(operation: str, name: str, given: Sequence[Any]) -> list[int]:
    items = given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given
    return [as_int(operation, name, item) for item in items]


def _full_shape(q: QuantizedTensor, given: Sequence[Any]) -> Shape:
    lengths, count = _integers("reshape", "each length", given), math.prod(q.shape)
    known = math.prod([length for length in lengths if length != -1])
    shape = tuple([count // known if length == -1 and known else length for length in lengths])
    if not shape or lengths.count(-1) > 1 or min(shape) < 0 or math.prod(shape) != count:
        raise ValueError(
            f"reshape: needs at least one length, at most one of them -1, whose product is the {count} "
            f"values of shape {tuple(q.shape)}, got {tuple(lengths)}."
        )
    return shape


def _successor(old: Sequence[int], new: Shape, axis: int) -> int | None:
    """The axis of `new` along which the neighbours on `axis` of `old` are neighbours."""
    position = len(old) + axis
    before, after = math.prod(old[:position]), math.prod(old[position + 1 :])
    found = [i for i in range(len(new)) if math.prod(new[i + 1 :]) == after]
    kept = [i - len(new) for i in found if new[i] == old[axis] and math.prod(new[:i]) == before]
    if kept:
        return axis if axis in kept else kept[-1]
    if found:
        return found[0] - len(new)
    return max(axis, -len(new)) if 0 in old else None


def _repeated(values: torch.Tensor, axis: int, times: int) -> torch.Tensor:
    values = values.unsqueeze(axis)
    lengths = list(values.shape)
    lengths[axis] = times
    return values.expand(lengths).flatten(axis - 1, axis)


def _covered(shape: Sequence[int], axes: Sequence[int]) -> int:
    return math.prod([shape[axis] for axis in axes])


def _regridded(grid: Grid, old: Sequence[int], new: Geometry, is_block: bool) -> torch.Tensor | None:
    """The entries of `grid` in the order that `new` needs, if each new entry lies under one old one."""
    values, spans = grid
    if 0 in old:  # no value reads them
        return values.new_ones(new.scale_shape)
    if not any(spans.values()):  # each covers a whole vector or matrix, so its pieces can have a copy each
        size, piece = _covered(old, list(spans)), _covered(new.shape, list(new.spans))
        if size == piece:
            return values
        return _repeated(values, min(spans), size // piece) if size % piece == 0 else None
    if len(spans) != len(new.spans) or (len(spans) == 2 and (spans, old[-1]) != (new.spans, new.shape[-1])):
        return None
    axis, span = min(spans), spans[min(spans)]
    length, piece = old[axis], new.shape[min(new.spans)]
    if length == piece or (span and length % span == 0 and piece % span == 0):
        return values
    if length % piece or (span and (is_block or span % piece)):
        return None
    return _repeated(values, axis, (span or length) // piece).narrow(axis, 0, length // piece)


def _reshaped_groups(q: QuantizedTensor, shape: Shape) -> Groups | None:
    """vmap may have given each example its own."""
    if q.groups is None or q.groups.ends.ndim == 1:
        return q.groups
    ends, count = q.groups.ends, len(q.groups)
    ends = ends.reshape(*ends.shape[:-1], *[1] * (q.ndim - 1 - ends.ndim), count)
    return wrap_ends(ends.expand(*q.shape[:-2], count).reshape(*shape[:-2], count))


def _stays_vectors(q: QuantizedTensor, shape: Shape, axis: int, stacks: bool) -> bool:
    """Whether the scales that would cover a matrix are to cover one row each."""
    if not reaches_across(q.format, q.global_scale is not None):
        return False
    if len(shape) == 1:
        return True
    fills_matrices = q.format.across in (1, None) and q.shape[-1] % max(shape[-2] * shape[-1], 1) == 0
    return q._vectors and axis == -1 and (stacks or not fills_matrices)


def _reshape_stored(
    operation: str, q: QuantizedTensor, shape: Shape, stacks: bool, named: QuantizedTensor
) -> QuantizedTensor:
    """`q` is untransposed and plain. Errors speak of it as `named`."""
    old, bits = q.shape, q.format.element.storage_bits
    axis = max(q.axis, -len(shape)) if q.format.across is None else _successor(old, shape, q.axis)
    if axis is None:
        raise _inexact(operation, named, f"no axis of shape {shape} runs along its blocks")
    vectors = _stays_vectors(q, shape, axis, stacks)
    if axis < -2 and reaches_across(q.format, q.global_scale is not None):
        reason = f"its scales cover the trailing matrix, which the blocked axis would leave. {_PER_TOKEN}"
        raise _inexact(operation, named, reason)
    groups, parts = _reshaped_groups(q, shape), {}
    blocks = Geometry(shape, q.format, axis, groups, vectors)
    for name, grid in grids(q).items():
        cover = blocks.outer if name == "global_scale" else blocks
        values = _regridded(grid, old, cover, cover is blocks)
        if values is None:
            along, noun = (
                " x ".join([str(span or old[a]) for a, span in sorted(grid.spans.items())]),
                NOUNS[name],
            )
            reason = f"one {noun} covers {along} values, and shape {shape} cuts or joins those runs"
            is_matrix = list(grid.spans.values()) == [None, None]
            raise _inexact(operation, named, f"{reason}. {_PER_TOKEN}" if is_matrix else reason)
        parts[name] = values.reshape(cover.scale_shape)
    if shape[-1] == old[-1] or not (packing.padding(old[-1], bits) or packing.padding(shape[-1], bits)):
        data = q.data.reshape(*shape[:-1], packing.packed_length(shape[-1], bits))
    else:
        data = packing.pack(packing.unpack(q.data, bits, old[-1]).reshape(shape), bits)
    return rebuilt(q, data, shape[-1], parts, axis=axis, groups=groups, _vectors=vectors)


def reshaped(operation: str, q: QuantizedTensor, shape: Shape, stacks: bool = False) -> QuantizedTensor:
    """`q` in `shape`, without a link. If vectors are to be stacked, each keeps scales of its own."""
    old, own = tuple(q.shape), own_axes(q)
    if shape == old:
        return unlinked(q)
    is_batch = shape[-own:] == old[-own:] and math.prod(shape[:-own]) == math.prod(old[:-own])
    if is_batch and not q._device_tiles and (stacks or len(old) > 1):
        result = reshape_rows(unlinked(q), shape[:-own], len(old) - own)
        return evolve(result, groups=_reshaped_groups(q, shape))
    keeps_matrix, flat = shape[-2:] == old[-2:], layouts.plain(unlinked(q))
    if q.groups is not None and not keeps_matrix:
        raise _inexact(operation, q, f"its groups split the trailing matrix, which shape {shape} changes")
    if q.transposed and keeps_matrix:
        result = _reshape_stored(operation, flat.mT, (*shape[:-2], shape[-1], shape[-2]), stacks, q).mT
    elif q.transposed and q._vectors:
        raise _inexact(operation, q, f"each column has scales of its own, which shape {shape} would mix")
    else:
        result = _reshape_stored(operation, layouts.repacked(flat, False), shape, stacks, q)
    return layouts.laid_out_like(result, q)


@traceable
def reshape(q: QuantizedTensor, lengths: Sequence[Any]) -> QuantizedTensor:
    check_quantized("reshape", q)
    shape = _full_shape(q, lengths)
    result = reshaped("reshape", q, shape)
    return relink(result, link_of(q).reshape(shape)) if is_wanted(q) else result


def _permuted_groups(q: QuantizedTensor, order: list[int]) -> Groups | None:
    groups = _reshaped_groups(q, tuple(q.shape))
    if groups is None or groups.ends.ndim == 1:
        return groups
    return wrap_ends(groups.ends.permute(*order[:-2], -1))


def _permute_stored(q: QuantizedTensor, order: list[int], named: QuantizedTensor) -> QuantizedTensor:
    """`q` is untransposed and plain. Errors speak of it as `named`."""
    rank, bits = q.ndim, q.format.element.storage_bits
    if order[-2] == rank - 1:  # the rows of bytes can stay as they are
        return _permute_stored(q, [*order[:-2], order[-1], order[-2]], named).mT
    if order[-2:] != [rank - 2, rank - 1] and q.groups is not None:
        raise _inexact("permute", named, "its groups split the trailing matrix, so those axes must stay last")
    is_wide = reaches_across(q.format, q.global_scale is not None)
    if is_wide and (order[-1] != rank - 1 or (order[-2] != rank - 2 and not q._vectors)):
        reason = f"its scales cover the trailing matrix, so those axes must stay last. {_PER_TOKEN}"
        raise _inexact("permute", named, reason)
    if order[-1] == rank - 1:
        data = q.data.permute(order)
    else:
        data = packing.pack(packing.unpack(q.data, bits, q.shape[-1]).permute(order), bits)
    parts = {name: grid.values.permute(order) for name, grid in grids(q).items()}
    axis = order.index(rank + q.axis) - rank
    return rebuilt(q, data, q.shape[order[-1]], parts, axis=axis, groups=_permuted_groups(q, order))


@traceable
def permute(q: QuantizedTensor, axes: Sequence[Any]) -> QuantizedTensor:
    check_quantized("permute", q)
    rank, given = q.ndim, _integers("permute", "each axis", axes)
    order, unchanged = [rank + negative_axis("permute", axis, rank) for axis in given], list(range(rank))
    if sorted(order) != unchanged:
        raise ValueError(f"permute: needs each of the {rank} axes once, got {tuple(given)}.")
    if order == unchanged or order[:-2] == unchanged[:-2]:
        return q if order == unchanged else q.mT
    places = [2 * rank - 3 - axis if q.transposed and axis >= rank - 2 else axis for axis in order]
    result = layouts.laid_out_like(_permute_stored(stored(layouts.plain(unlinked(q))), places, q), q)
    return relink(result, link_of(q).permute(order)) if is_wanted(q) else result
