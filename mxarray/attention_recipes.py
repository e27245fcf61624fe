"""Ready-made recipes for `mx.attention`. Change one with `.replace`."""

from mxarray import formats
from mxarray.attention.quantizers import Cast, UnroundedScale
from mxarray.attention.recipe import AttentionRecipe
from mxarray.formats import Quantizer
from mxarray.training.recipe import Dot

__all__ = ["mxfp8", "nvfp4_qat", "sage3"]

_fp8, _p = Quantizer(formats.mxfp8, scale_rule="round_up"), Cast(formats.e4m3)
_both = Dot(_fp8, _fp8)

mxfp8 = AttentionRecipe(
    _both, Dot(_p, _fp8), _both, Dot(_p, _fp8), _both, _both, slack=4, p_scale=16, backward_p_scale=256
)
"""cuDNN's MXFP8 attention, forward and backward, after `mxfp8_ref.py` in NVIDIA/cudnn-frontend."""

_fp4 = formats.nvfp4.replace(outer=None)

nvfp4_qat = AttentionRecipe(Dot(_fp4, _fp4), Dot(_fp4, _fp4), value_axis="head", requantize=True)
"""Attn-QAT (arXiv 2603.00040): NVFP4 without global scales, and a straight-through gradient."""

sage3 = AttentionRecipe(
    Dot(_fp4, _fp4),
    Dot(UnroundedScale(_fp4), _fp4),
    p_scale=448 * 6,
    smooth_keys=True,
    smooth_queries=128,
    requantize=True,
)
"""SageAttention3's NVFP4 forward pass, after thu-ml/SageAttention. The straight-through gradient is ours."""
