"""A tensor as CANN receives it, and access to its memory."""

import ctypes
import dataclasses
import math

import numpy as np

from tests.cann import elements, nz


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """Sizes and strides count elements, so for a 4-bit type they count nibbles."""

    dtype: str  # "BF16", "FLOAT8_E4M3FN", ...
    shape: tuple
    strides: tuple
    offset: int
    format: str  # "ND", "FRACTAL_NZ" or "FRACTAL_NZ_C0_32"
    storage: tuple  # the shape of the whole allocation
    address: int = dataclasses.field(repr=False)

    @property
    def is_nz(self):
        return self.format.startswith("FRACTAL_NZ")

    @property
    def is_contiguous(self):
        expected = (math.prod(self.shape[i + 1 :]) for i in range(len(self.shape)))
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, expected, strict=True))

    def swap(self, axis=-2):
        """The view with `axis` and the next one exchanged."""
        order = list(range(len(self.shape)))
        order[axis], order[axis + 1] = order[axis + 1], order[axis]
        shape, strides = (tuple(sizes[i] for i in order) for sizes in (self.shape, self.strides))
        return dataclasses.replace(self, shape=shape, strides=strides)

    def read(self):
        """The elements in logical order, in their own type."""
        if self.is_nz and not self.is_contiguous:
            return self.swap().read().swapaxes(-1, -2)
        return self._load()[self._positions()].view(elements.NUMPY[self.dtype])

    def values(self):
        return self.read().astype(np.float64)

    def floats(self):
        return self.read().astype(np.float32)

    def write(self, array):
        """Store `array`, which holds the elements' bits, as the only content of a fresh allocation."""
        if array.shape != self.shape:
            raise ValueError(f"cannot write shape {array.shape} to {self}")
        flat = np.zeros_like(self._load())
        flat[self._positions()] = np.ascontiguousarray(array).view(flat.dtype)
        packed = flat[0::2] | flat[1::2] << 4 if elements.bits(self.dtype) == 4 else flat
        self._bytes()[:] = packed.view(np.uint8)

    def memory(self):
        """The elements of a contiguous ND tensor as flat unsigned integers, to be changed in place."""
        return self._load()[self.offset : self.offset + math.prod(self.shape)]

    def _bytes(self):
        size = math.prod(self.storage) * elements.bits(self.dtype) // 8
        return np.frombuffer((ctypes.c_char * size).from_address(self.address), np.uint8)

    def _load(self):
        """The allocation as one unsigned integer per element."""
        raw, width = self._bytes(), elements.bits(self.dtype)
        return np.stack([raw & 15, raw >> 4], axis=-1).ravel() if width == 4 else raw.view(f"u{width // 8}")

    def _positions(self):
        if self.is_nz:
            return nz.positions(self.shape, self.storage[-1])
        axes = np.indices(self.shape, sparse=True)
        return sum((index * stride for index, stride in zip(axes, self.strides, strict=True)), self.offset)
