"""Products of INT8 or INT4 operands with one scale along the summed axis.

Where no kernel has the result's dtype, the bias or a zero point, the device gives the exact int32 sums and
ordinary operators finish them.
"""

import math
from typing import Any

import torch

from mxarray import formats
from mxarray.core.groups import Groups
from mxarray.core.layouts import NZ
from mxarray.core.tensor import QuantizedTensor, evolve, stored
from mxarray.primitives import factors, layouts
from mxarray.primitives.backends.emulated import BACKEND as EMULATED
from mxarray.primitives.backends.emulated.products import values
from mxarray.primitives.backends.npu import batches, calls, dtypes, scale_vectors, tiles
from mxarray.primitives.backends.npu.chips import ALL, Capabilities, installed, vendor


def refusal(capabilities: Capabilities, call: calls.Call) -> str | None:
    a, b = call.a, call.b
    if call.by_group:
        return "the Ascend has no integer weight gradient"
    if call.grouped and (a.zero_point is not None or b.zero_point is not None):
        return "the Ascend's grouped integer products take no zero points"
    if a.shape[-1] * factors.largest_term(a, b) >= 2**31:
        return f"the Ascend's 32-bit sums could overflow with K = {a.shape[-1]}"
    if capabilities.chip != "950" and scale_vectors.innermost(a, b) >= 65536:
        return "this chip needs stored rows of fewer than 65536 integers"
    return capabilities.lacks("an integer product", chips=ALL)


def _as_int8(a: QuantizedTensor, b: QuantizedTensor) -> tuple[torch.Tensor, torch.Tensor]:
    b = tiles.only_as(dtypes.as_int8(b), NZ)
    return dtypes.codes(dtypes.as_int8(layouts.row_major(a))), dtypes.codes(b)


def _call(codes: tuple[torch.Tensor, torch.Tensor], scale: torch.Tensor, **options: Any) -> torch.Tensor:
    result: torch.Tensor = vendor().npu_quant_matmul(*codes, scale, **options)
    return result


def _product(
    a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    if dtype == torch.int32:
        return _call(_as_int8(a, b), a.scales.new_ones(1), bias=bias, output_dtype=dtype)
    static = scale_vectors.is_single(a) and bias is None
    in_words = all(q.format.element == formats.int4 and stored(q).shape[-1] % 8 == 0 for q in (a, b))
    # An axis of one word would leave open which axis is packed.
    has_int4 = not (static and dtype == torch.bfloat16) and (
        installed().chip != "950" or installed().cann >= (9, 1)
    )
    if has_int4 and in_words and not a.transposed and min(b.shape) > 8:
        codes = dtypes.codes(a), dtypes.codes(layouts.row_major(b))
    else:
        codes = _as_int8(a, b)
    columns = scale_vectors.by_column(b)
    if static:
        scale = columns * a.scales.view(1)
        return _call(
            codes,
            scale_vectors.packed(scale) if dtype == torch.float16 else scale,
            bias=bias,
            output_dtype=dtype,
        )
    bias = None if bias is None else bias.float()
    return _call(codes, columns, pertoken_scale=scale_vectors.by_row(a), bias=bias, output_dtype=dtype)


def _code_sums(q: QuantizedTensor, axis: int) -> torch.Tensor:
    return values(EMULATED.dequantize, q).int().sum(axis, keepdim=True, dtype=torch.int32)


def _sums(a: QuantizedTensor, b: QuantizedTensor) -> torch.Tensor:
    """`(a - za) @ (b - zb)` is `a @ b - za * sum(b - zb) - sum(a) * zb`, for operands with scales of 1."""
    bare = evolve(a, zero_point=None)
    sums = batches.over_batch(_product, bare, evolve(b, zero_point=None), None, torch.int32)
    if a.zero_point is not None:
        sums = sums - factors.outer(a.zero_point, a, -1, False) * _code_sums(b, -2)
    if b.zero_point is not None:
        sums = sums - _code_sums(bare, -1) * factors.outer(b.zero_point, b, -2, False)
    return sums


def _has_kernel(a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None) -> bool:
    """The kernel would add an integer bias in 32 bits, where the sum can overflow."""
    one_row = bias is None or (bias.is_floating_point() and math.prod(bias.shape[:-1]) == 1)
    return one_row and a.zero_point is None and b.zero_point is None and a.shape[-1] > 0


def matmul(
    a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    if dtype != torch.float32 and _has_kernel(a, b, bias):
        return batches.over_batch(_product, a, b, bias, dtype)
    a, b, rows, columns = factors.factored(a, b)
    return factors.finish(_sums(a, b), rows, columns, bias, dtype)


def requantized_matmul(
    a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, zero_point: torch.Tensor
) -> torch.Tensor:
    def product(
        a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        offset = dtypes.dense(zero_point.float())
        scale = scale_vectors.packed(scale_vectors.by_column(b) * a.scales.view(1), offset)
        return _call(_as_int8(a, b), scale, offset=offset, bias=bias, output_dtype=dtype)

    if scale_vectors.is_single(a) and _has_kernel(a, b, bias):
        return batches.over_batch(product, a, b, bias, torch.int8)
    return factors.requantize(matmul(a, b, None, torch.int32), factors.factored(a, b), zero_point, bias)


def _grouped(a: QuantizedTensor, b: QuantizedTensor, ends: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    (rows, columns), is_950 = stored(b).shape[-2:], installed().chip == "950"
    b = b if is_950 or rows % 16 == columns % 32 == 0 else layouts.row_major(b)  # NZ must be whole tiles
    codes = _as_int8(layouts.repacked(a, transposed=False), b)
    if dtype == torch.int32:  # a 950 wants a scale, which it ignores
        scale = ends.new_zeros(len(ends), b.shape[-1]) if is_950 else None
        return calls.grouped_matmul(*codes, ends, scale=scale, output_dtype=dtype)
    return calls.grouped_matmul(
        *codes,
        ends,
        scale=scale_vectors.by_column(b),
        per_token_scale=scale_vectors.by_row(a),
        output_dtype=dtype,
    )


def grouped_matmul(
    a: QuantizedTensor, b: QuantizedTensor, groups: Groups, dtype: torch.dtype
) -> torch.Tensor:
    # For a bfloat16 result, chips before the 950 take only bfloat16 scales.
    if dtype != torch.float32 and (dtype != torch.bfloat16 or installed().chip == "950"):
        return calls.over_groups(_grouped, a, b, groups, dtype)
    return factors.finish_groups(
        calls.over_groups(_grouped, a, b, groups, torch.int32), factors.factored(a, b), groups, dtype
    )
