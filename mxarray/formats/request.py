"""One quantization, spelled out for a backend."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

import torch

from mxarray.formats.format import Format

ROUNDINGS = ("nearest", "away", "floor", "stochastic")
GIVEN = "given"
"""The scale rule of a job whose scales come with it."""


def float32(value: float) -> float:
    return ctypes.c_float(value).value


class Encoding(NamedTuple):
    """The static part. See `Quantizer` for the fields."""

    format: Format
    axis: int
    scale_rule: str
    rounding: str
    target_max: float | None = None
    symmetric: bool = True
    scale_max: float | None = None
    prescale: float = 1.0
    rotation: int = 0
    """The size of a Hadamard transform along `axis` that comes first, or 0."""

    @property
    def target(self) -> float:
        """What a block's largest magnitude is scaled to."""
        return self.format.grid.max if self.target_max is None else float32(self.target_max)

    @property
    def compares_errors(self) -> bool:
        return self.scale_rule.startswith("four_over_six")

    @property
    def largest_scale(self) -> float:
        """The block scale that the largest block under a global scale gets."""
        return float32(self.scale_max or (256 if self.compares_errors else 448))

    @property
    def has_global_scale(self) -> bool:
        return self.format.is_two_level or self.prescale != 1


class Given(NamedTuple):
    """The tensors that the caller supplied, on the input's device."""

    scale: torch.Tensor | None = None
    """The wanted scales in float32, in the shape of the plain scales."""
    zero_point: torch.Tensor | None = None
    """int8, in that shape too."""
    smooth: torch.Tensor | None = None
    """`[1, C]` or `[G, C]`, to multiply the rows by."""
    key: torch.Tensor | None = None
    """For stochastic rounding."""
    signs: torch.Tensor | None = None
    """float32, for the rotation."""

    def map_scales(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Given":
        scale, zero_point = (None if part is None else function(part) for part in self[:2])
        return self._replace(scale=scale, zero_point=zero_point)


Job = tuple[Encoding, Given]
