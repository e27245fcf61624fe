"""The quantizers with float32 scales: `npu_dynamic_quant`, `npu_dynamic_block_quant` and `npu_quantize`."""

import math

import numpy as np

from tests.cann import checks, elements, loader
from tests.cann.checks import require
from tests.cann.elements import F8, FLOATS, HALVES, HIF8, LARGEST
from tests.cann.entry import EntryPoint

REDUCED_AXES = {"pertoken": -1, "perchannel": -2, "pertensor": None}
MAX_EXPERTS = 1024


def dynamic(
    x, smooth_scales, group_index, dst_type, y, scale, offset, symmetric=True, mode="pertoken", dst_type_max=0
):
    checks.absent(offset=offset)
    require(symmetric, "the double has no asymmetric quantizer")
    checks.tensor("x", x, HALVES, ranks=range(2, 9))
    checks.one_of("quant_mode", mode, REDUCED_AXES)
    if mode != "pertoken":
        checks.only_on_950(f"quant_mode {mode}")
        checks.absent(group_index=group_index)
    if dst_type_max:
        checks.only_on_950("dst_type_max")
    require(0 <= dst_type_max <= 32768, f"dst_type_max must be from 0 to 32768, got {dst_type_max}")
    dtype = _target(dst_type, ["INT8", "INT32", *F8], packs=True)
    top, axis = _top(dtype, dst_type_max), REDUCED_AXES[mode]

    values = x.floats() * _smoothing(x, smooth_scales, group_index, mode)
    largest = np.abs(values).max(axis=axis, keepdims=True)
    if loader.chip() == "950":
        scales = largest * (np.float32(1) / top)
        scaled = values / scales
    else:
        factors = top / largest
        scales, scaled = np.float32(1) / factors, values * factors
    _store(y, scaled, dtype)
    _store_scales(scale, scales.reshape(1) if axis is None else scales.squeeze(axis))


def _smoothing(x, smooth_scales, group_index, mode):
    if not smooth_scales:
        require(not group_index, "group_index needs smooth_scales")
        return np.float32(1)
    if mode == "perchannel":
        checks.tensor("smooth_scales", smooth_scales, [x.dtype], x.shape[-2:-1])
        return smooth_scales.floats()[:, None]
    if not group_index:
        checks.tensor("smooth_scales", smooth_scales, [x.dtype], x.shape[-1:])
        return smooth_scales.floats()
    checks.tensor("group_index", group_index, ["INT32"], ranks=[1])
    ends, rows = group_index.read(), math.prod(x.shape[:-1])
    checks.tensor("smooth_scales", smooth_scales, [x.dtype], (len(ends), x.shape[-1]))
    sizes = np.diff(ends, prepend=0)
    most = min(MAX_EXPERTS, rows)
    require(len(ends) <= most, f"there may be at most {most} groups, got {len(ends)}")
    require((sizes >= 0).all(), f"group_index must not decrease from 0, got {ends.tolist()}")
    require(ends[-1] == rows, f"group_index must end at the number of rows, {rows}, got {ends[-1]}")
    return smooth_scales.floats().repeat(sizes, axis=0).reshape(x.shape)


def block(x, min_scale, round_mode, dst_type, rows, columns, dst_type_max, y, scale):
    on_950 = loader.chip() == "950"
    checks.tensor("x", x, FLOATS, ranks=[2, 3])
    dtype = _target(dst_type, ["INT8", *F8])
    checks.one_of("row_block_size", rows, [1, 128, 256, 512] if on_950 else [1])
    checks.one_of("col_block_size", columns, [64, 128, 192, 256] if on_950 else [1, 128])
    checks.one_of(f"round_mode for {dtype}", round_mode, ["round" if dtype == HIF8 else "rint"])
    checks.one_of(
        f"dst_type_max for {dtype}", dst_type_max, [0, 15, 56, 224, 32768] if dtype == HIF8 else [0]
    )
    require(min_scale >= 0, f"min_scale must not be negative, got {min_scale}")

    values, (m, n) = x.floats(), x.shape[-2:]
    largest = np.maximum.reduceat(np.abs(values), np.arange(0, m, rows), axis=-2)
    scales = np.maximum.reduceat(largest, np.arange(0, n, columns), axis=-1) / _top(dtype, dst_type_max)
    if min_scale > 0:
        scales = np.minimum(scales, np.float32(1) / np.float32(min_scale))
    _store(y, values / scales.repeat(rows, -2).repeat(columns, -1)[..., :m, :n], dtype)
    _store_scales(scale, scales)


