"""The quantizers with a float scale for each row, column or tensor: `npu_dynamic_quant`, `npu_quantize`."""

import math

import numpy as np

from tests.cann import checks, loader
from tests.cann.checks import require
from tests.cann.elements import F8, FLOATS, HALVES
from tests.cann.entry import EntryPoint
from tests.cann.kernels import quantizing

REDUCED_AXES = {"pertoken": -1, "perchannel": -2, "pertensor": None}
MAX_EXPERTS = 1024


def dynamic(
    x, smooth_scales, group_index, dst_type, y, scale, offset, symmetric=True, mode="pertoken", dst_type_max=0
):
    # aclnn_dynamic_quant.cpp: CheckAttr, CheckDtype, CheckShape. V3 and V4 begin by refusing other chips.
    require(symmetric and not offset, "the double has no asymmetric quantizer")
    quantizing.possibly_empty("x", x, HALVES, ranks=range(2, 9))
    checks.one_of("quant_mode", mode, REDUCED_AXES)
    if mode != "pertoken":
        checks.only_on_950(f"quant_mode {mode}")
    if dst_type_max:
        checks.only_on_950("dst_type_max")
    dtype = quantizing.target(dst_type, ["INT8", "INT32", *F8], packs=True)
    # dynamic_quant_tiling_arch35.cpp: CheckAttrs
    require(0 <= dst_type_max <= 32768, f"dst_type_max must be from 0 to 32768, got {dst_type_max}")
    _check_smoothing(x, smooth_scales, group_index, mode)
    if 0 in x.shape:
        if 0 not in scale.shape:
            scale.write(quantizing.unwritten(scale.shape, np.float32))
        return

    top, axis = quantizing.top(dtype, dst_type_max), REDUCED_AXES[mode]
    values = x.floats() * _smoothing(x, smooth_scales, group_index, mode)
    largest = np.abs(values).max(axis=axis, keepdims=True)
    if loader.chip() == "950":
        scales = largest * (np.float32(1) / top)
        scaled = values / scales
    else:
        factors = top / largest
        scales, scaled = np.float32(1) / factors, values * factors
    quantizing.store_saturated(y, dtype, scaled)
    quantizing.store("scale", scale, "FLOAT", scales.reshape(1) if axis is None else scales.squeeze(axis))


def _check_smoothing(x, smooth_scales, group_index, mode):
    # dynamic_quant_tiling.cpp and dynamic_quant_tiling_arch35.cpp: CheckInputDtype, CheckOpInputShape
    shape = (x.shape[-2 if mode == "perchannel" else -1],)
    if group_index:
        require(smooth_scales, "the double takes group_index only with smooth_scales")
        require(mode != "perchannel", "quant_mode perchannel takes no group_index")
        if mode == "pertensor":
            quantizing.since((9, 1), "group_index with quant_mode pertensor")
        checks.tensor("group_index", group_index, ["INT32"], ranks=[1])
        (groups,) = group_index.shape
        require(groups <= MAX_EXPERTS, f"there may be at most {MAX_EXPERTS} groups, got {groups}")
        shape = (groups, *shape)
    if smooth_scales:
        quantizing.possibly_empty("smooth_scales", smooth_scales, [x.dtype], shape)


def _smoothing(x, smooth_scales, group_index, mode):
    if not smooth_scales:
        return np.float32(1)
    if not group_index:
        return smooth_scales.floats()[:, None] if mode == "perchannel" else smooth_scales.floats()
    rows = math.prod(x.shape[:-1])
    sizes = [end - start for start, end in quantizing.spans("group_index", group_index, rows)]
    require(sum(sizes) == rows, f"the double needs group_index to end at {rows} rows, got {sum(sizes)}")
    return smooth_scales.floats().repeat(sizes, axis=0).reshape(x.shape)


def dividing(x, scales, zero_points, dst_type, axis, y):
    """`npu_quantize` with `div_mode=True`."""
    # aclnn_quantize.cpp: GetSocSupportDtypeMap, CheckDtypeValid, CheckShapeValid
    quantizing.possibly_empty("x", x, FLOATS, ranks=range(1, 9))
    dtype = quantizing.target(dst_type, ["INT8", "UINT8", "INT32", *F8])
    scale_types = FLOATS if x.dtype == "BF16" else ["FLOAT16", "FLOAT"]
    quantizing.possibly_empty("scales", scales, scale_types, ranks=[1])
    if zero_points:
        offset_types = ["INT8", "UINT8", "INT32", *(["FLOAT"] if loader.chip() == "950" else [])]
        offset_types = ["BF16"] if scales.dtype == "BF16" else offset_types
        quantizing.possibly_empty("zero_points", zero_points, offset_types, scales.shape)
    shape = (1,) if scales.shape == (1,) else _along(scales, x, axis)
    if 0 not in x.shape:
        _store_shifted(y, dtype, x.floats() / scales.floats().reshape(shape), zero_points, shape)


def multiplying(x, scales, zero_points, sqrt_mode, round_mode, dst_type, axis, y):
    """`npu_quantize` with `div_mode=False`, for which torch_npu turns every axis above -1 into -1."""
    require(not sqrt_mode and round_mode == "round", "the double has only the options that torch_npu passes")
    # aclnn_ascend_quant_v3.cpp: CheckDtypeValid, CheckDtypeCompatible, CheckAxis, CheckDim
    quantizing.possibly_empty("x", x, FLOATS, ranks=range(1, 9))
    dtype = quantizing.target(dst_type, ["INT8", "INT32", *F8], packs=True)
    rank = len(x.shape)
    checks.one_of("axis", axis, [-1, -2][:rank])
    scale_types = FLOATS if x.dtype == "FLOAT" else [x.dtype]
    quantizing.possibly_empty("scales", scales, scale_types, ranks=sorted({1, rank}))
    if zero_points:
        quantizing.possibly_empty("zero_points", zero_points, [scales.dtype], scales.shape)
    shape = (1,) if math.prod(scales.shape) == 1 else _along(scales, x, axis)
    if 0 not in x.shape:
        _store_shifted(y, dtype, x.floats() * scales.floats().reshape(shape), zero_points, shape)


def _along(scales, x, axis):
    """Require a scale for each index of `axis`, and return the shape in which they broadcast against `x`."""
    rank = len(x.shape)
    checks.one_of("axis", axis, range(-rank, rank))
    shape = tuple(size if i == axis % rank else 1 for i, size in enumerate(x.shape))
    expected = (x.shape[axis],) if len(scales.shape) == 1 else shape
    require(scales.shape == expected, f"scales must have shape {expected}, got {scales.shape}")
    return shape


def _store_shifted(y, dtype, values, zero_points, shape):
    quantizing.store_saturated(
        y, dtype, values + zero_points.floats().reshape(shape) if zero_points else values
    )


DYNAMIC = "x smooth_scales group_index dst_type:dtype"

ENTRY_POINTS = {
    "DynamicQuantV2": EntryPoint(dynamic, f"{DYNAMIC} y scale offset"),
    "DynamicQuantV3": EntryPoint(dynamic, f"{DYNAMIC} symmetric:bool mode:str y scale offset"),
    "DynamicQuantV4": EntryPoint(
        dynamic, f"{DYNAMIC} symmetric:bool mode:str dst_type_max:float y scale offset", since=(9, 1)
    ),
    "Quantize": EntryPoint(dividing, "x scales zero_points dst_type:dtype axis:int y"),
    "AscendQuantV3": EntryPoint(
        multiplying,
        "x scales zero_points sqrt_mode:bool round_mode:str dst_type:dtype axis:int y",
    ),
}
