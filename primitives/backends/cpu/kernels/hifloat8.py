"""Vector code for HiFloat8. It has at most 3 mantissa bits, so most of the work fits in byte lanes."""

from mxarray.formats import hif8
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, Value

_LOWEST = -22
"""The exponent of the smallest value."""


def decode(k: Kernel, codes: Value) -> Value:
    return k.lookup(F32, [hif8.value(code) for code in range(256)], codes)


def _fields(size: Value) -> tuple[Value, Value]:
    """The exponent, from -24 to 15, and the top four mantissa bits."""
    top = (size.view(I32) >> 19).to(I16).max(125 + _LOWEST << 4).min(127 + hif8.emax << 4)
    return (top >> 4).to(I8) - 127, top.to(I8) & 15


def _half_step(exponent: Value) -> Value:
    """In sixteenths of the binade's start."""
    distance = exponent.max(0 - exponent)
    one = exponent * 0 + 1
    return (distance < 8).where((distance < 4).where(one, 2), (distance < 16).where(one * 4, 8))


def _code(exponent: Value, mantissa: Value) -> Value:
    """The code at or below `2**exponent * (1 + mantissa / 16)`. The mantissa may carry."""
    exponent, mantissa = exponent + (mantissa > 15).to(I8), mantissa & 15
    distance, sign = exponent.max(0 - exponent), (exponent < 0).to(I8, signed=True)
    near = distance * 8 + (mantissa >> 1) + (distance < 2).where((sign & 8) + 8, (sign & 16) + 16)
    far = (distance < 8).where(distance * 4 + (mantissa >> 2) + 48, distance * 2 + (mantissa >> 3) + 80)
    normal = (distance < 4).where(near, far + (sign & 16))
    return (distance < 16).where(normal, (exponent + (1 - _LOWEST)).max(0))


def nearest(size: Value) -> Value:
    """The codes of magnitudes. Ties go away from zero."""
    exponent, mantissa = _fields(size)
    return _code(exponent, mantissa + exponent.equals(_LOWEST - 1).where(16, _half_step(exponent)))


def neighbours(size: Value) -> tuple[Value, Value, Value]:
    """The code at or below each magnitude, the next one up, and how far towards that the magnitude lies."""
    exponent, mantissa = _fields(size)
    step, tiny = _half_step(exponent) * 2, exponent < _LOWEST
    mantissa &= 0 - step
    span = step.to(I32) << 19
    fraction = tiny.where(size * 2.0**-_LOWEST, (size.view(I32) & span - 1).to(F32) / span.to(F32))
    return tiny.where(0, _code(exponent, mantissa)), tiny.where(1, _code(exponent, mantissa + step)), fraction
