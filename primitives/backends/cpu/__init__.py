"""Vectorised, threaded kernels, generated from the format record. Their bytes equal the reference's."""

from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core.encoding import Encoding
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.primitives.backends.base import Backend
from mxarray.primitives.backends.cpu import decode, products, quantize
from mxarray.primitives.backends.cpu.jit import compiler


class Cpu(Backend):
    name = "cpu"
    device_type = "cpu"

    def __init__(self) -> None:
        host = compiler.host()
        self._usable = host.has("f16c") or host.triple.startswith(("aarch64", "arm64"))

    def refusal(self, primitive: str, *operands: Any, **params: Any) -> str | None:
        if not self._usable:
            return "the cpu kernels need a 64-bit Arm CPU, or an x86 CPU with F16C"
        along_rows = [e.format for e in params.get("encodings", ()) if e.axis == -1]
        for q in operands:
            if isinstance(q, QuantizedTensor) and q.axis == (-2 if q.transposed else -1):
                along_rows.append(q.format)
        for format in along_rows:
            if format.block % 8:
                return (
                    f"along the last axis the cpu kernels need a multiple of 8 as block, got {format.block}"
                )
        return None

    def quantize(
        self, x: torch.Tensor, groups: Groups | None, encodings: Sequence[Encoding]
    ) -> list[QuantizedTensor]:
        return quantize.quantize(x, groups, encodings)

    def dequantize(self, q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
        return decode.dequantize(q, dtype)

    def matmul(self, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        return products.matmul(a, b, bias, dtype)

    def grouped_matmul(self, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
        return products.grouped_matmul(a, b, groups, dtype)


BACKEND = Cpu()
