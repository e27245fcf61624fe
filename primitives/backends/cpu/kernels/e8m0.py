"""Vector code for power-of-two scales."""

import math

from mxarray.core.encoding import Encoding
from mxarray.core.formats import NAN_SCALE
from mxarray.primitives.backends.cpu.jit.vector import F32, I32, Value
from mxarray.primitives.backends.cpu.kernels.floats import INFINITY_BITS

_ONE = 1 << 23


def choose(amax: Value, encoding: Encoding) -> Value:
    """The scale bytes, in 32-bit lanes, of blocks with the given float32 maxima."""
    bits = exponent = amax.view(I32)
    (fraction, top), rule = math.frexp(encoding.target), encoding.scale_rule
    if rule != "floor":
        if top == 1:  # only then does the top binade of the subnormals matter: normalise it
            exponent = (bits < _ONE).where((bits * 2 - _ONE).max(0), bits)
        largest_fraction = int(fraction * 2 * _ONE) - _ONE
        # The addition carries into the exponent exactly when the rule steps up.
        exponent += (
            _ONE - 1 - largest_fraction if rule == "round_up" else _ONE >> encoding.format.grid.precision + 1
        )
    byte = ((exponent >> 23) - (top - 1)).max(0).min(NAN_SCALE - 1)
    return (bits >= INFINITY_BITS).where(NAN_SCALE, byte)


def _power(byte: Value) -> Value:
    return (byte << 23).max(_ONE >> 1).view(F32)


def value(byte: Value) -> Value:
    return byte.equals(NAN_SCALE).where(math.nan, _power(byte))


def inverse(byte: Value) -> Value:
    """One over the scale. Finite also for the NaN byte."""
    return _power(NAN_SCALE - 1 - byte)
