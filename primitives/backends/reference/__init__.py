"""The oracle of every backend: rounding by table lookup, and one float32 product for each group."""

from collections.abc import Sequence

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.formats.request import Request
from mxarray.primitives.backends.base import Backend
from mxarray.primitives.backends.emulated import Emulated, quantize
from mxarray.primitives.backends.reference import codes, products
from mxarray.primitives.layouts import plain


class Reference(Emulated):
    name = "reference"

    def quantize(
        self, x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]
    ) -> list[QuantizedTensor]:
        return quantize.quantize(x, groups, requests, codes.encode)

    def quantize_with_amax(
        self, x: torch.Tensor, groups: Groups | None, request: Request
    ) -> tuple[QuantizedTensor, torch.Tensor]:
        return Backend.quantize_with_amax(self, x, groups, request)

    def decode(self, q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
        return quantize.multiplied_out(plain(q), dtype)

    def matmul(self, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        return products.matmul(self.dequantize, a, b, bias, dtype)

    def grouped_matmul(self, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
        return products.grouped_matmul(self.dequantize, a, b, groups, dtype)


BACKEND = Reference()
