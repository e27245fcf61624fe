"""`npu_dynamic_mx_quant` and its dual-axis, grouped and dual-level forms.

Each *_def.cpp registers the 950 alone, and has strided inputs made contiguous.
"""

import numpy as np

from tests.cann import checks, elements, loader
from tests.cann.checks import require
from tests.cann.elements import E2M1, E8M0, FLOATS, FP4, FP8, HALVES, LARGEST
from tests.cann.entry import EntryPoint
from tests.cann.kernels import quantizing
from tests.cann.kernels.mx_rule import Rule
from tests.cann.kernels.quantizing import since, store

LEVEL_0_BLOCK = 512


def single_axis(
    x, axis, round_mode, dst_type, block_size, scale_alg, y, scale, dst_type_max=0, max_low_bound=0
):
    # dynamic_mx_quant_tiling_arch35.cpp: CheckDtype, CheckShape, GetAttr, BaseCalc
    checks.only_on_950("MX quantization")
    checks.tensor("x", x, FLOATS, ranks=range(1, 8))
    checks.one_of("axis", axis, range(-len(x.shape), len(x.shape)))
    axis %= len(x.shape)
    checks.one_of("block_size", block_size, range(32, 1025, 32))
    if scale_alg == 2:
        since((9, 1), "scale_alg 2")
        require(block_size == 32, f"scale_alg 2 needs block_size 32, got {block_size}")
    if x.dtype == "FLOAT":
        since((9, 1), "float32 input")
        require(block_size == 32, f"float32 input needs block_size 32, got {block_size}")
        require(x.shape[axis] >= 32, f"float32 input needs an axis of at least 32, got {x.shape[axis]}")
    require(
        max_low_bound == 0 or (scale_alg == 1 and max_low_bound > 0),
        f"max_low_bound must be 0, or positive with scale_alg 1, got {max_low_bound}",
    )
    rule = Rule(
        dst_type,
        round_mode,
        scale_alg,
        dst_type_max,
        block_size,
        max_low_bound,
        truncates=x.dtype == "FLOAT" and axis == len(x.shape) - 1,
        flushes_normal_blocks=loader.release() >= (9, 1),
    )
    _check_rule(rule, x)
    _store(y, scale, dst_type, *rule.quantize(x.read(), axis))


def dual_axis(x, round_mode, dst_type, scale_alg, y1, scale1, y2, scale2, dst_type_max=0):
    # dynamic_mx_quant_with_dual_axis_tiling.cpp: CheckDtype, CheckShape, GetAttr
    checks.only_on_950("MX quantization")
    checks.tensor("x", x, HALVES, ranks=range(2, 8))
    if scale_alg:
        since((9, 1), f"scale_alg {scale_alg} along two axes")
    rule = Rule(dst_type, round_mode, scale_alg, dst_type_max)
    _check_rule(rule, x)
    _store(y1, scale1, dst_type, *rule.quantize(x.read(), len(x.shape) - 1))
    _store(y2, scale2, dst_type, *rule.quantize(x.read(), len(x.shape) - 2))


