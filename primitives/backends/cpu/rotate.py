"""Runs the Hadamard kernel."""

import torch

from mxarray.core.groups import Groups
from mxarray.core.torch_internals import materialized
from mxarray.primitives.backends.cpu import memory, passes
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.kernels import rotate as kernel


def planned(
    x: torch.Tensor, signs: torch.Tensor, axis: int, inverse: bool
) -> tuple[torch.Tensor, passes.Step]:
    """The result, and the step that fills the rows that the groups hold."""
    out, size, signs = memory.empty(x.shape, x.dtype), len(signs), materialized(signs)
    code = compiler.kernel(kernel.source, size, axis, inverse, x.dtype)
    height, unit = (None, size) if axis == -1 else (size, 1)
    return out, passes.Step(
        height, unit, lambda tiling, _: (code, (*tiling, x.data_ptr(), out.data_ptr(), signs.data_ptr()))
    )


def rotate(
    x: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int, inverse: bool
) -> torch.Tensor:
    x, ends = materialized(x), None if groups is None else groups.ends.tolist()
    out, step = planned(x, signs, axis, inverse)
    if x.numel():
        passes.run(x, ends, [step])
    if ends:
        out[..., ends[-1] :, :] = 0
    return out
