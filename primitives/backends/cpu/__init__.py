"""Vectorised, threaded kernels, generated from the format record. Their bytes equal the reference's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor, stored
from mxarray.formats import e4m3, e8m0
from mxarray.formats.request import GIVEN, Encoding, Request
from mxarray.primitives.backends.base import PRODUCTS, Backend, Repertoire, is_ordinary
from mxarray.primitives.backends.cpu import decode, products, quantize, rotate, shortcut
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.kernels.tiles import PIECE

_REPERTOIRE = Repertoire(
    ("quantize", "dequantize", "rotate", *PRODUCTS),
    is_ordinary,
    ((e8m0, None), (torch.float32, None), (e4m3, "tensor")),
)


class Cpu(Backend):
    name = "cpu"
    device_type = "cpu"

    def __init__(self) -> None:
        host = compiler.host()
        self._usable = host.has("f16c") or host.triple.startswith(("aarch64", "arm64"))

    def refusal(self, primitive: str, *operands: Any, **params: Any) -> str | None:
        if not self._usable:
            return "the cpu kernels need a 64-bit Arm CPU, or an x86 CPU with F16C"
        encodings = params.get("encodings", ())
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

    def quantize(
        self, x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]
    ) -> list[QuantizedTensor]:
        return quantize.quantize(x, groups, requests)

    def shortcut(
        self, like: torch.Tensor, encoding: Encoding
    ) -> Callable[[torch.Tensor], QuantizedTensor] | None:
        return shortcut.plan(like, encoding)

    def rotate(
        self, x: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int, inverse: bool
    ) -> torch.Tensor:
        return rotate.rotate(x, groups, signs, axis, inverse)

    def dequantize(self, q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
        return decode.dequantize(q, dtype)

    def matmul(self, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        return products.matmul(a, b, bias, dtype)

    def grouped_matmul(self, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
        return products.grouped_matmul(a, b, groups, dtype)


BACKEND = Cpu()
