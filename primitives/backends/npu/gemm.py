"""The grouped product of plain operands, which every emulated grouped product ends in."""

import torch

from mxarray.core.groups import Groups
from mxarray.primitives.backends.npu import calls, dtypes


def _product(x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor, _: torch.dtype) -> torch.Tensor:
    if weight.ndim == 2:
        return calls.grouped_matmul(dtypes.dense(x.mT).mT, dtypes.dense(weight), ends)
    weight = dtypes.dense(weight.mT).mT if weight.mT.is_contiguous() else dtypes.dense(weight)
    return calls.grouped_matmul(dtypes.dense(x), weight, ends)


def grouped(a: torch.Tensor, b: torch.Tensor, groups: Groups) -> torch.Tensor:
    return calls.over_groups(_product, a, b, groups, a.dtype)
