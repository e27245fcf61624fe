"""Vectorised, threaded kernels, generated from the format record. Their bytes equal the reference's."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core.groups import Groups, count_of
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.formats.request import Request
from mxarray.primitives import factors, plans
from mxarray.primitives.backends import reference
from mxarray.primitives.backends.base import Backend, Decode, Multiply
from mxarray.primitives.backends.cpu import (
    adamw,
    attention,
    clipping,
    decode,
    products,
    quantize,
    refusals,
    rotate,
    routes,
    routing,
)
from mxarray.primitives.backends.cpu.jit import compiler


class Cpu(Backend):
    name = "cpu"
    device_type = "cpu"

    def __init__(self) -> None:
        self._unusable = compiler.refusal()

    def refusal(self, primitive: str, *operands: Any, **params: Any) -> str | None:
        if self._unusable:
            return self._unusable
        if primitive in ("attention", "routing"):
            return None
        if primitive == "scale_rule":
            return routes.rule_refusal(*operands)
        if primitive == "clipped":
            return clipping.refusal(*operands)
        if primitive == "adamw":
            return adamw.refusal(*operands)
        reasons = [refusals.refusal(primitive, (), ())]
        reasons += map(routes.encoding_refusal, params.get("encodings", ()))
        reasons += [
            routes.operand_refusal(primitive, q) for q in operands if not routes.is_general(primitive, q)
        ]
        return next(filter(None, reasons), None)

    def quantize(
        self, x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]
    ) -> list[QuantizedTensor]:
        signature = x.shape, x.dtype, count_of(groups), *[request.signature for request in requests]
        return plans.find(routes.plan, signature, x, groups, requests)(x, groups, requests)

    plan_quantize = staticmethod(routes.plan)

    def quantize_with_amax(
        self, x: torch.Tensor, groups: Groups | None, request: Request
    ) -> tuple[QuantizedTensor, torch.Tensor]:
        if x.numel() == 0:
            return super().quantize_with_amax(x, groups, request)
        if routes.planner(request.encoding) is quantize.plan:
            return quantize.quantize_with_amax(x, groups, request)
        return self.quantize(x, groups, [request])[0], quantize.amax(x, groups)

    def quantize_gradients(
        self, x: torch.Tensor, q: QuantizedTensor, cotangent: torch.Tensor, wanted: tuple[str, ...]
    ) -> list[torch.Tensor]:
        return routes.quantize_gradients(x, q, cotangent, wanted)

    def rotate(
        self, x: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int, inverse: bool
    ) -> torch.Tensor:
        return rotate.rotate(x, groups, signs, axis, inverse)

    def pulled_back(
        self, g: torch.Tensor, mask: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int
    ) -> torch.Tensor:
        return rotate.rotate(g, groups, signs, axis, True, mask)

    clipped = staticmethod(clipping.clipped)
    plan_sort = staticmethod(routing.plan_sort)
    plan_sum = staticmethod(routing.plan_sum)
    adamw = staticmethod(adamw.step)
    attention_gradients = staticmethod(attention.backward)
    attention = staticmethod(attention.forward)

    def dequantize(self, q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
        return routes.dequantize(q, dtype)

    def plan_dequantize(self, q: QuantizedTensor, dtype: torch.dtype) -> Decode | None:
        return decode.plan(q, dtype) if routes.is_general("dequantize", q) else None

    def plan_product(
        self, a: Operand, b: Operand, groups: Groups | None, dtype: torch.dtype
    ) -> Multiply | None:
        primitive = "matmul" if groups is None else "grouped_matmul"
        if routes.is_general(primitive, a) and routes.is_general(primitive, b):
            return products.plan(a, b, groups, dtype)
        return functools.partial(self._product, dtype)

    def _product(self, dtype: torch.dtype, a: Operand, b: Operand, groups: Groups | None) -> torch.Tensor:
        return self.matmul(a, b, None, dtype) if groups is None else self.grouped_matmul(a, b, groups, dtype)

    def matmul(self, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        if not (routes.is_general("matmul", a) and routes.is_general("matmul", b)):
            if factors.are_integers(a, b):  # their sums must be exact
                return reference.BACKEND.matmul(a, b, bias, dtype)
            a, b = routes.for_product("matmul", a), routes.for_product("matmul", b)
        return products.matmul(a, b, bias, dtype)

    def grouped_matmul(self, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
        if not (routes.is_general("grouped_matmul", a) and routes.is_general("grouped_matmul", b)):
            if factors.are_integers(a, b, b.ndim == 2):
                return reference.BACKEND.grouped_matmul(a, b, groups, dtype)
            a, b = routes.for_product("grouped_matmul", a), routes.for_product("grouped_matmul", b)
        return products.grouped_matmul(a, b, groups, dtype)


BACKEND = Cpu()
