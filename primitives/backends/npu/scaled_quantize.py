"""Quantizers with float32 scales.

The dynamic operators do the whole job where they fit. Elsewhere ordinary operators find the scales and
`npu_quantize` casts, which gives the reference's very bytes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core import elements, packing
from mxarray.core.blocking import Geometry
from mxarray.core.encoding import Encoding, Given
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble
from mxarray.primitives.backends import reference
from mxarray.primitives.backends.npu import dtypes
from mxarray.primitives.backends.npu.chips import ALL, Capabilities, vendor
from mxarray.primitives.backends.reference import scaling

_INTEGERS = {elements.int8: torch.int8, elements.int4: torch.quint4x2}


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


def _dynamic(is_950: bool, x: torch.Tensor, geometry: Geometry, encoding: Encoding, given: Given) -> Any:
    """The codes and scales from `npu_dynamic_quant`, or None if it does not fit."""
    spans, options = geometry.spans, _options(encoding)
    is_int4 = encoding.format.element == elements.int4
    if x.dtype == torch.float32 or x.ndim > 8 or any(spans.values()) or (is_int4 and x.shape[-1] % 8):
        return None
    if given.smooth is not None:
        if list(spans) != [-1] or given.smooth.shape[0] > 1 or given.smooth.dtype != x.dtype:
            return None
        options["smooth_scales"] = dtypes.dense(given.smooth[0])
    if len(spans) == 2 and x.ndim > 2:
        x = x.flatten(-2)
    elif -2 in spans:
        if not is_950:
            return None
        options["quant_mode"] = "pertensor" if -1 in spans else "perchannel"
    return vendor().npu_dynamic_quant(dtypes.dense(x), **options)


def _blockwise(is_950: bool, x: torch.Tensor, geometry: Geometry, encoding: Encoding, given: Given) -> Any:
    """The codes and scales from `npu_dynamic_block_quant`, or None if it does not fit."""
    rows, columns, element = geometry.spans.get(-2, 1), geometry.spans.get(-1, 1), encoding.format.element
    fits = (
        rows in (1, 128, 256, 512) and columns in (64, 128, 192, 256)
        if is_950
        else (rows, columns) == (1, 128)
    )
    if not fits or x.ndim > 3 or element == elements.int4 or given.smooth is not None:
        return None
    if encoding.target_max not in (None, 15, 56, 224, 32768):
        return None
    options = _options(encoding) | {"round_mode": "round" if element.ties_away else "rint"}
    return vendor().npu_dynamic_block_quant(
        dtypes.dense(x), row_block_size=rows, col_block_size=columns, **options
    )


def _cast(values: torch.Tensor, element: elements.Element) -> torch.Tensor:
    # This operator takes FP8 as torch's dtypes, and divides into int8 but not into int4.
    dtype = dtypes.DTYPES[elements.int8 if element in _INTEGERS else element]
    flat = values.clamp(element.min, element.max).reshape(-1, values.shape[-1])
    codes = (
        vendor().npu_quantize(flat, flat.new_ones(1), None, dtype.tag or dtype.storage, 1).view(torch.uint8)
    )
    return packing.pack(codes if element.bits == 8 else codes & 15, element.bits).view(*values.shape[:-1], -1)


def quantize(
    capabilities: Capabilities, x: torch.Tensor, groups: Groups | None, encoding: Encoding, given: Given
) -> QuantizedTensor:
    format, axis = encoding.format, encoding.axis
    if x.numel() == 0:
        return reference.BACKEND.quantize(x, groups, [(encoding, given)])[0]
    geometry = Geometry(x.shape, format, axis, groups)
    parts: Sequence[torch.Tensor] | None = None
    measured = encoding.symmetric and given.scale is None and geometry.split is None
    if measured and (encoding.target_max is None or format.element == elements.hif8):
        arguments = capabilities.chip == "950", x, geometry, encoding, given
        parts = _dynamic(*arguments) or _blockwise(*arguments)
    if parts is None:
        source = scaling.Source(x, groups, encoding, given)
        chosen = source.scaling()
        values = source.scaled(chosen.factor, chosen.zero_point)
        return assemble(
            _cast(values, format.element),
            chosen.scales,
            format,
            axis,
            x,
            groups,
            zero_point=chosen.zero_point,
        )
    scales = torch.where(parts[1].isfinite(), parts[1], math.nan).view(geometry.scale_shape)
    return assemble(parts[0].view(torch.uint8).view(*x.shape[:-1], -1), scales, format, axis, x, groups)
