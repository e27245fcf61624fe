"""Float32 scales in the shapes that the operators take."""

import torch

from mxarray.core.tensor import QuantizedTensor, stored
from mxarray.primitives import factors
from mxarray.primitives.backends.npu import dtypes
from mxarray.primitives.backends.npu.chips import vendor


def by_row(a: QuantizedTensor, by_group: bool = False) -> torch.Tensor:
    """`[M]`, or `[G or 1, M]` for a weight gradient."""
    scales = factors.outer(a.scales, a, -1, by_group) if by_group or a.format.across != 1 else a.scales
    return dtypes.dense(scales[..., 0].expand(*scales.shape[:-2], a.shape[-2]))


def by_column(b: QuantizedTensor, by_group: bool = False) -> torch.Tensor:
    """`[N]`, or `[G, N]`. Always the whole row, since the device guesses the mode from shorter shapes."""
    scales = factors.outer(b.scales, b, -2, by_group)
    return dtypes.dense(scales[..., 0, :].expand(*scales.shape[:-2], b.shape[-1]))


def is_single(q: QuantizedTensor) -> bool:
    return q.format.block == "tensor" and q.groups is None


def like_codes(part: torch.Tensor, q: QuantizedTensor) -> torch.Tensor:
    """Block scales, transposed by their strides if the codes are."""
    return dtypes.dense(part.mT).mT if q.transposed else dtypes.dense(part)


def packed(scales: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
    """The 64-bit words of the static kernels, which keep 10 mantissa bits."""
    words: torch.Tensor = vendor().npu_trans_quant_param(dtypes.dense(scales).view(-1), offsets)
    return words.view(scales.shape)


def innermost(*operands: QuantizedTensor) -> int:
    return max(stored(q).shape[-1] for q in operands)
