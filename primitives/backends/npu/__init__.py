"""Huawei Ascend, through torch_npu. Importing this does not import torch_npu."""

from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core.groups import Groups
from mxarray.core.layouts import Layout
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.formats import Format, e4m3, e8m0, mxfp4_dual
from mxarray.formats.request import Encoding, Request
from mxarray.primitives import factors
from mxarray.primitives.backends.base import PRODUCTS, Backend, Repertoire, is_ordinary
from mxarray.primitives.backends.emulated import Emulated
from mxarray.primitives.backends.npu import (
    calls,
    chips,
    dual_level,
    float8_products,
    gemm,
    int4_block_products,
    integer_products,
    mla,
    mx_decode,
    mx_products,
    mx_quantize,
    scaled_quantize,
    tiles,
    weight_only_products,
)

_REPERTOIRE = Repertoire(
    ("quantize", "dequantize", *PRODUCTS),
    is_ordinary,
    ((e8m0, None), (torch.float32, None), (e4m3, "tensor"), (mxfp4_dual.scale, mxfp4_dual.outer)),
)


def _family(call: calls.Call) -> Any:
    """The module with `refusal`, `matmul` and `grouped_matmul` for this kind of operands, or None."""
    a, b = call.a, call.b
    if not (isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor)):
        return weight_only_products
    if mxfp4_dual in (a.format, b.format):
        return dual_level
    if a.global_scale is not None or b.global_scale is not None:
        return None
    if a.format.is_mx and b.format.is_mx:
        return mx_products
    if factors.are_integers(a, b, call.by_group):
        return integer_products
    return next((family for family in (float8_products, int4_block_products) if family.takes(a, b)), None)


def _call(
    primitive: str, a: Operand, b: Operand, third: Any, *_: Any, dtype: torch.dtype = torch.int8
) -> calls.Call:
    grouped = primitive == "grouped_matmul"
    return calls.Call(a, b, None if grouped else third, dtype, grouped)


def _is_decoded_here(call: calls.Call) -> bool:
    """Few such products have a kernel, so even a forced backend decodes the operands of the rest."""
    return any(not isinstance(q, QuantizedTensor) or q.global_scale is not None for q in (call.a, call.b))


