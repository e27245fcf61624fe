"""Elements that are powers of evenly spaced numbers. The optimizer keeps its moments in them."""

import math

import numpy as np
import torch

from mxarray.core.errors import as_int, check_flag
from mxarray.formats.element import Element


class Powers(Element):
    """Code `c` is `((c + first) * step) ** exponent` with its sign kept, rounded to float32.

    The bases lie between -1 and 1 if `signed`, where the last code is unused. Otherwise they go up to 1 and
    leave out zero. It rounds as a codebook of its values does, but a root takes the place of the search.
    """

    width: int
    exponent: int
    signed: bool

    def __init__(self, width: int, exponent: int, signed: bool) -> None:
        width, exponent = as_int("Powers", "width", width), as_int("Powers", "exponent", exponent)
        check_flag("Powers", "signed", signed)
        if not 2 <= width <= 8 or exponent not in (2, 4):
            raise ValueError(
                f"Powers: needs 2 to 8 bits and an exponent of 2 or 4, got {width} and {exponent}."
            )
        self._fill(width, exponent, signed)

    @property
    def bits(self) -> int:
        return self.width

    @property
    def first(self) -> int:
        return 1 - (1 << self.width - 1) if self.signed else 1

    @property
    def step(self) -> float:
        return 2.0 ** (self.signed - self.width)

    @property
    def length(self) -> int:
        """The number of codes in use."""
        return (1 << self.width) - self.signed

    def value(self, code: int) -> float:
        base = (code + self.first) * self.step
        return float(np.float32(math.copysign(base**self.exponent, base))) if code < self.length else math.nan

    def _values(self, codes: torch.Tensor) -> torch.Tensor:
        values = (codes + self.first) * self.step
        for _ in range(self.exponent // 2):
            values = values * values.abs()
        return values

    def encode(
        self, values: torch.Tensor, rounding: str = "nearest", draws: torch.Tensor | None = None
    ) -> torch.Tensor:
        """An inexact root can only misplace a value that is next to an entry, which it then still takes."""
        if rounding != "nearest":
            return super().encode(values, rounding, draws)
        root = values.abs()
        for _ in range(self.exponent // 2):
            root = root.sqrt()
        below = (root * values.sign() / self.step - self.first).clamp(0, self.length - 2).floor()
        return (below + (values > (self._values(below) + self._values(below + 1)) * 0.5)).to(torch.uint8)
