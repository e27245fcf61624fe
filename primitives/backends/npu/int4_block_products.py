"""Integer activations times INT4 weights with a scale for each 256 along K: A4W4 and A8W4."""

import torch

from mxarray import formats
from mxarray.core.groups import Groups, wrap_ends
from mxarray.core.tensor import QuantizedTensor, evolve
from mxarray.primitives import factors, layouts
from mxarray.primitives.backends.emulated import BACKEND as EMULATED
from mxarray.primitives.backends.emulated.products import values
from mxarray.primitives.backends.npu import batches, calls, dtypes, scale_vectors
from mxarray.primitives.backends.npu.chips import ALL, Capabilities, vendor
from mxarray.primitives.reblock import refine

_BLOCK = 256


def takes(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    activations = isinstance(a.format.element, formats.Integer) and factors.is_outer(a, -1, False)
    weights = b.format.element == formats.int4 and b.format.run > 0 and b.format.scale is torch.float32
    return activations and weights


def refusal(capabilities: Capabilities, call: calls.Call) -> str | None:
    a, b, (k, n) = call.a, call.b, call.b.shape[-2:]
    if b.format.run % _BLOCK or b.groups is not None or call.bias is not None or a.zero_point is not None:
        return "INT4 weights in blocks need multiples of 256, no groups, no bias and symmetric activations"
    if a.format.element == formats.int4:
        if call.grouped or k % 1024 or n % 256 or k >= 65536 or call.dtype == torch.float32:
            return "A4W4 in blocks needs matmul, K % 1024 = N % 256 = 0, and a 16-bit result"
        return capabilities.lacks("A4W4", chips=ALL, since=(9, 1) if capabilities.chip == "950" else (0, 0))
    limit = 18432 if call.grouped else 29575
    if (
        k % _BLOCK
        or k > limit
        or n % 8
        or not 8 < n < 65536
        or b.zero_point is not None
        or call.dtype == torch.float32
    ):
        return f"A8W4 needs K % 256 = N % 8 = 0, K up to {limit}, symmetric weights and a 16-bit result"
    return capabilities.lacks("A8W4", chips=("A2", "A3"))


def _operands(
    a: QuantizedTensor, b: QuantizedTensor, transposed: bool
) -> tuple[QuantizedTensor, QuantizedTensor]:
    return layouts.repacked(layouts.row_major(a), False), refine(
        layouts.repacked(layouts.row_major(b), transposed), _BLOCK
    )


def _correction(b: QuantizedTensor) -> torch.Tensor:
    """The A8W4 kernel multiplies by `x - 8`, with its scales cut. This is what that leaves out."""
    return 8 * values(EMULATED.dequantize, evolve(b, scales=factors.truncated(b.scales))).sum(-2)


def _product(a: QuantizedTensor, b: QuantizedTensor, _: None, dtype: torch.dtype) -> torch.Tensor:
    is_a4 = a.format.element == formats.int4
    a, b = _operands(a, b, transposed=is_a4)
    if is_a4:
        zero_point = torch.zeros_like(b.scales) if b.zero_point is None else b.zero_point
        scale, offset = dtypes.dense(b.scales).mT, dtypes.dense(zero_point.half())
    else:
        scale, offset = scale_vectors.packed(b.scales), _correction(b)
    result: torch.Tensor = vendor().npu_quant_matmul(
        dtypes.codes(a),
        dtypes.codes(b),
        scale,
        offset=offset,
        pertoken_scale=scale_vectors.by_row(a)[:, None],
        output_dtype=dtype,
        group_sizes=[1, 1, _BLOCK] if is_a4 else [0, 0, _BLOCK],
    )
    return result


def matmul(a: QuantizedTensor, b: QuantizedTensor, bias: None, dtype: torch.dtype) -> torch.Tensor:
    return batches.over_batch(_product, a, b, bias, dtype)  # type: ignore[arg-type]


def _grouped(a: QuantizedTensor, b: QuantizedTensor, ends: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    a, b = _operands(a, b, transposed=False)
    return calls.grouped_matmul(
        dtypes.codes(a),
        dtypes.codes(b),
        wrap_ends(ends).counts,
        group_list_type=1,
        scale=scale_vectors.packed(b.scales),
        bias=_correction(b),
        per_token_scale=scale_vectors.by_row(a),
        output_dtype=dtype,
    )


def grouped_matmul(
    a: QuantizedTensor, b: QuantizedTensor, groups: Groups, dtype: torch.dtype
) -> torch.Tensor:
    return calls.over_groups(_grouped, a, b, groups, dtype)
