"""The product with a prepared weight when no gradient is wanted: two plans, and no rule between them."""

from typing import Any

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand
from mxarray.formats import Quantizer, Request
from mxarray.primitives.backends.base import Multiply
from mxarray.training.plan import Product
from mxarray.training.prepared import PreparedWeight
from mxarray.transforms.rules.products import planned_product
from mxarray.transforms.rules.quantize_many import planned_many


def plan(x: torch.Tensor, w: PreparedWeight, groups: Groups | None, forward: Product) -> Multiply | None:
    """For operands of these signatures, if a built-in quantizer or none makes the left one."""
    request = forward.lhs
    if w.rotation_keys or not (
        isinstance(request, Request) and isinstance(request.quantizer, Quantizer | None)
    ):
        return None
    requests = [request]
    if (quantize := planned_many(x, groups, requests)) is None:
        return None
    multiply: Multiply | None = None

    def run(x: Any, w: Operand, groups: Groups | None) -> torch.Tensor:
        nonlocal multiply
        (a,) = quantize(x, groups, requests)
        if multiply is None:  # it takes a quantized operand to plan it
            multiply = planned_product(a, w, groups, forward.dtype) or forward
        return multiply(a, w, groups)

    return run
