"""Casts and strided copies. Each function returns the unit that does the work, or refuses."""

import itertools

from tests.cann import loader
from tests.cann.checks import require
from tests.cann.operators.dtypes import parse, show

CAST = "ops-math/math/cast/op_api/cast.cpp"
CONTIGUOUS = "ops-math/conversion/contiguous/op_host/op_api/contiguous.cpp"
VIEW_COPY = "ops-math/conversion/view_copy/op_api/view_copy.cpp"


def _pairs(*rows):
    return {(source, target) for left, right in rows for source in parse(left) for target in parse(right)}


VECTOR_CASTS = _pairs(
    ("F i8 i32 i64 b", "F i8 u8 i32 i64 b"),
    ("u8", "F"),
    ("I u16 u32", "I u16 u32"),
    ("f32 f16", "i16"),
    ("i16", "f32 f16"),
)
VECTOR_CASTS_950 = VECTOR_CASTS | _pairs(
    ("F", "FP8"),
    ("FP8", "F"),
    ("bf16 b", "i16"),
    ("i16 u8 u16 u32", "F b"),
    ("f64", "f32 bf16 i32 i64"),
    ("i64", "f64"),
)
AICPU_CASTS = _pairs(("F I b f64 u16 u32 u64", "F I b f64 u16 u32 u64"))

# What the slice, transpose, as-strided and view-copy kernels all move.
STRIDED = parse("F I b u16 u32 u64")
STRIDED_950 = STRIDED | parse("FP8")
NOT_BROADCAST = parse("i16 u16 u64")
AICPU_STRIDED = parse("F I b f64")


def cast(source, target):
    if source == target or (source, target) in (VECTOR_CASTS_950 if _on_950() else VECTOR_CASTS):
        return "vector"
    require(
        (source, target) in AICPU_CASTS,
        f"Ascend {loader.chip()} has no cast from {show([source])} to {show([target])} ({CAST})",
    )
    return "aicpu"


def load(dtype, shape, strides):
    """Gather a view into contiguous memory."""
    runs = _runs(shape, strides)
    if len(runs) == 1:  # small copies need no kernel
        has_kernel = dtype in (STRIDED_950 if _on_950() else STRIDED) | parse("f64")
        return "vector" if has_kernel or runs[0][0] * dtype.itemsize <= 400_000 else "aicpu"
    if dtype in NOT_BROADCAST and any(stride == 0 for _, stride in runs):
        return "aicpu"
    if dtype in (STRIDED_950 if _on_950() else STRIDED):
        return "vector"
    if _on_950() and dtype in parse("e8m0") and _is_slice(runs):
        return "vector"
    require(
        dtype in AICPU_STRIDED,
        f"Ascend {loader.chip()} cannot read {show([dtype])} from this strided view ({CONTIGUOUS})",
    )
    return "aicpu"


def store(dtype, shape, strides):
    """Scatter contiguous memory into a view."""
    runs = _runs(shape, strides)
    by_stride = sorted(zip(strides, shape, strict=True), reverse=True)
    if len(_runs([size for _, size in by_stride], [stride for stride, _ in by_stride])) == 1:
        return load(dtype, shape, strides)  # contiguous, or a transposition
    if _on_950() and dtype in STRIDED_950:
        return "vector"
    # An A2 writes evenly spaced rows, or up to three levels of rows that have 32 elements or more.
    width = runs[0][0]
    regular = len(runs) == 2 or (len(runs) <= 4 and width >= 32)
    if dtype in STRIDED and regular and all(stride >= width for _, stride in runs[1:]):
        return "vector"
    require(
        dtype in AICPU_STRIDED,
        f"Ascend {loader.chip()} cannot write {show([dtype])} into this strided view ({VIEW_COPY})",
    )
    return "aicpu"


def _runs(shape, strides):
    """(size, stride) of the axes, innermost first and merged where possible. The first has stride 1."""
    runs = [(1, 1)]
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        inner, step = runs[-1]
        if stride == inner * step or size == 1:
            runs[-1] = inner * size, step
        else:
            runs.append((size, stride))
    return runs


def _is_slice(runs):
    return runs[0][0] > 1 and all(
        stride >= size * step and stride % step == 0 for (size, step), (_, stride) in itertools.pairwise(runs)
    )


def _on_950():
    return loader.chip() == "950"
