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
    passes: Passes,
    x: Slot,
    dtype: torch.dtype,
    signs: Slot,
    size: int,
    axis: int,
    inverse: bool,
    mask: int = 0,
) -> tuple[Slot, Step]:
    """The result, and the step that fills the rows that the groups hold."""
    out = passes.by_rows(passes.shape[-1], dtype)
    code = compiler.kernel(kernel.source, size, axis, inverse, dtype, mask != 0)
    arguments = x.word, *kernel.Arguments(out.word, signs.word, mask)
    height, unit = (None, size) if axis == -1 else (size, 1)
    return out, Step(height, unit, lambda tiling, _: (code, (*tiling, *arguments)))


def _plan(
    x: torch.Tensor, groups: Groups | None, size: int, axis: int, inverse: bool, masks: bool
) -> tuple[Callable[..., Frame], Slot]:
    passes = Passes(x, groups)
    signs = passes.tensor(lambda frame: materialized(frame[DETAILS][0]))
    mask = passes.tensor(lambda frame: materialized(frame[DETAILS][1])).word if masks else 0
    out, step = planned(passes, passes.x, x.dtype, signs, size, axis, inverse, mask)
    if x.numel():
        passes.add([step])
    return passes.finish(), out


def rotate(
    x: torch.Tensor,
    groups: Groups | None,
    signs: torch.Tensor,
    axis: int,
    inverse: bool,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """Where the bool `mask` holds, `x` counts as zero."""
    settings = len(signs), axis, inverse, mask is not None
    run, out = plans.find(_plan, (x.shape, x.dtype, count_of(groups), settings), x, groups, *settings)
    result: torch.Tensor = run(x, groups, (signs, mask))[out]
    return result
