"""Elements, scalings, and the formats that pair them. Only this folder and the kernels tell them apart."""

from mxarray.formats.codebook import Codebook, nf4
from mxarray.formats.element import Element
from mxarray.formats.floats import FloatScale
from mxarray.formats.format import (
    Block,
    Format,
    mxfp4,
    mxfp6_e2m3,
    mxfp6_e3m2,
    mxfp8,
    mxfp8_e5m2,
    mxint8,
    nvfp4,
    nvfp4_2d,
    per_axis,
    per_block,
    per_tensor,
)
from mxarray.formats.hadamard import Hadamard
from mxarray.formats.hif4 import HiF4, hif4
from mxarray.formats.hifloat8 import HiFloat8, hif8
from mxarray.formats.integer import Integer, int2, int3, int4, int6, int8
from mxarray.formats.minifloat import Minifloat, e1m2, e2m1, e2m3, e3m2, e4m3, e5m2, ue5m3
from mxarray.formats.mx import NAN_SCALE, PowerOfTwo, e8m0
from mxarray.formats.mxfp4_dual import DualLevel, mxfp4_dual
from mxarray.formats.quantizer import Quantizer, QuantizerLike
from mxarray.formats.request import Request
from mxarray.formats.scaling import Part, Scaling
from mxarray.formats.two_level import MinifloatScale

__all__ = [
    "NAN_SCALE",
    "Block",
    "Codebook",
    "DualLevel",
    "Element",
    "FloatScale",
    "Format",
    "Hadamard",
    "HiF4",
    "HiFloat8",
    "Integer",
    "Minifloat",
    "MinifloatScale",
    "Part",
    "PowerOfTwo",
    "Quantizer",
    "QuantizerLike",
    "Request",
    "Scaling",
    "e1m2",
    "e2m1",
    "e2m3",
    "e3m2",
    "e4m3",
    "e5m2",
    "e8m0",
    "hif4",
    "hif8",
    "int2",
    "int3",
    "int4",
    "int6",
    "int8",
    "mxfp4",
    "mxfp4_dual",
    "mxfp6_e2m3",
    "mxfp6_e3m2",
    "mxfp8",
    "mxfp8_e5m2",
    "mxint8",
    "nf4",
    "nvfp4",
    "nvfp4_2d",
    "per_axis",
    "per_block",
    "per_tensor",
    "ue5m3",
]
