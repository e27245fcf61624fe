"""Which kernels serve a product. None of them makes a decoded copy of a whole operand."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from mxarray.core.groups import Groups, count_of
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.primitives import factors, plans
from mxarray.primitives.axes import as_one_matrix
from mxarray.primitives.backends import reference
from mxarray.primitives.backends.base import Multiply
from mxarray.primitives.backends.cpu import few_tokens, gemm, memory, packed
from mxarray.primitives.backends.cpu.jit import compiler, integers
from mxarray.primitives.backends.cpu.kernels import strips
from mxarray.primitives.backends.cpu.kernels.strips import Packing
from mxarray.primitives.backends.cpu.packed_arithmetic import InVectors
from mxarray.primitives.backends.cpu.panels import Panels

_PANEL_ELEMENTS = 1 << 21
_NARROWEST_PANEL = 256
_SMALL_MATRIX = 1 << 15
# Below this many multiplications, a panel's Python costs more than torch's GEMM can save.
_SMALL_PRODUCT = 1 << 25


def _pieces(whole: range, depth: int, dtype: torch.dtype) -> Iterator[range]:
    """Even pieces of `whole`, each of which makes one panel with `depth`."""
    elements = _PANEL_ELEMENTS * (4 if dtype == torch.int8 else 1)
    count = -(-len(whole) // max(elements // depth, _NARROWEST_PANEL))
    size = -(-len(whole) // (32 * count)) * 32
    return (whole[start : start + size] for start in range(0, len(whole), size))


def _by_matrix(scales: torch.Tensor | None, stack: Sequence[int], length: int) -> torch.Tensor:
    """Outer scales as one contiguous row for each matrix of a stack."""
    scales = torch.ones(1, 1, dtype=torch.float32, device="cpu") if scales is None else scales
    return scales.flatten(-2).expand(*stack, length).reshape(math.prod(stack), length).contiguous()


def _gemm_dtype(a: Operand, b: Operand, dtype: torch.dtype, by_group: bool) -> torch.dtype:
    """That of the panels for torch's GEMM."""
    if factors.are_integers(a, b, by_group):
        assert isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor)
        is_symmetric = a.zero_point is None and b.zero_point is None
        fits = is_symmetric and a.shape[-1] * factors.largest_term(a, b) < 2**31
        return torch.int8 if fits and gemm.has_int8_gemm() else torch.float32
    # A bfloat16 GEMM sums in float32 and rounds once, which is the whole job only for a bfloat16 result.
    fits = dtype == torch.bfloat16 and gemm.has_bfloat16_gemm() and factors.fit_bfloat16(a, b, by_group)
    return torch.bfloat16 if fits else torch.float32


class _Product:
    def __init__(
        self, a: Operand, b: Operand, dtype: torch.dtype, has_bias: bool = False, group_count: int = 0
    ) -> None:
        """`group_count` is that of a weight gradient."""
        self._by_group = by_group = group_count > 0
        self._largest_term, self._scales = None, None
        if factors.are_integers(a, b, by_group):
            assert isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor)
            self._largest_term = factors.largest_term(a, b)
        self._dtype = _gemm_dtype(a, b, torch.float32 if has_bias else dtype, by_group)
        if self._largest_term or self._dtype == torch.bfloat16:
            a, b, rows, columns = factors.factored(a, b, by_group)
            if rows is not None or columns is not None:
                left, right = ([group_count] if by_group else x.shape[:-2] for x in (a, b))
                self._scales = _by_matrix(rows, left, a.shape[-2]), _by_matrix(columns, right, b.shape[-1])
        self._a, self._b = Panels("a", a, self._dtype), Panels("b", b, self._dtype)
        self._columns = range(b.shape[-1])

    def fill(
        self, out: torch.Tensor, i: int, j: int, rows: range, inner: range, bias: torch.Tensor | None = None
    ) -> None:
        """`out = a[i][rows, inner] @ b[j][inner, :] + bias`. In a weight gradient both are the group."""
        if not (rows and inner and self._columns):
            out.zero_() if bias is None else out.copy_(bias)
            return
        of_a, of_b = (0, 0) if self._by_group else (i, j)
        column_pieces = list(_pieces(self._columns, len(inner), self._dtype))
        right = None
        for down in _pieces(rows, len(inner), self._dtype):
            left = self._a.take(of_a, down, inner, self._dtype)
            for across in column_pieces:
                if right is None or len(column_pieces) > 1:
                    right = self._b.take(of_b, inner, across, left.dtype)
                if left.dtype != right.dtype:
                    left, right = (
                        self._a.converted(left, torch.float32),
                        self._b.converted(right, torch.float32),
                    )
                window = (
                    slice(down.start - rows.start, down.stop - rows.start),
                    slice(across.start, across.stop),
                )
                scales = self._scales and (
                    self._scales[0][i, down.start : down.stop],
                    self._scales[1][j, window[1]],
                )
                gemm.multiply(
                    out[window],
                    left,
                    right,
                    scales,
                    None if bias is None else bias[window],
                    self._largest_term,
                )


