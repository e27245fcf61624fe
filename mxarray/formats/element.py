"""Element types: what each code of a quantized tensor means."""

import math

import attrs

from mxarray.core.errors import as_int, check_choice
from mxarray.core.record import Record, named, record


class Element(Record):
    """A number type of at most 8 bits."""

    __slots__ = ()

    @property
    def bits(self) -> int:
        raise NotImplementedError

    @property
    def max(self) -> float:
        """The largest finite value."""
        raise NotImplementedError

    @property
    def precision(self) -> int:
        """The number of fraction bits in the binade of `max`."""
        raise NotImplementedError

    @property
    def min(self) -> float:
        """The most negative value that quantizers produce."""
        return -self.max

    @property
    def ties_away(self) -> bool:
        """Whether rounding to nearest sends a tie away from zero, not to the even code."""
        return False

    def value(self, code: int) -> float:
        """The number that `code` stands for."""
        raise NotImplementedError

    @property
    def storage_bits(self) -> int:
        """The bits that one code takes when packed: 4, 6 or 8."""
        return max(4, self.bits + self.bits % 2)

    @property
    def emax(self) -> int:
        """The exponent of `max`."""
        return math.frexp(self.max)[1] - 1


@record
@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class Minifloat(Element):
    """A sign bit, an exponent and a mantissa, with subnormals.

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

    def __init__(
        self, exponent_bits: int, mantissa_bits: int, bias: int | None = None, specials: str = "none"
    ) -> None:
        exponent_bits = as_int("Minifloat", "exponent_bits", exponent_bits)
        mantissa_bits = as_int("Minifloat", "mantissa_bits", mantissa_bits)
        check_choice("Minifloat", "specials", specials, ("none", "nan", "ieee", "fnuz"))
        if exponent_bits < 1 or mantissa_bits < 0 or exponent_bits + mantissa_bits > 7:
            raise ValueError(
                "Minifloat: needs at least 1 exponent bit, and at most 8 bits with the sign, "
                f"got exponent_bits={exponent_bits} and mantissa_bits={mantissa_bits}."
            )
        bias = 2 ** (exponent_bits - 1) - 1 if bias is None else as_int("Minifloat", "bias", bias)
        self._fill(exponent_bits, mantissa_bits, bias, specials)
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
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def max_code(self) -> int:
        """The code of `max`."""
        reserved = {"nan": 1, "ieee": 1 << self.mantissa_bits}.get(self.specials, 0)
        return (1 << self.bits - 1) - 1 - reserved

    @property
    def max(self) -> float:
        return self.value(self.max_code)

    @property
    def precision(self) -> int:
        return self.mantissa_bits

    def value(self, code: int) -> float:
        negative, magnitude = divmod(code % (1 << self.bits), 1 << self.bits - 1)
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


@record
@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class Integer(Element):
    """A two's-complement integer times `2**-fraction_bits`. With a fraction, its range is symmetric."""

    width: int
    fraction_bits: int

    def __init__(self, width: int, fraction_bits: int = 0) -> None:
        self._fill(width, fraction_bits)

    @property
    def bits(self) -> int:
        return self.width

    @property
    def max(self) -> float:
        return self.value((1 << self.width - 1) - 1)

    @property
    def precision(self) -> int:
        return self.width - 2

    @property
    def min(self) -> float:
        return -self.max if self.fraction_bits else -self.max - 1

    def value(self, code: int) -> float:
        half = 1 << self.width - 1
        return math.ldexp((code + half) % (2 * half) - half, -self.fraction_bits)


@record
@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class HiFloat8(Element):
    """Huawei's tapered float: 3 mantissa bits near 1, fewer further out. One zero; 0x80 is NaN."""

    def __init__(self) -> None:
        self._fill()

    @property
    def bits(self) -> int:
        return 8

    @property
    def max(self) -> float:
        return 32768.0

    @property
    def precision(self) -> int:
        return 1

    @property
    def ties_away(self) -> bool:
        return True

    def value(self, code: int) -> float:
        negative, rest = divmod(code % 256, 128)
        if rest == 0:
            return math.nan if negative else 0.0
        if rest < 0x08:
            size = 2.0 ** (rest - 23)
        elif rest == 0x6F:
            size = math.inf
        else:
            # A prefix gives the width of the exponent: a sign, and a magnitude without its top bit.
            width = sum(rest >= first for first in (0x10, 0x20, 0x40, 0x60))
            mantissa_bits = min(3, 5 - width)
            field, mantissa = divmod(rest % (1 << width + mantissa_bits), 1 << mantissa_bits)
            top = 1 << width >> 1
            exponent = -field if field >= top else top + field
            size = math.ldexp(1 + mantissa / (1 << mantissa_bits), exponent)
        return -size if negative else size


e4m3 = named("e4m3", Minifloat(4, 3, specials="nan"))
e5m2 = named("e5m2", Minifloat(5, 2, specials="ieee"))
e2m3 = named("e2m3", Minifloat(2, 3))
e3m2 = named("e3m2", Minifloat(3, 2))
e2m1 = named("e2m1", Minifloat(2, 1))
e1m2 = named("e1m2", Minifloat(1, 2, bias=1))
hif8 = named("hif8", HiFloat8())
int8 = named("int8", Integer(8))
int4 = named("int4", Integer(4))
