"""A search for scales in which each column's error counts by its importance."""

from collections.abc import Iterator

import torch

from mxarray.core.blocks import blocks
from mxarray.core.tensor import QuantizedTensor, geometry
from mxarray.formats import Quantizer, Request, search
from mxarray.transforms.rules.quantize import dequantize, quantize


def _given(
    w: torch.Tensor, first: QuantizedTensor, quantizer: Quantizer, bits: torch.Tensor
) -> QuantizedTensor:
    """`w` under the scales with these bits, and the other parts of `first`."""
    outer = None if first.global_scale is None else first.global_scale.masked_fill(first.global_scale == 0, 1)
    parts = search.given_parts(Request(quantizer), bits, first.zero_point, outer)
    return quantize(w, quantizer.replace(scale_max=None), **parts)  # type: ignore[arg-type]


def _bits(q: QuantizedTensor) -> torch.Tensor:
    return q.format.scaling._scale_type.to_bits(q.format.scaling._primary(q.scales)).int()


def searched(
    w: torch.Tensor, first: QuantizedTensor, quantizer: Quantizer, importance: torch.Tensor
) -> QuantizedTensor:
    """It tries the candidates of the rule `mse` around the scales of `first`. `importance` is `[..., K]`."""
    size = w.abs().amax((-2, -1), keepdim=True).float().clamp_min(torch.finfo(torch.float32).tiny)
    weights = (importance / importance.amax(-1, keepdim=True)).sqrt()[..., None, :] / size

    def errors(candidates: list[torch.Tensor]) -> Iterator[torch.Tensor]:
        for bits in candidates:
            error = dequantize(_given(w, first, quantizer, bits), torch.float32).sub_(w).mul_(weights)
            yield torch.linalg.vector_norm(blocks(error, geometry(first)), dim=-1)

    return _given(w, first, quantizer, search.best(first.format, _bits(first), errors))


def by_rule(w: torch.Tensor, quantizer: Quantizer, importance: torch.Tensor) -> QuantizedTensor:
    """`w` rounded to nearest. With `scale_rule="mse"`, the search is weighted."""
    if quantizer.scale_rule != "mse" or bool((importance == importance[..., :1]).all()):
        return quantize(w, quantizer)
    return searched(w, quantize(w, quantizer.replace(scale_rule=None)), quantizer, importance)