def _torch_is_faster(a: Operand, b: Operand, count: int | None, dtype: torch.dtype, packing: Packing) -> bool:
    """Whether torch has a GEMM for this product that makes up for decoding panels from Python."""
    if math.prod(a.shape[-2:]) * b.shape[-1] < _SMALL_PRODUCT * (count or 1):
        return False
    host, theirs = compiler.host(), _gemm_dtype(a, b, dtype, count is not None and b.ndim == 2)
    if theirs == torch.bfloat16:
        return packing.size != strips.BYTES
    # Our float32 kernel matches a BLAS with AVX2. Elsewhere a BLAS may have wider tiles, or a matrix unit.
    return theirs == torch.int8 or (packing.size == strips.FLOATS and integers.vector_bytes(host) != 32)


def _is_for_torch(a: Operand, b: Operand, dtype: torch.dtype) -> bool:
    are_plain = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return are_plain and a.dtype == b.dtype == dtype and gemm.is_fast(a, b)  # type: ignore[arg-type]


def _by_torch(a: Any, b: Any, _: Groups | None) -> torch.Tensor:
    return gemm.torch_product(a, b).contiguous()


def plan(a: Operand, b: Operand, groups: Groups | None, dtype: torch.dtype) -> Multiply:
    """A product of matrices or of stacks, or either form of a grouped product, with its kernels chosen.

    It serves all operands of the same signature, whatever their values, routing and number of threads.
    It holds none of these operands' memory.
    """
    count = count_of(groups)
    if count is None and _is_for_torch(a, b, dtype):
        return _by_torch
    has_weight = isinstance(b, QuantizedTensor) and (a.ndim, b.ndim) == (2, 2 if count is None else 3)
    few: Any = few_tokens.plan(a, b, dtype) if has_weight else None  # type: ignore[arg-type]
    attempts: list[Callable[..., torch.Tensor | None]] = [] if few is None else [few]
    for product in packed.plan(a, b, count, dtype):
        method = product.method
        if not (isinstance(method, InVectors) and _torch_is_faster(a, b, count, dtype, method.packing)):
            attempts.append(product)

    def multiply(a: Operand, b: Operand, groups: Groups | None) -> torch.Tensor:
        for attempt in attempts:
            if (out := attempt(a, b, groups)) is not None:
                return out
        return _in_panels(a, b, None, dtype) if groups is None else _groups_in_panels(a, b, groups, dtype)

    return multiply


def _planned(a: Operand, b: Operand, groups: Groups | None, dtype: torch.dtype) -> torch.Tensor:
    call = a, b, groups
    return (plans.eager(plan, call, dtype, *call, dtype) or plan(*call, dtype))(*call)


def grouped_matmul(a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
    return _planned(a, b, groups, dtype)


def matmul(a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    if bias is None and _is_for_torch(a, b, dtype):
        return _by_torch(a, b, None)
    if not (bias is None or bias.is_floating_point()):
        return _in_panels(a, b, bias, dtype)
    rows = as_one_matrix(a) if a.ndim > 2 == b.ndim else None
    sums = _planned(a if rows is None else rows, b, None, dtype if bias is None else torch.float32)
    sums = sums if rows is None else sums.view(*a.shape[:-1], b.shape[-1])
    return sums if bias is None else sums.add_(bias).to(dtype)


def _groups_in_panels(a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
    spans = list(itertools.starmap(range, itertools.pairwise([0, *groups.ends.tolist()])))
    product, (height, depth) = _Product(a, b, dtype, group_count=len(spans) if b.ndim == 2 else 0), a.shape
    if b.ndim == 2:
        out = memory.empty((len(spans), height, b.shape[-1]), dtype)
        for group, span in enumerate(spans):
            product.fill(out[group], group, group, range(height), span)
        return out
    out = memory.empty((height, b.shape[-1]), dtype)
    for group, span in enumerate(spans):
        if span:
            product.fill(out[span.start : span.stop], 0, group, span, range(depth))
    out[spans[-1].stop :].zero_()
    return out


def _in_panels(a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    (height, depth), width = a.shape[-2:], b.shape[-1]
    numbers = (torch.arange(math.prod(x.shape[:-2]), device="cpu").view(x.shape[:-2]) for x in (a, b))
    of_a, of_b = torch.broadcast_tensors(*numbers)
    result = memory.empty((*of_a.shape, height, width), dtype)
    if result.numel() == 0:
        return result
    size = max(height * depth, depth * width, height * width)
    if factors.are_integers(a, b) and (depth == 0 or (size <= _SMALL_MATRIX and of_a.numel() > 1)):
        return reference.BACKEND.matmul(a, b, bias, dtype)
    if math.prod(b.shape[:-2]) == 1 and (rows := as_one_matrix(a)) is not None:
        out = result.view(-1, width)
        bias = None if bias is None else bias.expand(result.shape).reshape(out.shape)
        _Product(rows, b, dtype, bias is not None).fill(out, 0, 0, range(len(out)), range(depth), bias)
        return result
    out, of_a, of_b = result.view(-1, height, width), of_a.flatten(), of_b.flatten()
    bias = None if bias is None else bias.expand(result.shape).reshape(out.shape)
    product = _Product(a, b, dtype, bias is not None)
    for n, (i, j) in enumerate(zip(of_a.tolist(), of_b.tolist(), strict=True)):
        product.fill(out[n], i, j, range(height), range(depth), None if bias is None else bias[n])
    return result
