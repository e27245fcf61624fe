"""Plans the one kernel that does dense products and all forms of grouped ones."""

from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.primitives import factors
from mxarray.primitives.backends.cuda import decode, launch
from mxarray.primitives.backends.cuda.kernels import products as kernels
from mxarray.primitives.backends.cuda.kernels.tiles import Matrices

STAGE_ABOVE = 128
"""Operands are decoded beforehand if the result, or its mean group, has more rows and columns than this."""

STAGED_TILE = launch.Tile(128, 256, 8)

_DEPTHS = {"bfloat16": 64, "tf32": 32, "float32": 16}


def _tile(rows: int, columns: int, is_staged: bool) -> launch.Tile:
    if not is_staged:
        return launch.Tile(128, 128, 8) if rows > 64 else launch.Tile(64, 128, 4)
    return STAGED_TILE


def _stages(tile: launch.Tile, is_staged: bool, device: torch.device) -> int:
    """How many steps of the sum are in shared memory at a time."""
    if not is_staged or tile.height == tile.width:
        return 3
    return min(launch.shared_bytes(device) // ((tile.height + tile.width) * _DEPTHS["bfloat16"] * 2), 4)


def _precision(a: Operand, b: Operand) -> str:
    """The fastest type that holds both operands exactly, apart from global scales and extreme ones."""
    if factors.fit_bfloat16(a, b, by_group=True):
        return "bfloat16"
    # TF32 has 11 significant bits: those of float16, or of any element times an E4M3 scale.
    is_wide = any(isinstance(x, torch.Tensor) and x.dtype == torch.float32 for x in (a, b))
    return "float32" if is_wide else "tf32"


def _operand(x: Operand, batch: Sequence[int]) -> tuple[Any, Any]:
    return decode.parts(x, batch) if isinstance(x, QuantizedTensor) else (launch.matrices(x, batch), None)


def _staged(x: Operand, batch: Sequence[int]) -> Matrices:
    return launch.matrices(decode.staged(x) if isinstance(x, QuantizedTensor) else x, batch)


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
    rows, precision = out.shape[-2] // (1 if row_groups is None else len(row_groups)), _precision(a, b)
    is_staged = precision == "bfloat16" and min(rows, out.shape[-1]) > STAGE_ABOVE
    tile = _tile(rows, out.shape[-1], is_staged)
    tiling, programs = launch.tiling(out.shape, row_groups, tile)
    launch.run(
        kernels.product,
        programs,
        out.device,
        *_operand(a, batches[0]),
        *_operand(b, batches[1]),
        *(map(_staged, (a, b), batches) if is_staged else (None, None)),
        None if bias is None else launch.matrices(bias.expand(out.shape)),
        launch.matrices(out),
        tiling,
        spans,
        a.shape[-1],
        precision,
        tile.height,
        tile.width,
        _DEPTHS[precision],
        num_warps=tile.warps,
        num_stages=_stages(tile, is_staged, out.device),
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
