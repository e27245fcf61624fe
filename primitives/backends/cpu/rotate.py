"""Runs the Hadamard kernel."""

from collections.abc import Callable

import torch

from mxarray.core.groups import Groups, count_of
from mxarray.core.torch_internals import materialized
from mxarray.primitives import plans
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.script import Frame, Slot
from mxarray.primitives.backends.cpu.kernels import rotate as kernel
from mxarray.primitives.backends.cpu.passes import DETAILS, Passes, Step


def planned(
    passes: Passes, x: Slot, dtype: torch.dtype, signs: Slot, size: int, axis: int, inverse: bool
) -> tuple[Slot, Step]:
    """The result, and the step that fills the rows that the groups hold."""
    out, code = (
        passes.by_rows(passes.shape[-1], dtype),
        compiler.kernel(kernel.source, size, axis, inverse, dtype),
    )
    height, unit = (None, size) if axis == -1 else (size, 1)
    return out, Step(height, unit, lambda tiling, _: (code, (*tiling, x.word, out.word, signs.word)))


def _plan(
    x: torch.Tensor, groups: Groups | None, size: int, axis: int, inverse: bool
) -> tuple[Callable[..., Frame], Slot]:
    passes = Passes(x, groups)
    signs = passes.tensor(lambda frame: materialized(frame[DETAILS]))
    out, step = planned(passes, passes.x, x.dtype, signs, size, axis, inverse)
    if x.numel():
        passes.add([step])
    return passes.finish(), out


def rotate(
    x: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int, inverse: bool
) -> torch.Tensor:
    settings = len(signs), axis, inverse
    run, out = plans.find(_plan, (x.shape, x.dtype, count_of(groups), settings), x, groups, *settings)
    result: torch.Tensor = run(x, groups, signs)[out]
    return result
