"""16-bit activations times INT8 or INT4 weights, which the kernel decodes as it multiplies.

The kernel takes its scales in the activations' dtype. So it gets each column's scales relative to the
largest, which for one scale per column is a power of two, and the float32 rest is applied to the result.
"""

import torch

from mxarray import formats
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor, evolve, stored
from mxarray.formats.element import EXPONENT
from mxarray.primitives import factors, layouts
from mxarray.primitives.backends.npu import calls, dtypes, scale_vectors
from mxarray.primitives.backends.npu.chips import ALL, Capabilities, vendor

_LONGEST = 65535


def _block(b: QuantizedTensor) -> int:
    """The length of a block along K, or 0 if one scale covers it."""
    return b.format.run if b.format.run < b.shape[-2] else 0


def refusal(capabilities: Capabilities, call: calls.Call) -> str | None:
    a, b = call.a, call.b
    is_integer = isinstance(b, QuantizedTensor) and b.format.element in (formats.int8, formats.int4)
    if not is_integer or b.format.scale is not torch.float32 or call.by_group:
        return "with a plain operand, the Ascend multiplies only INT8 or INT4 weights under float32 scales"
    if b.global_scale is not None:
        return "a weight-only product takes no global scale"
    (k, n), is_int4, block = b.shape[-2:], b.format.element == formats.int4, _block(b)
    if a.dtype != call.dtype or a.dtype == torch.float32:
        return "a weight-only product needs activations and a result of one 16-bit dtype"
    if (
        b.groups is not None
        or b.ndim != 2 + call.grouped
        or 0 in a.shape
        or isinstance(b.format.block, tuple)
    ):
        return "a weight-only product needs tokens, and weights without groups, batches or tiles"
    if (b.axis != -2 and b.format.block != "tensor") or block % 32:
        return "a weight-only product needs scales per tensor, per channel, or per multiple of 32 along K"
    if not 8 < min(k, n) <= max(k, n) <= _LONGEST or (is_int4 and stored(b).shape[-1] % 8):
        return f"a weight-only product needs K and N from 9 to {_LONGEST}, and INT4 rows of whole words"
    if call.grouped and block:
        if not is_int4 or k % block:
            return "a grouped weight-only product takes blocks only for INT4, and only whole ones"
        if capabilities.chip == "950":
            if b.transposed or block not in (32, 64, 128, 256):
                return "a 950 needs grouped INT4 weights stored [G, K, N], in blocks of 32, 64, 128 or 256"
            return capabilities.lacks("a grouped product of INT4 blocks", since=(9, 2))
    return capabilities.lacks("a weight-only product", chips=ALL)


def _split(b: QuantizedTensor, dtype: torch.dtype) -> tuple[QuantizedTensor, torch.Tensor]:
    """`b` with the kernel's scales and offsets, `[..., blocks, N]` in `dtype`, and the rest of the scales."""
    scales = b.scales.expand(*b.scales.shape[:-1], b.shape[-1])
    largest = scales.amax(-2, keepdim=True)
    # Near the true size, so that a float16 result neither overflows nor underflows sooner than it must.
    power = (largest.view(torch.int32) & EXPONENT).view(torch.float32).clamp(2.0**-10, 2.0**7)
    rest = largest / power
    offsets = torch.zeros_like(scales) if b.zero_point is None else -b.zero_point.float().expand(scales.shape)
    relative = (scales / rest).nan_to_num(0).to(dtype)
    return evolve(layouts.row_major(b), scales=relative, zero_point=offsets.to(dtype)), rest


def _parts(b: QuantizedTensor) -> list[torch.Tensor]:
    parts = [part for part in (b.scales, b.zero_point) if part is not None]
    return parts if _block(b) else [part.squeeze(-2) for part in parts]


def matmul(
    a: torch.Tensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    b, rest = _split(b, dtype)
    parts = [scale_vectors.like_codes(part, b) if _block(b) else dtypes.dense(part) for part in _parts(b)]
    codes = dtypes.codes(b)
    if b.transposed and b.format.element == formats.int4:
        codes = codes.mT.clone().mT  # torch_npu sees the transposition only in storage that was made as int32
    sums = vendor().npu_weight_quant_batchmatmul(
        dtypes.dense(a).flatten(0, -2), codes, *parts, antiquant_group_size=_block(b)
    )
    return factors.finish(sums.view(*a.shape[:-1], -1), None, rest, bias, dtype)


def _grouped(a: torch.Tensor, b: QuantizedTensor, ends: torch.Tensor, _: torch.dtype) -> torch.Tensor:
    scale, offset = map(dtypes.dense, _parts(b))
    return calls.grouped_matmul(
        dtypes.dense(a), dtypes.codes(b), ends, antiquant_scale=scale, antiquant_offset=offset
    )


def grouped_matmul(a: Operand, b: QuantizedTensor, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
    b, rest = _split(b, dtype)
    sums = calls.over_groups(_grouped, a, b, groups, dtype)
    return factors.finish_groups(sums, factors.Factors(a, b, None, rest), groups, dtype)
