"""Vector code from the bits of a float tensor to its codes, under scales that are symmetric."""

import torch

from mxarray.formats.request import Encoding
from mxarray.primitives.backends.cpu.jit.vector import Value
from mxarray.primitives.backends.cpu.kernels import codes, floats, minifloats, scales
from mxarray.primitives.backends.cpu.kernels.noise import Noise
from mxarray.primitives.backends.cpu.kernels.tiles import Tile


class Rounding:
    """Takes `Seeds` from the arguments. A factor for each lane must be `arranged`."""

    def __init__(self, tile: Tile, encoding: Encoding) -> None:
        self._tile, self._encoding, self.noise = tile, encoding, Noise(tile, encoding)
        self._is_quick = minifloats.takes(encoding.format.grid, encoding.rounding)
        self._lanes = minifloats.lanes_for(tile.lanes, tile.dtype if self._is_quick else torch.float32)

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
        return codes.encode(tile.k, scaled, bits < 0, nonzero, element, encoding.rounding, draws)
