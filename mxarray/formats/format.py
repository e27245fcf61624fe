"""Formats: an element type, what shares a scale, and how the blocks are scaled."""

from typing import Any, TypeAlias

import torch

from mxarray.core.errors import FLOAT_DTYPES, as_int, check_choice, describe
from mxarray.core.geometry import WHOLE, Extent
from mxarray.core.record import Record, named
from mxarray.core.row_indices import Span
from mxarray.formats import minifloat
from mxarray.formats.element import Element, significant_bits
from mxarray.formats.floats import FloatScale
from mxarray.formats.integer import Integer, int8
from mxarray.formats.mx import PowerOfTwo, e8m0
from mxarray.formats.scale_type import ScaleType
from mxarray.formats.scaling import Scaling
from mxarray.formats.two_level import MinifloatScale

MAX_BLOCK = 1 << 16

Block: TypeAlias = int | tuple[int, int] | str
Scale: TypeAlias = Scaling | Element | torch.dtype


def as_scale_type(operation: str, scale: object) -> ScaleType:
    if isinstance(scale, minifloat.Minifloat):
        return MinifloatScale(scale)
    if isinstance(scale, torch.dtype) and scale in FLOAT_DTYPES:
        return FloatScale(scale)
    if not isinstance(scale, ScaleType):
        raise TypeError(
            f"{operation}: a scale must be mx.e8m0, a minifloat such as mx.e4m3, torch.float32, "
            f"torch.bfloat16, torch.float16 or an instance of an mx.Scaling, got {describe(scale)}."
        )
    return scale


def _check_element(element: Element) -> None:
    if not isinstance(element, Element):
        raise TypeError(
            "Format: element must be one such as mx.e4m3 or an instance of an mx.Element, got "
            f"{describe(element)}."
        )
    bits = getattr(element, "bits", None)
    if not (type(bits) is int and 1 <= bits <= 8 and element.max > 0):
        raise ValueError(
            f"Format: an element needs bits from 1 to 8 and a positive value, but {element} has "
            f"bits={bits!r}."
        )


def _checked_outer(outer: str | int | None, format: "Format") -> str | int | None:
    if isinstance(outer, str):
        check_choice("Format", "an outer that is not a length or None", outer, ("tensor", "axis"))
    elif outer is not None:
        outer = as_int("Format", "outer", outer)
    is_nested = (
        isinstance(outer, int) and format.along and 0 < outer <= MAX_BLOCK and outer % format.along == 0
    )
    if not (outer in (None, "tensor") or is_nested or (outer == "axis" and format.across)):
        raise ValueError(
            f"Format: outer must cover whole blocks, and at most {MAX_BLOCK} values if it is a length, got "
            f"outer={outer!r} for block={format.block!r}."
        )
    return outer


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


class Format(Record):
    """Codes of type `element`, in blocks that share a scale.

    - `block` is a number of neighbours along the blocked axis, a tile `(across, along)` that axis, the whole
      `"axis"`, or the whole `"tensor"`, meaning its trailing matrix.
    - `scale` is `mx.e8m0` (the default), any `mx.Minifloat`, `torch.float32`, `torch.bfloat16`,
      `torch.float16`, or an `mx.Scaling`.
    - `outer` is what a float32 global scale above the blocks covers: `"tensor"` (each trailing matrix or
      group), `"axis"` (each token or channel), a length along that axis, or None for no such scale. By
      default it is `"tensor"` for minifloat scales, also as a part of a scaling, and otherwise None.
    """

    element: Element
    block: Block
    scale: Scale
    outer: str | int | None
    _scaling: Scaling

    def __init__(
        self,
        element: Element,
        block: Block = 32,
        scale: Scale | None = None,
        outer: str | int | None = "default",
    ) -> None:
        scale = e8m0 if scale is None else scale  # Dynamo cannot read a record from a default argument
        _check_element(element)
        self._fill(element, _checked_block(block), scale, None)
        self._scaling._check(self)
        outer = _checked_outer(self._scaling._default_outer if outer == "default" else outer, self)
        self._fill(element, self.block, scale, outer)

    def _fill(self, *values: Any) -> None:
        Record._fill(self, *values)
        scale = self.scale
        object.__setattr__(
            self, "_scaling", scale if isinstance(scale, Scaling) else as_scale_type("Format", scale)
        )

    def replace(self, **changes: Any) -> "Format":
        """A validated copy with some fields changed. A default `outer` follows the scale type."""
        outer = "default" if self.outer == self._scaling._default_outer else self.outer
        return Record.replace(self, **{"outer": outer, **changes})

    def __repr__(self) -> str:
        if self.scale is not torch.float32 or self.outer is not None:
            return Record.__repr__(self).replace(f", outer={self._scaling._default_outer!r})", ")")
        if isinstance(self.block, str):
            return f"per_{self.block}({self.element})"
        return f"per_block({self.element}, {self.block})"

    @property
    def scaling(self) -> Scaling:
        return self._scaling

    @property
    def is_mx(self) -> bool:
        """Whether the scales are E8M0 bytes and no more."""
        return type(self._scaling) is PowerOfTwo

    @property
    def is_two_level(self) -> bool:
        return type(self._scaling) is MinifloatScale

    @property
    def scale_dtype(self) -> torch.dtype:
        """How scales are stored."""
        return self._scaling._dtype(self.run)

    @property
    def scale_rules(self) -> tuple[str, ...]:
        """The rules that can choose such scales, the default first."""
        return self._scaling._rules

    @property
    def takes_zero_point(self) -> bool:
        return type(self._scaling) is FloatScale and type(self.element) is Integer and self.element.bits > 1

    @property
    def fits_bfloat16(self) -> bool:
        return significant_bits(self.grid) + self._scaling._significant_bits <= 8

    @property
    def outer_extent(self) -> Extent:
        if self.outer is None or self.outer == "tensor":
            return WHOLE
        return Extent(self.across, None if isinstance(self.outer, str) else self.outer)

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
        if type(self.element) is Integer and self._scaling._reads_integers_as_fractions:
            return Integer(self.element.bits, self.element.precision, symmetric=True)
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


mxfp8 = named("mxfp8", Format(minifloat.e4m3))
mxfp8_e5m2 = named("mxfp8_e5m2", Format(minifloat.e5m2))
mxfp6_e2m3 = named("mxfp6_e2m3", Format(minifloat.e2m3))
mxfp6_e3m2 = named("mxfp6_e3m2", Format(minifloat.e3m2))
mxfp4 = named("mxfp4", Format(minifloat.e2m1))
nvfp4 = named("nvfp4", Format(minifloat.e2m1, 16, minifloat.e4m3))
nvfp4_2d = named("nvfp4_2d", nvfp4.replace(block=(16, 16)))
mxint8 = named("mxint8", Format(int8))
