"""Plans the kernels of `dispatch` and `combine`. See `Backend.plan_sort` and `Backend.plan_sum`."""

import array

import torch

from mxarray.primitives.backends.base import Sort, Sum
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.program import Job, Program, later
from mxarray.primitives.backends.cpu.kernels import routing as kernels


def plan_sort(ids: torch.Tensor, count: int) -> Sort:
    arguments = kernels.SortArguments(later(0), ids.numel(), count, later(1), later(2), later(3), later(4))
    program = Program([Job([(compiler.kernel(kernels.sort_source), arguments)], 1, 0)])
    outputs = [memory.allocator(shape, torch.int64) for shape in ((count,), (ids.numel(),), ids.shape)]

    def run(ids: torch.Tensor) -> tuple[list[torch.Tensor], int]:
        ids, cursors = ids.contiguous(), array.array("q", bytes(8 * count + 16))
        ends, choices, places = results = [allocate() for allocate in outputs]
        program(
            ids.data_ptr(), ends.data_ptr(), choices.data_ptr(), places.data_ptr(), cursors.buffer_info()[0]
        )
        return results, cursors[-1]

    return run


def plan_sum(
    rows: torch.Tensor, ends: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None
) -> Sum:
    (tokens, slots), last = places.shape, (len(ends) - 1) * ends.stride(0) * 8
    kernel = compiler.kernel(kernels.sum_source, rows.dtype, None if weights is None else weights.dtype)
    arguments = kernels.SumArguments(
        later(0), len(rows), rows.shape[1], later(1) + last, later(2), slots, later(3), later(4)
    )
    program = Program([Job([(kernel, arguments)], tokens, rows.numel())])
    allocate = memory.allocator((tokens, rows.shape[1]), rows.dtype)

    def run(
        rows: torch.Tensor, ends: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        rows, places, out = rows.contiguous(), places.contiguous(), allocate()
        weights = None if weights is None else weights.contiguous()
        program(rows.data_ptr(), ends.data_ptr(), places.data_ptr(), memory.address(weights), out.data_ptr())
        return out

    return run
