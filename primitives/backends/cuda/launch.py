"""From tensors to the arguments and the grid of a kernel."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mxarray.core.errors import CapabilityError
from mxarray.core.groups import Groups
from mxarray.core.torch_internals import materialized
from mxarray.primitives.backends.cuda.kernels import tiles
from mxarray.primitives.backends.cuda.kernels.tiles import Matrices, Tiling

_MOST_PROGRAMS = 2**31 - 1
_SLOTS_AT_ONCE = 64
_LEAST_WIDTH = 16  # 6-bit codes fill whole words
_LEAST_SHARED_BYTES = 99 * 1024  # of any card from compute capability 8.0 on


class Tile(NamedTuple):
    """What one program works on, and its number of warps. All are powers of two."""

    height: int
    width: int
    warps: int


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


def fitted(tile: Tile, rows: int, least_height: int, least_width: int) -> Tile:
    """`tile`, reshaped or grown to hold whole blocks. A vector gets a flat one."""
    size = tile.height * tile.width
    height = max(least_height, min(1 if rows == 1 else tile.height, size // least_width))
    width = max(least_width, size // height, _LEAST_WIDTH)
    return Tile(height, width, min(tile.warps * height * width // size, 16))


def shared_bytes(device: torch.device) -> int:
    """The shared memory that one program may have."""
    if device.type != "cuda":
        return _LEAST_SHARED_BYTES
    return int(torch.cuda.get_device_properties(device).shared_memory_per_block_optin)  # type: ignore[attr-defined]


def slot_table(groups: Groups, rows: int, height: int, slots: int) -> torch.Tensor:
    """The group, its first row and its end, for each slot. See `Tiling`."""
    table = groups.ends.new_empty((slots, 3), dtype=torch.int32)
    arguments = (groups.ends.contiguous(), table, len(groups), rows, height, slots, _SLOTS_AT_ONCE)
    run(tiles.assign_slots, -(-slots // _SLOTS_AT_ONCE), groups.device, *arguments)
    return table


def tiling(shape: Sequence[int], groups: Groups | None, tile: Tile) -> tuple[Tiling, int]:
    """How a stack of matrices is cut, and the number of programs."""
    (rows, columns), (height, width, _) = shape[-2:], tile
    if groups is None:
        result = Tiling(None, rows, columns, -(-rows // height), 1)
    else:
        slots = rows // height + len(groups) + 1
        result = Tiling(slot_table(groups, rows, height, slots), rows, columns, slots, len(groups))
    return result, math.prod(shape[:-2]) * result.slots * -(-columns // width)
