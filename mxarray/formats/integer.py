"""Integer elements of 1 to 8 bits."""

import math

import torch

from mxarray.core.errors import as_int, check_flag
from mxarray.core.record import named
from mxarray.formats.element import Element, whole_steps


class Integer(Element):
    """A two's-complement integer of 1 to 8 bits, densely packed. With one bit, it is a sign: 1 or -1.

    `symmetric` leaves the most negative code unused. With `fraction_bits`, which imply that, the value is the
    integer times `2**-fraction_bits`.
    """

    bits: int
    fraction_bits: int
    symmetric: bool

    def __init__(self, bits: int, fraction_bits: int = 0, symmetric: bool = False) -> None:
        bits, fraction_bits = (
            as_int("Integer", "bits", bits),
            as_int("Integer", "fraction_bits", fraction_bits),
        )
        check_flag("Integer", "symmetric", symmetric)
        if not 1 <= bits <= 8 or fraction_bits not in (0, max(bits - 2, 0)):
            raise ValueError(
                f"Integer: needs 1 to 8 bits, of which none or all but two are a fraction, got {bits} and "
                f"{fraction_bits}."
            )
        self._fill(bits, fraction_bits, symmetric or fraction_bits > 0 or bits == 1)

    @property
    def width(self) -> int:
        return self.bits

    @property
    def max(self) -> float:
        return self.value((1 << self.bits - 1) - 1)

    @property
    def min(self) -> float:
        return -self.max if self.symmetric else -self.max - 1

    @property
    def precision(self) -> int:
        return max(self.bits - 2, 0)

    def value(self, code: int) -> float:
        half = 1 << self.bits - 1
        number = (code + half) % (2 * half) - half
        return math.ldexp(2 * number + 1 if self.bits == 1 else number, -self.fraction_bits)

    def encode(
        self, values: torch.Tensor, rounding: str = "nearest", draws: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self.bits == 1:
            return super().encode(values, rounding, draws)
        steps = values.clamp(self.min, self.max)
        steps = steps * (1 << self.fraction_bits) if self.fraction_bits else steps
        if rounding == "nearest" and not self.ties_away:
            steps = steps.round()
        else:
            steps = whole_steps(steps.abs(), values, rounding, draws) * steps.sign()
        return (steps.int() & (1 << self.bits) - 1).to(torch.uint8)


int8 = named("int8", Integer(8))
int6 = named("int6", Integer(6))
int4 = named("int4", Integer(4))
int3 = named("int3", Integer(3))
int2 = named("int2", Integer(2))
