"""The formats and shapes in which the moments are kept. Saved states depend on all of this."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

from mxarray.core.errors import check_choice, describe
from mxarray.core.tensor import Operand
from mxarray.formats import Format, Quantizer, per_block
from mxarray.formats.powers import Powers
from mxarray.transforms.rules.quantize import dequantize, quantize

Choice: TypeAlias = str | Format | Quantizer | None
Moments: TypeAlias = Choice | Sequence[Choice]
Quantizers: TypeAlias = tuple[Quantizer | None, Quantizer | None]

SHORTEST_ROW = 64
# The second moment has no zero, since the update divides by it.
PRESETS = {
    "8bit": (per_block(Powers(8, 2, True), 128), per_block(Powers(8, 4, False), 128)),
    "4bit": (per_block(Powers(4, 2, True), 64), per_block(Powers(4, 2, False), 64)),
}


def _quantizer(operation: str, choice: object, position: int) -> Quantizer | None:
    if isinstance(choice, str):
        check_choice(operation, "a name in moments", choice, PRESETS)
        choice = PRESETS[choice][position]
    if isinstance(choice, Format):
        return Quantizer(choice)
    if choice is None or isinstance(choice, Quantizer):
        return choice
    raise TypeError(
        f"{operation}: moments must be '8bit', '4bit', a Format, a Quantizer, None for float32, or a pair of "
        f"those, got {describe(choice)}. Make a format of an element with mx.per_block(element, 128)."
    )


def as_quantizers(operation: str, moments: Moments) -> Quantizers:
    pair = moments if isinstance(moments, (tuple, list)) and len(moments) == 2 else (moments, moments)
    first, second = _quantizer(operation, pair[0], 0), _quantizer(operation, pair[1], 1)
    if first is not None and first.format.element.min >= 0:
        raise ValueError(
            f"{operation}: the first moment needs negative values, got {first.format}. To use that format "
            "for the second moment alone, pass moments=('8bit', format)."
        )
    return first, second


def row_axis(shape: Sequence[int]) -> int:
    """The axes from this one on are merged into rows, so that a short last axis does not cut blocks short."""
    axis = max(len(shape) - 1, 0)
    while axis > 0 and math.prod(shape[axis:]) < SHORTEST_ROW:
        axis -= 1
    return axis


def in_rows(shape: Sequence[int], axis: int | None = None) -> tuple[int, ...]:
    axis = row_axis(shape) if axis is None else axis
    return (*shape[:axis], math.prod(shape[axis:]))


def encode(
    values: torch.Tensor, quantizer: Quantizer | None, rows: Sequence[int], key: torch.Tensor | None
) -> Operand:
    """A quantized moment has the shape `rows`, and a float32 one keeps that of its parameter."""
    if quantizer is None:
        return values
    return quantize(values.reshape(rows), quantizer, key=key if quantizer.needs_key else None)


def decode(moment: Operand, shape: Sequence[int]) -> torch.Tensor:
    return moment if isinstance(moment, torch.Tensor) else dequantize(moment).view(shape)
