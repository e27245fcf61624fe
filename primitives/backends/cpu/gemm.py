"""The product of two decoded panels, by torch's GEMM, and its way into the result."""

import functools

import torch

from mxarray.core.torch_internals import int_mm, request_amx
from mxarray.primitives import factors
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.launch import launch
from mxarray.primitives.backends.cpu.kernels import finish

Scales = tuple[torch.Tensor, torch.Tensor]
"""Contiguous float32, one for each row and one for each column."""


def _has(feature: str) -> bool:
    return bool(torch.backends.mkldnn.is_available()) and compiler.host().has(feature)


@functools.cache
def has_amx() -> bool:
    return all(map(compiler.host().has, ("amx-bf16", "avx512bf16", "avx512vbmi"))) and request_amx()


@functools.cache
def has_bfloat16_gemm() -> bool:
    """With AMX, torch's reads past the end of a row whose length is no multiple of 32, which spreads NaN."""
    return _has("avx512bf16") and not has_amx()


def int8_gemm_is_exact() -> bool:
    """It saturates at 16 bits if `ONEDNN_MAX_CPU_ISA` keeps oneDNN from instructions that the CPU has."""
    codes = torch.full((32, 32), 127, dtype=torch.int8, device="cpu")
    return bool((int_mm(codes, codes) == 32 * 127**2).all())


@functools.cache
def has_int8_gemm() -> bool:
    """Without these instructions `torch._int_mm` is a plain loop, far slower than a float32 GEMM."""
    return _has("avx512vnni") and int8_gemm_is_exact()


def is_fast(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether torch's own product beats widening the operands. For a few rows it does on any CPU."""
    few_rows = a.numel() <= 4 * a.shape[-1] * b.shape[:-2].numel()
    has_gemm = has_bfloat16_gemm() or (has_amx() and a.shape[-1] % 32 == 0)
    return a.dtype == torch.float32 or (a.dtype == torch.bfloat16 and (few_rows or has_gemm))


def torch_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not torch.is_autocast_enabled("cpu"):  # entering the context costs as much as a small product
        return a @ b
    with torch.autocast("cpu", enabled=False):
        return a @ b


def _sums(like: torch.Tensor, dtype: torch.dtype, name: str = "out") -> torch.Tensor:
    """Contiguous, as oneDNN wants."""
    return memory.scratch(name, like.shape[0], like.shape[1], dtype).as_strided(
        like.shape, (like.shape[1], 1)
    )


def _integer_sums(
    out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, largest_term: int
) -> torch.Tensor:
    """Float32 sums of integers are exact up to 2**24, so longer ones are taken in pieces."""
    if left.dtype == torch.int8:
        return int_mm(left, right, out=_sums(out, torch.int32))
    part, step = _sums(out, torch.float32), 2**24 // largest_term
    total = _sums(out, torch.int32 if left.shape[1] * largest_term < 2**31 else torch.int64)
    for start in range(0, left.shape[1], step):
        torch.mm(left[:, start : start + step], right[start : start + step], out=part)
        total.add_(_sums(out, total.dtype, "part").copy_(part)) if start else total.copy_(part)
    return total


def multiply(
    out: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor,
    scales: Scales | None,
    bias: torch.Tensor | None,
    largest_term: int | None,
) -> None:
    """`largest_term` bounds the product of two codes if the panels hold integers, and is None otherwise."""
    if largest_term is not None:
        sums = _integer_sums(out, left, right, largest_term)
    elif out.dtype == left.dtype and (out.dtype == torch.float32 or out.is_contiguous()):
        sums = torch.mm(left, right, out=out)
    else:
        sums = torch.mm(left, right, out=_sums(out, left.dtype))
    if scales is None:
        sums = sums if bias is None else sums.add_(bias)
        if sums is not out:
            out.copy_(sums)
    elif bias is None and out.is_floating_point() and sums.dtype != torch.int64:
        buffers = (sums.data_ptr(), sums.stride(0), out.data_ptr(), out.stride(0))
        arguments = finish.Arguments(*buffers, out.shape[1], scales[0].data_ptr(), scales[1].data_ptr())
        launch([(compiler.kernel(finish.source, sums.dtype, out.dtype), arguments)], len(out), out.numel())
    else:
        out.copy_(factors.finish(sums, scales[0][:, None], scales[1], bias, out.dtype))
