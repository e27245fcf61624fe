"""Formats: an element type, a block size and a scale type."""

import attrs

from mxarray.core import elements
from mxarray.core.elements import Element, Integer
from mxarray.core.errors import as_int, describe
from mxarray.core.record import Record, named, record

MAX_BLOCK = 1 << 16
NAN_SCALE = 255


@record
@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class PowerOfTwo(Record):
    """The E8M0 scale type: byte `c` means `2**(c - 127)`, and 255 means NaN."""

    def __init__(self) -> None:
        self._fill()


e8m0 = named("e8m0", PowerOfTwo())


@record
@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class Format(Record):
    """Runs of `block` codes of type `element` along one axis share a scale of type `scale`."""

    element: Element
    block: int
    scale: PowerOfTwo

    def __init__(self, element: Element, block: int = 32, scale: PowerOfTwo | None = None) -> None:
        scale = e8m0 if scale is None else scale  # Dynamo cannot read a record from a default argument
        if not isinstance(element, Element):
            raise TypeError(
                f"Format: element must be one such as mx.e4m3 or an mx.Minifloat, got {describe(element)}."
            )
        block = as_int("Format", "block", block)
        if not 1 <= block <= MAX_BLOCK:
            raise ValueError(f"Format: block must be from 1 to {MAX_BLOCK}, got {block}.")
        if not isinstance(scale, PowerOfTwo):
            raise TypeError(f"Format: scale must be mx.e8m0, got {describe(scale)}.")
        self._fill(element, block, scale)

    @property
    def grid(self) -> Element:
        """The element as this format reads it. MX reads an integer as a fixed-point number below 2."""
        if isinstance(self.element, Integer):
            return Integer(self.element.bits, self.element.bits - 2)
        return self.element


mxfp8 = named("mxfp8", Format(elements.e4m3))
mxfp8_e5m2 = named("mxfp8_e5m2", Format(elements.e5m2))
mxfp6_e2m3 = named("mxfp6_e2m3", Format(elements.e2m3))
mxfp6_e3m2 = named("mxfp6_e3m2", Format(elements.e3m2))
mxfp4 = named("mxfp4", Format(elements.e2m1))
mxint8 = named("mxint8", Format(elements.int8))
