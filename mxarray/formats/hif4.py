"""HiF4 (arXiv 2602.11287): 64 values under an E6M2 scale, and two levels of one-bit exponents."""

import math
from typing import ClassVar

import torch

from mxarray.core.derived import constant
from mxarray.core.record import named
from mxarray.formats.element import BINADE, Element, look_up
from mxarray.formats.format import Format
from mxarray.formats.minifloat import e1m2
from mxarray.formats.scale_type import ScaleType
from mxarray.formats.scaling import Part, Parts, Rounder, Scaling, repeated

SEVENTH = 0.142578125
"""In bfloat16."""
SMALLEST, LARGEST = 2.0**-48, 49152.0
_STEP = BINADE // 4


class E6M2(ScaleType):
    """Byte `4e + m` means `2**(e - 48) * (1 + m / 4)`, and 255 means NaN. There is no zero."""

    @property
    def top(self) -> float:
        return LARGEST

    @property
    def codes_per_binade(self) -> int:
        return 4

    def store(self, wanted: torch.Tensor) -> torch.Tensor:
        bits = wanted.clamp(SMALLEST, LARGEST).view(torch.int32) - (127 - 48) * BINADE
        to_even = (bits & _STEP) // _STEP + (_STEP // 2 - 1)
        return ((bits + to_even & -_STEP) // _STEP).to(torch.uint8)

    def load(self, stored: torch.Tensor) -> torch.Tensor:
        return look_up(constant(_values, stored.device), stored)


def _values() -> torch.Tensor:
    finite = (math.ldexp(1 + byte % 4 / 4, byte // 4 - 48) for byte in range(255))
    return torch.tensor([*finite, math.nan], dtype=torch.float32)


def _reciprocal(scale: torch.Tensor) -> torch.Tensor:
    return (scale.new_ones(()) / scale).bfloat16().float()


def _doublings(parts: Parts) -> torch.Tensor:
    """The factor of each four values: 1, 2 or 4."""
    return ((parts["eights"][..., None] + 1) * (torch.unflatten(parts["fours"], -1, (-1, 2)) + 1)).flatten(-2)


class HiF4(Scaling):
    """The steps that the paper takes in bfloat16 are rounded to it here too."""

    parts: ClassVar = {"scale": Part(E6M2()), "eights": Part(1, span=8), "fours": Part(1, span=4)}
    ties_away: ClassVar[bool] = True

    def choose(self, blocks: torch.Tensor, element: Element) -> torch.Tensor:
        return (blocks.abs().amax(-1) * SEVENTH).bfloat16()

    def refine(self, blocks: torch.Tensor, scale: torch.Tensor, element: Element) -> Parts:
        fours = (blocks.abs().unflatten(-1, (-1, 4)).amax(-1) * _reciprocal(scale)).unflatten(-1, (-1, 2))
        eights = fours.amax(-1, keepdim=True) >= 4
        return {"eights": eights, "fours": fours >= 2 + 2 * eights}

    def scales(self, parts: Parts) -> torch.Tensor:
        return parts["scale"] * _doublings(parts)

    def encode(self, blocks: torch.Tensor, parts: Parts, round: Rounder) -> torch.Tensor:
        return round(blocks * repeated(_reciprocal(parts["scale"]) / _doublings(parts), blocks))

    def largest(self, element: Element) -> float:
        return 4 * element.max * LARGEST

    @property
    def _significant_bits(self) -> int:
        return 3


hif4 = named("hif4", Format(e1m2, 64, HiF4()))
