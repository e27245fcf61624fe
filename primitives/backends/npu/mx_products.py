"""Products of two MX operands on an Ascend 950.

There are three kernels: MXFP8, MXFP4 and W4A8. A pairing or a shape that the narrow ones refuse is widened
to MXFP8, which changes no value.
"""

import torch

from mxarray import formats
from mxarray.core.groups import Groups
from mxarray.core.layouts import NZ
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Format
from mxarray.primitives import layouts
from mxarray.primitives.backends.npu import batches, calls, dtypes, tiles
from mxarray.primitives.backends.npu.chips import Capabilities, installed, vendor
from mxarray.primitives.reblock import refine


def refusal(capabilities: Capabilities, call: calls.Call) -> str | None:
    if reason := capabilities.lacks("an MX product", "dtype tags", "4-bit NZ"):
        return reason
    for format in (call.a.format, call.b.format):
        if (
            not format.run
            or format.run % 32
            or not (format.element in dtypes.FP8 or dtypes.e4m3_codes(format.grid))
        ):
            return f"an MX product needs values that FP8 holds, in blocks of a multiple of 32, got {format}"
    return None


def paired(q: QuantizedTensor) -> QuantizedTensor:
    return layouts.with_scale_layout(refine(q, 32), "paired")


def _scales(q: QuantizedTensor) -> torch.Tensor:
    scales = dtypes.dense(q.scales)
    return scales.transpose(-3, -2) if q.transposed else scales


def _is_w4a8(partner: Format | None, w: QuantizedTensor) -> bool:
    pairing = partner is not None and (partner.element, w.format.element) == (formats.e4m3, formats.e2m1)
    return pairing and tiles.available(installed(), w, NZ)


def _is_mxfp4(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    """An axis of one byte would leave open which axis is packed."""
    shapes = (*a.shape[-2:], *b.shape[-2:])
    whole_bytes = a._padding[1] % 2 == b._padding[1] % 2 == a.shape[-1] % 2 == 0
    return a.format.element == b.format.element == formats.e2m1 and whole_bytes and min(shapes) > 2


def as_weight(w: QuantizedTensor, partner: Format | None) -> QuantizedTensor:
    if _is_w4a8(partner, w):
        return layouts.with_layout(paired(layouts.repacked(w, transposed=True)), NZ)
    return paired(w)


def _as_mxfp8(a: QuantizedTensor, b: QuantizedTensor) -> tuple[QuantizedTensor, QuantizedTensor]:
    a, b = dtypes.widened(a), dtypes.widened(b)
    return a, tiles.only_as(b, NZ if a.format.element == formats.e4m3 else None)


def _grouped(a: QuantizedTensor, b: QuantizedTensor, ends: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    a = layouts.row_major(a)
    if b.ndim == 2:
        b = layouts.row_major(b)
    else:
        a = layouts.repacked(a, transposed=False)
    w4a8 = b.ndim == 3 and dtype != torch.float32 and _is_w4a8(a.format, b)
    if w4a8:
        b = as_weight(b, a.format)
    elif b.ndim == 3 and _is_mxfp4(a, b):
        b = tiles.only_as(b, tiles.FP4_TILES)
    else:
        a, b = _as_mxfp8(a, b)
    a, b = paired(a), paired(b)
    scale = {"antiquant_scale": _scales(b)} if w4a8 else {"scale": _scales(b), "scale_dtype": dtypes.E8M0}
    return calls.grouped_matmul(
        dtypes.codes(a),
        dtypes.codes(b),
        ends,
        per_token_scale=_scales(a),
        per_token_scale_dtype=dtypes.E8M0,
        x_dtype=dtypes.tag(a),
        weight_dtype=dtypes.tag(b),
        output_dtype=dtype,
        **scale,
    )


def _product(
    a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """`[M, K] x [K, N] + [N]`"""
    a = layouts.row_major(a)
    if dtype != torch.float32 and _is_w4a8(a.format, b) and (bias is None or bias.dtype == dtype):
        a, b = layouts.repacked(a, transposed=False), tiles.only_as(layouts.repacked(b, transposed=True), NZ)
        bias = None if bias is None else bias[None]
    else:
        is_usual = (
            b.transposed and not a.transposed and -(-a.shape[-1] // 32) % 2 == 0
        )  # all that CANN 9.0 takes
        is_mxfp4 = _is_mxfp4(a, b) and (is_usual or installed().cann >= (9, 1))
        a, b = (a, layouts.row_major(b)) if is_mxfp4 else _as_mxfp8(a, b)
        bias = None if bias is None else bias.float()
    a, b = paired(a), paired(b)
    result: torch.Tensor = vendor().npu_quant_matmul(
        dtypes.codes(a),
        dtypes.codes(b),
        _scales(b),
        pertoken_scale=_scales(a),
        bias=bias,
        output_dtype=dtype,
        x1_dtype=dtypes.tag(a),
        x2_dtype=dtypes.tag(b),
        pertoken_scale_dtype=dtypes.E8M0,
        scale_dtype=dtypes.E8M0,
        group_sizes=[1, 1, 32],
    )
    return result


def matmul(
    a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    return batches.over_batch(_product, a, b, bias, dtype)


def grouped_matmul(
    a: QuantizedTensor, b: QuantizedTensor, groups: Groups, dtype: torch.dtype
) -> torch.Tensor:
    return calls.over_groups(_grouped, paired(a), paired(b) if b.ndim == 2 else b, groups, dtype)
