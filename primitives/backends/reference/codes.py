"""Rounding to an element type, by looking up each value's two neighbours in the type's table."""

import functools
import math
from typing import NamedTuple

import torch

from mxarray.core import noise
from mxarray.formats import Element, HiFloat8, Integer, Minifloat


class _Tables(NamedTuple):
    magnitudes: torch.Tensor
    """The non-negative finite values, ascending."""
    codes: torch.Tensor
    """The codes of `magnitudes`, then those of their negatives."""


@functools.cache
def _tables(element: Element, device: torch.device) -> _Tables:
    values = [element.value(code) for code in range(1 << element.storage_bits)]
    code_of = {
        (abs(value), math.copysign(1, value)): code
        for code, value in enumerate(values[: 1 << element.bits])
        if element.min <= value <= element.max
    }
    magnitudes = sorted({size for size, _ in code_of})
    codes = [
        code_of[(size, sign) if (size, sign) in code_of else (size, -sign)]
        for sign in (1, -1)
        for size in magnitudes
    ]
    return _Tables(
        torch.tensor(magnitudes, dtype=torch.float32, device=device),
        torch.tensor(codes, dtype=torch.uint8, device=device),
    )


def encode(
    element: Element, scaled: torch.Tensor, rounding: str, draws: torch.Tensor | None = None
) -> torch.Tensor:
    """`Element.encode`, as the oracle of those elements that round by arithmetic. Others define their own."""
    if type(element) not in (Minifloat, Integer, HiFloat8) or element.bits == 1:
        return element.encode(scaled, rounding, draws)
    magnitudes, codes = _tables(element, scaled.device)
    size, negative = scaled.clamp(element.min, element.max).abs().contiguous(), scaled.view(torch.int32) < 0
    lower = (torch.bucketize(size, magnitudes, right=True) - 1).clamp(max=len(magnitudes) - 2)
    # Exact, because neighbours are a power of two apart.
    fraction = (size - magnitudes[lower]) / (magnitudes[lower + 1] - magnitudes[lower])
    if draws is not None:  # stochastic
        up = (fraction * 2**noise.BITS).long() + draws >= 2**noise.BITS
    elif rounding == "nearest" and not element.ties_away:
        up = (fraction > 0.5) | ((fraction == 0.5) & (codes[lower].int() & 1 == 1))
    elif rounding in ("nearest", "away"):
        up = fraction >= 0.5
    else:
        up = torch.where(negative, size > magnitudes[lower], fraction == 1)
    return codes[lower + up + negative * len(magnitudes)]
