"""Scales that are float32, bfloat16 or float16 numbers, with optional zero points."""

import functools
import math
from collections.abc import Mapping
from typing import ClassVar

import torch

from mxarray.core.geometry import Geometry
from mxarray.formats.request import GIVEN, Encoding, Request
from mxarray.formats.scale_type import Choice, Errors, ScaleType, given_part, refused_options
from mxarray.formats.scaling import LARGEST, TINY, divide


class FloatScale(ScaleType):
    """The scale is the block's largest magnitude over the element's, rounded to `dtype`."""

    dtype: torch.dtype

    divides: ClassVar[bool] = True
    _rules = ("amax", "mse")

    def __init__(self, dtype: torch.dtype) -> None:
        self._fill(dtype)

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def codes_per_binade(self) -> int:
        return round(1 / torch.finfo(self.dtype).eps)

    @property
    def code_range(self) -> tuple[int, int]:
        return 1, (1 << self.bits - 1) - 1 - self.codes_per_binade

    def store(self, wanted: torch.Tensor) -> torch.Tensor:
        """A scale that would round to zero takes the smallest value instead."""
        if self.dtype == torch.float32:
            return wanted
        info = torch.finfo(self.dtype)
        return wanted.clamp(info.tiny * info.eps, info.max).masked_fill(wanted == 0, 0).to(self.dtype)

    def load(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.float()

    def spoil(self, stored: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return stored.masked_fill(mask, math.nan)

    def to_bits(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.view(self._integers).long() & (1 << self.bits - 1) - 1

    def from_bits(self, bits: torch.Tensor) -> torch.Tensor:
        return bits.to(self._integers).view(self.dtype)

    @property
    def _integers(self) -> torch.dtype:
        return torch.int32 if self.dtype == torch.float32 else torch.int16

    def pick(
        self, extremes: Mapping[str, torch.Tensor], request: Request, geometry: Geometry, errors: Errors
    ) -> Choice:
        encoding, amax = request.encoding, functools.reduce(torch.maximum, extremes.values())
        wanted, zero_point = (given_part(part, geometry) for part in (request.scale, request.zero_point))
        low, high = encoding.format.element.min, encoding.format.element.max
        if wanted is None and encoding.symmetric:
            wanted = _ratio(amax, encoding.target)
        elif (
            wanted is None
        ):  # The range includes zero, so that the zero point is a code. Halving keeps its width finite.
            width = extremes["positive"] + extremes["negative"]
            halves = extremes["positive"] / 2 + extremes["negative"] / 2
            wanted = torch.where(
                width.isfinite(), _ratio(width, high - low), _ratio(halves, (high - low) / 2)
            )
        scales = self.spoil(self.store(wanted), ~amax.isfinite()).contiguous()
        factor = self.load(scales)
        factor = factor.masked_fill(factor == 0, math.nan)
        if not encoding.symmetric and zero_point is None:
            zero_point = (low + (extremes["negative"] / factor).round()).clamp(low, high)
        if zero_point is not None:
            zero_point = torch.where(factor > 0, zero_point, 0).to(torch.int8).contiguous()
        return Choice(scales, zero_point, None, factor)

    @property
    def _is_plain_factor(self) -> bool:
        return self.dtype == torch.float32

    def _dtype(self, block: int) -> torch.dtype:
        return self.dtype

    def _check_options(self, encoding: Encoding) -> str | None:
        if encoding.target_max is not None and (not encoding.symmetric or encoding.scale_rule == GIVEN):
            return "target_max needs symmetric=True and a rule that aims at it, such as 'round_up'"
        return refused_options(encoding, *["symmetric"] * encoding.format.takes_zero_point)


def _ratio(size: torch.Tensor, steps: float) -> torch.Tensor:
    """A subnormal scale is rounded up, or it would clip much of its block."""
    scale = divide(size, steps)
    return torch.where((scale < TINY) & (size > 0), scale + 2.0**-149, scale).clamp(max=LARGEST)
