"""Products with a plain operand or a global scale, as in NVFP4: decoded for the ordinary matmul."""

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.primitives import factors
from mxarray.primitives.backends.npu import calls, dtypes
from mxarray.primitives.backends.npu.chips import ALL, Capabilities
from mxarray.primitives.backends.reference.products import values


def refusal(capabilities: Capabilities, _: calls.Call) -> str | None:
    return capabilities.lacks("a product", chips=ALL)


def _decoded(a: Operand, b: Operand, dtype: torch.dtype, by_group: bool) -> factors.Factors:
    """In the result's dtype if that holds both operands exactly. The device sums in float32 either way."""
    if dtype == torch.bfloat16 and factors.fit_bfloat16(a, b, by_group):
        a, b, rows, columns = factors.factored(a, b, by_group)
        return factors.Factors(values(a, dtype), values(b, dtype), rows, columns)
    plain = all(not isinstance(x, QuantizedTensor) and x.dtype == dtype for x in (a, b))
    working = dtype if plain else torch.float32
    return factors.Factors(values(a, working), values(b, working), None, None)


def matmul(a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    left, right, rows, columns = _decoded(a, b, dtype if bias is None else torch.float32, False)
    with torch.autocast(a.device.type, enabled=False):
        return factors.finish(left @ right, rows, columns, bias, dtype).contiguous()


def _grouped(x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor, _: torch.dtype) -> torch.Tensor:
    if weight.ndim == 2:
        return calls.grouped_matmul(dtypes.dense(x.mT).mT, dtypes.dense(weight), ends)
    weight = dtypes.dense(weight.mT).mT if weight.mT.is_contiguous() else dtypes.dense(weight)
    return calls.grouped_matmul(dtypes.dense(x), weight, ends)


def grouped_matmul(a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
    parts = _decoded(a, b, dtype, b.ndim == 2)
    return factors.finish_groups(
        calls.over_groups(_grouped, parts.a, parts.b, groups, parts.a.dtype), parts, groups, dtype
    )
