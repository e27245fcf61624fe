"""Inputs, comparisons, and a float64 oracle that shares no code with the backends."""

import itertools
import math
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import torch

import mxarray as mx
from mxarray.primitives.backends.cpu import memory

PRESETS = [mx.mxfp8, mx.mxfp8_e5m2, mx.mxfp6_e2m3, mx.mxfp6_e3m2, mx.mxfp4, mx.mxint8]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ML_DTYPES = {
    mx.e4m3: ml_dtypes.float8_e4m3fn,
    mx.e5m2: ml_dtypes.float8_e5m2,
    mx.e2m3: ml_dtypes.float6_e2m3fn,
    mx.e3m2: ml_dtypes.float6_e3m2fn,
    mx.e2m1: ml_dtypes.float4_e2m1fn,
    mx.Minifloat(3, 4, specials="ieee"): ml_dtypes.float8_e3m4,
    mx.Minifloat(4, 3, specials="ieee"): ml_dtypes.float8_e4m3,
    mx.Minifloat(4, 3, 8, "fnuz"): ml_dtypes.float8_e4m3fnuz,
    mx.Minifloat(4, 3, 11, "fnuz"): ml_dtypes.float8_e4m3b11fnuz,
    mx.Minifloat(5, 2, 16, "fnuz"): ml_dtypes.float8_e5m2fnuz,
}


def block(values, dtype=torch.float32):
    """One block of 32, filled up with zeros."""
    return torch.tensor([*values, *[0] * (32 - len(values))], dtype=dtype)


def every_bfloat16():
    """All finite bfloat16 values."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    return values[values.isfinite()]


def varied(*shape, dtype=torch.float32, binades=4):
    """Normal values of varied size, so that neighbouring blocks get different scales."""
    return (torch.randn(shape) * 2.0 ** torch.randint(-binades, binades + 1, shape)).to(dtype)


def dirty_allocator(*sizes):
    """Free buffers of these byte sizes full of set bits, which read as NaN in every float type.

    They go to torch's allocator and, if large, to the cpu backend's pool. Its scratch space is set too.
    """
    buffers = [torch.empty(size, dtype=torch.uint8) for size in sizes for _ in range(16)]
    buffers += [memory.empty([size], torch.uint8) for size in sizes for _ in range(4)]
    for buffer in (*buffers, *memory._scratch.buffers.values()):
        buffer.view(torch.uint8).fill_(255)


def assert_equal(actual, expected):
    """The same shape, dtype and values. NaN equals NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_bytes(actual, expected):
    for name in ("format", "shape", "axis", "group_axis", "transposed"):
        assert getattr(actual, name) == getattr(expected, name), name
    assert_equal(actual.scales, expected.scales)
    assert_equal(actual.data, expected.data)
    assert_equal(actual.zero_point, expected.zero_point)
    assert_equal(actual.global_scale, expected.global_scale)


def decoded(operand):
    """The values of a plain or quantized operand, in float64."""
    if isinstance(operand, mx.QuantizedTensor):
        with mx.backend("reference"):
            operand = mx.dequantize(operand, torch.float32)
    return operand.double()


def assert_product(actual, exact, size, terms):
    """`actual` is `exact` up to float32 accumulation and one rounding. `size` sums the terms' magnitudes."""
    assert actual.shape == exact.shape
    info = torch.finfo(actual.dtype)
    accumulation = (size + 2.0**-126) * (math.sqrt(terms) + 1) * 2.0**-23
    bound = accumulation + (exact.abs() + accumulation + info.tiny) * info.eps / 2
    assert_equal(actual.isnan(), exact.isnan())
    excess = ((actual.double() - exact).abs() - bound)[~exact.isnan()]
    assert (excess <= 0).all(), f"{excess.max()} more than the bound"


def bfloat16_gemm_is_sound():
    """With AMX, torch's reads into the next row. The cpu backend avoids it there, and so must a test."""
    x = torch.ones(70, 33, dtype=torch.bfloat16)
    x[1::2] = math.nan
    return bool((x @ x.new_ones(33, 40))[::2].isfinite().all())


def spans(counts):
    """The rows of each group, as slices."""
    return [slice(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(counts)])]


def code_values(element):
    """The value of each code in an MX format, from the element's declared fields alone."""
    if element == mx.int8:
        return np.arange(256, dtype=np.uint8).view(np.int8) / 64
    steps = 2**element.mantissa_bits
    sizes = [step / steps * 2.0 ** (1 - element.bias) for step in range(steps)]
    for exponent in range(1, 2**element.exponent_bits):
        sizes += [(1 + step / steps) * 2.0 ** (exponent - element.bias) for step in range(steps)]
    if element.specials == "nan":
        sizes[-1] = math.nan
    if element.specials == "ieee":
        sizes[-steps:] = [math.inf, *[math.nan] * (steps - 1)]
    values = np.array([*sizes, *[-size for size in sizes]])
    if element.specials == "fnuz":
        values[len(sizes)] = math.nan
    return values


def magnitudes(element):
    """The non-negative finite values, in the order of their codes."""
    half = np.split(code_values(element), 2)[0]
    return half[np.isfinite(half)]


def round_to(element, values, rounding="nearest"):
    """Round a float64 array to the element's values, saturating."""
    sizes = magnitudes(element)
    grid = np.concatenate([-sizes[:0:-1], sizes])
    values = values.clip(grid[0], grid[-1])
    index = np.searchsorted(grid, values, side="right") - 1
    below, above = grid[index], grid[(index + 1).clip(max=len(grid) - 1)]
    if rounding == "floor":
        return below
    tie_goes_up = values > 0 if rounding == "away" else (index - (len(sizes) - 1)) % 2 == 1
    middle = (below + above) / 2
    return np.where((values > middle) | ((values == middle) & tie_goes_up), above, below)


def fake_quantize(x, format, axis=-1, counts=None, rounding="nearest"):
    """What quantizing under the floor rule and decoding to float32 must give, one block at a time."""
    values = x.double().numpy().copy()
    runs = [slice(0, x.shape[axis])]
    if counts is not None:
        values[..., sum(counts) :, :] = 0
        runs = spans(counts) if axis % x.ndim == x.ndim - 2 else runs
    emax = math.floor(math.log2(magnitudes(format.element)[-1]))
    for run in runs:
        for start in range(run.start, run.stop, format.block):
            part = np.moveaxis(values, axis, 0)[start : min(start + format.block, run.stop)]
            finite = np.isfinite(part).all(0)
            clean = np.where(finite, part, 0)
            scale = 2.0 ** np.clip(np.frexp(np.abs(clean).max(0))[1] - 1 - emax, -127, 127)
            part[...] = np.where(finite, round_to(format.element, clean / scale, rounding) * scale, np.nan)
    if counts is not None:
        values[..., sum(counts) :, :] = 0
    return torch.from_numpy(values).float()


def unpacked(q):
    """One code for each element of an untransposed value, read from the bit stream of each row."""
    bits = q.format.element.storage_bits
    stream = np.unpackbits(q.data.numpy(), axis=-1, bitorder="little")
    fields = stream.reshape(*stream.shape[:-1], stream.shape[-1] // bits, bits)
    return torch.from_numpy(np.packbits(fields, axis=-1, bitorder="little")[..., : q.shape[-1], 0])


def packed(codes, bits):
    """Rows of codes that fill whole bytes, written as a little-endian bit stream."""
    fields = np.unpackbits(codes.numpy()[..., None], axis=-1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(fields.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little"))


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