class Npu(Emulated):
    name = "npu"
    device_type = "npu"
    leaves_gaps = True

    def __init__(self, capabilities: chips.Capabilities | None = None) -> None:
        """With `capabilities`, `refusal` answers for a chip that need not be there."""
        self._capabilities = capabilities

    @property
    def capabilities(self) -> chips.Capabilities:
        return self._capabilities or chips.installed()

    def emulation(self, primitive: str, *operands: Any, **params: Any) -> str | None:
        if primitive == "mla_prolog":
            return mla.refusal(self.capabilities, *operands)
        if reason := _REPERTOIRE.refusal("npu", primitive, operands, params.get("encodings", ())):
            return reason
        if primitive == "quantize":
            reasons = (self._quantizer_refusal(operands[0], encoding) for encoding in params["encodings"])
            return next(filter(None, reasons), None)
        if primitive == "dequantize":
            return mx_decode.refusal(self.capabilities, operands[0])
        return self._product_refusal(_call(primitive, *operands, **params))

    def refusal(self, primitive: str, *operands: Any, **params: Any) -> str | None:
        if primitive in PRODUCTS and _is_decoded_here(_call(primitive, *operands, **params)):
            return self.capabilities.lacks("a product", chips=chips.ALL)
        return self.emulation(primitive, *operands, **params)

    def _product_refusal(self, call: calls.Call) -> str | None:
        if not any(isinstance(q, QuantizedTensor) for q in (call.a, call.b)):
            return self.capabilities.lacks("a product", chips=chips.ALL)
        if (family := _family(call)) is None:
            return f"the Ascend has no product of {call.a.format} and {call.b.format}"
        reason: str | None = family.refusal(self.capabilities, call)
        return reason

    def _kernels(self, call: calls.Call) -> Any:
        is_quantized = any(isinstance(q, QuantizedTensor) for q in (call.a, call.b))
        return (
            _family(call)
            if is_quantized
            and not (_REPERTOIRE.refusal("npu", "matmul", call[:2], ()) or self._product_refusal(call))
            else super()
        )

    def _quantizer_refusal(self, x: torch.Tensor, encoding: Encoding) -> str | None:
        if encoding.format == mxfp4_dual:
            return dual_level.quantizer_refusal(self.capabilities, x.dtype, encoding)
        if encoding.has_global_scale or encoding.rotation:
            return "the Ascend has no quantizer with a global scale or a rotation"
        if encoding.format.is_mx:
            return mx_quantize.refusal(self.capabilities, x.dtype, encoding)
        return scaled_quantize.refusal(self.capabilities, encoding)

    def scale_layout(self, format: Format) -> str:
        return "paired" if format.is_mx or format == mxfp4_dual else "plain"

    def as_weight(self, w: QuantizedTensor, partner: Format | None) -> QuantizedTensor:
        if w.format == mxfp4_dual:
            return dual_level.as_weight(w, partner)
        native = (
            w.format.is_mx
            and is_ordinary(w.format.element)
            and w.global_scale is None
            and not mx_products.refusal(self.capabilities, calls.Call(w, w, None, w.dtype, False))
        )
        return mx_products.as_weight(w, partner) if native else w

    def has_tiles(self, q: QuantizedTensor, layout: Layout) -> bool:
        return tiles.available(self.capabilities, q, layout)

    def to_device_tiles(self, q: QuantizedTensor, layout: Layout) -> torch.Tensor:
        return tiles.to_tiles(q, layout)

    def from_device_tiles(self, q: QuantizedTensor) -> torch.Tensor:
        return tiles.from_tiles(q)

    def quantize(
        self, x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]
    ) -> list[QuantizedTensor]:
        encodings = [request.encoding for request in requests if request.encoding.format.is_mx]
        fused = iter(mx_quantize.quantize(self.capabilities, x, groups, encodings) if encodings else ())

        def single(request: Request) -> QuantizedTensor:
            if request.encoding.format == mxfp4_dual:
                return dual_level.quantize(x, groups, request)
            return scaled_quantize.quantize(self.capabilities, x, groups, request)

        return [next(fused) if r.encoding.format.is_mx else single(r) for r in requests]

    def quantize_with_amax(
        self, x: torch.Tensor, groups: Groups | None, request: Request
    ) -> tuple[QuantizedTensor, torch.Tensor]:
        if request.scale is not None and request.encoding.format.scaling._is_plain_factor:
            return scaled_quantize.quantize_with_amax(x, groups, request)
        return Backend.quantize_with_amax(self, x, groups, request)

    def decode(self, q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
        return super().decode(q, dtype) if self.emulation("dequantize", q) else mx_decode.decode(q, dtype)

    def matmul(self, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        result: torch.Tensor = self._kernels(calls.Call(a, b, bias, dtype, False)).matmul(a, b, bias, dtype)
        return result

    def requantized_matmul(
        self, a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, zero_point: torch.Tensor
    ) -> torch.Tensor:
        return integer_products.requantized_matmul(a, b, bias, zero_point)

    def mla_prolog(self, operands: Any, settings: Any, in_place: bool) -> list[torch.Tensor]:
        return mla.prolog(operands, settings, in_place)

    def grouped_matmul(self, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
        result: torch.Tensor = self._kernels(calls.Call(a, b, None, dtype, True)).grouped_matmul(
            a, b, groups, dtype
        )
        return result

    def grouped_gemm(self, a: torch.Tensor, b: torch.Tensor, groups: Groups) -> torch.Tensor:
        if self.capabilities.chip not in chips.ALL:
            return super().grouped_gemm(a, b, groups)
        return gemm.grouped(a, b, groups)


BACKEND = Npu()
