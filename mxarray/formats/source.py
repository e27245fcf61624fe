"""The values that a scaling quantizes, and what it makes of them."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

import attrs
import torch

from mxarray.core import noise
from mxarray.core.blocks import block_maxima
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.formats.element import Element
from mxarray.formats.request import Request

if TYPE_CHECKING:
    from mxarray.formats.quantizer import Quantizer

Encoder = Callable[[Element, torch.Tensor, str, torch.Tensor | None], torch.Tensor]
"""`Element.encode`, or a backend's own way to the same codes."""


def own_encoder(
    element: Element, values: torch.Tensor, rounding: str, draws: torch.Tensor | None
) -> torch.Tensor:
    return element.encode(values, rounding, draws)


class Quantized(NamedTuple):
    codes: torch.Tensor
    """One byte for each value."""
    scales: torch.Tensor
    zero_point: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None


class Slopes(NamedTuple):
    """For each value, how its decoded value depends on its scale. Rows past the last group are arbitrary."""

    slopes: torch.Tensor
    """LSQ's derivative by the product of the block's scale and its global scale."""
    clipped: torch.Tensor


class Values:
    """A tensor in float32, with zeros past the last group. Requests for the same one share it."""

    def __init__(self, x: torch.Tensor, groups: Groups | None, dtype: torch.dtype) -> None:
        self.signed = x.to(torch.float32, memory_format=torch.contiguous_format)
        self.groups, self.dtype = groups, dtype

    @functools.cached_property
    def sizes(self) -> torch.Tensor:
        """Infinite for NaN, which not every device's maximum passes on."""
        return self.signed.abs().nan_to_num_(math.inf, math.inf)


@attrs.frozen(eq=False, slots=False)
class Source:
    """One request for some values."""

    values: Values
    request: Request
    encoder: Encoder
    draws: torch.Tensor | None = attrs.field()

    @draws.default
    def _draws(self) -> torch.Tensor | None:
        x, key = self.values.signed, self.request.key
        return None if key is None else noise.for_tensor(key, x.shape, self.request.axis, x.device)

    @functools.cached_property
    def geometry(self) -> Geometry:
        return Geometry(
            self.values.signed.shape, self.request.encoding.format, self.request.axis, self.values.groups
        )

    def maxima(self, part: str = "size") -> torch.Tensor:
        """For each block, of the values' size, or of their "positive" or "negative" part."""
        if part == "size":
            return self._largest
        sizes, signed = self.values.sizes, self.values.signed
        return block_maxima(
            sizes.masked_fill(signed < 0 if part == "positive" else signed > 0, 0), self.geometry
        )

    @functools.cached_property
    def _largest(self) -> torch.Tensor:
        return block_maxima(self.values.sizes, self.geometry)

    def given(self, **parts: torch.Tensor | None) -> "Source":
        return attrs.evolve(self, request=self.request.replace(**parts))

    def without_noise(self) -> "Source":
        if self.draws is None:
            return self
        quantizer = cast("Quantizer", self.request.quantizer).replace(rounding="nearest")
        return Source(self.values, self.request.replace(quantizer=quantizer, key=None), self.encoder)
