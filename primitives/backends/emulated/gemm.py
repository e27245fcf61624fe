"""Products of plain matrices of one dtype, summed in float32. None of them reads the group sizes."""

import contextlib

import torch

from mxarray.core import row_indices
from mxarray.core.blocks import zero_past_groups
from mxarray.core.groups import Groups
from mxarray.core.layouts import pad_matrices
from mxarray.core.torch_internals import grouped_mm

_MOST_CUDA_GROUPS = 1023


def dense(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    kind = a.device.type
    with (
        torch.autocast(kind, enabled=False)
        if torch.amp.is_autocast_available(kind)
        else contextlib.nullcontext()
    ):
        if a.is_cuda and a.dtype != torch.float32 and b.ndim == 2 and a.numel():
            # For a 16-bit result, cuBLAS may round partial sums to 16 bits.
            return torch.mm(a.flatten(0, -2), b, out_dtype=torch.float32).to(a.dtype).view(*a.shape[:-1], -1)
        return a @ b


def _aligned(x: torch.Tensor, padded_axes: tuple[int, ...]) -> torch.Tensor:
    """Stored rows of a multiple of 16 bytes. Only the token axis keeps its length."""
    if x.stride(-2) < x.stride(-1) and -2 in padded_axes:
        return _aligned(x.mT, tuple(-3 - axis for axis in padded_axes)).mT
    x = pad_matrices(x, *(8 if axis in padded_axes else 1 for axis in (-2, -1))).contiguous()
    return (x.clone() if x.storage_offset() % 8 else x).view(-1).view(x.shape)


def _on_hopper(a: torch.Tensor, b: torch.Tensor, groups: Groups) -> torch.Tensor:
    ends = row_indices.bounded_ends(groups, len(a if b.ndim == 3 else b)).int()
    if b.ndim == 2:
        sums = grouped_mm(_aligned(a.mT, (-1,)).mT, _aligned(b, (-1,)), ends)
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0  # a Blackwell leaves such a group unwritten
        return sums[:, : len(a), : b.shape[-1]].masked_fill_(is_empty[:, None, None], 0)
    sums = grouped_mm(_aligned(a, (-1,)), _aligned(b, (-2, -1)), ends)
    return sums[:, : b.shape[-1]].masked_fill_(row_indices.rows_past(groups, len(a)), 0)


def _in_tiles(a: torch.Tensor, b: torch.Tensor, groups: Groups) -> torch.Tensor:
    """One batched product of tiles of tokens, each within one group. That at most doubles the work."""
    rows = len(a if b.ndim == 3 else b)
    height = -(-rows // len(groups))
    if height == 1:  # each token is a tile, and no tile is spent on an empty group
        owner = row_indices.scale_index(rows, None, groups, a.device)
    else:
        owner = row_indices.slot_groups(groups, rows, height)

    def tiles(x: torch.Tensor) -> torch.Tensor:
        x = zero_past_groups(x, groups)
        return torch.unflatten(
            x if height == 1 else row_indices.spread(x, groups, height)[:-height], 0, (-1, height)
        )

    if b.ndim == 2:  # a group's tiles are added up, so their sums must not be rounded first
        sums = dense(tiles(a.mT).float().mT, tiles(b).float())
        return sums.new_zeros(len(groups), *sums.shape[1:]).index_add_(0, owner, sums).to(a.dtype)
    sums = dense(tiles(a), b.index_select(0, owner)).flatten(0, 1)
    if height > 1:
        sums = sums.index_select(0, row_indices.spread_index(groups, rows, height).clamp_max(len(sums) - 1))
    return zero_past_groups(sums, groups)


def grouped(a: torch.Tensor, b: torch.Tensor, groups: Groups) -> torch.Tensor:
    if 0 in a.shape or 0 in b.shape:
        return a.new_zeros(*(() if b.ndim == 3 else (len(groups),)), len(a), b.shape[-1])
    # Elsewhere torch's grouped product is a loop that reads the sizes on the host.
    is_hopper = (
        a.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(a.device)[0] in (9, 10)
    )
    if is_hopper and a.dtype == torch.bfloat16 and len(groups) <= _MOST_CUDA_GROUPS:
        return _on_hopper(a, b, groups)
    return _in_tiles(a, b, groups)
