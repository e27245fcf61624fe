"""Scale types. Each is also the scaling that stores one such scale for a block, chosen from its maximum."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch

from mxarray.core.blocks import blocks, without_gaps, zero_past_groups
from mxarray.core.geometry import Geometry
from mxarray.formats.element import Element, clips
from mxarray.formats.request import GIVEN, Encoding, Request
from mxarray.formats.scaling import TINY, Scaling, divide, nonzero
from mxarray.formats.source import Quantized, Slopes, Source

if TYPE_CHECKING:
    from mxarray.formats.format import Format

Errors = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""From each block's multiplier, scale and global maximum to the sum of its errors."""


class Choice(NamedTuple):
    scales: torch.Tensor
    zero_point: torch.Tensor | None
    global_scale: torch.Tensor | None
    factor: torch.Tensor
    """What the values are divided by if the scale type `divides`, and else multiplied by. NaN gives zero."""


class ScaleType(Scaling):
    """By default it is stored as a byte, in which all bits set mean NaN."""

    divides: ClassVar[bool] = False

    @property
    def torch_dtype(self) -> torch.dtype | None:
        """Torch's own name for scales that are stored as bytes."""
        return None

    @property
    def top(self) -> float:
        """The scale of the largest block under a global scale."""
        return 1.0

    @property
    def bits(self) -> int:
        return 8

    @property
    def codes_per_binade(self) -> int:
        raise NotImplementedError

    @property
    def code_range(self) -> tuple[int, int]:
        """Of the positive, finite scales, which ascend with their codes."""
        return 0, 254

    def store(self, wanted: torch.Tensor) -> torch.Tensor:
        """Round float32 scales that are neither negative nor NaN."""
        raise NotImplementedError

    def load(self, stored: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def spoil(self, stored: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """NaN where `mask` holds."""
        return torch.where(mask, (1 << self.bits) - 1, stored)

    def to_bits(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.long()

    def from_bits(self, bits: torch.Tensor) -> torch.Tensor:
        return bits.to(torch.uint8)

    def pick(
        self, extremes: Mapping[str, torch.Tensor], request: Request, geometry: Geometry, errors: Errors
    ) -> Choice:
        """From the maxima that `extremes_for` names. Backends call this between their own kernels."""
        raise NotImplementedError

    def full_range(self, encoding: Encoding) -> float:
        """What the largest magnitude under a global scale is brought to."""
        return encoding.target * self.top

    @property
    def _default_outer(self) -> str | int | None:
        return None

    @property
    def _scale_type(self) -> "ScaleType":
        return self

    def _check(self, format: "Format") -> None:
        pass

    def _dtype(self, block: int) -> torch.dtype:
        return torch.uint8

    def _primary(self, words: torch.Tensor) -> torch.Tensor:
        return words

    def _unpack(self, words: torch.Tensor, block: int) -> dict[str, torch.Tensor]:
        return {"scale": self.load(words)[..., None]}

    def _quantize_blocks(self, source: Source) -> Quantized:
        request, geometry, encoding = source.request, source.geometry, source.request.encoding

        def errors(factor: torch.Tensor, scale: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
            rounded = encoding.format.grid.decode(self._codes(source, factor, None))
            rounded = geometry.combine(torch.mul, geometry.combine(torch.mul, rounded, scale), amax)
            error = source.values.signed - divide(rounded, self.full_range(encoding))
            return _sums_in_order(
                error.abs() if encoding.scale_rule.endswith("abs") else error * error, geometry
            )

        choice = self.pick(
            {part: source.maxima(part) for part in extremes_for(encoding)}, request, geometry, errors
        )
        return Quantized(self._codes(source, choice.factor, choice.zero_point), *choice[:3])

    def _codes(self, source: Source, factor: torch.Tensor, zero_point: torch.Tensor | None) -> torch.Tensor:
        values, geometry, encoding = source.values.signed, source.geometry, source.request.encoding
        scaled = geometry.combine(torch.div if self.divides else torch.mul, values, factor)
        if zero_point is not None:
            scaled = zero_past_groups(geometry.combine(torch.add, scaled, zero_point), geometry.groups)
        elif encoding.rounding == "floor":  # a negative value that underflowed must still round down
            scaled = scaled.masked_fill((scaled == 0) & (values < 0), -TINY)
        codes = source.encoder(encoding.format.grid, scaled.nan_to_num_(0), encoding.rounding, source.draws)
        return codes if encoding.format.grid.value(0) == 0 else zero_past_groups(codes, geometry.groups)

    def _dequantize(self, q: Quantized, element: Element, geometry: Geometry) -> torch.Tensor:
        elements = element.decode(q.codes)
        if q.zero_point is not None:
            elements = geometry.combine(torch.sub, elements, q.zero_point)
        return geometry.combine(torch.mul, elements, self._block_scales(q.scales, q.global_scale, geometry))

    def _slopes(self, x: torch.Tensor, q: Quantized, element: Element, geometry: Geometry) -> Slopes:
        scaled = geometry.combine(
            torch.div, x, nonzero(self._block_scales(q.scales, q.global_scale, geometry))
        )
        if q.zero_point is not None:
            scaled = geometry.combine(torch.add, scaled, q.zero_point)
        clipped, ends = clips(element, scaled), scaled.clamp(element.min, element.max)
        if q.zero_point is not None:
            ends = geometry.combine(torch.sub, ends, q.zero_point)
        return Slopes(torch.where(clipped, ends, element.decode(q.codes) - scaled), clipped)


def extremes_for(encoding: Encoding) -> tuple[str, ...]:
    """The maxima that `pick` needs: of the values' size, or of their positive and negative parts."""
    return ("size",) if encoding.symmetric or encoding.scale_rule == GIVEN else ("positive", "negative")


def refused_options(encoding: Encoding, *taken: str) -> str | None:
    """The need of an option that only another scale type has."""
    needs = {
        "symmetric": not encoding.symmetric and "a zero point needs integers under float32 scales",
        "scale_max": encoding.scale_max is not None and "scale_max needs E4M3 scales, as in mx.nvfp4",
        "prescale": encoding.prescale != 1 and "prescale needs E8M0 scales; others take target_max",
    }
    return next((need for option, need in needs.items() if need and option not in taken), None)


def given_part(part: torch.Tensor | None, geometry: Geometry) -> torch.Tensor | None:
    return None if part is None else without_gaps(part, geometry)


def _sums_in_order(terms: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Down the rows of a block, then along its columns, one term at a time."""
    tiles = torch.unflatten(
        blocks(terms, geometry), -1, (geometry.spans.get(-2) or 1, geometry.spans.get(-1) or 1)
    )
    sums: torch.Tensor = functools.reduce(torch.add, functools.reduce(torch.add, tiles.unbind(-2)).unbind(-1))
    return sums
