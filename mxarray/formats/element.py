"""Element types: what each code of a quantized tensor means, and how to round to one.

All rounding here uses only operators that an Ascend runs on its vector cores. They have no shifts, so a field
of bits is masked and divided.
"""

import functools
import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from mxarray.core import noise
from mxarray.core.derived import constant
from mxarray.core.record import Record

EXPONENT = 0x7F800000
BINADE = 1 << 23
"""What the bits of a float32 grow by when it doubles."""


class Element(Record):
    """A number type of at most 8 bits. A subclass sets `bits` and defines `value`.

    Its annotated attributes are its fields, as in a frozen dataclass. Everything else follows from the table
    of values, and a subclass may replace `encode` to round in its own way.
    """

    if TYPE_CHECKING:

        @property
        def bits(self) -> int: ...

    def value(self, code: int) -> float:
        """The number that `code` stands for. NaN marks a code that is not used."""
        raise NotImplementedError(f"{type(self).__name__}: an Element must define value(self, code).")

    @property
    def max(self) -> float:
        """The largest finite value."""
        return max(_codes_by_value(self))

    @property
    def min(self) -> float:
        """The most negative value that quantizers produce."""
        return min(_codes_by_value(self))

    @property
    def precision(self) -> int:
        """The number of fraction bits in the binade of `max`."""
        return max(sum(value >= 2.0**self.emax for value in _codes_by_value(self)) - 1, 0).bit_length()

    @property
    def ties_away(self) -> bool:
        """Whether rounding to nearest sends a tie away from zero."""
        return False

    @property
    def storage_bits(self) -> int:
        """The bits that one code takes when packed."""
        return self.bits

    @property
    def emax(self) -> int:
        """The exponent of `max`."""
        return math.frexp(self.max)[1] - 1

    def encode(
        self, values: torch.Tensor, rounding: str = "nearest", draws: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The uint8 codes of float32 values that are not NaN. Overflow saturates.

        Stochastic rounding gets `draws`, which are uniform int32 numbers of 16 bits. By default, a value that
        lies halfway between two entries of the table goes to the lower one.
        """
        table, device = _codes_by_value(self), values.device
        bounds = constant(_bounds, device, self, rounding)
        rank = torch.zeros_like(values, dtype=torch.int32)
        for step in (1 << stage for stage in reversed(range((len(table) - 1).bit_length()))):
            rank = torch.add(rank, values >= look_up(bounds[step:], rank), alpha=step)
        if draws is not None:
            low, high = look_up(bounds, rank), look_up(bounds[1:], rank)
            rank = rank + (((values - low) / (high - low)).nan_to_num(0) >= 1 - draws * 2.0**-noise.BITS)
        return look_up(constant(_ranked_codes, device, self), rank)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """The float32 values of codes."""
        return look_up(constant(value_table, codes.device, self), codes)


def look_up(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, index.int().flatten()).view(index.shape)


def value_table(element: Element) -> torch.Tensor:
    values = [element.value(code) for code in range(1 << element.storage_bits)]
    return torch.tensor(values, dtype=torch.float32, device="cpu")


@functools.cache
def _codes_by_value(element: Element) -> dict[float, int]:
    """Ascending. Of two codes with one value, the first is used."""
    values = [float(element.value(code)) for code in range(1 << element.bits)]
    return {value: values.index(value) for value in sorted(filter(math.isfinite, values))}


def code_of(element: Element, value: float) -> int:
    return _codes_by_value(element)[value]


@functools.cache
def unclipped_range(element: Element) -> tuple[float, float]:
    """The least and the greatest float32 that would round into the range if the last steps went on.

    They lie half a step beyond its ends. As with ties to even, the tie itself clips if the last code is odd.
    """
    values = [value for value in _codes_by_value(element) if element.min <= value <= element.max]

    def limit(end: float, *inner: float) -> float:
        tie = np.float32(end + sum(end - value for value in inner) / 2)
        return float(np.nextafter(tie, np.float32(end)) if code_of(element, end) % 2 else tie)

    return limit(*values[:2]), limit(*values[::-1][:2])


def clips(element: Element, values: torch.Tensor) -> torch.Tensor:
    """Whether each scaled value lies outside the `unclipped_range`. NaN does not."""
    low, high = unclipped_range(element)
    return (values < low) | (values > high)


@functools.cache
def significant_bits(element: Element) -> int:
    """The most that a value needs."""
    numerators = (abs(value.as_integer_ratio()[0]) for value in _codes_by_value(element) if value)
    return max((number // (number & -number)).bit_length() for number in numerators)


def _ranked_codes(element: Element) -> torch.Tensor:
    return torch.tensor(list(_codes_by_value(element).values()), dtype=torch.uint8)


def _bounds(element: Element, rounding: str) -> torch.Tensor:
    """The least float32 that takes each rank, or for stochastic rounding has it below. NaN fills the rest."""
    values = torch.tensor(list(_codes_by_value(element)), dtype=torch.float32)
    if rounding in ("nearest", "away"):
        middles = ((values[:-1].double() + values[1:].double()) / 2).float()
        ties_up = (middles >= 0) & (rounding == "away" or element.ties_away)
        values = torch.cat([values[:1], torch.where(ties_up, middles, middles.nextafter(values[1:]))])
    return torch.cat([values, torch.full((257 - len(values),), math.nan, dtype=torch.float32)])


def whole_steps(
    steps: torch.Tensor, values: torch.Tensor, rounding: str, draws: torch.Tensor | None
) -> torch.Tensor:
    """The magnitudes of `values`, in steps between codes, as whole numbers. Nearest means ties away."""
    lower = steps.floor()
    fraction = steps - lower
    if draws is not None:
        return lower + (fraction >= 1 - draws * 2.0**-noise.BITS)
    return lower + ((fraction > 0) & (values < 0) if rounding == "floor" else fraction >= 0.5)
