"""Vector code from the bits of a float tensor to its codes, under scales that are symmetric."""

from typing import TypeGuard

import torch

from mxarray.formats import Element, Integer
from mxarray.formats.request import Encoding
from mxarray.primitives.backends.cpu.jit.vector import I32, Value
from mxarray.primitives.backends.cpu.kernels import codes, floats, minifloats, scales
from mxarray.primitives.backends.cpu.kernels.lanes import Lanes, lanes_for
from mxarray.primitives.backends.cpu.kernels.noise import Noise
from mxarray.primitives.backends.cpu.kernels.tiles import Tile


def _is_nearest_integer(element: Element, rounding: str) -> TypeGuard[Integer]:
    return type(element) is Integer and element.bits > 1 and rounding == "nearest"


def _nearest_integers(size: Value, bits: Value, element: Integer, lanes: Lanes) -> Value:
    """Adding a number whose last place is one step rounds. Without that number, the bits count the steps."""
    shift = 2.0 ** (23 - element.fraction_bits)
    steps = ((size + shift).view(I32) - (150 - element.fraction_bits << 23)).min(128)
    negative, (low, high) = (
        lanes.word_signs(bits),
        (round(end * 2**element.fraction_bits) for end in (element.min, element.max)),
    )
    words = ((lanes.words(steps) ^ negative) - negative).max(low)
    return lanes.in_order(lanes.bytes(words, high)) & (1 << element.bits) - 1


class Rounding:
    """Takes `Seeds` from the arguments. A factor for each lane must be `arranged`."""

    def __init__(self, tile: Tile, encoding: Encoding) -> None:
        self._tile, self._encoding, self.noise = tile, encoding, Noise(tile, encoding)
        element, rounding = encoding.format.grid, encoding.rounding
        is_quick = minifloats.takes(element, rounding) or _is_nearest_integer(element, rounding)
        self._lanes = lanes_for(tile.lanes, tile.dtype if is_quick else torch.float32)

    def arranged(self, factors: Value) -> Value:
        return factors.take(self._lanes.order) if factors.lanes == self._tile.lanes else factors

    def codes(
        self, bits: Value, row: Value, column: Value, factor: Value, divisor: Value | None = None
    ) -> Value:
        """`factor` is for `scales.scaled`. A `divisor` is a global scale that comes before it."""
        tile, encoding, element = self._tile, self._encoding, self._encoding.format.grid
        size, draws = floats.magnitude(bits, tile.dtype), self.noise.at(row, column, self._lanes.order)
        values, nonzero = self._lanes.widen(size, tile.dtype), size.differs(0)
        if divisor is not None:
            values = scales.quotient(values, divisor)
            nonzero = values.differs(0)
        scaled = scales.scaled(values, factor, encoding.format)
        if minifloats.takes(element, encoding.rounding):
            return minifloats.encode(scaled, bits, element, draws, self._lanes)
        if _is_nearest_integer(element, encoding.rounding):
            return _nearest_integers(scaled, bits, element, self._lanes)
        return codes.encode(tile.k, scaled, bits < 0, nonzero, element, encoding.rounding, draws)
