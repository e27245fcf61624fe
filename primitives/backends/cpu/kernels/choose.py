"""The kernel that turns block maxima into scales, for tensors too small for torch's operations."""

import math
from typing import Any, NamedTuple

from mxarray.core.geometry import WHOLE
from mxarray.formats.request import GIVEN, Encoding
from mxarray.formats.scaling import LARGEST
from mxarray.formats.two_level import full_range
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I32, Value
from mxarray.primitives.backends.cpu.kernels import scales
from mxarray.primitives.backends.cpu.kernels.floats import INFINITY_BITS

_LANES = 8


class Arguments(NamedTuple):
    """A task is one matrix."""

    maxima: Any
    """float32. The encoding kernel's factors replace them."""
    scales: Any
    global_scales: Any
    per_matrix: Any


def takes(encoding: Encoding) -> bool:
    format = encoding.format
    is_measured = format.is_two_level and format.outer_extent == WHOLE and not encoding.is_outer_given
    by_maximum = encoding.symmetric and encoding.scale_rule != GIVEN and not encoding.compares_errors
    return by_maximum and (is_measured or not encoding.has_outer)


def source(encoding: Encoding) -> str:
    k, format = Kernel(), encoding.format
    a = k.arguments(Arguments)
    first, width, outer = k.task * a.per_matrix, format.scale_dtype.itemsize, []

    if encoding.has_outer:
        largest = k.variable(k.constant(I32, 0))
        with k.loop(first, first + a.per_matrix) as i:
            largest.value = largest.value.max(k.load(a.maxima + i * 4, I32))
        top = largest.value.view(F32)
        encode = top.equals(0).where(1, (full_range(encoding) / top).min(LARGEST))
        encode = (largest.value < INFINITY_BITS).where(encode, math.nan)
        outer = [encode, 1 / encode]
        k.store(a.global_scales + k.task * 4, outer[1])

    def body(i: Value, count: Value | None) -> None:
        size = None if count is None else count * 4
        choice = scales.choose(k, k.load(a.maxima + i * 4, F32, _LANES, size), outer, encoding)
        k.store(a.scales + i * width, choice.byte, None if count is None else count * width)
        k.store(a.maxima + i * 4, choice.usable.where(choice.multiplier, math.nan), size)

    k.vectors(first, first + a.per_matrix, _LANES, body)
    return k.finish()
