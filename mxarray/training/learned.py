"""Learned step size quantization (LSQ, arXiv 1902.08153). It uses only public names, so it can be copied."""

import torch

from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Format, Quantizer
from mxarray.training.adaptive import Adaptive
from mxarray.training.site import Site

Tensors = dict[str, torch.Tensor]


class Learned(Adaptive):
    """LSQ: the scales of `format` are parameters, and values that clip get no gradient.

    A weight learns each of the format's scales. Tokens differ between calls, so all tokens of an expert share
    their scales. A scale starts at `2 * mean|x| / sqrt(high)`, and its gradient is divided by
    `sqrt(count * high)`, where `high` is the largest code and `count` the number of values under the scale.

    The scale is `abs(params["scale"] * state["unit"])`. With data at the start, the unit is 1. Without, the
    parameter is 1 and the first step with data sets the unit. `format` may be a `Quantizer` with a
    `rounding`.
    """

    format: Format | Quantizer

    def __init__(self, format: Format | Quantizer) -> None:
        super().__init__(format)
        if self._quantizer != Quantizer(self._quantizer.format, rounding=self._quantizer.rounding):
            raise ValueError(
                "Learned: it learns symmetric scales, so rounding is the only option that it takes, got "
                f"{format}."
            )

    @property
    def _quantizer(self) -> Quantizer:
        return self.format if isinstance(self.format, Quantizer) else Quantizer(self.format)

    @property
    def needs_key(self) -> bool:
        return self._quantizer.needs_key

    @property
    def _high(self) -> float:
        """An element whose values stay below 2 counts as the integers of its width."""
        element = self._quantizer.format.grid
        return element.max if element.max >= 2 else max(2 ** (element.bits - 1) - 1, 1)

    def _start(self, x: torch.Tensor, site: Site) -> torch.Tensor:
        """Zero where the data says nothing yet."""
        format = self._quantizer.format
        mean = site.sum(x.detach().abs(), format) / site.count(x.device, format)
        return torch.nan_to_num(mean * (2 * self._high**0.5 / format.grid.max), 0, 0)

    def init(self, x: torch.Tensor, site: Site) -> tuple[Tensors, Tensors]:
        start = self._start(x, site)
        return {"scale": torch.where(start > 0, start, 1)}, {"unit": (start > 0).float()}

    def apply(
        self, x: torch.Tensor, params: Tensors, state: Tensors, site: Site
    ) -> tuple[QuantizedTensor, Tensors]:
        unit = site.where(state["unit"] == 0, lambda: self._start(x, site), state["unit"])
        scale = (params["scale"] * unit).abs()
        factor = (site.count(x.device, self._quantizer.format).clamp(min=1) * self._high).rsqrt()
        scale = scale.detach() + (scale - scale.detach()) * factor
        return site.quantize(x, self.format, scale=scale, gradient="clipped"), {"unit": unit}

    def combine(self, first: Tensors, second: Tensors) -> Tensors:
        return {"unit": torch.maximum(first["unit"], second["unit"])}
