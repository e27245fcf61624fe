"""The kernel that turns block maxima into scales, for tensors too small for torch's operations."""

import math
from typing import Any, NamedTuple

import torch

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
    return encoding.symmetric and encoding.scale_rule != GIVEN and not encoding.compares_errors


def _if_finite(amax: Value, result: Value) -> Value:
    return (amax.view(I32) < INFINITY_BITS).where(result, math.nan)


def _ratio(amax: Value, target: float) -> Value:
    scale = amax / target
    is_subnormal = (scale < torch.finfo(torch.float32).tiny) & (amax > 0)
    return _if_finite(amax, is_subnormal.where(scale + 2.0**-149, scale).min(LARGEST))


def source(encoding: Encoding) -> str:
    k, format = Kernel(), encoding.format
    a = k.arguments(Arguments)
    first = k.task * a.per_matrix

    if format.is_two_level:
        largest = k.variable(k.constant(I32, 0))
        with k.loop(first, first + a.per_matrix) as i:
            largest.value = largest.value.max(k.load(a.maxima + i * 4, I32))
        top = largest.value.view(F32)
        encode = _if_finite(top, top.equals(0).where(1, (full_range(encoding) / top).min(LARGEST)))
        k.store(a.global_scales + k.task * 4, decode := 1 / encode)

    def body(i: Value, count: Value | None) -> None:
        size = None if count is None else count * 4
        amax = k.load(a.maxima + i * 4, F32, _LANES, size)
        if format.scale is torch.float32:
            factor = _ratio(amax, encoding.target)
            k.store(a.scales + i * 4, factor, size)
        else:
            if format.is_two_level:
                choice = scales.two_level(k, amax, encode, decode, encoding)
            else:
                choice = scales.powers_of_two(amax, encoding)
            factor = choice.usable.where(choice.multiplier, 0)
            k.store(a.scales + i, choice.byte, count)
        k.store(a.maxima + i * 4, factor, size)

    k.vectors(first, first + a.per_matrix, _LANES, body)
    return k.finish()
