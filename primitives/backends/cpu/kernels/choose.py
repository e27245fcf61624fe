"""Kernels that turn block maxima into scales: those of a matrix, and global ones."""

import math
from typing import Any, NamedTuple

from mxarray.core.geometry import WHOLE
from mxarray.formats.request import GIVEN, Encoding
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I32, Value
from mxarray.primitives.backends.cpu.kernels import scales

_LANES = 8


class Arguments(NamedTuple):
    """A task is one matrix."""

    maxima: Any
    """float32. The encoding kernel's factors replace them."""
    scales: Any
    global_scales: Any
    per_matrix: Any


def takes(encoding: Encoding, has_groups: bool) -> bool:
    format = encoding.format
    if has_groups and (encoding.has_outer or format.is_mx):  # the scales between groups must be zero
        return False
    is_measured = format.is_two_level and format.outer_extent == WHOLE and not encoding.is_outer_given
    by_maximum = encoding.symmetric and encoding.scale_rule != GIVEN and not encoding.compares_errors
    return by_maximum and (is_measured or not encoding.has_outer)


def _choose(
    k: Kernel,
    maxima: Value,
    stored: Value,
    i: Value,
    count: Value | None,
    outer: list[Value],
    encoding: Encoding,
) -> None:
    size, width = None if count is None else count * 4, encoding.format.scale_dtype.itemsize
    choice = scales.choose(k, k.load(maxima + i * 4, F32, _LANES, size), outer, encoding)
    k.store(stored + i * width, choice.byte, None if count is None else count * width)
    k.store(maxima + i * 4, choice.usable.where(choice.multiplier, math.nan), size)


def global_source(encoding: Encoding) -> str:
    """A task is one maximum. The arguments are the addresses of the fields of `scales.Global`."""
    k = Kernel()
    amax, *places = (k.argument() + k.task * 4 for _ in scales.Global._fields)
    for place, scale in zip(places, scales.global_scales(k.load(amax, F32), encoding)[1:], strict=True):
        k.store(place, scale)
    return k.finish()


def source(encoding: Encoding) -> str:
    k = Kernel()
    a = k.arguments(Arguments)
    first, outer = k.task * a.per_matrix, []

    if encoding.has_outer:
        largest = k.variable(k.constant(I32, 0))
        with k.loop(first, first + a.per_matrix) as i:
            largest.value = largest.value.max(k.load(a.maxima + i * 4, I32))
        outer = [*scales.global_scales(largest.value.view(F32), encoding)[1:]]
        k.store(a.global_scales + k.task * 4, outer[1])

    def body(i: Value, count: Value | None) -> None:
        _choose(k, a.maxima, a.scales, i, count, outer, encoding)

    k.vectors(first, first + a.per_matrix, _LANES, body)
    return k.finish()
