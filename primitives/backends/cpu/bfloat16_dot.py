"""Runs the bfloat16 kernel for small groups: one launch for all experts, and threads across them."""

import array
import ctypes
import functools
import itertools

import torch

from mxarray.core.layouts import ND
from mxarray.core.tensor import Operand, QuantizedTensor, stored
from mxarray.core.torch_internals import materialized
from mxarray.primitives import factors, layouts
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.launch import launch
from mxarray.primitives.backends.cpu.kernels import bfloat16_dot as kernel
from mxarray.primitives.backends.cpu.kernels.decode import SMALLEST_SAFE
from mxarray.primitives.backends.cpu.panels import Panels


@functools.cache
def most_tokens() -> int:
    """The mean for each expert, beyond which torch's GEMM wins. 0 if this CPU cannot run the kernel."""
    host = compiler.host()
    return 0 if not host.has("avx512bf16") else 16 if host.has("amx-bf16") else 128


def _takes(a: Operand, w: QuantizedTensor) -> bool:
    is_plain = w.layout == ND and w.groups is None and w.axis == -2
    is_tiled = all(length and length % kernel.TILE == 0 for length in w.shape[-2:])
    return is_plain and is_tiled and kernel.takes(w.format) and factors.fit_bfloat16(a, w, False)


def _tokens(a: Operand) -> torch.Tensor | None:
    """In bfloat16 with contiguous rows. None if the instruction could flush their products."""
    if isinstance(a, QuantizedTensor):
        x = Panels("a", a, torch.bfloat16).take(0, range(a.shape[0]), range(a.shape[1]), torch.bfloat16)
        return None if x.dtype != torch.bfloat16 else x.contiguous() if a.transposed else x
    x = materialized(a)
    below = (x.view(torch.int16) - 1).bitwise_and_(0x7FFF).amin()  # the bits of a size, with zero last
    return None if below.view(torch.bfloat16) < SMALLEST_SAFE else x


def _pieces(ends: list[int]) -> "array.array[int]":
    pieces = array.array("q")
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        count = -(-(end - start) // kernel.MOST_TOKENS)
        for i in range(count):
            pieces.extend(
                (group, start + (end - start) * i // count, start + (end - start) * (i + 1) // count)
            )
    return pieces


def _spread(part: torch.Tensor | None, length: int) -> torch.Tensor:
    if part is None:
        return torch.ones(length, dtype=torch.float32, device="cpu")
    return materialized(part.flatten().expand(length))


def product(a: Operand, w: QuantizedTensor, ends: list[int], dtype: torch.dtype) -> torch.Tensor | None:
    """`[T, K] x [G, K, N]` or `[T, K] x [K, N]`. None if another way is faster or needed."""
    if not (0 < a.shape[0] <= len(set(ends) - {0}) * most_tokens() and _takes(a, w)):
        return None
    a, w, rows, columns = factors.factored(a, w)
    if (x := _tokens(a)) is None:
        return None
    q, (depth, width) = layouts.with_scale_layout(stored(w), "plain"), w.shape[-2:]
    out, pieces, alarm = memory.empty((len(x), width), dtype), _pieces(ends), ctypes.c_bool()
    out[ends[-1] :].zero_()
    parts = materialized(q.data), materialized(q.scales), _spread(rows, len(x)), _spread(columns, len(ends))
    # Stored [K, N], a wide strip reads long runs of memory, so only as many are cut as the threads need.
    tiles = -(-width * len(pieces) // (3 * kernel.TILE * 2 * torch.get_num_threads()))
    strip = kernel.TILE if w.transposed else min(tiles * kernel.TILE, kernel.WIDEST_STRIP)
    strips = -(-width // strip)
    buffers = x.data_ptr(), x.stride(0), out.data_ptr(), *map(memory.address, parts), pieces.buffer_info()[0]
    arguments = (*buffers, depth, width, strip, strips, ctypes.addressof(alarm))
    code = compiler.kernel(kernel.source, q.format, w.transposed, dtype)
    launch([(code, arguments)], len(pieces) // 3 * strips, len(pieces) // 3 * depth * width)
    return None if alarm.value else out
