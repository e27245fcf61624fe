"""Element types, under CANN's names."""

import en_dtypes
import ml_dtypes
import numpy as np

# The 4-bit types take a byte each in NumPy, with the code in the low nibble.
NUMPY = {
    "FLOAT": np.float32,
    "FLOAT16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "INT8": np.int8,
    "UINT8": np.uint8,
    "INT32": np.int32,
    "INT64": np.int64,
    "UINT64": np.uint64,
    "HIFLOAT8": en_dtypes.hifloat8,
    "FLOAT8_E4M3FN": ml_dtypes.float8_e4m3fn,
    "FLOAT8_E5M2": ml_dtypes.float8_e5m2,
    "FLOAT8_E8M0": ml_dtypes.float8_e8m0fnu,
    "FLOAT4_E2M1": ml_dtypes.float4_e2m1fn,
    "FLOAT4_E1M2": en_dtypes.float4_e1m2,
}

E4M3, E5M2, E8M0, E2M1, E1M2 = "FLOAT8_E4M3FN", "FLOAT8_E5M2", "FLOAT8_E8M0", "FLOAT4_E2M1", "FLOAT4_E1M2"
HALVES = ("FLOAT16", "BF16")
FLOATS = (*HALVES, "FLOAT")
FP8 = (E4M3, E5M2)
FP4 = (E2M1, E1M2)
HIF8 = "HIFLOAT8"
F8 = (*FP8, HIF8)
LARGEST = {E4M3: 448.0, E5M2: 57344.0, E2M1: 6.0, E1M2: 1.75, HIF8: 32768.0}
INTEGER_RANGES = {"INT4": (-8, 7), "INT8": (-128, 127), "UINT8": (0, 255), "INT32": (-(2**31), 2**31 - 1)}


def bits(dtype):
    return 4 if dtype in FP4 else 8 * np.dtype(NUMPY[dtype]).itemsize


def encode(values, dtype, round_mode):
    """The codes of finite `values` in an FP8 or FP4 type, saturating and keeping the sign of zero."""
    values = np.clip(values, -LARGEST[dtype], LARGEST[dtype])
    if dtype in FP8:
        return values.astype(np.float32).astype(NUMPY[dtype]).view(np.uint8)
    grid = np.arange(8, dtype=np.uint8).view(NUMPY[dtype]).astype(np.float64)
    size, negative = np.abs(values), np.signbit(values)
    below = np.searchsorted(grid, size, side="right") - 1
    middle = (grid[below] + grid[np.minimum(below + 1, 7)]) / 2
    match round_mode:
        case "rint":
            away = (size > middle) | ((size == middle) & (below % 2 == 1))
        case "round":
            away = size >= middle
        case "floor":
            away = negative & (size > grid[below])
    return (np.minimum(below + away, 7) + 8 * negative).astype(np.uint8)


def saturated(values, dtype):
    """The codes of float32 `values` in an integer or 8-bit float type, saturating, with NaN as code 0."""
    values = np.where(np.isnan(values), np.float32(0), values)
    if dtype in F8:
        return np.clip(values, -LARGEST[dtype], LARGEST[dtype]).astype(NUMPY[dtype]).view(np.uint8)
    codes = np.clip(np.rint(values.astype(np.float64)), *INTEGER_RANGES[dtype])
    return codes.astype(np.int8 if dtype == "INT4" else NUMPY[dtype])


def pack_int4(codes):
    """Eight values to an int32 along the last axis, the first in the lowest bits."""
    nibbles = codes.view(np.uint8) & 15
    return np.ascontiguousarray(nibbles[..., 0::2] | nibbles[..., 1::2] << 4).view(np.int32)


def unpack_int4(words):
    nibbles = words[..., None] >> np.arange(0, 32, 4) & 15
    return ((nibbles ^ 8) - 8).reshape(*words.shape[:-1], -1)
