"""Wrapping existing codes, and moving a quantized tensor between devices."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from mxarray.core import packing, scale_layouts
from mxarray.core.errors import as_int, check_choice, check_dtype, check_float_tensor, describe, negative_axis
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups, check_ends
from mxarray.core.tensor import QuantizedTensor, assemble, evolve, map_parts
from mxarray.core.torch_internals import is_concrete
from mxarray.core.validation import check_optional_parts, check_quantized, check_scale_layout
from mxarray.formats import Format, int8
from mxarray.formats.minifloat import TORCH_DTYPES
from mxarray.primitives import given, layouts
from mxarray.primitives.groups import groups_for
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.tracing import traceable

_NAME = "QuantizedTensor.from_parts"


class _ShapeAndDtype(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def _as_bytes(name: str, part: torch.Tensor, own_dtype: torch.dtype | None) -> torch.Tensor:
    if not isinstance(part, torch.Tensor) or part.dtype not in (torch.uint8, own_dtype):
        allowed = "torch.uint8" if own_dtype is None else f"torch.uint8 or {own_dtype}"
        raise TypeError(f"{_NAME}: {name} must be a tensor of {allowed}, got {describe(part)}.")
    if part.layout != torch.strided:
        raise TypeError(f"{_NAME}: {name} must be a dense tensor. Convert it with .to_dense().")
    part = part.detach()
    return part if part.dtype == torch.uint8 else part.view(torch.uint8)  # torch 2.9 cannot vmap this view


@traceable
def from_parts(
    data: torch.Tensor,
    scales: torch.Tensor,
    format: Format,
    axis: int,
    shape: Sequence[int] | None,
    dtype: torch.dtype,
    groups: Groups | None,
    scale_layout: str,
    zero_point: torch.Tensor | None,
    global_scale: torch.Tensor | float | None,
) -> QuantizedTensor:
    if not isinstance(format, Format):
        raise TypeError(f"{_NAME}: format must be one such as mx.mxfp8, got {describe(format)}.")
    check_dtype(_NAME, "dtype", dtype)
    check_choice(_NAME, "scale_layout", scale_layout, scale_layouts.NAMES)
    data = _as_bytes("data", data, torch.int8 if format.element == int8 else TORCH_DTYPES.get(format.element))
    if format.scale_dtype.is_floating_point:
        check_float_tensor(_NAME, "scales", scales)
        scales = scales.detach().float() if format.scale_dtype == torch.float32 else scales.detach()
    elif format.scale_dtype == torch.uint8:
        scales = _as_bytes("scales", scales, format.scaling._scale_type.torch_dtype)
    if zero_point is not None:
        zero_point = given.as_zero_point(
            _NAME, "zero_point", zero_point, format.element if format.takes_zero_point else int8
        )
    axis, bits = negative_axis(_NAME, axis, data.ndim), format.element.storage_bits
    columns = data.shape[-1] * 8 // bits
    if shape is not None:
        shape = tuple(as_int(_NAME, "each length in shape", length) for length in shape)
        if not shape or shape[-1] < 0 or data.shape != (*shape[:-1], packing.packed_length(shape[-1], bits)):
            raise ValueError(
                f"{_NAME}: data must be the shape {shape} with its last dimension packed at {bits} bits "
                f"a code, got {tuple(data.shape)}."
            )
        columns = shape[-1]
    if groups is not None and data.ndim > 1:
        groups = groups_for(_NAME, groups, data.shape[-2], data.device)
        if groups.ends.is_cpu and is_concrete(groups.ends):
            check_ends(_NAME, groups.ends.tolist(), data.shape[-2])
    source = _ShapeAndDtype(torch.Size((*data.shape[:-1], columns)), dtype)
    if global_scale is not None:
        if not isinstance(global_scale, torch.Tensor):  # a tensor may come from a quantization that met NaN
            global_scale = given.as_scale(_NAME, "global_scale", global_scale)
        cover = Geometry(source.shape, format, axis, groups, data.ndim == 1)
        global_scale = given.global_scale(_NAME, global_scale, cover, data.device).contiguous()
    q = assemble(data, scales, format, axis, source, groups, scale_layout, zero_point, global_scale)
    check_optional_parts(_NAME, q)
    check_scale_layout(_NAME, q, scale_layout)
    check_quantized(_NAME, q)
    return q


def _moved(q: QuantizedTensor, device: torch.device) -> QuantizedTensor:
    if device.type == q.device.type and device.index in (None, q.device.index):
        return q
    if q.transposed:  # torch_npu warns about every transposed tensor that it is sent
        return _moved(q.mT, device).mT
    source = layouts.row_major(layouts.cleaned(q))
    groups = None if q.groups is None else q.groups.to(device)
    moved = evolve(map_parts(lambda part: part.to(device), source), groups=groups)
    return layouts.with_layout(moved, q.layout)


_move = custom_vjp(_moved, nondiff_argnums=(1,))
_move.defvjp(lambda q, device: (_moved(q, device), q.device), lambda _, source, g: (g.to(source),))


@traceable
def to(q: QuantizedTensor, device: torch.device | str) -> QuantizedTensor:
    if not isinstance(device, (torch.device, str, int)):
        raise TypeError(
            f"QuantizedTensor.to: needs a device, got {describe(device)}. For a dtype, use mx.dequantize."
        )
    return _move(q, torch.device(device))
