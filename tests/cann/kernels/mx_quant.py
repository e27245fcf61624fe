"""`npu_dynamic_mx_quant` and its dual-axis and grouped forms."""

import dataclasses
import itertools

import ml_dtypes
import numpy as np

from tests.cann import checks, elements
from tests.cann.checks import require
from tests.cann.elements import E1M2, E2M1, E8M0, FLOATS, FP4, FP8, HALVES, LARGEST
from tests.cann.entry import EntryPoint


def single_axis(x, axis, round_mode, dst_type, block_size, scale_alg, dst_type_max, max_low_bound, y, scale):
    checks.only_on_950("MX quantization")
    checks.tensor("x", x, FLOATS, ranks=range(1, 8))
    checks.one_of("axis", axis, range(-len(x.shape), len(x.shape)))
    axis %= len(x.shape)
    checks.one_of("block_size", block_size, range(32, 1025, 32))
    require(scale_alg != 2 or block_size == 32, f"scale_alg 2 needs block_size 32, got {block_size}")
    if x.dtype == "FLOAT":
        require(block_size == 32, f"float32 input needs block_size 32, got {block_size}")
        require(x.shape[axis] >= 32, f"float32 input needs an axis of at least 32, got {x.shape[axis]}")
    truncates = x.dtype == "FLOAT" and axis == len(x.shape) - 1
    rule = Rule(dst_type, round_mode, scale_alg, dst_type_max, block_size, max_low_bound, truncates)
    rule.check(x)
    _store(y, scale, dst_type, *rule.quantize(x.read(), axis))


def dual_axis(x, round_mode, dst_type, scale_alg, dst_type_max, y1, scale1, y2, scale2):
    checks.only_on_950("MX quantization")
    checks.tensor("x", x, HALVES, ranks=range(2, 8))
    rule = Rule(dst_type, round_mode, scale_alg, dst_type_max, flushes_normal_blocks=False)
    rule.check(x)
    _store(y1, scale1, dst_type, *rule.quantize(x.read(), len(x.shape) - 1))
    _store(y2, scale2, dst_type, *rule.quantize(x.read(), len(x.shape) - 2))


def grouped(x, group_index, round_mode, dst_type, block_size, scale_alg, dst_type_max, y, scale):
    checks.only_on_950("MX quantization")
    checks.tensor("x", x, HALVES, ranks=[2])
    checks.tensor("group_index", group_index, ["INT32"], ranks=[1])
    checks.one_of("blocksize", block_size, [32])
    rule = Rule(dst_type, round_mode, scale_alg, dst_type_max)
    rule.check(x, alg_2_types=FP4)
    (tokens, columns), ends = x.shape, group_index.read().tolist()
    spans = list(itertools.pairwise([0, *ends]))
    require(all(start <= end for start, end in spans), f"group_index must not decrease from 0, got {ends}")
    require(ends[-1] == tokens, f"group_index must end at the number of rows, {tokens}, got {ends[-1]}")

    values = x.read()
    codes = np.empty(x.shape, np.uint8)
    scales = np.full((tokens // 64 + len(ends), columns, 2), 0xFF, np.uint8)
    for group, (start, end) in enumerate(spans):
        if start < end:
            codes[start:end], rows = rule.quantize(values[start:end], 0)
            first = start // 64 + group
            scales[first : first + len(rows)] = rows
    _store(y, scale, dst_type, codes, scales)


def _store(y, scale, dtype, codes, scales):
    checks.dense("y", y, [dtype], codes.shape)
    checks.dense("scale", scale, [E8M0], scales.shape)
    y.write(codes)
    scale.write(scales)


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
    flushes_normal_blocks: bool = True  # if scale_alg 0 gives them scale code 0

    def check(self, x, alg_2_types=(E2M1,)):
        checks.one_of("dst_type", self.dtype, FP8 + FP4)
        modes = ["rint"] if self.dtype in FP8 else ["rint", "round", "floor"]
        algs = [0, 1] if self.dtype in FP8 else [0, 2] if self.dtype in alg_2_types else [0]
        checks.one_of(f"round_mode for {self.dtype}", self.round_mode, modes)
        checks.one_of(f"scale_alg for {self.dtype}", self.alg, algs)
        require(self.dtype in FP8 or x.shape[-1] % 2 == 0, f"FP4 needs an even last dimension, got {x.shape}")
        require(
            self.low_bound == 0 or (self.alg == 1 and self.low_bound > 0),
            f"max_low_bound must be 0, or positive with scale_alg 1, got {self.low_bound}",
        )
        top = LARGEST[self.dtype]
        require(
            self.dst_type_max == 0 or (self.alg == 2 and top <= self.dst_type_max <= 2 * top),
            f"dst_type_max must be 0, or {top} to {2 * top} with scale_alg 2, got {self.dst_type_max}",
        )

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
        if self.alg == 0:
            return np.maximum(_fields(largest)[0] - int(np.log2(top)), 0)
        if self.alg == 2 and self.dtype != E1M2 and self.dst_type_max in (0, 6, 7):
            if not self.truncates:
                largest = largest.astype(ml_dtypes.bfloat16).astype(np.float32)
            exponent, fraction = _fields(largest)
            above = fraction >> 16 > (96 if self.dst_type_max == 7 else 64)
            return np.where(exponent < 2, 0, exponent - 2 + above)
        ratio = np.maximum(largest, np.float32(self.low_bound)) * np.float32(1 / (self.dst_type_max or top))
        exponent, fraction = _fields(ratio)
        subnormal_step = (fraction > 1 << 22) & (self.alg == 1)
        return exponent + np.where(exponent == 0, subnormal_step, (fraction > 0) & (exponent < 254))


def _fields(magnitudes):
    """The biased exponent and the fraction of float32 numbers."""
    words = magnitudes.view(np.int32)
    return words >> 23 & 0xFF, words & 0x7FFFFF


ENTRY_POINTS = {
    "DynamicMxQuantV3": EntryPoint(
        single_axis,
        "x axis:int round_mode:str dst_type:dtype block_size:int scale_alg:int dst_type_max:double "
        "max_low_bound:double y scale",
    ),
    "DynamicMxQuantWithDualAxisV2": EntryPoint(
        dual_axis,
        "x round_mode:str dst_type:dtype scale_alg:int dst_type_max:double y1 scale1 y2 scale2",
    ),
    "GroupedDynamicMxQuantV2": EntryPoint(
        grouped,
        "x group_index round_mode:str dst_type:dtype block_size:int scale_alg:int dst_type_max:double "
        "y scale",
    ),
}
