"""Formats: an element type, what shares a scale, and a scale type."""

from typing import TypeAlias

import attrs
import torch

from mxarray.core.errors import as_int, check_choice, describe
from mxarray.core.record import Record, named, record
from mxarray.formats import element as elements
from mxarray.formats.element import Element, Integer

MAX_BLOCK = 1 << 16
NAN_SCALE = 255

Block: TypeAlias = int | tuple[int, int] | str
Span: TypeAlias = int | None
"""How many neighbours along an axis share a scale. None means all, or all of one group."""


@record
@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class PowerOfTwo(Record):
    """The E8M0 scale type: byte `c` means `2**(c - 127)`, and 255 means NaN."""

    def __init__(self) -> None:
        self._fill()


e8m0 = named("e8m0", PowerOfTwo())


def _checked_block(block: Block) -> Block:
    if isinstance(block, str):
        check_choice("Format", "a block that is not a size", block, ("axis", "tensor"))
        return block
    sizes = [
        as_int("Format", "block", size)
        for size in (block if isinstance(block, (tuple, list)) else (1, block))
    ]
    if len(sizes) != 2 or not all(1 <= size <= MAX_BLOCK for size in sizes):
        raise ValueError(f"Format: block must be from 1 to {MAX_BLOCK}, or two such sizes, got {block}.")
    return sizes[1] if sizes[0] == 1 else (sizes[0], sizes[1])


@record
@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class Format(Record):
    """Codes of type `element` under scales of type `scale`: `mx.e8m0`, `torch.float32` or `mx.e4m3`.

    E4M3 scales lie under a float32 global scale for each trailing matrix or group.

    `block` says what shares a scale: a number of neighbours along the blocked axis, a tile
    `(across, along)` that axis, the whole `"axis"`, or the whole `"tensor"`, meaning its trailing matrix.
    """

    element: Element
    block: Block
    scale: PowerOfTwo | Element | torch.dtype

    def __init__(
        self, element: Element, block: Block = 32, scale: PowerOfTwo | Element | torch.dtype | None = None
    ) -> None:
        scale = e8m0 if scale is None else scale  # Dynamo cannot read a record from a default argument
        if not isinstance(element, Element):
            raise TypeError(
                f"Format: element must be one such as mx.e4m3 or an mx.Minifloat, got {describe(element)}."
            )
        if not (isinstance(scale, PowerOfTwo) or scale is torch.float32 or elements.e4m3 == scale):
            raise TypeError(
                f"Format: scale must be mx.e8m0, mx.e4m3 or torch.float32, got {describe(scale)}."
            )
        if isinstance(scale, Element) and isinstance(block, str):
            raise ValueError(f"Format: E4M3 scales need blocks of a given size, got {block!r}.")
        self._fill(element, _checked_block(block), scale)

    def __repr__(self) -> str:
        if self.scale is not torch.float32:
            return Record.__repr__(self)
        return (
            f"per_{self.block}({self.element})"
            if isinstance(self.block, str)
            else f"per_block({self.element}, {self.block})"
        )

    @property
    def is_mx(self) -> bool:
        """Whether scales are powers of two."""
        return isinstance(self.scale, PowerOfTwo)

    @property
    def is_two_level(self) -> bool:
        return isinstance(self.scale, Element)

    @property
    def scale_dtype(self) -> torch.dtype:
        """How scales are stored."""
        return torch.float32 if self.scale is torch.float32 else torch.uint8

    @property
    def scale_rules(self) -> tuple[str, ...]:
        """The rules that can choose such scales, the default first."""
        if self.is_two_level:
            return ("amax", "four_over_six", "four_over_six_abs")
        return ("floor", "round_up", "even") if self.is_mx else ("amax",)

    @property
    def across(self) -> Span:
        if isinstance(self.block, tuple):
            return self.block[0]
        return None if self.block == "tensor" else 1

    @property
    def along(self) -> Span:
        if isinstance(self.block, str):
            return None
        return self.block[1] if isinstance(self.block, tuple) else self.block

    @property
    def run(self) -> int:
        """The length of a block that runs along one axis, or 0 for any other."""
        return self.block if isinstance(self.block, int) else 0

    @property
    def covers_matrix(self) -> bool:
        """Whether a block reaches across the blocked axis too."""
        return self.across != 1

    @property
    def grid(self) -> Element:
        """The element as this format reads it. MX reads an integer as a fixed-point number below 2."""
        if isinstance(self.element, Integer) and self.is_mx:
            return Integer(self.element.bits, self.element.bits - 2)
        return self.element


def per_tensor(element: Element) -> Format:
    """One float32 scale for each trailing matrix, or for each group of its rows."""
    return Format(element, "tensor", torch.float32)


def per_axis(element: Element) -> Format:
    """One float32 scale for each run along the blocked axis: per token, or per channel."""
    return Format(element, "axis", torch.float32)


def per_block(element: Element, block: int | tuple[int, int]) -> Format:
    """One float32 scale for each `block` along the blocked axis, or for each tile `(across, along)` it."""
    return Format(element, block, torch.float32)


mxfp8 = named("mxfp8", Format(elements.e4m3))
mxfp8_e5m2 = named("mxfp8_e5m2", Format(elements.e5m2))
mxfp6_e2m3 = named("mxfp6_e2m3", Format(elements.e2m3))
mxfp6_e3m2 = named("mxfp6_e3m2", Format(elements.e3m2))
mxfp4 = named("mxfp4", Format(elements.e2m1))
nvfp4 = named("nvfp4", Format(elements.e2m1, 16, elements.e4m3))
nvfp4_2d = named("nvfp4_2d", nvfp4.replace(block=(16, 16)))
mxint8 = named("mxint8", Format(elements.int8))
