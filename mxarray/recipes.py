"""Ready-made recipes. Change one with `.replace`."""

from mxarray.core import elements, formats
from mxarray.recipe import Dot, Recipe
from mxarray.transforms.quantization import Quantizer, QuantizerLike

__all__ = ["fp8", "fp8_blockwise", "hif8", "int8", "mxfp4", "mxfp8", "w4a8", "w4a8_block128"]


def _by_role(activations: QuantizerLike, weights: QuantizerLike, gradients: QuantizerLike = None) -> Recipe:
    gradients = gradients or activations
    return Recipe(Dot(activations, weights), Dot(gradients, weights), Dot(activations, gradients))


_fp8 = Quantizer(formats.mxfp8, scale_rule="round_up")
_fp4 = Quantizer(formats.mxfp4)

mxfp8 = _by_role(_fp8, _fp8)
"""E4M3 with scales rounded up, on all six operands."""

w4a8 = _by_role(_fp8, _fp4)
"""MXFP8 activations and gradients, MXFP4 weights."""

w4a8_block128 = _by_role(*(q.replace(format=q.format.replace(block=128)) for q in (_fp8, _fp4)))
"""`w4a8` with one scale for 128 values."""

mxfp4 = _by_role(_fp4, _fp4)
"""MXFP4, rounded to nearest, on all six operands."""

_e4m3 = formats.per_tensor(elements.e4m3)

fp8 = _by_role(_e4m3, _e4m3, formats.per_tensor(elements.e5m2))
"""One float32 scale for each tensor or group: E4M3, and E5M2 for gradients."""

_runs, _tiles = formats.per_block(elements.e4m3, 128), formats.per_block(elements.e4m3, (128, 128))

fp8_blockwise = Recipe(*[Dot(_runs, _tiles)] * 3)
"""E4M3 with float32 scales: 1 x 128 on the left of each product, 128 x 128 on the right."""

_hif8 = Quantizer(formats.per_tensor(elements.hif8), target_max=15)

hif8 = _by_role(_hif8, _hif8, _hif8.replace(target_max=224))
"""HiFloat8 with one scale for each tensor or group, aimed at 15, and at 224 for gradients."""

int8 = _by_role(formats.per_axis(elements.int8), formats.per_axis(elements.int8))
"""INT8 with one scale for each run along the summed axis: per token and per channel."""
