"""Runs the kernel of `mx.clipped`."""

from collections.abc import Callable

import torch

from mxarray.core.groups import count_of
from mxarray.core.tensor import QuantizedTensor, geometry
from mxarray.core.torch_internals import materialized
from mxarray.primitives import layouts, plans
from mxarray.primitives.backends.cpu import routes
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.script import Frame, Slot
from mxarray.primitives.backends.cpu.kernels import clipping as kernel
from mxarray.primitives.backends.cpu.passes import DETAILS, Passes, Step, spans_of


def refusal(q: QuantizedTensor) -> str | None:
    element = q.format.grid
    is_symmetric = element.min == -element.max and q.zero_point is None
    is_matrix = q.axis >= -2 and not q._vectors and (q.groups is None or q.groups.ends.ndim == 1)
    if is_symmetric and is_matrix and q.data.numel() and routes.is_general("dequantize", q):
        return None
    return "the cpu backend has no kernel for the range of this tensor"


def _plan(x: torch.Tensor, q: QuantizedTensor, slack: float) -> tuple[Callable[..., Frame], Slot]:
    cover, passes = geometry(q), Passes(x, q.groups)
    spans, grid, out = spans_of(cover), passes.grid(cover), passes.by_rows(x.shape[-1], torch.bool)
    scales = passes.tensor(
        lambda frame: materialized(layouts.with_scale_layout(frame[DETAILS], "plain").scales)
    )
    outer_spans, outer_grid, outer = None, grid, 0
    if q.global_scale is not None:
        outer_spans, outer_grid = spans_of(cover.outer), passes.grid(cover.outer)
        outer = passes.tensor(lambda frame: materialized(frame[DETAILS].global_scale)).word
    code = compiler.kernel(kernel.source, q.format, spans, outer_spans, slack, x.dtype)
    arguments = passes.x.word, *grid, *outer_grid, *kernel.Arguments(out.word, scales.word, outer)
    passes.add([Step(None, spans.columns or 1, lambda tiling, _: (code, (*tiling, *arguments)))])
    return passes.finish(), out


def clipped(x: torch.Tensor, q: QuantizedTensor, slack: float) -> torch.Tensor:
    signature = x.shape, x.dtype, count_of(q.groups), q.format, q.axis, q.global_scale is None, slack
    run, out = plans.find(_plan, signature, x, q, slack)
    result: torch.Tensor = run(x, q.groups, q)[out]
    return result
