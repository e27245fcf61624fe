"""Functional arrays for low-precision training and inference."""

from mxarray.core import startup as _startup  # noqa: F401  (before anything imports torch)

# isort: split
from mxarray import attention_recipes, distributed, nn, optim, random, recipes
from mxarray.analysis import analyze
from mxarray.analysis import html as _html
from mxarray.attention.function import attention
from mxarray.attention.recipe import AttentionRecipe
from mxarray.calibration.gptq import gptq
from mxarray.checkpoints import open_checkpoint
from mxarray.core import record as _record
from mxarray.core.errors import CapabilityError, FallbackWarning
from mxarray.core.groups import Groups
from mxarray.core.layouts import ND, NZ
from mxarray.core.tensor import QuantizedTensor
from mxarray.files import load, save
from mxarray.formats import (
    Codebook,
    Element,
    Format,
    Hadamard,
    Integer,
    Minifloat,
    Part,
    Quantizer,
    Scaling,
    e1m2,
    e2m1,
    e2m3,
    e3m2,
    e4m3,
    e5m2,
    e8m0,
    hif4,
    hif8,
    int2,
    int3,
    int4,
    int6,
    int8,
    mxfp4,
    mxfp4_dual,
    mxfp6_e2m3,
    mxfp6_e3m2,
    mxfp8,
    mxfp8_e5m2,
    mxint8,
    nf4,
    nvfp4,
    nvfp4_2d,
    per_axis,
    per_block,
    per_tensor,
    ue5m3,
)
from mxarray.interop import from_numpy, to_numpy
from mxarray.mla.cache import MLACache
from mxarray.mla.prolog import mla_prolog
from mxarray.mla.weights import MLAWeights
from mxarray.primitives.backends.selection import backend
from mxarray.primitives.layouts import portable as _portable
from mxarray.primitives.memory import release_memory
from mxarray.routing import combine, dispatch
from mxarray.testing.check_vjp import check_vjp
from mxarray.training.adaptive import Adaptive
from mxarray.training.clipping import clipped
from mxarray.training.delayed import Delayed
from mxarray.training.eden import Eden
from mxarray.training.einsum import einsum
from mxarray.training.fused import Fused
from mxarray.training.learned import Learned
from mxarray.training.plan import Plan
from mxarray.training.prepared import PreparedWeight, prepare
from mxarray.training.project import init, project
from mxarray.training.recipe import Dot, Recipe
from mxarray.training.site import Site
from mxarray.training.static import Static
from mxarray.training.variables import Variables, advance
from mxarray.transforms.custom_jvp import custom_jvp
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.functional import grad, jit, jvp, stop_gradient, value_and_grad, vjp, vmap
from mxarray.transforms.rules import index as _indexing
from mxarray.transforms.rules import parts as _parts
from mxarray.transforms.rules import shapes as _shapes
from mxarray.transforms.rules.join import concatenate, stack
from mxarray.transforms.rules.layouts import reblock, to_layout, to_scale_layout
from mxarray.transforms.rules.products import grouped_matmul, matmul
from mxarray.transforms.rules.quantize import dequantize, quantize
from mxarray.transforms.rules.quantize_many import call_quantizer as _call_quantizer
from mxarray.transforms.rules.quantize_many import quantize_many
from mxarray.transforms.rules.rotate import apply_rotation as _apply_rotation
from mxarray.transforms.rules.truncate import truncate_scales

__version__ = "0.1.0"

__all__ = [
    "ND",
    "NZ",
    "Adaptive",
    "AttentionRecipe",
    "CapabilityError",
    "Codebook",
    "Delayed",
    "Dot",
    "Eden",
    "Element",
    "FallbackWarning",
    "Format",
    "Fused",
    "Groups",
    "Hadamard",
    "Integer",
    "Learned",
    "MLACache",
    "MLAWeights",
    "Minifloat",
    "Part",
    "Plan",
    "PreparedWeight",
    "QuantizedTensor",
    "Quantizer",
    "Recipe",
    "Scaling",
    "Site",
    "Static",
    "Variables",
    "advance",
    "analyze",
    "attention",
    "attention_recipes",
    "backend",
    "check_vjp",
    "clipped",
    "combine",
    "concatenate",
    "custom_jvp",
    "custom_vjp",
    "dequantize",
    "dispatch",
    "distributed",
    "e1m2",
    "e2m1",
    "e2m3",
    "e3m2",
    "e4m3",
    "e5m2",
    "e8m0",
    "einsum",
    "from_numpy",
    "gptq",
    "grad",
    "grouped_matmul",
    "hif4",
    "hif8",
    "init",
    "int2",
    "int3",
    "int4",
    "int6",
    "int8",
    "jit",
    "jvp",
    "load",
    "matmul",
    "mla_prolog",
    "mxfp4",
    "mxfp4_dual",
    "mxfp6_e2m3",
    "mxfp6_e3m2",
    "mxfp8",
    "mxfp8_e5m2",
    "mxint8",
    "nf4",
    "nn",
    "nvfp4",
    "nvfp4_2d",
    "open_checkpoint",
    "optim",
    "per_axis",
    "per_block",
    "per_tensor",
    "prepare",
    "project",
    "quantize",
    "quantize_many",
    "random",
    "reblock",
    "recipes",
    "release_memory",
    "save",
    "stack",
    "stop_gradient",
    "to_layout",
    "to_numpy",
    "to_scale_layout",
    "truncate_scales",
    "ue5m3",
    "value_and_grad",
    "vjp",
    "vmap",
]

_record.METHODS.update(
    from_parts=_parts.from_parts,
    to=_parts.to,
    index=_indexing.index,
    reshape=_shapes.reshape,
    permute=_shapes.permute,
    dequantize=dequantize,
    quantize=_call_quantizer,
    rotate=_apply_rotation,
    matmul=matmul,
    portable=_portable,
    html=_html,
)
