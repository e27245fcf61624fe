"""Dual-level MXFP4 on an Ascend 950. The operators' level 0 is our `global_scale`."""

import torch

from mxarray.core.groups import Groups
from mxarray.core.layouts import pad_matrices
from mxarray.core.tensor import QuantizedTensor, assemble, evolve
from mxarray.formats import Format, mxfp4_dual
from mxarray.formats.request import Encoding, Request
from mxarray.primitives import layouts
from mxarray.primitives.backends.emulated import quantize as emulated
from mxarray.primitives.backends.npu import batches, calls, dtypes, tiles
from mxarray.primitives.backends.npu.chips import Capabilities, installed, vendor
from mxarray.primitives.backends.npu.mx_quantize import ROUND_MODES


def quantizer_refusal(capabilities: Capabilities, dtype: torch.dtype, encoding: Encoding) -> str | None:
    if reason := _lacks(capabilities, encoding.format):
        return reason
    if dtype == torch.float32 or encoding.axis != -1 or encoding.rotation:
        return "the dual-level quantizer needs 16-bit inputs, blocks along stored rows, and no rotation"
    if encoding.scale_rule != "floor" or encoding.rounding not in ROUND_MODES:
        return "the dual-level quantizer needs scale_rule='floor' and a deterministic rounding"
    return None


def quantize(x: torch.Tensor, groups: Groups | None, request: Request) -> QuantizedTensor:
    if x.numel() == 0:
        return layouts.with_scale_layout(emulated.quantize(x, groups, [request])[0], "paired")
    parts = vendor().npu_dynamic_dual_level_mx_quant(
        dtypes.dense(pad_matrices(x.flatten(0, -2), 1, 2)), round_mode=ROUND_MODES[request.encoding.rounding]
    )
    data, level0, level1 = (part.unflatten(0, x.shape[:-1]) for part in parts)
    return assemble(data, level1, mxfp4_dual, -1, x, groups, "paired", global_scale=level0)


def _lacks(capabilities: Capabilities, *formats: Format) -> str | None:
    if any(format != mxfp4_dual for format in formats):
        return f"the dual-level operators take only mxfp4_dual, got {' and '.join(map(str, formats))}"
    return capabilities.lacks("dual-level MXFP4", "dual-level operators")


def _weight_refusal(capabilities: Capabilities, partner: Format, w: QuantizedTensor) -> str | None:
    if reason := _lacks(capabilities, partner, w.format):
        return reason
    if w.groups is not None or w.shape[-2] % 2 or min(w.shape[-2:]) <= 2 or 0 in w.shape:
        return "a dual-level product needs weights without groups, an even K, and K and N above 2"
    return None


def refusal(capabilities: Capabilities, call: calls.Call) -> str | None:
    if reason := _weight_refusal(capabilities, call.a.format, call.b):
        return reason
    if call.grouped or call.a.group_axis == -1:
        return "the Ascend has no grouped dual-level product"
    if call.dtype == torch.float32 or (call.bias is not None and call.bias.shape[:-1].numel() > 1):
        return "a dual-level product needs a 16-bit result, and at most one row of bias"
    return None


def _laid_out(w: QuantizedTensor) -> QuantizedTensor:
    """Codes stored `[N, K]` in NZ with paired scales, but level 0 in the order `[K / 512, N]`."""
    assert w.global_scale is not None
    w = evolve(layouts.repacked(w, transposed=True), global_scale=dtypes.dense(w.global_scale))
    return layouts.with_layout(layouts.with_scale_layout(w, "paired"), tiles.FP4_TILES)


def as_weight(w: QuantizedTensor, partner: Format | None) -> QuantizedTensor:
    is_native = partner is not None and w.ndim == 2 and not _weight_refusal(installed(), partner, w)
    return _laid_out(w) if is_native else layouts.plain(w)


def _product(
    a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    a, b = layouts.with_scale_layout(layouts.repacked(a, transposed=False), "paired"), _laid_out(b)
    assert a.global_scale is not None
    result: torch.Tensor = vendor().npu_dual_level_quant_matmul(
        dtypes.codes(a),
        b.data.view(torch.int8),
        dtypes.dense(a.global_scale),
        b.global_scale,
        dtypes.dense(a.scales),
        dtypes.dense(b.scales),
        bias=None if bias is None else bias.float(),
        output_dtype=dtype,
    )
    return result


def matmul(
    a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    return batches.over_batch(_product, a, b, bias, dtype)
