"""`npu_anti_mx_quant`: MX elements and their scales back to an ordinary float type."""

import ml_dtypes
import numpy as np

from tests.cann import checks, elements
from tests.cann.checks import require
from tests.cann.elements import E8M0, FLOATS, FP4, FP8
from tests.cann.entry import EntryPoint
from tests.cann.kernels import quantizing


def dequantize(x, scale, axis, dst_type, y):
    # anti_mx_quant_def.cpp, and aclnn_anti_mx_quant.cpp: CheckDtypeValid, CheckShape, GetWorkspaceSize
    checks.only_on_950("MX dequantization")
    quantizing.possibly_empty("x", x, FP8 + FP4, ranks=range(1, 8))
    rank = len(x.shape)
    quantizing.possibly_empty("mxscale", scale, [E8M0], ranks=[rank + 1])
    checks.one_of("dst_type", dst_type, FLOATS)
    if 0 in x.shape:
        return
    if x.dtype in FP4:
        checks.layout("FP4 x", x, transposed=False)
    # anti_mx_quant_tiling_arch35.cpp: CheckShape
    require(axis in (-1, rank - 1), f"axis must be the last one, got {axis}")
    *outer, length = x.shape
    checks.tensor("mxscale", scale, [E8M0], (*outer, -(-length // 64), 2))

    # anti_mx_quant_tail_axis.h: ComputeData. FP4 is multiplied in bfloat16, which holds every product
    # that float32 does. Only the casts that follow the product saturate.
    products = x.floats() * scale.floats().reshape(*outer, -1).repeat(32, -1)[..., :length]
    own_type = elements.NUMPY[dst_type]
    if dst_type == "FLOAT16" or (dst_type == "BF16" and x.dtype in FP8):
        largest = np.float32(ml_dtypes.finfo(own_type).max)
        products = np.clip(np.nan_to_num(products, nan=0), -largest, largest)
    result = products.astype(own_type)
    if dst_type != "FLOAT" and x.dtype in FP8:
        result[result == 0] = 0  # even and odd lanes are merged by an addition, which drops the sign of zero
    quantizing.store("y", y, dst_type, result)


ENTRY_POINTS = {"AntiMxQuant": EntryPoint(dequantize, "x scale axis:int dst_type:dtype y", since=(9, 1))}
