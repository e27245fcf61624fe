"""The names under which a transformers model's weights are published, which servers expect.

transformers renames, stacks and joins weights as it loads them, and knows how to undo that for tensors. A
quantized weight cannot take that path, so a stand-in that holds the numbers of its rows does.
"""

import bisect
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from mxarray.nn.weights import Weight

_HALVES = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


class Piece(NamedTuple):
    """The rows of a weight that make one linear layer of a checkpoint."""

    name: str
    expert: int | None
    rows: torch.Tensor


class Unnamed(Exception):
    """Says why a weight has no such pieces."""


def _shape(weight: Weight) -> tuple[int, ...]:
    """`[..., N]`"""
    *experts, rows, columns = weight.held.shape
    return (*experts, rows if weight.slot.stored_nk else columns)


def _single_experts(weight: Weight) -> Iterator[Piece]:
    """For experts that are published in one stack. llm-compressor gives each its own layers too."""
    (count, rows), module = _shape(weight), weight.module
    names = _HALVES.get(weight.slot.attribute)
    if names is None or getattr(module, "has_bias", False) or not getattr(module, "is_concatenated", True):
        raise Unnamed(f"the experts of {weight.layer} have biases, interleaved rows or unusual names")
    for expert in range(count):
        for name, own in zip(names, torch.arange(rows).chunk(len(names)), strict=True):
            yield Piece(f"{weight.layer}.{expert}.{name}", expert, own)


def as_published(
    model: Any, plain: Mapping[str, torch.Tensor], weights: Sequence[Weight]
) -> tuple[dict[str, torch.Tensor], dict[str, list[Piece]]]:
    """The `plain` tensors under their published names, and the pieces of each quantized weight."""
    from transformers.core_model_loading import revert_weight_conversion

    shapes = [torch.Size(_shape(weight)) for weight in weights]
    starts = [0, *itertools.accumulate(2 * shape.numel() for shape in shapes)]
    # Two columns show whether a conversion leaves rows whole. No model has parameters of this dtype.
    stand_ins = {
        weight.name: torch.arange(start, start + 2 * shape.numel()).to(torch.complex128).view(*shape, 2)
        for weight, shape, start in zip(weights, shapes, starts, strict=False)
    }
    # It would undo only what it did on loading, which is nothing for a checkpoint of the Trainer's.
    unloaded = copy.copy(model)
    unloaded._weight_conversions = None
    try:
        published = revert_weight_conversion(unloaded, {**plain, **stand_ins})
    except (RuntimeError, ValueError, IndexError, AttributeError) as error:
        raise Unnamed(f"transformers could not undo its own conversion of them ({error})") from error
    pieces: dict[str, list[Piece]] = {weight.name: [] for weight in weights}
    for name in [name for name, value in published.items() if value.dtype == torch.complex128]:
        numbers = published.pop(name).real.long()
        index = bisect.bisect_right(starts, int(numbers.max())) - 1
        weight, count, numbers = weights[index], shapes[index][-1], numbers - starts[index]
        if numbers.ndim == 3 and numbers.numel() == 2 * shapes[index].numel():
            pieces[weight.name] += _single_experts(weight)
            continue
        rows = numbers[..., 0] // 2
        expert = int(rows.max()) // count
        is_whole = numbers.ndim == 2 and torch.equal(numbers, torch.stack([2 * rows, 2 * rows + 1], -1))
        if not (
            is_whole and name.endswith(".weight") and (rows // count == expert).all() and rows.min() >= 0
        ):
            raise Unnamed(f"{weight.name} is published in {name}, transposed or joined with other weights")
        own = expert if len(shapes[index]) == 2 else None
        pieces[weight.name].append(Piece(name.removesuffix(".weight"), own, rows % count))
    for weight, shape in zip(weights, shapes, strict=True):
        if sum(len(piece.rows) for piece in pieces[weight.name]) != shape.numel():
            raise Unnamed(f"{weight.name} is published in another shape")
    return published, pieces
