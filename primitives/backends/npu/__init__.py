"""Huawei Ascend, through torch_npu. Importing this does not import torch_npu."""

from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core.encoding import Encoding
from mxarray.core.formats import Format
from mxarray.core.groups import Groups
from mxarray.core.layouts import Layout
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.primitives.backends.base import Backend
from mxarray.primitives.backends.npu import (
    batches,
    calls,
    chips,
    float_products,
    mx_products,
    mx_quantize,
    tiles,
)


class Npu(Backend):
    name = "npu"
    device_type = "npu"
    leaves_gaps = True

    def __init__(self, capabilities: chips.Capabilities | None = None) -> None:
        """With `capabilities`, `refusal` answers for a chip that need not be there."""
        self._capabilities = capabilities

    @property
    def capabilities(self) -> chips.Capabilities:
        return self._capabilities or chips.installed()

    def refusal(self, primitive: str, *operands: Any, **params: Any) -> str | None:
        if primitive == "quantize":
            reasons = (
                mx_quantize.refusal(self.capabilities, operands[0].dtype, e) for e in params["encodings"]
            )
            return next(filter(None, reasons), None)
        if primitive == "dequantize":
            return "the npu backend has no decoding kernel"
        a, b = operands[:2]
        if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor):
            return mx_products.refusal(self.capabilities, a, b)
        return self.capabilities.lacks("a product", chips=("950", "A2", "A3"))

    def scale_layout(self, format: Format) -> str:
        return "paired"

    def as_weight(self, w: QuantizedTensor, partner: Format | None) -> QuantizedTensor:
        return w if mx_products.refusal(self.capabilities, w, w) else mx_products.as_weight(w, partner)

    def has_tiles(self, q: QuantizedTensor, layout: Layout) -> bool:
        return tiles.available(self.capabilities, q, layout)

    def to_device_tiles(self, q: QuantizedTensor, layout: Layout) -> torch.Tensor:
        return tiles.to_tiles(q, layout)

    def from_device_tiles(self, q: QuantizedTensor) -> torch.Tensor:
        return tiles.from_tiles(q)

    def quantize(
        self, x: torch.Tensor, groups: Groups | None, encodings: Sequence[Encoding]
    ) -> list[QuantizedTensor]:
        return mx_quantize.quantize(self.capabilities, x, groups, encodings)

    def matmul(self, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor):
            return batches.over_batch(mx_products.matmul, a, b, bias, dtype)
        return float_products.matmul(a, b, bias, dtype)

    def grouped_matmul(self, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
        if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor):
            a, b = mx_products.paired(a), mx_products.paired(b) if b.ndim == 2 else b
            return calls.over_groups(mx_products.grouped_matmul, a, b, groups, dtype)
        return calls.over_groups(
            float_products.grouped_matmul, *float_products.decoded(a, b, dtype), groups, dtype
        )


BACKEND = Npu()
