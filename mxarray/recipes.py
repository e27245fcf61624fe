"""Ready-made recipes. Change one with `.replace`."""

from mxarray.core import formats
from mxarray.recipe import Dot, Recipe
from mxarray.transforms.quantization import Quantizer

__all__ = ["mxfp8"]

_fp8 = Quantizer(formats.mxfp8, scale_rule="round_up")

mxfp8 = Recipe(forward=Dot(_fp8, _fp8), dgrad=Dot(_fp8, _fp8), wgrad=Dot(_fp8, _fp8))
"""E4M3 with scales rounded up, on all six operands."""
