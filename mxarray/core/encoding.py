"""One quantization, spelled out for a backend."""

import ctypes
from typing import NamedTuple

import torch

from mxarray.core.formats import Format

ROUNDINGS = ("nearest", "away", "floor")


class Encoding(NamedTuple):
    """The static part. See `Quantizer` for the fields."""

    format: Format
    axis: int
    scale_rule: str
    rounding: str
    target_max: float | None = None
    symmetric: bool = True

    @property
    def target(self) -> float:
        """What a block's largest magnitude is scaled to, as a float32."""
        return self.format.grid.max if self.target_max is None else ctypes.c_float(self.target_max).value


class Given(NamedTuple):
    """The tensors that the caller supplied, on the input's device."""

    scale: torch.Tensor | None = None
    """float32, in the shape of the plain scales."""
    zero_point: torch.Tensor | None = None
    """int8, in that shape too."""
    smooth: torch.Tensor | None = None
    """`[1, C]` or `[G, C]`, to multiply the rows by."""


Job = tuple[Encoding, Given]
