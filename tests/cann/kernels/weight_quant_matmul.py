"""`npu_weight_quant_batchmatmul`: 16-bit activations by INT8 or INT4 weights.

The vendor's files are in ops-nn, under matmul/weight_quant_batch_matmul_v2. A function named without a file
is in aclnn_weight_quant_batch_matmul_v2.cpp.
"""

import ctypes

import numpy as np

from tests.cann import checks, elements, loader
from tests.cann.checks import require
from tests.cann.elements import HALVES
from tests.cann.entry import EntryPoint
from tests.cann.kernels import operands
from tests.cann.kernels import quant_matmul_views as views


def weight_quant_matmul(x, weight, scale, offset, quant_scale, quant_offset, bias, group_size, out):
    group_size = ctypes.c_int32(group_size).value  # a C int, so the rest of its register is undefined
    checks.absent(quant_scale=quant_scale, quant_offset=quant_offset)
    _check_operands(x, weight, out)
    k = x.shape[1]
    _check_scales(x, weight, scale, offset, group_size)
    if weight.is_nz:
        _check_nz(x, weight, scale, group_size)
    if bias:
        _check_bias(x, weight, bias)

    def spread(given):
        return given.values().repeat(group_size, 0)[:k] if group_size else given.values()

    left, shifted = x.values(), views.matrix(weight) + (spread(offset) if offset else 0)
    if _multiplies_integers(x, weight, scale, group_size):
        right = shifted * spread(scale)
        left = _as_two_int8_terms(left) if weight.dtype == "INT8" else left
    else:
        # arch35/n_first/basic_block_vf_nd.h, arch35/weight_quant_batch_matmul_v2_vf.h; on an A2 or A3,
        # weight_quant_batch_matmul_v2_common.h, AntiQuantCalType
        working = "FLOAT" if x.dtype == "BF16" and _has_older_kernel(weight) else x.dtype
        right = _through(_through(shifted, working) * spread(scale), x.dtype)
    out.write(operands.rounded(left @ right + (bias.values() if bias else 0), out.dtype))


def _through(values, dtype):
    return values.astype(np.float32).astype(elements.NUMPY[dtype]).astype(np.float64)


def _has_older_kernel(weight):
    """A 950 runs the A2's kernel for INT8 in NZ: op_tiling/arch35/backward_compatible."""
    return loader.chip() != "950" or (weight.is_nz and weight.dtype == "INT8")


def _multiplies_integers(x, weight, scale, group_size):
    """Whether an A2 or A3 splits x into integer terms, and scales the sums without rounding the weight.

    weight_quant_batch_matmul_v2_tiling_msd.cpp, IsCapable. What the split into INT4 terms loses is not
    imitated, nor are the lists of special shapes and the tilings that fall back to the other kernel.
    """
    (m, k), n = x.shape, views.shape(weight)[1]
    if loader.chip() == "950" or views.is_transposed(x) or np.prod(scale.shape) == 1:
        return False
    is_int4, transposed = weight.dtype == "INT32", views.is_transposed(weight)
    if group_size:
        fits = group_size in (64, 128) and m <= group_size // 8 and k % group_size == n % 64 == 0
        return fits and is_int4 and not transposed
    fits = m <= 64 and k % 32 == n % 32 == 0
    return fits and (not is_int4 or (transposed and not weight.is_nz and n >= 2 * m))


def _as_two_int8_terms(x):
    """weight_quant_batch_matmul_v2_msd_multicore.h: a row keeps about 16 bits below its largest value."""
    largest = np.abs(x).max(axis=1, keepdims=True)
    ratios, step = x / np.where(largest, largest, 1), 127.499
    first = np.rint(ratios * step) / step
    return (first + np.rint((ratios - first) * 2 * step**2) / (2 * step**2)) * largest


