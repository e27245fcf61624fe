"""Floating-point elements of up to 8 bits."""

import math

import torch

from mxarray.core.errors import as_int, check_choice, check_flag
from mxarray.core.record import named
from mxarray.formats.element import BINADE, EXPONENT, Element, whole_steps


class Minifloat(Element):
    """An exponent and a mantissa, with subnormals, and a sign bit unless `signed` is False.

    `bias` defaults to `2**(exponent_bits - 1) - 1`. `specials` says which codes are not numbers:

    - `"none"`: every code is finite (FP4, FP6).
    - `"nan"`: the codes with all exponent and mantissa bits set are NaN (E4M3).
    - `"ieee"`: the top exponent holds infinities and NaNs (E5M2).
    - `"fnuz"`: the code of negative zero is NaN.
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: str
    signed: bool

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        bias: int | None = None,
        specials: str = "none",
        signed: bool = True,
    ) -> None:
        exponent_bits = as_int("Minifloat", "exponent_bits", exponent_bits)
        mantissa_bits = as_int("Minifloat", "mantissa_bits", mantissa_bits)
        check_choice("Minifloat", "specials", specials, ("none", "nan", "ieee", "fnuz"))
        check_flag("Minifloat", "signed", signed)
        if specials == "fnuz" and not signed:
            raise ValueError("Minifloat: specials='fnuz' needs a sign bit, got signed=False. Use 'nan'.")
        if exponent_bits < 1 or mantissa_bits < 0 or exponent_bits + mantissa_bits + signed > 8:
            raise ValueError(
                "Minifloat: needs at least 1 exponent bit, and at most 8 bits with the sign, "
                f"got exponent_bits={exponent_bits} and mantissa_bits={mantissa_bits}."
            )
        bias = 2 ** (exponent_bits - 1) - 1 if bias is None else as_int("Minifloat", "bias", bias)
        self._fill(exponent_bits, mantissa_bits, bias, specials, signed)
        top = self.max_code >> mantissa_bits
        if top < 1:
            raise ValueError(
                f"Minifloat: specials={specials!r} leaves E{exponent_bits}M{mantissa_bits} no normal "
                "number. Add an exponent bit, or use specials='none'."
            )
        lowest, highest = top - 64, min(top, 64)
        if not lowest <= bias <= highest:
            raise ValueError(
                f"Minifloat: bias must be from {lowest} to {highest}, so that the largest value is at least "
                f"1 and normal values have exponents from -63 to 64, got {bias}."
            )

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def max_code(self) -> int:
        """The code of `max`."""
        reserved = {"nan": 1, "ieee": 1 << self.mantissa_bits}.get(self.specials, 0)
        return (1 << self.bits - self.signed) - 1 - reserved

    @property
    def max(self) -> float:
        return self.value(self.max_code)

    @property
    def min(self) -> float:
        return -self.max if self.signed else 0.0

    @property
    def storage_bits(self) -> int:
        """With a sign, 4, 6 or 8."""
        return max(4, self.bits + self.bits % 2) if self.signed else self.bits

    @property
    def precision(self) -> int:
        return self.mantissa_bits

    def value(self, code: int) -> float:
        negative, magnitude = divmod(code % (1 << self.bits), 1 << self.bits - self.signed)
        exponent, mantissa = divmod(magnitude, 1 << self.mantissa_bits)
        if self.specials == "fnuz" and negative and magnitude == 0:
            return math.nan
        if magnitude > self.max_code:
            if self.specials == "nan" or mantissa:
                return math.nan
            return -math.inf if negative else math.inf
        significand = mantissa + (1 << self.mantissa_bits if exponent else 0)
        size = math.ldexp(significand, max(exponent, 1) - self.bias - self.mantissa_bits)
        return -size if negative else size

    def encode(
        self, values: torch.Tensor, rounding: str = "nearest", draws: torch.Tensor | None = None
    ) -> torch.Tensor:
        size = (values if self.signed else values.clamp_min(0)).abs().clamp_max(self.max)
        mantissa, lowest = self.mantissa_bits, 128 - self.bias
        binade = (size.view(torch.int32) & EXPONENT).clamp_min(lowest * BINADE)
        if rounding != "nearest" or self.ties_away:
            step = (binade - mantissa * BINADE).view(torch.float32)
            size = whole_steps(size / step, values, rounding, draws) * step
        # The last place of this float is one step, and its low bits hold the first code of the binade. Adding
        # the size to it rounds to the even code.
        first = binade // (BINADE >> mantissa) + ((23 - mantissa) * BINADE - (lowest << mantissa))
        codes = (size + (binade + first).view(torch.float32)).view(torch.int32) & 255
        if self.signed:
            negative = values.view(torch.int32) < 0
            negative = negative & (codes != 0) if self.specials == "fnuz" else negative
            codes = torch.add(codes, negative, alpha=1 << self.bits - 1)
        return codes.to(torch.uint8)


e4m3 = named("e4m3", Minifloat(4, 3, specials="nan"))
e5m2 = named("e5m2", Minifloat(5, 2, specials="ieee"))
e2m3 = named("e2m3", Minifloat(2, 3))
e3m2 = named("e3m2", Minifloat(3, 2))
e2m1 = named("e2m1", Minifloat(2, 1))
e1m2 = named("e1m2", Minifloat(1, 2, bias=1))
ue5m3 = named("ue5m3", Minifloat(5, 3, specials="nan", signed=False))

TORCH_DTYPES: dict[Element, torch.dtype] = {
    e4m3: torch.float8_e4m3fn,
    e5m2: torch.float8_e5m2,
    Minifloat(4, 3, 8, "fnuz"): torch.float8_e4m3fnuz,
    Minifloat(5, 2, 16, "fnuz"): torch.float8_e5m2fnuz,
    e2m1: torch.float4_e2m1fn_x2,
}