def dividing(x, scales, zero_points, dst_type, axis, y):
    """`npu_quantize` with `div_mode=True`."""
    checks.tensor("x", x, FLOATS, ranks=range(1, 9))
    dtype = _target(dst_type, ["INT8", "UINT8", "INT32", *F8])
    divisors = _along("scales", scales, [x.dtype, "FLOAT"], x, axis)
    offset_types = ["BF16"] if scales.dtype == "BF16" else ["INT8", "UINT8", "INT32", "FLOAT"]
    _store(y, _shifted(x.floats() / divisors, zero_points, offset_types, scales, x, axis), dtype)


def multiplying(x, scales, zero_points, sqrt_mode, round_mode, dst_type, axis, y):
    """`npu_quantize` with `div_mode=False`."""
    checks.absent(sqrt_mode=sqrt_mode)
    checks.one_of("round_mode", round_mode, ["round"])
    checks.one_of("axis", axis, [-1, -2])
    checks.tensor("x", x, FLOATS, ranks=range(1, 9))
    dtype = _target(dst_type, ["INT8", "INT32", *F8], packs=True)
    factors = _along("scales", scales, [x.dtype, "FLOAT"], x, axis)
    _store(y, _shifted(x.floats() * factors, zero_points, [scales.dtype], scales, x, axis), dtype)


def _along(name, given, dtypes, x, axis):
    """One value, or one for each index of `axis`, shaped to broadcast against `x`."""
    checks.tensor(name, given, dtypes, ranks=[1])
    if given.shape == (1,):
        return given.floats()
    rank = len(x.shape)
    checks.one_of("axis", axis, range(-rank, rank))
    checks.tensor(name, given, dtypes, (x.shape[axis],))
    return given.floats().reshape(-1, *[1] * (rank - 1 - axis % rank))


def _shifted(values, zero_points, dtypes, scales, x, axis):
    if not zero_points:
        return values
    checks.tensor("zero_points", zero_points, dtypes, scales.shape)
    return values + _along("zero_points", zero_points, dtypes, x, axis)


def _target(dst_type, allowed, packs=False):
    """The element type. A kernel that `packs` takes INT32 to mean eight INT4 values in a word."""
    checks.one_of("dst_type", dst_type, allowed)
    if dst_type in F8:
        checks.only_on_950(dst_type)
    return "INT4" if packs and dst_type == "INT32" else dst_type


def _top(dtype, dst_type_max):
    if dtype == HIF8 and dst_type_max:
        return np.float32(dst_type_max)
    return np.float32(LARGEST[dtype] if dtype in F8 else elements.INTEGER_RANGES[dtype][1])


def _store(y, values, dtype):
    codes = elements.saturated(values, dtype)
    if dtype == "INT4":
        require(codes.shape[-1] % 8 == 0, f"INT4 needs a last dimension divisible by 8, got {codes.shape}")
        codes, dtype = elements.pack_int4(codes), "INT32"
    checks.dense("y", y, [dtype], codes.shape)
    y.write(codes)


def _store_scales(scale, scales):
    checks.dense("scale", scale, ["FLOAT"], scales.shape)
    scale.write(scales)


ENTRY_POINTS = {
    "DynamicQuantV2": EntryPoint(dynamic, "x smooth_scales group_index dst_type:dtype y scale offset"),
    "DynamicQuantV3": EntryPoint(
        dynamic,
        "x smooth_scales group_index dst_type:dtype symmetric:bool mode:str y scale offset",
    ),
    "DynamicQuantV4": EntryPoint(
        dynamic,
        "x smooth_scales group_index dst_type:dtype symmetric:bool mode:str dst_type_max:float "
        "y scale offset",
    ),
    "DynamicBlockQuantV2": EntryPoint(
        block,
        "x min_scale:double round_mode:str dst_type:dtype rows:int columns:int dst_type_max:double y scale",
    ),
    "Quantize": EntryPoint(dividing, "x scales zero_points dst_type:dtype axis:int y"),
    "AscendQuantV3": EntryPoint(
        multiplying,
        "x scales zero_points sqrt_mode:bool round_mode:str dst_type:dtype axis:int y",
    ),
}
