"""The three MX quantizers of an Ascend 950. Their scales stay paired, as they come."""

from collections.abc import Sequence
from typing import Any

import torch

from mxarray import formats
from mxarray.core import packing, row_indices, scale_layouts
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.layouts import pad_matrices
from mxarray.core.tensor import QuantizedTensor, assemble, map_parts
from mxarray.formats.request import Encoding
from mxarray.primitives.backends.npu import calls, dtypes
from mxarray.primitives.backends.npu.chips import Capabilities, Release, vendor

ROUND_MODES = {"nearest": "rint", "away": "round", "floor": "floor"}
_ELEMENTS = (*dtypes.FP8, formats.e2m1, formats.e1m2)


def _rule(encoding: Encoding, dtype: torch.dtype) -> dict[str, Any] | None:
    """The arguments that select the scale rule, if the device has it."""
    format = encoding.format
    if encoding.target_max is not None:
        return None
    if encoding.scale_rule == "floor":
        return {"scale_alg": 0}
    if encoding.scale_rule == "round_up" and format.element in dtypes.FP8:
        return {"scale_alg": 1}
    # This algorithm rounds the maximum to bfloat16 first.
    if encoding.scale_rule == "round_up" and (format.element, format.run, dtype) == (
        formats.e2m1,
        32,
        torch.bfloat16,
    ):
        return {"scale_alg": 2}
    return None


def refusal(capabilities: Capabilities, dtype: torch.dtype, encoding: Encoding) -> str | None:
    format, roundings = (
        encoding.format,
        ("nearest",) if encoding.format.element in dtypes.FP8 else ROUND_MODES,
    )
    if reason := capabilities.lacks("MX quantization", "MX quantizers"):
        return reason
    if format.element not in _ELEMENTS:
        return f"the Ascend has no MX quantizer for {format.element}"
    if not format.run or format.run % 32 or format.run > (32 if dtype == torch.float32 else 1024):
        return (
            f"the Ascend's MX blocks are multiples of 32 up to 1024, and 32 for float32, got {format.block}"
        )
    if _rule(encoding, dtype) is None or encoding.rounding not in roundings:
        return (
            f"the Ascend cannot quantize {dtype} to {format} with scale_rule={encoding.scale_rule!r} and "
            f"rounding={encoding.rounding!r}"
        )
    if dtype == torch.float32 or _rule(encoding, dtype) == {"scale_alg": 2}:
        return capabilities.lacks(
            "MX quantization of float32, or to FP4 with scales rounded up", since=(9, 1)
        )
    return None


def _options(x: torch.Tensor, encoding: Encoding) -> dict[str, Any]:
    options = {
        "round_mode": ROUND_MODES[encoding.rounding],
        "dst_type": dtypes.DTYPES[encoding.format.element].code,
    }
    return options | (_rule(encoding, x.dtype) or {})


def _value(
    x: torch.Tensor, groups: Groups | None, encoding: Encoding, data: torch.Tensor, scales: torch.Tensor
) -> QuantizedTensor:
    """Wrap an operator's results, without the parts that only padded its input."""
    format, axis = encoding.format, encoding.axis
    width = packing.packed_length(x.shape[-1], format.element.storage_bits)
    rows, columns, _ = scale_layouts.shape(Geometry(x.shape, format, axis, groups), "paired")[-3:]
    data = data.view(torch.uint8)[..., : x.shape[-2], :width].contiguous()
    scales = scales.view(torch.uint8)[..., :rows, :columns, :].contiguous()
    return assemble(data, scales, format, axis, x, groups, "paired")


def _padded(x: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """4-bit codes need an even width, and float32 a whole block."""
    short = x.dtype == torch.float32 and x.shape[encoding.axis] < 32
    rows, columns = (32 if short and encoding.axis == axis else 1 for axis in (-2, -1))
    return dtypes.dense(pad_matrices(x, rows, max(columns, 8 // encoding.format.element.storage_bits)))


def _single(x: torch.Tensor, encoding: Encoding) -> Sequence[torch.Tensor]:
    parts: Sequence[torch.Tensor] = vendor().npu_dynamic_mx_quant(
        _padded(x, encoding), axis=encoding.axis, block_size=encoding.format.run, **_options(x, encoding)
    )
    return parts


def _grouped(x: torch.Tensor, groups: Groups, encoding: Encoding) -> Sequence[torch.Tensor]:
    parts: Sequence[torch.Tensor] = vendor().npu_grouped_dynamic_mx_quant(
        _padded(x, encoding), calls.ends_of_all_rows(groups, x.shape[-2]), **_options(x, encoding)
    )
    return parts


def _spread(x: torch.Tensor, groups: Groups, encoding: Encoding) -> Sequence[torch.Tensor]:
    """Move each group to where its scales begin, so that the ungrouped operator restarts there."""
    pair = 2 * encoding.format.run
    data, scales = _single(row_indices.spread(x, groups, pair), encoding)
    return data.view(torch.uint8).index_select(
        -2, row_indices.spread_index(groups, x.shape[-2], pair)
    ), scales


def _grouped_since(encoding: Encoding) -> Release:
    """CANN 9.0 has a grouped kernel for FP8, but torch_npu 2.13 cannot call it."""
    return (9, 1) if encoding.format.element in dtypes.FP8 else (9, 2)


def _one(
    capabilities: Capabilities, x: torch.Tensor, groups: Groups | None, encoding: Encoding
) -> QuantizedTensor:
    if x.numel() == 0:
        geometry = Geometry(x.shape, encoding.format, encoding.axis, groups)
        shapes = x.shape, scale_layouts.shape(geometry, "paired")
        parts: Sequence[torch.Tensor] = [x.new_zeros(shape, dtype=torch.uint8) for shape in shapes]
    elif groups is None or encoding.axis == -1:
        parts = _single(x, encoding)
    elif (
        x.ndim == 2
        and encoding.format.element != formats.e1m2
        and _has_fused_kernels(x, encoding)
        and not capabilities.lacks("it", "grouped scale rules", since=_grouped_since(encoding))
    ):
        parts = _grouped(x, groups, encoding)
    else:
        parts = _spread(x, groups, encoding)
    return _value(x, groups, encoding, *parts)


def _has_fused_kernels(x: torch.Tensor, encoding: Encoding) -> bool:
    """Whether the grouped and dual-axis operators take this call."""
    return x.dtype != torch.float32 and encoding.format.run == 32 and x.numel() > 0


def quantize(
    capabilities: Capabilities, x: torch.Tensor, groups: Groups | None, encodings: Sequence[Encoding]
) -> list[QuantizedTensor]:
    if x.ndim > 7:
        results = quantize(capabilities, x.flatten(0, -3), groups, encodings)
        return [map_parts(lambda part: part.unflatten(0, x.shape[:-2]), q) for q in results]
    x, made = x.contiguous(), {}
    for across in encodings:
        down = across._replace(axis=-2)
        has_kernel = _has_fused_kernels(x, across) and (
            across.scale_rule == "floor" or capabilities.cann >= (9, 1)
        )
        if groups is None and across.axis == -1 and down in encodings and has_kernel:
            parts = vendor().npu_dynamic_mx_quant_with_dual_axis(_padded(x, across), **_options(x, across))
            made[across], made[down] = _value(x, None, across, *parts[:2]), _value(x, None, down, *parts[2:])
    # An operator's results must not share memory, so a repeated request is served again.
    return [
        made.pop(encoding) if encoding in made else _one(capabilities, x, groups, encoding)
        for encoding in encodings
    ]
