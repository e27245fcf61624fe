"""Triton kernels for the MX formats and NVFP4. Their quantizers' bytes equal the reference's.

No launch depends on a value in device memory, so a CUDA graph can capture them.
"""

from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.formats.request import Request
from mxarray.primitives.backends.base import Backend

try:
    from mxarray.primitives.backends.cuda import decode, products, quantize, refusals, rotate
    from mxarray.primitives.backends.cuda.kernels import floats
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "triton":
        raise
    raise ImportError(
        "backend: 'cuda' needs Triton, which is not installed. Install the cuda extra: "
        "pip install 'mxarray[cuda]'."
    ) from error


class Cuda(Backend):
    name = "cuda"

    def __init__(self) -> None:
        self.device_type = "cpu" if floats.INTERPRETED else "cuda"

    def refusal(self, primitive: str, *operands: Any, **params: Any) -> str | None:
        return refusals.of_device(operands[0].device) or refusals.of_call(primitive, *operands, **params)

    def quantize(
        self, x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]
    ) -> list[QuantizedTensor]:
        return quantize.quantize(x, groups, requests)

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


BACKEND = Cuda()
