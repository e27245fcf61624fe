"""Runs the backward kernel of a quantization, in one pass over `x` and the cotangent."""

import torch

from mxarray.core.tensor import QuantizedTensor, geometry
from mxarray.core.torch_internals import materialized
from mxarray.primitives import layouts
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler, launch
from mxarray.primitives.backends.cpu.kernels import gradients as kernel
from mxarray.primitives.backends.cpu.kernels.tiles import PIECE, Tiling
from mxarray.primitives.backends.cpu.passes import Passes, Step, spans_of
from mxarray.primitives.backends.cpu.reductions import Sums


def takes(q: QuantizedTensor, wanted: tuple[str, ...]) -> bool:
    """Of a value that the general kernels decode."""
    if "slopes" in wanted or ("global_scale" in wanted and isinstance(q.format.outer, int)):
        return False
    return q.data.numel() > 0 and (geometry(q).spans.get(-1) or 1) <= PIECE


def gradients(
    x: torch.Tensor, q: QuantizedTensor, cotangent: torch.Tensor, wanted: tuple[str, ...]
) -> list[torch.Tensor]:
    q, x, cotangent = layouts.plain(q), materialized(x), materialized(cotangent)
    cover, passes = geometry(q), Passes(x, q.groups)
    spans, grid = spans_of(cover), passes.grid(cover)
    outer_spans = None if q.global_scale is None else spans_of(cover.outer)
    outer_grid = grid if q.global_scale is None else passes.grid(cover.outer)
    sums = {
        name: Sums(passes, cover.outer if name == "global_scale" else cover) for name in wanted if name != "x"
    }
    masked = passes.by_rows(x.shape[-1] if "x" in wanted else 0, x.dtype)
    parts = [
        None if part is None else materialized(part)
        for part in (q.data, q.scales, q.zero_point, q.global_scale)
    ]
    data, *others = map(memory.address, parts)
    arguments = kernel.Arguments(cotangent.data_ptr(), masked.word, data, q.data.shape[-1], *others)
    code = compiler.kernel(
        kernel.source, q.format, spans, outer_spans, q.zero_point is not None, wanted, x.dtype
    )

    def bind(tiling: Tiling, height: int) -> launch.Step:
        partials = [word for total in sums.values() for word in total.partials(tiling, height)]
        return code, (*tiling, x.data_ptr(), *grid, *outer_grid, *arguments, *partials)

    heights = [total.height for total in sums.values() if total.height]
    height = None if not heights else heights[0] if spans.rows in (1, None) else spans.rows
    passes.add([Step(height, spans.columns or 1, bind)])
    frame = passes.run(x, q.groups)
    results = {name: total.result(frame) for name, total in sums.items()} | {"x": frame[masked]}
    if "global_scale" in results:
        results["global_scale"] = results["global_scale"].reshape(cover.global_shape)
    return [results[name] for name in wanted]
