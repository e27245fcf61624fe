"""From tensors to the arguments and the grid of a kernel."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core.errors import CapabilityError
from mxarray.core.groups import Groups
from mxarray.core.torch_internals import materialized
from mxarray.primitives.backends.cuda.kernels import tiles
from mxarray.primitives.backends.cuda.kernels.tiles import Matrices, Tiling

TILE = 4096
"""The elements that one program quantizes, decodes or rotates, unless its blocks need more."""

_MOST_PROGRAMS = 2**31 - 1
_SLOTS_AT_ONCE = 64


def run(kernel: Any, programs: int, device: torch.device, *arguments: Any, **options: Any) -> None:
    """Launch on the first grid axis alone, since the others end at 65535."""
    if programs > _MOST_PROGRAMS:
        raise CapabilityError(
            f"cuda: a launch takes at most {_MOST_PROGRAMS} tiles, got {programs}. Split the batch."
        )
    if programs:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            # A fused multiply-add skips a rounding that the reference makes.
            kernel[(programs,)](*arguments, enable_fp_fusion=False, **options)


def matrices(x: torch.Tensor, batch: Sequence[int] | None = None) -> Matrices:
    """`x`, broadcast to `batch`. It is copied only if no single stride walks that."""
    batch, shape = x.shape[:-2] if batch is None else batch, x.shape[-2:]
    if x.is_neg() or not (x.data_ptr() or x.is_meta):  # a lazy negation, or lazy zeros
        x = materialized(x)
    stack = x.expand(*batch, *shape).reshape(math.prod(batch), *shape)
    # Triton compiles again for each new pattern of alignments, so an unused stride is always the same.
    return Matrices(stack, stack.stride(0) if len(stack) > 1 else 0, *stack.stride()[1:])


def tile_shape(rows: int, least_height: int, least_width: int) -> tuple[int, int]:
    """Powers of two. A tile is no taller than a short matrix needs."""
    height = max(least_height, min(1 if rows == 1 else 32, TILE // least_width))
    return height, max(least_width, TILE // height)


def warps(height: int, width: int) -> int:
    return min(4 * height * width // TILE, 16)


def slot_table(groups: Groups, rows: int, height: int, slots: int) -> torch.Tensor:
    """The group, its first row and its end, for each slot. See `Tiling`."""
    table = groups.ends.new_empty((slots, 3), dtype=torch.int32)
    arguments = (groups.ends.contiguous(), table, len(groups), rows, height, slots, _SLOTS_AT_ONCE)
    run(tiles.assign_slots, -(-slots // _SLOTS_AT_ONCE), groups.device, *arguments)
    return table


def tiling(shape: Sequence[int], groups: Groups | None, height: int, width: int) -> tuple[Tiling, int]:
    """How a stack of matrices is cut, and the number of programs."""
    rows, columns = shape[-2:]
    if groups is None:
        result = Tiling(None, rows, columns, -(-rows // height), 1)
    else:
        slots = rows // height + len(groups) + 1
        result = Tiling(slot_table(groups, rows, height, slots), rows, columns, slots, len(groups))
    return result, math.prod(shape[:-2]) * result.slots * -(-columns // width)
