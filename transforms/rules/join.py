"""Concatenating and stacking quantized tensors. Every value keeps its code and its scale."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from mxarray.core import packing
from mxarray.core.errors import describe, negative_axis
from mxarray.core.groups import Groups, wrap_ends
from mxarray.core.tensor import Operand, QuantizedTensor, link_of, parts_of, stored
from mxarray.core.validation import check_quantized
from mxarray.primitives import layouts
from mxarray.primitives.grids import NOUNS, grids, rebuilt, shared
from mxarray.transforms.autograd import is_wanted, unlinked
from mxarray.transforms.rules.index import relink
from mxarray.transforms.rules.shapes import reshaped
from mxarray.transforms.tracing import traceable

T = TypeVar("T", bound=Operand)

_FIX = "Join the sources before quantizing, or the results of mx.dequantize."


def _traits(q: QuantizedTensor) -> dict[str, object]:
    """What the values must have in common."""
    return {
        "format": q.format,
        "number of dimensions": q.ndim,
        "blocked axis": q.axis,
        "dtype": q.dtype,
        "device": q.device,
        "set of parts": list(parts_of(q)),
        "grouped axis": q.group_axis,
        "shape of group ends": None if q.groups is None else (q.groups.ends.ndim, len(q.groups)),
        "reach of scales": ("a column" if q.transposed else "a row") if q._vectors else "the format's own",
    }


def _quantized(operation: str, arrays: Sequence[Operand]) -> list[QuantizedTensor]:
    """The checked values, or none if all are plain tensors."""
    if not isinstance(arrays, (list, tuple)):
        raise TypeError(f"{operation}: needs a list or tuple of arrays, got {describe(arrays)}.")
    if not arrays:
        raise ValueError(f"{operation}: needs at least one array, got none.")
    if all([isinstance(array, torch.Tensor) for array in arrays]):
        return []
    for array in arrays:
        check_quantized(operation, array)
    values = [array for array in arrays if isinstance(array, QuantizedTensor)]
    wanted = _traits(values[0])
    for q in values[1:]:
        for name, trait in _traits(q).items():
            if trait != wanted[name]:
                raise ValueError(
                    f"{operation}: all arrays need the same {name}, got {wanted[name]} and {trait}. {_FIX}"
                )
    return values


def _groups(operation: str, values: list[QuantizedTensor], axis: int) -> Groups | None:
    first, ends = values[0], [q.groups.ends for q in values if q.groups is not None]
    if first.groups is None:
        return None
    if axis == first.group_axis:
        raise ValueError(
            f"{operation}: cannot join along an axis that is split into groups, because the places of their "
            f"blocks depend on the group sizes. {_FIX}"
        )
    if first.ndim + axis < ends[0].ndim - 1:  # vmap gave each example its own
        return wrap_ends(torch.cat(ends, first.ndim + axis))
    need, fix = "all arrays need the same groups", "Quantize the others with the .groups of the first."
    return wrap_ends(shared(operation, ends, need, fix))


def _codes(values: list[QuantizedTensor], axis: int) -> torch.Tensor:
    if axis != -1 or not any([q._padding[1] for q in values[:-1]]):
        return torch.cat([q.data for q in values], axis)
    bits = values[0].format.element.storage_bits
    return packing.pack(torch.cat([packing.unpack(q.data, bits, q.shape[-1]) for q in values], -1), bits)


def _join_stored(operation: str, values: list[QuantizedTensor], axis: int) -> QuantizedTensor:
    """The values are untransposed and plain."""
    groups, lengths = _groups(operation, values, axis), [q.shape[axis] for q in values]
    each, parts = [grids(q) for q in values], {}
    for name, (_, spans) in each[0].items():
        pieces, span, noun = [own[name].values for own in each], spans.get(axis, 1), NOUNS[name]
        if span is None:
            need = f"one {noun} of {values[0].format} covers the joined axis, so all arrays need equal ones"
            fix = f"Quantize all with one given {noun}, or use a format whose {noun}s cover less."
            parts[name] = shared(operation, pieces, need, fix)
        elif any([length % span for length in lengths[:-1]]):
            raise ValueError(
                f"{operation}: one {noun} covers {span} values along the joined axis, so every array but the "
                f"last needs a multiple of {span} there, got lengths {lengths}. {_FIX}"
            )
        else:
            parts[name] = torch.cat(pieces, axis)
    columns = sum(lengths) if axis == -1 else values[0].shape[-1]
    return rebuilt(values[0], _codes(values, axis), columns, parts, groups=groups)


def _joined(operation: str, values: list[QuantizedTensor], axis: int) -> QuantizedTensor:
    """In the orientation and layouts of the first value that is not empty."""
    values = [q for q in values if q.shape[axis]] or values[:1]
    first = values[0]
    if len(values) == 1:
        return unlinked(first)
    flat = [stored(layouts.repacked(layouts.plain(q), first.transposed)) for q in values]
    result = _join_stored(operation, flat, -3 - axis if first.transposed and axis >= -2 else axis)
    return layouts.laid_out_like(result.mT if first.transposed else result, first)


def _linked(
    result: QuantizedTensor, join: Callable[..., torch.Tensor], values: list[QuantizedTensor], axis: int
) -> QuantizedTensor:
    if not any([is_wanted(q) for q in values]):
        return result
    linked: QuantizedTensor = relink(result, join([link_of(q) for q in values], axis))
    return linked


def _check_shapes(operation: str, values: list[QuantizedTensor], free: int | None) -> None:
    shapes = [tuple(q.shape) for q in values]
    fixed = [[n for axis, n in enumerate(shape, -len(shape)) if axis != free] for shape in shapes]
    if any([lengths != fixed[0] for lengths in fixed]):
        exception = "" if free is None else f" but for axis {free}"
        raise ValueError(f"{operation}: all arrays need the same shape{exception}, got {shapes}.")


@traceable
def concatenate(arrays: Sequence[T], axis: int = 0) -> T:
    """Join arrays along `axis`. Quantized ones keep their codes and scales, and plain ones go to `torch.cat`.

    Along the blocked axis, every array but the last must hold whole blocks. A scale that covers all of
    `axis`, such as NVFP4's global scale, must be the same in every array.
    """
    values = _quantized("concatenate", arrays)
    axis = negative_axis("concatenate", axis, arrays[0].ndim)
    if not values:
        return cast(T, torch.cat(cast(Any, arrays), axis))
    _check_shapes("concatenate", values, axis)
    return cast(T, _linked(_joined("concatenate", values, axis), torch.cat, values, axis))


@traceable
def stack(arrays: Sequence[T], axis: int = 0) -> T:
    """Join arrays of one shape along a new axis, as `concatenate` does along an existing one."""
    values = _quantized("stack", arrays)
    axis = negative_axis("stack", axis, arrays[0].ndim + 1)
    if not values:
        return cast(T, torch.stack(cast(Any, arrays), axis))
    _check_shapes("stack", values, None)
    shape, position = values[0].shape, values[0].ndim + 1 + axis
    layers = [reshaped("stack", q, (*shape[:position], 1, *shape[position:]), stacks=True) for q in values]
    return cast(T, _linked(_joined("stack", layers, axis), torch.stack, values, axis))
