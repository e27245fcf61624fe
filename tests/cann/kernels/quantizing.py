"""What the quantizers share.

The vendor's files that the quantizers' modules name are under quant/ in its ops-nn repository. A refusal that
begins "the double" is of a call that CANN's host code lets through, but whose result is not modelled here.
"""

import dataclasses
import itertools

import numpy as np

from tests.cann import checks, elements, loader
from tests.cann.checks import require
from tests.cann.elements import F8, HIF8, LARGEST


def since(release, what):
    require(loader.release() >= release, f"{what} needs CANN {release[0]}.{release[1]}")


def possibly_empty(name, given, dtypes, shape=None, **options):
    """As `checks.tensor`, for the entry points that succeed without a launch when there are no elements."""
    require(given is not None, f"{name} is required")
    filled = dataclasses.replace(given, shape=tuple(size or 1 for size in given.shape))
    checks.tensor(name, filled, dtypes, **options)
    require(shape in (None, given.shape), f"{name} must have shape {shape}, got {given.shape}")


def spans(name, ends, rows):
    """(start, end) of each group. The host never sees the values; the kernels of CANN 9.0 assert this."""
    ends = ends.read().tolist()
    require(
        all(start <= end for start, end in itertools.pairwise([0, *ends, rows])),
        f"{name} must not decrease from 0 nor pass the number of rows, {rows}, got {ends}",
    )
    return list(itertools.pairwise([0, *ends]))


def unwritten(shape, dtype=np.uint8):
    return np.full(shape, -1, f"i{np.dtype(dtype).itemsize}").view(dtype)


def target(dst_type, allowed, packs=False):
    """The element type. A kernel that `packs` takes INT32 to mean eight INT4 values in a word."""
    checks.one_of("dst_type", dst_type, allowed)
    if dst_type in F8:
        checks.only_on_950(dst_type)
    return "INT4" if packs and dst_type == "INT32" else dst_type


def top(dtype, dst_type_max):
    """What the largest magnitude is scaled to. Only HiFloat8 heeds `dst_type_max`."""
    if dtype == HIF8 and dst_type_max:
        return np.float32(dst_type_max)
    return np.float32(LARGEST[dtype] if dtype in F8 else elements.INTEGER_RANGES[dtype][1])


def store(name, output, dtype, array):
    checks.dense(name, output, [dtype], array.shape)
    output.write(array)


def store_saturated(y, dtype, values):
    codes = elements.saturated(values, dtype)
    if dtype == "INT4":
        require(codes.shape[-1] % 8 == 0, f"INT4 needs a last dimension divisible by 8, got {codes.shape}")
        codes, dtype = elements.pack_int4(codes), "INT32"
    store("y", y, dtype, codes)
