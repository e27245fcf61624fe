"""Checks of values on entry to an operation.

Transforms rebuild a pytree from any leaves they like, so a value that was valid when it was made may
no longer be. The kernels rely on these checks to stay in bounds.
"""

from typing import TYPE_CHECKING

import torch

from mxarray.core import packing
from mxarray.core.errors import check_float_tensor, describe
from mxarray.core.groups import Groups
from mxarray.core.layouts import TILE_ROWS
from mxarray.core.tensor import (
    Operand,
    QuantizedTensor,
    geometry,
    gridded_parts,
    least_data_rank,
    own_axes,
    part_types,
    parts_of,
    reaches_across,
    stored,
)

if TYPE_CHECKING:
    from mxarray.formats import Format


def check_quantized(operation: str, q: object) -> None:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"{operation}: needs a QuantizedTensor, got {describe(q)}. Call mx.quantize first.")
    dtypes = {
        "data": torch.uint8,
        "scales": q.format.scale_dtype,
        "global_scale": torch.float32,
        "zero_point": torch.int8,
    }
    for name, part in {"data": q.data, "scales": q.scales, **parts_of(q)}.items():
        if not isinstance(part, torch.Tensor) or part.dtype != dtypes[name]:
            dtype = str(dtypes[name]).removeprefix("torch.")
            raise TypeError(f"{operation}: {name} of {q.format} must be {dtype}, got {describe(part)}.")
        if part.device != q.device:
            raise ValueError(
                f"{operation}: data and {name} must be on one device, got {q.device} and {part.device}."
            )
    rank = own_axes(q)
    if q.data.ndim < least_data_rank(q) or q.scales.ndim < rank:
        raise ValueError(
            f"{operation}: data and scales need at least {rank} dimensions here, got shapes "
            f"{tuple(q.data.shape)} and {tuple(q.scales.shape)}. Map over leading, unblocked axes only."
        )
    for name, part in gridded_parts(q).items():
        if part.ndim < rank:
            raise ValueError(
                f"{operation}: {name} needs as many dimensions as the tensor, got {describe(part)}."
            )
    if q.groups is not None:
        _check_own_groups(operation, q, q.groups)
    q = stored(q)
    shape, bits = q.shape, q.format.element.storage_bits
    if q.layout.c0 is not None and not q._device_tiles:
        if min(shape) < 0 or q.data.shape[-2:] != (TILE_ROWS, q.layout.c0 * bits // 8):
            raise ValueError(
                f"{operation}: data of shape {tuple(q.data.shape)} does not hold the tiles of {q.layout}. "
                "Change the layout with mx.to_layout."
            )
    elif shape[-1] < 0 or packing.packed_length(shape[-1], bits) != q.data.shape[-1]:
        raise ValueError(
            f"{operation}: rows of {q.data.shape[-1]} bytes do not hold whole units of {bits}-bit codes. "
            "A row is padded to whole bytes: FP4 packs two codes in one, and FP6 four in three."
        )
    for name, (_, wanted) in part_types(q.format, geometry(q), q.scale_layout).items():
        if name != "data" and (part := getattr(q, name)) is not None and part.shape != wanted:
            raise ValueError(
                f"{operation}: {q.format} of shape {tuple(shape)}, blocked along axis {q.axis}, needs {name} "
                f"of shape {wanted}, got {tuple(part.shape)}. The scale layout is {q.scale_layout!r}."
            )


def check_optional_parts(operation: str, q: QuantizedTensor) -> None:
    if q.zero_point is not None and not q.format.takes_zero_point:
        raise ValueError(f"{operation}: zero_point needs integers under float32 scales, got {q.format}.")
    if q.global_scale is None and q.format.outer is not None:
        raise ValueError(f"{operation}: {q.format} needs a global_scale, got None.")
    check_axis(operation, q.format, q.axis, q.global_scale is not None)


def check_axis(operation: str, format: "Format", axis: int, has_global_scale: bool) -> None:
    if axis < -2 and reaches_across(format, has_global_scale):
        raise ValueError(
            f"{operation}: {format} scales the trailing matrix, so axis must be -1 or -2, got {axis}."
        )


def check_scale_layout(operation: str, q: QuantizedTensor, name: str) -> None:
    if name != "plain" and not (q.format.run and q.format.scale_dtype == torch.uint8):
        fix = " mx.reblock turns tiles into such blocks." * (q.format.scale_dtype == torch.uint8)
        raise ValueError(
            f"{operation}: {name} scales are single bytes for blocks along one axis, got {q.format}.{fix}"
        )
    if name == "swizzled" and (q.ndim < 2 or q.axis < -2):
        raise ValueError(
            f"{operation}: swizzled scales need a matrix blocked along axis -1 or -2, got shape "
            f"{tuple(q.shape)} and axis {q.axis}."
        )


def are_ends(ends: object) -> bool:
    return (
        isinstance(ends, torch.Tensor) and ends.dtype == torch.int64 and ends.ndim > 0 and ends.shape[-1] > 0
    )


def _check_own_groups(operation: str, q: QuantizedTensor, groups: Groups) -> None:
    ends = groups.ends
    # vmap gives the groups the leading dimensions that it gives the data.
    if not are_ends(ends) or ends.shape[:-1] != q.shape[:-2][: ends.ndim - 1]:
        raise ValueError(
            f"{operation}: the groups of a tensor of shape {tuple(q.shape)} need one int64 end each, got "
            f"{describe(ends)}. To map over a grouped tensor, use mx.vmap."
        )
    if ends.device != q.device:
        raise ValueError(
            f"{operation}: data and groups must be on one device, got {q.device} and {ends.device}."
        )


def check_operand(operation: str, name: str, value: Operand) -> None:
    if isinstance(value, QuantizedTensor):
        check_quantized(operation, value)
    else:
        check_float_tensor(operation, name, value)


def check_same_device(operation: str, **values: Operand | None) -> None:
    if len({value.device for value in values.values() if value is not None}) > 1:
        found = ", ".join(f"{name} on {value.device}" for name, value in values.items() if value is not None)
        raise ValueError(f"{operation}: needs one device, got {found}. Move them with .to(device).")
