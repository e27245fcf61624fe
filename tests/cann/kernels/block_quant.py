"""`npu_dynamic_block_quant` and its grouped form: a float32 scale for each block of a matrix."""

import numpy as np

from tests.cann import checks, elements, loader
from tests.cann.checks import require
from tests.cann.elements import F8, FLOATS, HALVES, HIF8
from tests.cann.entry import EntryPoint
from tests.cann.kernels import quantizing
from tests.cann.kernels.quantizing import since

ROWS = (1, 128, 256, 512)
COLUMNS = (64, 128, 192, 256)
ONE = np.float32(1)


def block(x, min_scale, round_mode, dst_type, rows, columns, y, scale, dst_type_max=0):
    quantizing.target(dst_type, ["INT8", *F8])
    if loader.chip() == "950":
        _check_on_950(x, dst_type, rows, columns)
    else:
        # dynamic_block_quant_i8_tiling.cpp: CheckDtype, CheckShape, GetAttrBlock
        checks.tensor("x", x, HALVES, ranks=[2, 3])
        checks.one_of("row_block_size", rows, [1])
        checks.one_of("col_block_size", columns, [128])
    # CheckRoundMode, CheckBlockSizeAndDstTypeMax. An A2 does not check round_mode.
    _check_options(min_scale, round_mode, dst_type)
    limits = [0, 15, 56, 224, 32768] if dst_type == HIF8 else [0]
    checks.one_of(f"dst_type_max for {dst_type}", dst_type_max, limits)

    top = quantizing.top(dst_type, dst_type_max)
    if loader.chip() == "950":
        scaled, scales = _on_950(x.floats(), (rows, columns), top, min_scale, loader.release() < (9, 1))
    else:
        scaled, scales = _before_950(x.floats(), (rows, columns), top, min_scale)
    quantizing.store_saturated(y, dst_type, scaled)
    quantizing.store("scale", scale, "FLOAT", scales)


def _check_on_950(x, dst_type, rows, columns):
    # dynamic_block_quant_tiling.cpp: CheckDtype, CheckShape, CheckBlockSizeAndDstTypeMax
    checks.tensor("x", x, FLOATS, ranks=[2, 3])
    checks.one_of("row_block_size", rows, sorted([64, *ROWS]))
    checks.one_of("col_block_size", columns, COLUMNS)
    if len(x.shape) == 3:
        since((9, 1), "a batch of matrices on a 950")
    if x.dtype == "FLOAT":
        since((9, 2), "float32 input")
    if dst_type == "INT8":
        since((9, 2), "INT8 on a 950")
    if rows == 64:
        since((9, 2), "row_block_size 64")


def grouped(
    x, group_list, min_scale, round_mode, dst_type, rows, columns, list_type, y, scale, dst_type_max=0
):
    """Blocks restart with each group, and group g has its scales from row start // rows + g.

    Other rows of the scale, and y past the last group, are unwritten. A batch shares one list of groups.
    """
    # grouped_dynamic_block_quant_def.cpp, and _tiling.cpp: CheckDtype, CheckShape, GetAttr
    checks.only_on_950("block quantization in groups")
    checks.tensor("x", x, HALVES, ranks=[2, 3])
    checks.tensor("group_list", group_list, ["INT32"], ranks=[1])
    checks.one_of("dst_type", dst_type, F8)
    checks.one_of("row_block_size", rows, ROWS)
    checks.one_of("col_block_size", columns, COLUMNS)
    checks.one_of("group_list_type", list_type, [0])  # before 9.2, 1 fails on the shape that torch_npu gives
    require((dst_type, round_mode) != (HIF8, "hybrid"), "the double has no hybrid rounding")
    _check_options(min_scale, round_mode, dst_type)
    require(
        dst_type != HIF8 or 0 <= dst_type_max <= 32768,
        f"dst_type_max must be from 0 to 32768, got {dst_type_max}",
    )

    # grouped_dynamic_block_quant_small_block.h: ProcessOneLoop
    *batch, m, n = x.shape
    values, top, codes = x.floats(), quantizing.top(dst_type, dst_type_max), quantizing.unwritten(x.shape)
    scales = quantizing.unwritten((*batch, m // rows + group_list.shape[0], -(-n // columns)), np.float32)
    for group, (start, end) in enumerate(quantizing.spans("group_list", group_list, m)):
        if start < end:
            scaled, own = _on_950(values[..., start:end, :], (rows, columns), top, min_scale)
            first = start // rows + group
            codes[..., start:end, :] = elements.saturated(scaled, dst_type)
            scales[..., first : first + own.shape[-2], :] = own
    quantizing.store("y", y, dst_type, codes)
    quantizing.store("scale", scale, "FLOAT", scales)


def _check_options(min_scale, round_mode, dst_type):
    require(min_scale >= 0, f"min_scale must not be negative, got {min_scale}")
    checks.one_of(f"round_mode for {dst_type}", round_mode, ["round" if dst_type == HIF8 else "rint"])


def _on_950(values, shape, top, min_scale, by_reciprocal=False):
    """From the op_kernel/arch35 headers. CANN 9.0 leaves infinities and NaNs out of a block's maximum."""
    counted = np.where(np.isfinite(values), values, 0) if loader.release() < (9, 1) else values
    largest = _largest(counted, shape)
    scales = largest * (ONE / top) if by_reciprocal else largest / top
    scales = np.where(np.isfinite(scales), np.minimum(scales, ONE / np.float32(min_scale)), scales)
    return values / _spread(scales, shape, values), scales


def _before_950(values, shape, top, min_scale):
    """From op_kernel/dynamic_block_quant.h, which multiplies by a factor that it derives beside the scale."""
    largest = _largest(values, shape)
    factors = np.maximum(ONE / largest * top, np.float32(min_scale))
    scales = np.minimum(largest * (ONE / top), ONE / np.float32(min_scale))
    return values * _spread(factors, shape, values), scales


def _largest(values, shape):
    sizes = np.abs(values)
    for axis, step in zip((-2, -1), shape, strict=True):
        sizes = np.maximum.reduceat(sizes, np.arange(0, values.shape[axis], step), axis=axis)
    return sizes


def _spread(scales, shape, like):
    return scales.repeat(shape[0], -2).repeat(shape[1], -1)[..., : like.shape[-2], : like.shape[-1]]


OPTIONS = "min_scale:double round_mode:str dst_type:dtype rows:int columns:int"
GROUPED = f"x group_list {OPTIONS} list_type:int"

ENTRY_POINTS = {
    "DynamicBlockQuant": EntryPoint(block, f"x {OPTIONS} y scale"),
    "DynamicBlockQuantV2": EntryPoint(block, f"x {OPTIONS} dst_type_max:double y scale", since=(9, 1)),
    "GroupedDynamicBlockQuant": EntryPoint(grouped, f"{GROUPED} y scale"),
    "GroupedDynamicBlockQuantV2": EntryPoint(grouped, f"{GROUPED} dst_type_max:double y scale", since=(9, 2)),
}
