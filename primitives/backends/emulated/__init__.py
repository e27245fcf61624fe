"""Every format on any device, by ordinary operators on whole tensors and with no read of the device.

This is the one portable implementation. `reference` replaces its rounding and its products with plainer ones.
"""

from collections.abc import Sequence

import torch

from mxarray.core.blocks import zero_past_groups
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.formats import Format
from mxarray.formats.request import Request
from mxarray.primitives.backends.base import Backend
from mxarray.primitives.backends.emulated import gemm, gradients, products, quantize, rotation
from mxarray.primitives.layouts import plain


class Emulated(Backend):
    name = "emulated"
    device_type: str | None = None

    def as_weight(self, w: QuantizedTensor, partner: Format | None) -> QuantizedTensor:
        return plain(w)

    def quantize(
        self, x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]
    ) -> list[QuantizedTensor]:
        return quantize.quantize(x, groups, requests)

    def quantize_with_amax(
        self, x: torch.Tensor, groups: Groups | None, request: Request
    ) -> tuple[QuantizedTensor, torch.Tensor]:
        return quantize.quantize_with_amax(x, groups, request)

    def quantize_gradients(
        self, x: torch.Tensor, q: QuantizedTensor, cotangent: torch.Tensor, wanted: tuple[str, ...]
    ) -> list[torch.Tensor]:
        return gradients.gradients(x, q, cotangent, wanted)

    def rotate(
        self, x: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int, inverse: bool
    ) -> torch.Tensor:
        return rotation.rotate(x, groups, signs, axis, inverse)

    def decode(self, q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
        """`dequantize`, with arbitrary rows past the last group."""
        return quantize.decode(q, dtype)

    def dequantize(self, q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
        return zero_past_groups(self.decode(q, dtype), q.groups).contiguous()

    def matmul(self, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        return products.matmul(self.dequantize, a, b, bias, dtype)

    def grouped_matmul(self, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
        # Unread group sizes may differ from an operand's own, which must not expose the rows past those.
        shared = all(
            q.groups is None or q.groups.ends.data_ptr() == groups.ends.data_ptr()
            for q in (a, b)
            if isinstance(q, QuantizedTensor)
        )
        return products.grouped_matmul(self.decode if shared else self.dequantize, a, b, groups, dtype)

    def grouped_gemm(self, a: torch.Tensor, b: torch.Tensor, groups: Groups) -> torch.Tensor:
        return gemm.grouped(a, b, groups)


BACKEND = Emulated()