def _check_operands(x, weight, out):
    """CheckDtypeValid, CheckDimValid, ContiguousCheck, CheckContiguous and CheckXWeight."""
    checks.tensor("x", x, HALVES, ranks=[2])
    c0 = 32 if weight.dtype == "INT8" else 2 if loader.chip() == "950" else 8
    checks.tensor("weight", weight, ["INT8", "INT32"], ranks=[2], c0=c0)
    checks.orientations("x", x)
    checks.orientations("weight", weight)
    (m, k), (rows, n) = x.shape, views.shape(weight)
    require(k == rows, f"x and weight must agree on K, got {k} and {rows}")
    checks.dense("out", out, [x.dtype], (m, n))
    if loader.chip() == "950":
        views.orientation("x", x, transposed=False, mode="a 950")
    if _has_older_kernel(weight):
        sizes = [k, n, views.inner(x)]
        require(max(sizes) < 65536, f"K, N and the innermost dimension of x must be below 65536, got {sizes}")


def _check_scales(x, weight, scale, offset, group_size):
    """CheckAntiquantGroupSize, CheckAntiquantParamShape and CheckXDtypeValidForNormal."""
    k, n = views.shape(weight)
    require(
        0 <= group_size < k and group_size % 32 == 0,
        f"antiquant_group_size must be a multiple of 32 below K = {k}, got {group_size}",
    )
    checks.tensor("antiquant_scale", scale, [x.dtype])
    shapes = [(-(-k // group_size), n)] if group_size else [(1,), (1, 1), (n,), (1, n)]
    checks.one_of("the shape of antiquant_scale", scale.shape, shapes)
    _check_layout("antiquant_scale", scale, weight)
    if offset:
        checks.tensor("antiquant_offset", offset, [x.dtype], scale.shape)
        _check_layout("antiquant_offset", offset, weight)


def _check_layout(name, given, weight):
    """AntiQuantScaleAndOffsetContiguousCheck.

    With a transposed weight, an A2 or A3 checks nothing and reads any matrix of scales as transposed.
    """
    transposed = views.is_transposed(weight) and len(given.shape) == 2
    checks.layout(f"{name}, like the weight,", given, transposed=transposed)
    if transposed and loader.chip() == "950" and loader.release() >= (9, 1):
        views.like_operand(name, given, weight)  # by the strides, even for a single row


def _check_nz(x, weight, scale, group_size):
    """CheckValForWeightInt4Nz and CheckValForWeightInt8Nz.

    Also weight_quant_batch_matmul_v2_tiling.cpp, CheckNzSupportedScenarios, and IsCapable in
    weight_quant_batch_matmul_v2_tiling_custom.cpp.
    """
    k, n = views.shape(weight)
    is_int4 = weight.dtype == "INT32"
    require(np.prod(scale.shape) > 1, "an NZ weight takes no single scale for the whole tensor")
    if loader.chip() == "950":
        require(is_int4 or not group_size, "an NZ weight of INT8 takes no groups on a 950")
        if is_int4:
            views.orientation("weight", weight, transposed=False, mode="INT4 in NZ on a 950")
    elif group_size:
        views.orientation("x", x, transposed=False, mode="an NZ weight with groups")
        views.orientation("weight", weight, transposed=False, mode="an NZ weight with groups")
        checks.one_of("with an NZ weight, antiquant_group_size", group_size, [64, 128])
        require(k % group_size == 0, f"an NZ weight needs whole groups, got K = {k}")
        require(not is_int4 or n % 64 == 0, f"INT4 in NZ with groups needs N % 64 = 0, got {n}")
    elif is_int4:
        views.orientation("weight", weight, transposed=True, mode="INT4 in NZ without groups")


def _check_bias(x, weight, bias):
    """CheckBiasDtypeValid, CheckBiasShape and OptionalContiguousCheck."""
    for_bf16 = ["FLOAT"] if _has_older_kernel(weight) else ["FLOAT", "BF16"]
    checks.dense("bias", bias, for_bf16 if x.dtype == "BF16" else ["FLOAT16"])
    n = views.shape(weight)[1]
    checks.one_of("the shape of bias", bias.shape, [(n,), (1, n)])


_WEIGHT_QUANT_MATMUL = EntryPoint(
    weight_quant_matmul, "x weight scale offset quant_scale quant_offset bias group_size:int out"
)

ENTRY_POINTS = {
    "WeightQuantBatchMatmulV2": _WEIGHT_QUANT_MATMUL,
    "WeightQuantBatchMatmulNz": _WEIGHT_QUANT_MATMUL,
}
