"""Vectorised, threaded kernels, generated from the format record. Their bytes equal the reference's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor, geometry, stored
from mxarray.formats.request import GIVEN, Encoding, Job
from mxarray.primitives.backends.base import Backend
from mxarray.primitives.backends.cpu import decode, products, quantize, rotate, shortcut
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.kernels.tiles import PIECE


class Cpu(Backend):
    name = "cpu"
    device_type = "cpu"

    def __init__(self) -> None:
        host = compiler.host()
        self._usable = host.has("f16c") or host.triple.startswith(("aarch64", "arm64"))

    def refusal(self, primitive: str, *operands: Any, **params: Any) -> str | None:
        if not self._usable:
            return "the cpu kernels need a 64-bit Arm CPU, or an x86 CPU with F16C"
        blockings = [Geometry((), e.format, max(e.axis, -2), None) for e in params.get("encodings", ())]
        blockings += [geometry(stored(q)) for q in operands if isinstance(q, QuantizedTensor)]
        is_measured = all(encoding.scale_rule != GIVEN for encoding in params.get("encodings", ()))
        for blocking in blockings:
            span = blocking.spans.get(-1) or 0
            if span % 8:
                return f"along the last axis the cpu kernels need a multiple of 8 as block, got {span}"
            if span > PIECE and not (blocking.block.is_mx and blocking.block.run and is_measured):
                return f"along the last axis the cpu kernels need a block of at most {PIECE}, got {span}"
        return None

    def quantize(self, x: torch.Tensor, groups: Groups | None, jobs: Sequence[Job]) -> list[QuantizedTensor]:
        return quantize.quantize(x, groups, jobs)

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
