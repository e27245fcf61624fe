"""The arithmetic of the MX quantizers."""

import dataclasses

import ml_dtypes
import numpy as np

from tests.cann import elements
from tests.cann.elements import LARGEST

LIMITS_COMPARED_AS_BFLOAT16 = (6, 7, 1.875)


@dataclasses.dataclass(frozen=True)
class Rule:
    """How a kernel turns a block into a scale and codes."""

    dtype: str
    round_mode: str
    alg: int
    dst_type_max: float
    block: int = 32
    low_bound: float = 0.0
    truncates: bool = False  # on the way to bfloat16 under scale_alg 2
    flushes_normal_blocks: bool = False  # if scale_alg 0 gives them scale code 0

    def quantize(self, x, axis):
        """Codes in the shape of `x`, and scale codes in pairs along `axis`."""
        x = np.moveaxis(x.astype(np.float32), axis, -1)
        *outer, length = x.shape
        padding = [(0, 0)] * len(outer) + [(0, -length % (2 * self.block))]
        blocks = np.pad(x, padding).reshape(*outer, -1, self.block)

        largest = np.abs(blocks).max(axis=-1)
        finite = np.isfinite(largest)
        scales = np.where(finite, np.where(largest == 0, 0, self._scale_codes(largest)), 255)
        factors = np.ldexp(1.0, 127 - scales)
        if self.alg == 0:
            factors[(scales if self.flushes_normal_blocks else _fields(largest)[0]) == 0] = 0
        scaled = np.where(finite[..., None], blocks * factors[..., None], 0.0)
        codes = elements.encode(scaled, self.dtype, self.round_mode).reshape(*outer, -1)[..., :length]
        pairs = scales.astype(np.uint8).reshape(*outer, -1, 2)
        return np.moveaxis(codes, -1, axis), np.moveaxis(pairs, -2, axis)

    def _scale_codes(self, largest):
        top = LARGEST[self.dtype]
        largest_exponent = int(np.log2(top))
        if self.alg == 0:
            return np.maximum(_fields(largest)[0] - largest_exponent, 0)
        limit = self.dst_type_max or top
        if self.alg == 2 and limit in LIMITS_COMPARED_AS_BFLOAT16:
            if not self.truncates:
                largest = largest.astype(ml_dtypes.bfloat16).astype(np.float32)
            exponent, fraction = _fields(largest)
            above = fraction >> 16 > _fields(np.float32(limit))[1] >> 16
            return np.where(exponent < largest_exponent, 0, exponent - largest_exponent + above)
        ratio = np.maximum(largest, np.float32(self.low_bound)) * np.float32(1 / limit)
        exponent, fraction = _fields(ratio)
        subnormal_step = (fraction > 1 << 22) & (self.alg == 1)
        return exponent + np.where(exponent == 0, subnormal_step, (fraction > 0) & (exponent < 254))


def _fields(magnitudes):
    """The biased exponent and the fraction of float32 numbers."""
    words = magnitudes.view(np.int32)
    return words >> 23 & 0xFF, words & 0x7FFFFF
