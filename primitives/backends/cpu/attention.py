"""Lays the operands of MXFP8 attention out for its kernels."""

import array
import math
from collections.abc import Callable, Sequence

import torch

from mxarray.core import packing
from mxarray.core.tensor import QuantizedTensor
from mxarray.primitives.backends.cpu.decode import dequantize
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.launch import launch
from mxarray.primitives.backends.cpu.kernels import attention as kernels
from mxarray.primitives.backends.cpu.kernels.attention import QUERIES, TILE


def _padded(q: QuantizedTensor, rows: int) -> torch.Tensor:
    """`[heads, tokens, width]` in float32."""
    x = dequantize(q, torch.float32).flatten(0, -3)
    counts = packing.shortfall(x.shape[1], rows), packing.shortfall(x.shape[2], QUERIES)
    return packing.extended(x, -2, *counts) if any(counts) else x


def _by_blocks(q: QuantizedTensor) -> torch.Tensor:
    return torch.unflatten(_padded(q, QUERIES), 1, (-1, QUERIES)).mT.contiguous()


def _cut(x: torch.Tensor, *shape: int) -> torch.Tensor:
    return x[:, : shape[-2], : shape[-1]].reshape(shape).contiguous()


def _run(
    source: Callable[[int], str],
    tasks: int,
    tensors: list[torch.Tensor],
    q: QuantizedTensor,
    v: QuantizedTensor,
    scale: float,
    is_causal: bool,
) -> None:
    (group, queries, width), (keys, value_width) = q.shape[-3:], v.shape[-2:]
    scales = array.array("f", [scale, scale * math.log2(math.e)])
    widths = [length + packing.shortfall(length, QUERIES) for length in (width, value_width)]
    sizes = (-(-queries // QUERIES), -(-keys // TILE), keys, group, *widths, 0 if is_causal else keys)
    arguments = (*sizes, scales.buffer_info()[0], *(tensor.data_ptr() for tensor in tensors))
    launch(
        [(compiler.kernel(source, 4 if compiler.host().has("avx512f") else 1), arguments)],
        tasks,
        q.shape[:-1].numel() * keys,
    )


def forward(
    q: QuantizedTensor, k: QuantizedTensor, v: QuantizedTensor, scale: float, is_causal: bool
) -> list[torch.Tensor]:
    queries, keys, values = _by_blocks(q), _padded(k, TILE), _padded(v, TILE)
    heads, blocks = queries.shape[:2]
    out, softmax = (queries.new_empty(heads, blocks, rows, QUERIES) for rows in (values.shape[-1], 2))
    _run(
        kernels.forward_source, heads * blocks, [queries, keys, values, out, softmax], q, v, scale, is_causal
    )
    top, total = (part.flatten(1)[..., None] for part in softmax.unbind(2))
    return [
        _cut(x, *q.shape[:-1], width)
        for x, width in ((top, 1), (total, 1), (out.mT.flatten(1, 2), v.shape[-1]))
    ]


def backward(
    operands: Sequence[QuantizedTensor], lse: torch.Tensor, delta: torch.Tensor, scale: float, is_causal: bool
) -> list[torch.Tensor]:
    q, do, k = operands[0], operands[1], operands[4]
    tensors = [*map(_by_blocks, operands[:2]), *(_padded(x, QUERIES) for x in operands[2:4])]
    tensors += [_padded(x, TILE) for x in operands[4:]]
    missing = 0, packing.shortfall(q.shape[-2], QUERIES)  # such a query gives every key a weight of zero
    tensors += [
        torch.nn.functional.pad(x.reshape(-1, q.shape[-2]), missing, value=value).contiguous()
        for x, value in ((lse, math.inf), (delta, 0))
    ]
    heads = len(tensors[0])
    dq, dk, dv = (x.new_zeros(heads, *x.shape[1:]) for x in (tensors[0], tensors[4], tensors[6]))
    _run(kernels.backward_source, heads, [*tensors, dq, dk, dv], q, operands[6], scale, is_causal)
    by_head = (_cut(x, *q.shape[:-2], k.shape[-2], like.shape[-1]) for x, like in ((dk, q), (dv, do)))
    return [_cut(dq.mT.flatten(1, 2), *q.shape), *(x.sum(-3, keepdim=True) for x in by_head)]
