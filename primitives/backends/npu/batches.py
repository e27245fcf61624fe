"""`npu_quant_matmul` with the library's contract: any batch dimensions, any bias and empty axes."""

import itertools
import math
from collections.abc import Callable

import torch

from mxarray.core.tensor import QuantizedTensor, map_parts
from mxarray.primitives import layouts
from mxarray.primitives.axes import as_one_matrix
from mxarray.primitives.matmul import result_shape

Product = Callable[[QuantizedTensor, QuantizedTensor, torch.Tensor | None, torch.dtype], torch.Tensor]
"""`(a, b, bias, dtype)` for two matrices with no empty axis, and a bias for each column."""


def _matrix(q: QuantizedTensor, position: tuple[int, ...]) -> QuantizedTensor:
    """The matrix that broadcasting puts at `position` of the result's batch."""
    index = tuple(
        i % length for i, length in zip(position[len(position) + 2 - q.ndim :], q.shape, strict=False)
    )
    return map_parts(lambda part: part[index], q) if index else q


def over_batch(
    product: Product, a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    shape = result_shape(a, b)
    if 0 in a.shape or 0 in b.shape:
        zeros = a.scales.new_zeros(shape, dtype=dtype)
        return zeros if bias is None else zeros.copy_(bias)
    if bias is not None and math.prod(bias.shape[:-1]) > 1:
        return (over_batch(product, a, b, None, torch.float32) + bias).to(dtype)
    bias = None if bias is None else bias.reshape(-1).expand(shape[-1]).contiguous()
    a, b = layouts.row_major(layouts.cleaned(a)), layouts.cleaned(b)
    if b.ndim == 2 and (rows := as_one_matrix(a)) is not None:
        return product(rows, b, bias, dtype).view(shape)
    # The operator's batches share one set of scales.
    b = b if b.ndim == 2 else layouts.row_major(b)
    positions = itertools.product(*map(range, shape[:-2]))
    return torch.stack([product(_matrix(a, at), _matrix(b, at), bias, dtype) for at in positions]).view(shape)
