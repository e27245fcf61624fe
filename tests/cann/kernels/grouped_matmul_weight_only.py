"""The modes of `npu_grouped_matmul` with 16-bit activations and INT8 or INT4 weights.

They compute x @ ((weight + antiquant_offset) * antiquant_scale) + bias.
"""

import numpy as np

from tests.cann import checks
from tests.cann.checks import require
from tests.cann.kernels import grouped_matmul_operands as grouped
from tests.cann.kernels import operands

f32 = np.float32


def weight_only(call):
    """op_api/aclnn_grouped_matmul.cpp, CheckGroupedMatmulAntiQuant, and for a 950
    op_api/grouped_matmul_weight_quant_950_checker.cpp, CheckGroupedMatmulWeightQuantDAV3510.
    """
    dtype, is_int4 = call.x.dtype, call.weight.dtype == "INT32"
    grouped.by_rows_only(call, "a weight-only product")
    grouped.no_sparse_list(call, "a weight-only product")  # the tilings: GMMGetAttrs, CheckGroupList
    grouped.only(call, "antiquant_scale", "antiquant_offset", "bias")
    grouped.output(call, [dtype])
    grouped.nd_weight(call)
    checks.tensor("antiquant_scale", call.antiquant_scale, [dtype], ranks=[2, 3] if is_int4 else [2])
    shape = _group_shape(call) if len(call.antiquant_scale.shape) == 3 else (call.groups, call.n)
    grouped.dense("antiquant_scale", call.antiquant_scale, [dtype], shape)
    if call.antiquant_offset or not (is_int4 or grouped.on_950()):
        grouped.dense("antiquant_offset", call.antiquant_offset, [dtype], shape)
    bf16_bias_types = ["FLOAT", "BF16"] if grouped.on_950() else ["FLOAT"]
    bias = grouped.bias(call, bf16_bias_types if dtype == "BF16" else [dtype])

    x, codes = call.x.values(), grouped.weight_values(call.weight)
    scale = call.antiquant_scale.floats().reshape(call.groups, -1, call.n)
    offset = call.antiquant_offset.floats().reshape(scale.shape) if call.antiquant_offset else f32(0)
    if _splits_activations(call):
        return _split_product(x, codes, scale, offset, bias)
    codes = codes.astype(f32).reshape(call.groups, scale.shape[1], -1, call.n)
    shifted = codes + np.broadcast_to(offset, scale.shape)[:, :, None]
    # A 950 adds and multiplies in the dtype of x (op_kernel/arch35/weight_quant_basic_block). An A2 does so
    # for float16, and does both in float32 for bfloat16 (AscendAntiQuant in the Ascend C library).
    if grouped.on_950() or dtype == "FLOAT16":
        shifted = operands.rounded(shifted, dtype).astype(f32)
    weight = operands.rounded(shifted * scale[:, :, None], dtype).astype(np.float64)
    return grouped.by_rows(x, weight.reshape(call.groups, call.k, call.n), bias)


def _group_shape(call):
    """The shape of the scales of an INT4 weight with groups along K."""
    count = call.antiquant_scale.shape[1]
    size, rest = divmod(call.k, count)
    require(not rest, f"the number of scales along K must divide it, got {count} for {call.k}")
    if not grouped.on_950():
        require(size % 2 == 0 or not call.transposed, f"a transposed weight needs even groups, got {size}")
        return call.groups, count, call.n
    grouped.since_9_2("an INT4 weight with scales per group on a 950")
    checks.one_of("the group size along K", size, [32, 64, 128, 256])  # CheckGroupSize
    # op_api wants these scales untransposed, but with a transposed weight CheckShapeForTensorList, in
    # op_host/grouped_matmul_infershape_weight_quant_checker.cpp, looks for N on their middle axis.
    require(not call.transposed, "on a 950 a weight with scales per group must not be transposed")
    return call.groups, count, call.n


def _splits_activations(call):
    """op_host/op_tiling/grouped_matmul_tiling.cpp, Init.

    A16W4MsdTiling there also splits x, for two sizes of INT4 weight. Its rounding is not modelled.
    """
    sizes_fit = call.k % 128 == call.n % 128 == 0 and call.k <= 12288 and call.n >= 1024
    return not grouped.on_950() and call.weight.dtype == "INT8" and sizes_fit and call.m <= 64 * call.groups


def _split_product(x, codes, scale, offset, bias):
    """op_kernel/grouped_matmul_antiquant_a16w8_msd.h: each row of x becomes two rows of INT8 digits."""

    def nearest(values):
        return np.trunc(values.astype(np.float64) + np.copysign(0.5, values))

    def product(group, start, end):
        rows = x[start:end].astype(f32)
        peak = np.abs(rows).max(1, keepdims=True)
        units = np.where(peak == 0, f32(0), rows * (f32(127) / peak))
        high = nearest(units)
        low = nearest((units - high.astype(f32)) * f32(254))
        sums = (high @ codes[group]).astype(f32) + (low @ codes[group]).astype(f32) * f32(1 / 254)
        shift = offset[group] * rows.sum(1, keepdims=True)
        return (sums * (peak / f32(127)) + shift) * scale[group] + bias[group].astype(f32)

    return product
