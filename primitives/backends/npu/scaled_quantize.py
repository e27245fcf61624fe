"""Quantizers with float32 scales.

The dynamic operators do the whole job where they fit. Elsewhere ordinary operators find the scales and
`npu_quantize` casts, which gives the reference's very bytes.
"""

import math
from typing import Any

import torch

from mxarray import formats
from mxarray.core.blocks import without_gaps
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble
from mxarray.formats.request import Encoding, Request
from mxarray.primitives.backends.emulated import quantize as emulated
from mxarray.primitives.backends.npu import calls, dtypes
from mxarray.primitives.backends.npu.chips import ALL, Capabilities, vendor

_INTEGERS = {formats.int8: torch.int8, formats.int4: torch.quint4x2}


def refusal(capabilities: Capabilities, encoding: Encoding) -> str | None:
    element = encoding.format.element
    if element not in (*_INTEGERS, *dtypes.FLOAT8):
        return f"the Ascend has no quantizer for {element} under float32 scales"
    if encoding.rounding not in ("nearest", "away" if element.ties_away else "nearest"):
        return f"the Ascend rounds {element} only to nearest, got rounding={encoding.rounding!r}"
    if element in _INTEGERS:
        return capabilities.lacks("integer quantization", chips=ALL)
    return capabilities.lacks("8-bit float quantization", "dtype tags")


def _options(encoding: Encoding) -> dict[str, Any]:
    element = encoding.format.element
    options = {"dst_type": _INTEGERS.get(element, dtypes.DTYPES[element].code)}  # type: ignore[call-overload]
    return options if encoding.target_max is None else options | {"dst_type_max": encoding.target}


def _dynamic(
    capabilities: Capabilities,
    x: torch.Tensor,
    geometry: Geometry,
    encoding: Encoding,
    smooth: torch.Tensor | None,
) -> Any:
    """The codes and scales from `npu_dynamic_quant`, or None if it does not fit."""
    spans, options = geometry.spans, _options(encoding)
    is_int4 = encoding.format.element == formats.int4
    if x.dtype == torch.float32 or x.ndim > 8 or any(spans.values()) or (is_int4 and x.shape[-1] % 8):
        return None
    if geometry.split is not None or (encoding.target_max is not None and capabilities.cann < (9, 1)):
        return None
    if smooth is not None:
        if list(spans) != [-1] or smooth.shape[0] > 1 or smooth.dtype != x.dtype:
            return None
        options["smooth_scales"] = dtypes.dense(smooth[0])
    if len(spans) == 2 and x.ndim > 2:
        x = x.flatten(-2)
    elif -2 in spans:
        if capabilities.chip != "950":
            return None
        options["quant_mode"] = "pertensor" if -1 in spans else "perchannel"
    return vendor().npu_dynamic_quant(dtypes.dense(x), **options)


def _has_block_kernel(
    capabilities: Capabilities, x: torch.Tensor, geometry: Geometry, encoding: Encoding
) -> bool:
    tile, element = (geometry.spans.get(-2, 1), geometry.spans.get(-1, 1)), encoding.format.element
    if x.ndim > 3 or element == formats.int4 or encoding.target_max not in (None, 15, 56, 224, 32768):
        return False
    if capabilities.chip != "950":
        return tile == (1, 128) and x.dtype != torch.float32
    if tile[0] not in (1, 128, 256, 512) or tile[1] not in (64, 128, 192, 256):
        return False
    is_recent = x.dtype == torch.float32 or element == formats.int8
    if geometry.split is None:  # CANN 9.0 leaves NaN and infinity out of a block's maximum
        return capabilities.cann >= ((9, 2) if is_recent else (9, 1))
    since = (9, 1) if encoding.target_max is None else (9, 2)
    return not (is_recent or capabilities.lacks("it", "grouped block quantizer", since=since))


def _blockwise(
    capabilities: Capabilities,
    x: torch.Tensor,
    geometry: Geometry,
    encoding: Encoding,
    smooth: torch.Tensor | None,
) -> Any:
    """The codes and scales from `npu_dynamic_block_quant` or its grouped form, or None if neither fits."""
    if smooth is not None or not _has_block_kernel(capabilities, x, geometry, encoding):
        return None
    options = _options(encoding) | {
        "round_mode": "round" if encoding.format.element.ties_away else "rint",
        "row_block_size": geometry.spans.get(-2, 1),
        "col_block_size": geometry.spans.get(-1, 1),
    }
    if geometry.split is None:
        return vendor().npu_dynamic_block_quant(dtypes.dense(x), **options)
    ends = calls.ends_of_all_rows(geometry.split, x.shape[-2])
    data, scales = vendor().npu_grouped_dynamic_block_quant(dtypes.dense(x), ends, **options)
    return data, without_gaps(scales, geometry)


def _cast(
    element: formats.Element, values: torch.Tensor, rounding: str, draws: torch.Tensor | None
) -> torch.Tensor:
    if element == formats.int4 or values.numel() == 0:  # the operator does not divide into int4
        return element.encode(values, rounding, draws)
    dtype, flat = dtypes.DTYPES[element], values.clamp(element.min, element.max).view(-1, values.shape[-1])
    result: torch.Tensor = vendor().npu_quantize(flat, flat.new_ones(1), None, dtype.tag or dtype.storage, 1)
    return result.view(torch.uint8).view(values.shape)


def quantize(
    capabilities: Capabilities, x: torch.Tensor, groups: Groups | None, request: Request
) -> QuantizedTensor:
    encoding = request.encoding
    format, axis, parts = encoding.format, encoding.axis, None
    geometry = Geometry(x.shape, format, axis, groups)
    measured = encoding.symmetric and request.scale is None and x.numel() > 0
    if measured and (encoding.target_max is None or format.element == formats.hif8):
        arguments = capabilities, x, geometry, encoding, request.smooth
        parts = _dynamic(*arguments) or _blockwise(*arguments)
    if parts is None:
        return emulated.quantize(x, groups, [request], _cast)[0]
    scales = parts[1].masked_fill(~parts[1].isfinite(), math.nan).view(geometry.scale_shape)
    return assemble(parts[0].view(torch.uint8).view(*x.shape[:-1], -1), scales, format, axis, x, groups)


def quantize_with_amax(
    x: torch.Tensor, groups: Groups | None, request: Request
) -> tuple[QuantizedTensor, torch.Tensor]:
    """Under given scales. `npu_quant_max` does both, but its reciprocal scales would change codes."""
    return emulated.quantize_with_amax(x, groups, request, _cast)
