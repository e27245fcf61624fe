"""Products, one decoded panel at a time, so that no decoded copy of a whole operand exists."""

import functools
import itertools
import math
from collections.abc import Iterator

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor, map_parts, stored
from mxarray.primitives.axes import as_one_matrix
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.decode import dequantize
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.panels import Panels

_PANEL_ELEMENTS = 1 << 21
_NARROWEST_PANEL = 256
_SMALL_MATRIX = 1 << 15


@functools.cache
def has_bfloat16_gemm() -> bool:
    host = compiler.host()
    return bool(torch.backends.mkldnn.is_available()) and (host.has("avx512bf16") or host.has("amx-bf16"))


def _pieces(whole: range, depth: int) -> Iterator[range]:
    """Even pieces of `whole`, each of which makes one panel with `depth`."""
    count = -(-len(whole) // max(_PANEL_ELEMENTS // depth, _NARROWEST_PANEL))
    size = -(-len(whole) // (32 * count)) * 32
    return (whole[start : start + size] for start in range(0, len(whole), size))


class _Product:
    def __init__(self, a: Operand, b: Operand, dtype: torch.dtype, has_bias: bool = False) -> None:
        self._a, self._b, self._columns = Panels("a", a), Panels("b", b), range(b.shape[-1])
        # A bfloat16 GEMM sums in float32 and rounds once, which is the whole job only for a bfloat16 result.
        narrow = dtype == torch.bfloat16 and not has_bias and self._a.fits_bfloat16 and self._b.fits_bfloat16
        self._dtype = torch.bfloat16 if narrow and has_bfloat16_gemm() else torch.float32

    def fill(
        self, out: torch.Tensor, i: int, j: int, rows: range, inner: range, bias: torch.Tensor | None = None
    ) -> None:
        """`out = a[i][rows, inner] @ b[j][inner, :] + bias`"""
        if not (rows and inner and self._columns):
            out.zero_() if bias is None else out.copy_(bias)
            return
        column_pieces = list(_pieces(self._columns, len(inner)))
        right = None
        for down in _pieces(rows, len(inner)):
            left = self._a.take(i, down, inner, self._dtype)
            for across in column_pieces:
                if right is None or len(column_pieces) > 1:
                    right = self._b.take(j, inner, across, left.dtype)
                if left.dtype != right.dtype:
                    left, right = (
                        self._a.converted(left, torch.float32),
                        self._b.converted(right, torch.float32),
                    )
                window = (
                    slice(down.start - rows.start, down.stop - rows.start),
                    slice(across.start, across.stop),
                )
                _multiply(out[window], left, right, None if bias is None else bias[window])


def _multiply(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> None:
    direct = out.dtype == left.dtype and (out.dtype == torch.float32 or out.is_contiguous())
    result = out if direct else memory.scratch("out", out.shape[0], out.shape[1], left.dtype)
    if not direct and left.dtype == torch.bfloat16:  # oneDNN wants a contiguous result
        result = result.as_strided(out.shape, (out.shape[1], 1))
    torch.mm(left, right, out=result)
    if bias is not None:
        result.add_(bias)
    if not direct:
        out.copy_(result)


def grouped_matmul(a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
    spans = list(itertools.starmap(range, itertools.pairwise([0, *groups.ends.tolist()])))
    product, (height, depth) = _Product(a, b, dtype), a.shape
    if b.ndim == 2:
        out = memory.empty((len(spans), height, b.shape[-1]), dtype)
        for group, span in enumerate(spans):
            product.fill(out[group], 0, 0, range(height), span)
        return out
    out = memory.empty((height, b.shape[-1]), dtype)
    for group, span in enumerate(spans):
        if span:
            product.fill(out[span.start : span.stop], 0, group, span, range(depth))
    out[spans[-1].stop :].zero_()
    return out


def _gathered(operand: Operand, matrices: torch.Tensor) -> torch.Tensor:
    """Some matrices of a stack, in float32."""

    batch = operand.shape[:-2]

    def pick(part: torch.Tensor) -> torch.Tensor:
        return part[torch.unravel_index(matrices, batch)] if batch else part[None]

    if not isinstance(operand, QuantizedTensor):
        return pick(operand).float()
    values = dequantize(map_parts(pick, stored(operand)), torch.float32)
    return values.mT if operand.transposed else values


def matmul(a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    (height, depth), width = a.shape[-2:], b.shape[-1]
    numbers = (torch.arange(math.prod(x.shape[:-2]), device="cpu").view(x.shape[:-2]) for x in (a, b))
    of_a, of_b = torch.broadcast_tensors(*numbers)
    result = memory.empty((*of_a.shape, height, width), dtype)
    if result.numel() == 0:
        return result
    if math.prod(b.shape[:-2]) == 1 and (rows := as_one_matrix(a)) is not None:
        out = result.view(-1, width)
        bias = None if bias is None else bias.expand(result.shape).reshape(out.shape)
        _Product(rows, b, dtype, bias is not None).fill(out, 0, 0, range(len(out)), range(depth), bias)
        return result
    out, of_a, of_b = result.view(-1, height, width), of_a.flatten(), of_b.flatten()
    bias = None if bias is None else bias.expand(result.shape).reshape(out.shape)
    size = max(height * depth, depth * width, height * width)
    if size <= _SMALL_MATRIX:  # a Python step for each would cost more than its product
        for start in range(0, len(out), step := _PANEL_ELEMENTS // size):
            some = slice(start, start + step)
            with torch.autocast("cpu", enabled=False):
                values = _gathered(a, of_a[some]) @ _gathered(b, of_b[some])
            out[some] = values if bias is None else values + bias[some]
        return result
    product = _Product(a, b, dtype, bias is not None)
    for n, (i, j) in enumerate(zip(of_a.tolist(), of_b.tolist(), strict=True)):
        product.fill(out[n], i, j, range(height), range(depth), None if bias is None else bias[n])
    return result
