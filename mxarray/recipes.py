"""Ready-made recipes. Change one with `.replace`."""

from mxarray import formats
from mxarray.formats import Hadamard, Quantizer, QuantizerLike
from mxarray.formats.deviation import Deviation
from mxarray.training.eden import Eden
from mxarray.training.fused import Fused
from mxarray.training.recipe import Dot, Recipe
from mxarray.training.static import Static

__all__ = [
    "fp8",
    "fp8_blockwise",
    "fp8_channel",
    "hif4",
    "hif8",
    "int4_w4a8",
    "int8",
    "mxfp4",
    "mxfp4_unbiased",
    "mxfp4_w4a4",
    "mxfp4_w4a16",
    "mxfp8",
    "nvfp4",
    "nvfp4_four_over_six",
    "nvfp4_w4a4",
    "nvfp4_w4a16",
    "nvfp4_w4a16_fused",
    "quartet",
    "quartet2",
    "w4a8",
    "w4a8_block128",
    "w4a16",
]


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

_e4m3 = formats.per_tensor(formats.e4m3)

fp8 = _by_role(_e4m3, _e4m3, formats.per_tensor(formats.e5m2))
"""One float32 scale for each tensor or group: E4M3, and E5M2 for gradients."""

_runs, _tiles = formats.per_block(formats.e4m3, 128), formats.per_block(formats.e4m3, (128, 128))

fp8_blockwise = Recipe(Dot(_runs, _tiles), Dot(_runs, _tiles), Dot(_runs, _tiles))
"""E4M3 with float32 scales: 1 x 128 on the left of each product, 128 x 128 on the right."""

_hif8 = Quantizer(formats.per_tensor(formats.hif8), target_max=15)

hif8 = _by_role(_hif8, _hif8, _hif8.replace(target_max=224))
"""HiFloat8 with one scale for each tensor or group, scaled so that amax is 15, or 224 for gradients."""

_hif4 = Dot(formats.hif4, formats.hif4)

hif4 = Recipe(_hif4, _hif4, _hif4.replace(rotation=Hadamard(64, "keyed")))
"""HiF4, rounded to nearest, with a random rotation in the weight gradient only.

It follows the description in arXiv 2604.08826 only. No code of the authors' was there to check it against.
"""

int8 = _by_role(formats.per_axis(formats.int8), formats.per_axis(formats.int8))
"""INT8 with one scale for each run along the summed axis: per token and per channel."""

w4a16 = Recipe.forward_only(None, formats.per_block(formats.int4, 128))
"""For QAT and serving: INT4 weights with one scale for 128 values, and unquantized activations."""

nvfp4_w4a16 = Recipe.forward_only(None, formats.nvfp4)
"""For QAT and serving: NVFP4 weights in 1 x 16 blocks, and unquantized activations."""

nvfp4_w4a4 = Recipe.forward_only(formats.nvfp4, formats.nvfp4)
"""For QAT and serving: NVFP4 weights in 1 x 16 blocks, and NVFP4 activations."""

mxfp4_w4a16 = Recipe.forward_only(None, _fp4)
"""For QAT and serving: MXFP4 weights, and unquantized activations."""

mxfp4_w4a4 = Recipe.forward_only(_fp4.replace(scale_rule="even"), _fp4)
"""For QAT and serving: MXFP4 weights, and MXFP4 activations with the scales of compressed-tensors."""

fp8_channel = Recipe.forward_only(formats.per_axis(formats.e4m3), formats.per_axis(formats.e4m3))
"""For QAT and serving: E4M3 weights per channel, and E4M3 activations per token."""

int4_w4a8 = Recipe.forward_only(formats.per_axis(formats.int8), formats.per_axis(formats.int4))
"""For QAT and serving: INT4 weights per channel, and INT8 activations per token."""

nvfp4_w4a16_fused = Recipe.forward_only(None, Fused(formats.nvfp4))
"""`nvfp4_w4a16` with one global scale for q, k and v, and one for gate and up, as vLLM serves it."""

# These three need variables, so they are not in `__all__`.

nvfp4_w4a4_static = Recipe.forward_only(Static(formats.nvfp4), Fused(formats.nvfp4))
"""`nvfp4_w4a16_fused` with NVFP4 activations under a static global scale, as vLLM serves it."""

fp8_static = Recipe.forward_only(Static(_e4m3), Fused(_e4m3))
"""For QAT and serving: E4M3 with one scale per tensor, which for activations is static."""

int8_static = Recipe.forward_only(
    Static(Quantizer(formats.per_tensor(formats.int8), symmetric=False)), formats.per_axis(formats.int8)
)
"""For QAT and serving: INT8 weights per channel, and INT8 activations with a static scale and zero point."""

# TransformerEngine's fixed signs: bit i of this mask is set for a minus.
_turn16 = Hadamard(16, [1 - 2 * (0xD7E8 >> i & 1) for i in range(16)])
_noisy = Quantizer(formats.nvfp4, rounding="stochastic")

nvfp4 = Recipe(
    forward=Dot(formats.nvfp4, formats.nvfp4_2d),
    dgrad=Dot(_noisy, formats.nvfp4_2d),
    wgrad=Dot(formats.nvfp4, _noisy, _turn16),
)
"""NVIDIA's pretraining recipe (arXiv 2509.25149), as `NVFP4BlockScaling` in NVIDIA/TransformerEngine."""

_best_rows, _best_tiles = (Quantizer(format, "four_over_six") for format in (formats.nvfp4, formats.nvfp4_2d))
_best_noisy = _best_rows.replace(rounding="stochastic")

nvfp4_four_over_six = Recipe(
    forward=Dot(_best_rows, _best_tiles),
    dgrad=Dot(_best_noisy, _best_tiles),
    wgrad=Dot(_best_rows, _best_noisy, _turn16),
)
"""`nvfp4` with Four Over Six (arXiv 2512.02010) on all six operands, as in mit-han-lab/fouroversix."""

_unclipped = Quantizer(formats.mxfp4, rounding="stochastic", prescale=0.75)
_unbiased = Dot(_unclipped, _unclipped, Hadamard(64, "keyed"))

mxfp4_unbiased = Recipe(Dot(None, None), _unbiased, _unbiased)
"""Training LLMs with MXFP4 (arXiv 2502.20586), as in amazon-science/mxfp4-llm: only the backward pass."""


# It clips a normal block where the squared error of FP4 is least. Pickles refer to it by this name.
_gaussian_scale = Deviation(2.92247856 / 6, 1e-8)
_quest = Quantizer(formats.mxfp4, _gaussian_scale)
_backward = _unbiased.replace(rotation=Hadamard(32, "keyed"))

quartet = Recipe(Dot(_quest, _quest, Hadamard(32)), _backward, _backward, requantize=True, clip_mask=True)
"""Quartet (arXiv 2505.14669), with the settings of `main_setup.sh` in IST-DASLab/Quartet."""

_eden = Eden(Quantizer(formats.nvfp4, target_max=6 / (0.93 * 17 / 16), scale_max=256), 128)
_corrected = Dot(_eden, _eden, Hadamard(128, "keyed"))

quartet2 = Recipe(Dot(_best_rows, _best_rows), _corrected, _corrected, requantize=True)
"""Quartet II (arXiv 2601.22813), after `schemes/quartet_2.py` in IST-DASLab/Quartet-II."""
