"""The constants that kernels are compiled for, worked out from the format record.

They are plain classes because Triton would turn the fields of a tuple into run-time values.
"""

import functools
import math

import attrs

from mxarray.core.geometry import Geometry
from mxarray.formats import Element, Format, Integer, Minifloat
from mxarray.formats.mx import carry
from mxarray.formats.request import GIVEN, Encoding, float32
from mxarray.formats.two_level import full_range


@attrs.frozen
class Codes:
    """An element type. An integer is read as a float that has only subnormals."""

    bits: int
    storage_bits: int
    is_integer: bool
    mantissa_bits: int
    lowest_binade: int
    """The float32 exponent field of the first normal binade, whose step the subnormals share."""
    step: float
    """The smallest positive value."""
    largest: float
    largest_negative: float
    largest_code: int
    specials: str


@functools.cache
def codes(element: Element) -> Codes:
    if isinstance(element, Minifloat):
        mantissa_bits, specials, largest_code = element.mantissa_bits, element.specials, element.max_code
    else:
        mantissa_bits, specials, largest_code = element.bits - 1, "none", (1 << element.bits - 1) - 1
    step = element.value(1)
    return Codes(
        element.bits,
        element.storage_bits,
        isinstance(element, Integer),
        mantissa_bits,
        math.frexp(step)[1] + 126 + mantissa_bits,
        step,
        element.max,
        -element.min,
        largest_code,
        specials,
    )


@attrs.frozen
class Blocks:
    """A format as it lies in a stored matrix."""

    codes: Codes
    is_mx: bool
    height: int
    width: int
    restart: bool
    """Whether blocks restart at each group."""


def blocks(format: Format, axis: int, is_grouped: bool) -> Blocks:
    spans = Geometry((), format, axis, None).spans
    return Blocks(
        codes(format.grid), format.is_mx, spans.get(-2) or 1, spans.get(-1) or 1, is_grouped and -2 in spans
    )


@attrs.frozen
class Stored:
    """A quantized operand."""

    blocks: Blocks
    is_grouped: bool
    transposed: bool
    padded: bool
    """Whether a row's last byte holds codes beyond its length."""


@attrs.frozen
class Quantization:
    blocks: Blocks
    axis: int
    rounding: str
    rotation: int
    is_given: bool
    top_binade: int
    """The exponent of the value that a block's largest magnitude is scaled to."""
    carry: int
    """Added to the bits of that magnitude, it reaches the exponent exactly when the scale rule steps up."""
    prescale: float
    inverse_target: float
    full_range: float


@functools.cache
def quantization(encoding: Encoding, is_grouped: bool) -> Quantization:
    return Quantization(
        blocks(encoding.format, encoding.axis, is_grouped),
        encoding.axis,
        encoding.rounding,
        encoding.rotation,
        encoding.scale_rule == GIVEN,
        math.frexp(encoding.target)[1] - 1,
        carry(encoding),
        float32(encoding.prescale),
        float32(1 / encoding.target),
        full_range(encoding),
    )
