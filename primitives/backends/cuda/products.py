"""Plans the one kernel that does dense products and all forms of grouped ones."""

from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.primitives import factors
from mxarray.primitives.backends.cuda import decode, launch
from mxarray.primitives.backends.cuda.kernels import products as kernels

_WIDTH = 128
_DEPTHS = {"bfloat16": 64, "tf32": 32, "float32": 16}


def _precision(a: Operand, b: Operand) -> str:
    """The fastest type that holds both operands exactly, apart from global scales and extreme ones."""
    if factors.fit_bfloat16(a, b, by_group=True):
        return "bfloat16"
    # TF32 has 11 significant bits: those of float16, or of any element times an E4M3 scale.
    is_wide = any(isinstance(x, torch.Tensor) and x.dtype == torch.float32 for x in (a, b))
    return "float32" if is_wide else "tf32"


def _operand(x: Operand, batch: Sequence[int]) -> tuple[Any, Any]:
    return decode.parts(x, batch) if isinstance(x, QuantizedTensor) else (launch.matrices(x, batch), None)


def _multiply(
    a: Operand,
    b: Operand,
    batches: tuple[Sequence[int], Sequence[int]],
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
    row_groups: Groups | None = None,
    spans: torch.Tensor | None = None,
) -> torch.Tensor:
    if out.numel() == 0:
        return out
    height = 128 if out.shape[-2] > 64 * (1 if row_groups is None else len(row_groups)) else 64
    tiling, programs = launch.tiling(out.shape, row_groups, height, _WIDTH)
    precision = _precision(a, b)
    launch.run(
        kernels.product,
        programs,
        out.device,
        *_operand(a, batches[0]),
        *_operand(b, batches[1]),
        None if bias is None else launch.matrices(bias.expand(out.shape)),
        launch.matrices(out),
        tiling,
        spans,
        a.shape[-1],
        precision,
        height,
        _WIDTH,
        _DEPTHS[precision],
        num_warps=height // 16,
        num_stages=3,
    )
    return out


def matmul(a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = torch.empty((*batch, a.shape[-2], b.shape[-1]), dtype=dtype, device=a.device)
    return _multiply(a, b, (batch, batch), out, bias)


def grouped_matmul(a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
    shape, count = (a.shape[0], b.shape[-1]), len(groups)
    if b.ndim == 3:
        out = torch.empty(shape, dtype=dtype, device=a.device)
        return _multiply(a, b, ((), (count,)), out, row_groups=groups)
    out, tokens = torch.empty((count, *shape), dtype=dtype, device=a.device), b.shape[0]
    # With tiles taller than the matrix, each group has exactly one slot.
    return _multiply(a, b, ((), ()), out, spans=launch.slot_table(groups, tokens, tokens + 1, count))
