"""What the general kernels were written for."""

from collections.abc import Sequence

from mxarray.core.geometry import Geometry
from mxarray.core.tensor import QuantizedTensor, stored
from mxarray.formats.request import Encoding
from mxarray.primitives.backends.base import PRODUCTS, Repertoire
from mxarray.primitives.backends.cpu.kernels import codes, scales
from mxarray.primitives.backends.cpu.kernels import quantize as fused
from mxarray.primitives.backends.cpu.kernels.tiles import PIECE

_REPERTOIRE = Repertoire(
    ("quantize", "quantize_gradients", "dequantize", "rotate", *PRODUCTS),
    codes.takes,
    scales.takes,
    takes_given_outer=True,
)


def refusal(primitive: str, operands: Sequence[object], encodings: Sequence[Encoding]) -> str | None:
    if reason := _REPERTOIRE.refusal("cpu", primitive, operands, encodings):
        return reason
    for e in encodings:
        if e.has_outer and not (e.format.is_two_level or fused.takes(e)):
            return f"the cpu backend has no kernel for these options of {e.format} under a global scale"
        if fused.takes(e) and e.axis == -1 and (length := e.format.outer_extent.along or 0) > PIECE:
            return f"along the last axis the cpu kernels need an outer of at most {PIECE}, got {length}"
    blocked = [(e.format, max(e.axis, -2), fused.takes(e)) for e in encodings]
    blocked += [(q.format, stored(q).axis, True) for q in operands if isinstance(q, QuantizedTensor)]
    for format, axis, is_fused in blocked:
        span = Geometry((), format, axis, None).spans.get(-1) or 0
        if span % 8:
            return f"along the last axis the cpu kernels need a multiple of 8 as block, got {span}"
        if span > PIECE and not (format.is_mx and format.run and is_fused):
            return f"along the last axis the cpu kernels need a block of at most {PIECE}, got {span}"
    return None
