"""Static scales for activations, as servers use them."""

import torch

from mxarray.core.errors import describe
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Format, Quantizer
from mxarray.formats.scaling import LARGEST, TINY, divide
from mxarray.training.adaptive import Adaptive, Tensors
from mxarray.training.site import Site


def scale_for(format: Format, amax: torch.Tensor) -> torch.Tensor:
    """The scale of a whole tensor with that amax, or its global scale. Zero if the amax is 0 or not finite.

    A global scale is made as a reciprocal, so a file that stores its reciprocal gives back the same bits.
    """
    if format.outer == "tensor":
        scale = (torch.full_like(amax, format.scaling.largest(format.grid)) / amax).reciprocal()
    else:
        scale = divide(amax, format.grid.max)
    return torch.where((amax > 0) & amax.isfinite(), scale.clamp(TINY, LARGEST), 0)


class Static(Adaptive):
    """A scale for activations that training observes, and that evaluation and a server keep fixed.

    `format` has one scale per tensor, or a global scale per tensor, as NVFP4 does. Its block scales then stay
    dynamic. For a zero point, pass `mx.Quantizer(format, symmetric=False)`. Each training step quantizes with
    the scale as it is, and then widens it to cover that step's values. It never shrinks.

    The state holds just what a checkpoint stores, with one number per expert: `state["scale"]` multiplies the
    codes, or is the global scale, and `state["zero_point"]` is the code of zero. To set them, write into
    those tensors, which in a layer are the buffers of `variables.forward_lhs`. A scale of 0 means that no
    data has been seen. Each call then measures its own, and `mx.nn.save_pretrained` does not accept that.
    """

    format: Format | Quantizer

    def __init__(self, format: Format | Quantizer) -> None:
        if not isinstance(format, (Format, Quantizer)):
            raise TypeError(f"Static: needs a format such as mx.per_tensor(mx.e4m3), got {describe(format)}.")
        is_plain = isinstance(format, Quantizer) and format == Quantizer(format.format)
        super().__init__(format.format if isinstance(format, Quantizer) and is_plain else format)
        q = self.quantizer
        if "tensor" not in (q.format.block, q.format.outer):
            raise ValueError(
                f"Static: needs a format with a scale for the whole tensor, got {q.format}. Use "
                "mx.per_tensor(element), or a format with outer='tensor'."
            )
        if q != Quantizer(q.format, symmetric=q.symmetric) or (q.format.outer and not q.symmetric):
            raise ValueError(
                f"Static: takes no option but symmetric=False for a per-tensor integer format, got {format}."
            )

    @property
    def quantizer(self) -> Quantizer:
        return self.format if isinstance(self.format, Quantizer) else Quantizer(self.format)

    @property
    def needs_key(self) -> bool:
        return False

    def init(self, x: torch.Tensor, site: Site) -> tuple[Tensors, Tensors]:
        names = ["scale"] if self.quantizer.symmetric else ["scale", "zero_point"]
        return {}, self.observe(x, {name: x.new_zeros(site.batch) for name in names}, site)

    def observe(self, x: torch.Tensor, state: Tensors, site: Site) -> Tensors:
        """`state`, widened to cover `x`. Values that are not finite leave it as it is."""
        if self.quantizer.symmetric:
            return self.combine(state, {"scale": scale_for(self.quantizer.format, site.amax(x))})
        return self._widened(state, site.amax(x.clamp(max=0)), site.amax(x.clamp(min=0)))

    def apply(
        self, x: torch.Tensor, params: Tensors, state: Tensors, site: Site
    ) -> tuple[QuantizedTensor, Tensors]:
        format, old = self.quantizer.format, state["scale"]
        if not self.quantizer.symmetric:
            new = self.observe(x, state, site)
            used = {name: torch.where(old == 0, new[name], value) for name, value in state.items()}
            return site.quantize(x, format, **used), new
        scale = site.where(old == 0, lambda: scale_for(format, site.amax(x)), old)
        given = {"global_scale" if format.outer == "tensor" else "scale": scale.masked_fill(scale == 0, 1)}
        q, amax = site.quantize_with_amax(x, format, **given)
        return q, self.combine(state, {"scale": scale_for(format, amax)})

    def combine(self, first: Tensors, second: Tensors) -> Tensors:
        if self.quantizer.symmetric:
            return {"scale": torch.maximum(first["scale"], second["scale"])}
        return self._widened(first, *self._reach(second))

    def _reach(self, state: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """How far the codes reach below zero, and above it."""
        element, scale, zero = self.quantizer.format.element, state["scale"], state["zero_point"]
        return (zero - element.min) * scale, (element.max - zero) * scale

    def _widened(self, state: Tensors, below: torch.Tensor, above: torch.Tensor) -> Tensors:
        """Values within half a step of the range do not clip, so the rounded zero point cannot creep."""
        element, (low, high), slack = self.quantizer.format.element, self._reach(state), state["scale"] / 2
        clips = (below > low + slack) | (above > high + slack)
        low, high = torch.maximum(low, below), torch.maximum(high, above)
        scale = divide(low + high, element.max - element.min).clamp(min=TINY)
        zero = (element.min + (low / scale).round()).clamp(element.min, element.max)
        is_new = clips & scale.isfinite()
        return {
            "scale": torch.where(is_new, scale, state["scale"]),
            "zero_point": torch.where(is_new, zero, state["zero_point"]),
        }