def grouped(x, group_index, round_mode, dst_type, block_size, y, scale, scale_alg=0, dst_type_max=0):
    """Group g has scales from row start // 64 + g. Other rows, and y past the last group, are unwritten."""
    # aclnn_grouped_dynamic_mx_quant{,_v2}.cpp: CheckDtypeValid, CheckShape, GetWorkspaceSize
    checks.only_on_950("MX quantization")
    quantizing.possibly_empty("x", x, HALVES, ranks=[2])
    checks.tensor("group_index", group_index, ["INT32"], ranks=[1])
    checks.one_of("blocksize", block_size, [32])
    if dst_type in FP4:
        since((9, 2), "FP4 in groups")
    # grouped_dynamic_mx_quant_tiling_arch35.cpp: GetAttr, CheckShape
    rule = Rule(
        dst_type, round_mode, scale_alg, dst_type_max, flushes_normal_blocks=loader.release() >= (9, 2)
    )
    _check_rule(rule, x, alg_2_types=FP4)

    tokens, columns = x.shape
    scales = quantizing.unwritten((tokens // 64 + group_index.shape[0], columns, 2))
    if 0 in x.shape:
        if columns:
            store("scale", scale, E8M0, scales)
        return
    values, codes = x.read(), quantizing.unwritten(x.shape)
    for group, (start, end) in enumerate(quantizing.spans("group_index", group_index, tokens)):
        if start < end:
            codes[start:end], rows = rule.quantize(values[start:end], 0)
            first = start // 64 + group
            scales[first : first + len(rows)] = rows
    _store(y, scale, dst_type, codes, scales)


def dual_level(x, smooth_scale, round_mode, block_0, block_1, y, scale_0, scale_1):
    """A float32 scale for each 512 elements of the last axis, then MXFP4 of the quotients."""
    # dynamic_dual_level_mx_quant_tiling.cpp: CheckRequiredDtype, CheckRequiredShape, GetAttr
    checks.only_on_950("MX quantization")
    checks.tensor("x", x, HALVES, ranks=range(1, 8))
    checks.one_of("level0_block_size", block_0, [LEVEL_0_BLOCK])
    checks.one_of("level1_block_size", block_1, [32])
    rule = Rule(E2M1, round_mode, 0, 0)
    _check_rule(rule, x)

    values, own_type, length = x.floats(), elements.NUMPY[x.dtype], x.shape[-1]
    if smooth_scale:
        # CheckSmoothScaleDtypeShape. The definition does not have this input made contiguous.
        checks.dense("smooth_scale", smooth_scale, [x.dtype], [length])
        if loader.release() >= (9, 1):  # the kernel of CANN 9.0 takes it and never reads it
            values = (values * smooth_scale.floats()).astype(own_type).astype(np.float32)

    # dynamic_dual_level_mx_quant_base.h: ComputeSmoothScaleLevel0Quant, CalcXTmp
    sizes = np.where(np.isfinite(values), np.abs(values), np.float32(0))
    scales = np.maximum.reduceat(sizes, np.arange(0, length, LEVEL_0_BLOCK), axis=-1) * np.float32(1 / 6)
    scales[scales < np.finfo(np.float32).smallest_normal] = 0
    quotients = np.where(values == 0, values, values / scales.repeat(LEVEL_0_BLOCK, -1)[..., :length])
    store("level0_scale", scale_0, "FLOAT", scales)
    _store(y, scale_1, E2M1, *rule.quantize(quotients.astype(own_type), len(x.shape) - 1))


def _check_rule(rule, x, alg_2_types=(E2M1,)):
    """What GetAttr and CheckShape have in common in the four tilings."""
    dtype = rule.dtype
    checks.one_of("dst_type", dtype, FP8 + FP4)
    modes = ["rint"] if dtype in FP8 else ["rint", "round", "floor"]
    algs = [0, 1] if dtype in FP8 else [0, 2] if dtype in alg_2_types else [0]
    checks.one_of(f"round_mode for {dtype}", rule.round_mode, modes)
    checks.one_of(f"scale_alg for {dtype}", rule.alg, algs)
    require(dtype in FP8 or x.shape[-1] % 2 == 0, f"FP4 needs an even last dimension, got {x.shape}")
    if rule.dst_type_max:
        require(rule.alg == 2, f"the double takes dst_type_max only with scale_alg 2, got {rule.alg}")
        top = LARGEST[dtype]
        require(
            top <= rule.dst_type_max <= 2 * top,
            f"dst_type_max must be 0, or {top} to {2 * top}, got {rule.dst_type_max}",
        )


def _store(y, scale, dtype, codes, scales):
    store("y", y, dtype, codes)
    store("scale", scale, E8M0, scales)


SINGLE = "x axis:int round_mode:str dst_type:dtype block_size:int scale_alg:int"
DUAL = "x round_mode:str dst_type:dtype scale_alg:int"
GROUPED = "x group_index round_mode:str dst_type:dtype block_size:int"

ENTRY_POINTS = {
    "DynamicMxQuant": EntryPoint(single_axis, f"{SINGLE} y scale"),
    "DynamicMxQuantV2": EntryPoint(single_axis, f"{SINGLE} dst_type_max:double y scale", since=(9, 1)),
    "DynamicMxQuantV3": EntryPoint(
        single_axis, f"{SINGLE} dst_type_max:double max_low_bound:double y scale", since=(9, 2)
    ),
    "DynamicMxQuantWithDualAxis": EntryPoint(dual_axis, f"{DUAL} y1 scale1 y2 scale2"),
    "DynamicMxQuantWithDualAxisV2": EntryPoint(
        dual_axis, f"{DUAL} dst_type_max:double y1 scale1 y2 scale2", since=(9, 1)
    ),
    "GroupedDynamicMxQuant": EntryPoint(grouped, f"{GROUPED} y scale"),
    "GroupedDynamicMxQuantV2": EntryPoint(
        grouped, f"{GROUPED} scale_alg:int dst_type_max:double y scale", since=(9, 1)
    ),
    "DynamicDualLevelMxQuant": EntryPoint(
        dual_level, "x smooth_scale round_mode:str block_0:int block_1:int y scale_0 scale_1"
    ),
}
