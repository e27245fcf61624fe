"""Ready-made recipes. Change one with `.replace`."""

from mxarray.core import formats
from mxarray.recipe import Dot, Recipe
from mxarray.transforms.quantization import Quantizer

__all__ = ["mxfp4", "mxfp8", "w4a8", "w4a8_block128"]


def _mx(activations: Quantizer, weights: Quantizer) -> Recipe:
    """Gradients are quantized like activations."""
    return Recipe(Dot(activations, weights), Dot(activations, weights), Dot(activations, activations))


_fp8 = Quantizer(formats.mxfp8, scale_rule="round_up")
_fp4 = Quantizer(formats.mxfp4)

mxfp8 = _mx(_fp8, _fp8)
"""E4M3 with scales rounded up, on all six operands."""

w4a8 = _mx(_fp8, _fp4)
"""MXFP8 activations and gradients, MXFP4 weights."""

w4a8_block128 = _mx(*(q.replace(format=q.format.replace(block=128)) for q in (_fp8, _fp4)))
"""`w4a8` with one scale for 128 values."""

mxfp4 = _mx(_fp4, _fp4)
"""MXFP4, rounded to nearest, on all six operands."""
