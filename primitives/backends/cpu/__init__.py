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
from mxarray.primitives.backends.cpu import decode, products, quantize, refusals, rotate, search, shortcut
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
        encodings = [e for e in params.get("encodings", ()) if not search.takes(e)]
        return refusals.refusal(primitive, operands, encodings)

    def quantize(
        self, x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]
    ) -> list[QuantizedTensor]:
        routes, results = [search if search.takes(r.encoding) else quantize for r in requests], {}
        for route in dict.fromkeys(routes):
            results[route] = iter(
                route.quantize(
                    x, groups, [r for r, own in zip(requests, routes, strict=True) if own is route]
                )
            )
        return [next(results[route]) for route in routes]

    def shortcut(
        self, like: torch.Tensor, encoding: Encoding
    ) -> Callable[[torch.Tensor], QuantizedTensor] | None:
        return None if search.takes(encoding) else shortcut.plan(like, encoding)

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
