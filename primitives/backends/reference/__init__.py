"""The definition of every primitive, in plain torch on any device."""

from collections.abc import Sequence

import torch

from mxarray.core.encoding import Job
from mxarray.core.formats import Format
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.primitives.backends.base import Backend
from mxarray.primitives.backends.reference import products, rotation, scaling
from mxarray.primitives.layouts import plain


class Reference(Backend):
    name = "reference"
    device_type = None

    def as_weight(self, w: QuantizedTensor, partner: Format | None) -> QuantizedTensor:
        return plain(w)

    def quantize(self, x: torch.Tensor, groups: Groups | None, jobs: Sequence[Job]) -> list[QuantizedTensor]:
        return [scaling.quantize(x, groups, *job) for job in jobs]

    def rotate(
        self, x: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int, inverse: bool
    ) -> torch.Tensor:
        return rotation.rotate(x, groups, signs, axis, inverse)

    def dequantize(self, q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
        return scaling.dequantize(q, dtype)

    def matmul(self, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        return products.matmul(a, b, bias, dtype)

    def grouped_matmul(self, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
        return products.grouped_matmul(a, b, groups, dtype)


BACKEND = Reference()
