"""Delayed scaling, by TransformerEngine's rules. It uses only public names, so it can be copied."""

import torch

from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Format, Quantizer
from mxarray.training.adaptive import Adaptive
from mxarray.training.site import Site

Tensors = dict[str, torch.Tensor]


class Delayed(Adaptive):
    """Delayed scaling: the scale comes from the amax of the last `history` steps, so `x` is read only once.

    `format` has one scale per tensor, or a global scale per tensor, as NVFP4 does. `x` is multiplied by
    `state["multiplier"]`, which starts at 1 and then brings that amax to the largest value over `2**margin`.
    It stays as it is while the amax is zero or not finite. `format` may be a `Quantizer` with a `rounding`
    and a `target_max`, which HiFloat8 should have.
    """

    format: Format | Quantizer
    history: int
    margin: float

    def __init__(self, format: Format | Quantizer, history: int = 1024, margin: float = 0) -> None:
        super().__init__(format, history, margin)
        q = self._quantizer
        if "tensor" not in (q.format.block, q.format.outer):
            raise ValueError(
                f"Delayed: needs a format with a scale for the whole tensor, got {q.format}. Use "
                "mx.per_tensor(element), or a format with outer='tensor'."
            )
        if q != Quantizer(q.format, rounding=q.rounding, target_max=q.target_max):
            raise ValueError(f"Delayed: takes no options but rounding and target_max, got {format}.")
        if type(history) is not int or not 1 <= history <= 2**20:
            raise ValueError(f"Delayed: history must be an integer from 1 to 2**20, got {history!r}.")
        if type(margin) not in (int, float) or not -64 <= margin <= 64:
            raise ValueError(f"Delayed: margin must be a number from -64 to 64, got {margin!r}.")

    @property
    def _quantizer(self) -> Quantizer:
        return self.format if isinstance(self.format, Quantizer) else Quantizer(self.format)

    @property
    def needs_key(self) -> bool:
        return self._quantizer.needs_key

    def init(self, x: torch.Tensor, site: Site) -> tuple[Tensors, Tensors]:
        return {}, {"multiplier": x.new_ones(site.batch), "history": x.new_zeros(*site.batch, self.history)}

    def apply(
        self, x: torch.Tensor, params: Tensors, state: Tensors, site: Site
    ) -> tuple[QuantizedTensor, Tensors]:
        format, old = self._quantizer.format, state["multiplier"]
        given = {"global_scale" if format.outer == "tensor" else "scale": old.reciprocal()}
        q, amax = site.quantize_with_amax(x, self.format, **given)
        history = torch.cat([state["history"][..., 1:], amax.nan_to_num(torch.inf, torch.inf)[..., None]], -1)
        peak, high = history.amax(-1), format.grid.max
        target = format.scaling.largest(format.grid) * (self._quantizer.target_max or high) / high
        new = (torch.full_like(peak, target) / peak * 2.0**-self.margin).clamp(
            max=torch.finfo(peak.dtype).max
        )
        return q, {"multiplier": torch.where((peak > 0) & peak.isfinite(), new, old), "history": history}

    def combine(self, first: Tensors, second: Tensors) -> Tensors:
        is_larger = first["history"].amax(-1) >= second["history"].amax(-1)
        return {
            "multiplier": torch.where(is_larger, first["multiplier"], second["multiplier"]),
            "history": torch.maximum(first["history"], second["history"]),
        }
