"""What the general kernels were written for."""

from collections.abc import Sequence

import torch

from mxarray.core.geometry import Geometry
from mxarray.core.tensor import QuantizedTensor, stored
from mxarray.formats import e4m3, e8m0
from mxarray.formats.request import GIVEN, Encoding
from mxarray.primitives.backends.base import PRODUCTS, Repertoire, is_ordinary
from mxarray.primitives.backends.cpu.kernels.tiles import PIECE

_REPERTOIRE = Repertoire(
    ("quantize", "dequantize", "rotate", *PRODUCTS),
    is_ordinary,
    ((e8m0, None), (torch.float32, None), (e4m3, "tensor")),
)


def refusal(primitive: str, operands: Sequence[object], encodings: Sequence[Encoding]) -> str | None:
    if reason := _REPERTOIRE.refusal("cpu", primitive, operands, encodings):
        return reason
    blocked = [(e.format, max(e.axis, -2), e.scale_rule != GIVEN) for e in encodings]
    blocked += [(q.format, stored(q).axis, True) for q in operands if isinstance(q, QuantizedTensor)]
    for format, axis, is_measured in blocked:
        span = Geometry((), format, axis, None).spans.get(-1) or 0
        if span % 8:
            return f"along the last axis the cpu kernels need a multiple of 8 as block, got {span}"
        if span > PIECE and not (format.is_mx and format.run and is_measured):
            return f"along the last axis the cpu kernels need a block of at most {PIECE}, got {span}"
    return None
