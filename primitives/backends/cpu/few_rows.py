"""Runs the kernel for a few tokens an expert, where a decoded panel would cost more than its product."""

import array

import torch

from mxarray.core.geometry import WHOLE
from mxarray.core.layouts import ND
from mxarray.core.tensor import Operand, QuantizedTensor, evolve, geometry, stored
from mxarray.core.torch_internals import materialized
from mxarray.primitives import factors, layouts
from mxarray.primitives.backends.cpu import gemm, memory
from mxarray.primitives.backends.cpu.decode import dequantize
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.launch import launch
from mxarray.primitives.backends.cpu.kernels import few_rows as kernel
from mxarray.primitives.backends.cpu.kernels import scales
from mxarray.primitives.backends.cpu.passes import spans_of

_SMALLEST_WEIGHT = 1 << 14
_ROWS_A_TASK, _COLUMNS_A_TASK = 64, 1024


def _most_tokens(dtype: torch.dtype) -> int:
    """The mean for each expert, beyond which torch's GEMM wins."""
    return 6 if dtype == torch.bfloat16 and gemm.has_bfloat16_gemm() else 24


def _is_per_channel(w: QuantizedTensor) -> bool:
    """Whether each column of the result has its own global scale."""
    return w.format.outer_extent == (1, None) and w.axis == -2


def _takes(a: Operand, w: QuantizedTensor) -> bool:
    element, (depth, width) = w.format.grid, w.shape[-2:]
    if not kernel.decodes(element) or w.layout != ND or w.groups is not None or w.zero_point is not None:
        return False
    if not scales.takes(w.format) or not (w.format.outer_extent == WHOLE or _is_per_channel(w)):
        return False
    chunk, span = kernel.LANES * kernel.phases(element), spans_of(geometry(stored(w))).columns
    spans_fit = span is None or span % chunk == 0 or (chunk % span == 0 and (span > 1 or not w.transposed))
    short = not w.transposed or depth <= kernel.MOST_SCALES * (span or depth)
    fits = spans_fit and short and stored(w).shape[-1] % chunk == 0 and depth * width >= _SMALLEST_WEIGHT
    return fits and not factors.are_integers(a, w)


def _by_phase(x: torch.Tensor, first: int, second: int) -> torch.Tensor:
    return x.view(-1, first, second).mT.reshape(x.shape)


def _tokens(a: Operand, w: QuantizedTensor) -> torch.Tensor:
    """In float32, times the kernel's gain, and in the order in which the kernel reads them."""
    if isinstance(a, QuantizedTensor):
        values = dequantize(stored(a), torch.float32)
        a = values.mT if a.transposed else values
    x = materialized(a.float() * kernel.gain(w.format.grid))
    return _by_phase(x, kernel.LANES, kernel.phases(w.format.grid)) if w.transposed else x


def product(a: Operand, w: QuantizedTensor, ends: list[int], dtype: torch.dtype) -> torch.Tensor | None:
    """`[T, K] x [G, K, N]` or `[T, K] x [K, N]`. None if the general way is faster or needed."""
    busy = len(set(ends) - {0})
    if not 0 < a.shape[0] <= busy * _most_tokens(dtype) or not _takes(a, w):
        return None
    channels = w.global_scale if _is_per_channel(w) else None
    w = w if channels is None else evolve(w, global_scale=None)
    q, (depth, width) = layouts.with_scale_layout(stored(w), "plain"), w.shape[-2:]
    x, phases = _tokens(a, w), kernel.phases(q.format.grid)
    out = torch.zeros(len(x), width, dtype=torch.float32, device="cpu")
    parts = [
        None if part is None else materialized(part) for part in (x, out, q.data, q.scales, q.global_scale)
    ]
    unit = max(64, kernel.LANES * phases)
    fair_share = -(-width * busy // (2 * unit * torch.get_num_threads())) * unit
    strip = _ROWS_A_TASK if w.transposed else min(_COLUMNS_A_TASK, fair_share)
    edges, strips = array.array("q", [0, *ends]), -(-width // strip)
    arguments = (
        *map(memory.address, parts),
        edges.buffer_info()[0],
        depth,
        width,
        *q.scales.shape[-2:],
        strip,
        strips,
    )
    code = compiler.kernel(
        kernel.source, q.format, *spans_of(geometry(q)), q.global_scale is not None, w.transposed
    )
    launch([(code, arguments)], len(ends) * strips, busy * depth * width)
    out = out if w.transposed else _by_phase(out, phases, kernel.LANES)
    if channels is not None:
        counts = torch.frombuffer(edges, dtype=torch.int64).diff()
        out[: ends[-1]] *= channels.reshape(-1, width).repeat_interleave(counts, 0)
    if not out.sum().isfinite():  # NaN codes, or values so large that the order of the factors matters
        return None
    return out.to(dtype)
