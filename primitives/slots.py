"""Checked indices into a paged cache. A negative one marks padding."""

import itertools
from typing import Any

import torch

from mxarray.core import row_indices
from mxarray.core.errors import describe
from mxarray.core.groups import Groups
from mxarray.core.torch_internals import is_concrete
from mxarray.primitives.backends import selection
from mxarray.primitives.primitive import Context, Primitive, Tensors


def _context(operation: str) -> Context:
    return Context(operation, selection.load("reference"), selection.choice.value[1])


def checked_slots(
    operation: str, name: str, values: Any, count: int, device: torch.device, unique: bool = True
) -> torch.Tensor:
    """int64 on `device`. Where the host cannot read them, one out of range becomes padding."""
    slots = torch.as_tensor(values) if isinstance(values, (list, tuple, range)) else values
    if not isinstance(slots, torch.Tensor) or (
        slots.numel() and (slots.is_floating_point() or slots.dtype == torch.bool)
    ):
        raise TypeError(f"{operation}: {name} must be a list or tensor of integers, got {describe(slots)}.")
    context = _context(operation)
    return _CHECK.bind(
        context, slots.long(), operation=operation, name=name, count=int(count), unique=unique
    )[0].to(device)


def _check(
    context: Context, slots: torch.Tensor, operation: str, name: str, count: int, unique: bool
) -> Tensors:
    if not (context.check or slots.is_cpu):
        return [torch.where(slots < count, slots, -1).contiguous()]
    real = sorted(slot for slot in slots.flatten().tolist() if slot >= 0)
    if real and real[-1] >= count:
        raise ValueError(f"{operation}: {name} must be below {count}, the size of the cache, got {real[-1]}.")
    for slot, following in itertools.pairwise(real if unique else ()):
        if slot == following:
            raise ValueError(f"{operation}: {name} must all differ, got {slot} twice. Mark padding with -1.")
    return [slots.clone(memory_format=torch.contiguous_format)]


def may_hold_padding(slots: torch.Tensor) -> bool:
    return not (slots.is_cpu and is_concrete(slots)) or min(slots.tolist(), default=0) < 0


def slots_of_blocks(
    operation: str, blocks: torch.Tensor, sequences: Groups | None, tokens: torch.Size, size: int
) -> torch.Tensor:
    """The slot of each token, when each sequence fills its blocks from their first row."""
    if sequences is not None:
        return _SPREAD.bind(
            _context(operation), blocks.flatten(), sequences, rows=int(tokens[0]), size=int(size)
        )[0]
    shape, place = (tokens[0], -(-tokens[1] // size)), torch.arange(tokens[1], device=blocks.device)
    if blocks.shape != shape:
        raise ValueError(
            f"{operation}: blocks must have shape {shape} for these tokens, got {tuple(blocks.shape)}."
        )
    return (blocks[:, place // size] * size + place % size).flatten()


def _spread(context: Context, blocks: torch.Tensor, sequences: Groups, rows: int, size: int) -> Tensors:
    context.check_groups(sequences, rows)
    used = (sequences.counts.clamp(min=0) + size - 1) // size
    if context.can_read(sequences) and (total := int(used.sum())) != len(blocks):
        raise ValueError(f"mla_prolog: these sequences need {total} blocks of {size}, got {len(blocks)}.")
    place, _ = row_indices.places(rows, sequences, blocks.device)
    number = (used.cumsum(0) - used)[
        row_indices.scale_index(rows, None, sequences, blocks.device)
    ] + place // size
    number = torch.where(
        row_indices.rows_past(sequences, rows)[:, 0], len(blocks), number.clamp(max=len(blocks))
    )
    return [torch.nn.functional.pad(blocks, (0, 1), value=-1)[number] * size + place % size]


_CHECK = Primitive("check_slots", _check, lambda _, slots, **__: [slots.new_empty(slots.shape)])
_SPREAD = Primitive("slots_of_blocks", _spread, lambda _, blocks, __, rows, size: [blocks.new_empty(rows)])
