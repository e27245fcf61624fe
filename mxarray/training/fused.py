"""One scale for the weights that a server fuses into one matrix."""

import torch

from mxarray.core.errors import describe
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Format, Quantizer
from mxarray.training.adaptive import Adaptive, Tensors
from mxarray.training.site import Site


class Fused(Adaptive):
    """A quantizer for weights, under which q, k and v share the scale of the whole tensor, as do gate and up.

    vLLM joins those layers into one matrix, which has one such scale. `format` has one scale per tensor, or a
    global scale per tensor, as NVFP4 does. `mx.nn.convert` finds the layers by their names, and each call
    measures all their weights. A weight without such neighbours is quantized to `format` as usual.
    """

    format: Format

    def __init__(self, format: Format) -> None:
        if not isinstance(format, Format):
            raise TypeError(f"Fused: needs a format such as mx.nvfp4, got {describe(format)}.")
        if "tensor" not in (format.block, format.outer):
            raise ValueError(
                f"Fused: needs a format with a scale for the whole tensor, got {format}, which has nothing "
                "to share. Use the format itself."
            )
        super().__init__(format)

    @property
    def quantizer(self) -> Quantizer:
        return Quantizer(self.format)

    @property
    def needs_key(self) -> bool:
        return False

    def __call__(
        self, x: torch.Tensor, axis: int = -1, groups: Groups | None = None, key: torch.Tensor | None = None
    ) -> QuantizedTensor:
        return self.quantizer(x, axis, groups, key)

    def apply(
        self, x: torch.Tensor, params: Tensors, state: Tensors, site: Site
    ) -> tuple[QuantizedTensor, Tensors]:
        """A layer passes the shared scale as `params["scale"]`."""
        if site.role != "weight":
            raise ValueError(
                f"Fused: only weights share a scale, got the {site.role}. See mx.Static for inputs."
            )
        name = "global_scale" if self.format.outer == "tensor" else "scale"
        return site.quantize(x, self.format, **({name: params["scale"]} if params else {})), {}
