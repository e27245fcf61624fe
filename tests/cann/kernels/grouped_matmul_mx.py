"""The MX modes of `npu_grouped_matmul`, which only a 950 has.

A function with no file is in op_api/grouped_matmul_950_checker.cpp.
"""

from tests.cann import checks
from tests.cann.checks import require
from tests.cann.elements import E1M2, E4M3, E8M0, FLOATS, HALVES
from tests.cann.kernels import grouped_matmul_operands as grouped
from tests.cann.kernels import operands


def mxfp8(call):
    """CheckGroupedMatmulMxfp8 and CheckWeightNzSpecialParams."""
    grouped.only(call, "scale", "per_token_scale")
    grouped.output(call, FLOATS)
    checks.tensor("weight", call.weight, [call.weight.dtype], c0=32)
    if call.weight.is_nz:
        checks.one_of("the format of weight", call.weight.format, ["FRACTAL_NZ"])
        require(call.x.dtype == call.weight.dtype == E4M3, "with an NZ weight both operands must be E4M3")
    return _by_rows(call, "scale", []) if call.group_type == grouped.SPLIT_ROWS else _by_contraction(call)


def mxfp4(call):
    """CheckFp4Params, CheckGroupedMatmulFp4MxDimValue and CheckWeightStorageShape."""
    grouped.by_rows_only(call, "MXFP4")
    grouped.only(call, "scale", "per_token_scale", "bias")
    grouped.output(call, FLOATS)
    if call.weight.is_nz:
        grouped.since_9_2("MXFP4 with an NZ weight")
        checks.one_of("the format of weight", call.weight.format, ["FRACTAL_NZ"])
    else:
        require(E1M2 not in (call.x.dtype, call.weight.dtype), "E1M2 needs an NZ weight")
    checks.tensor("weight", call.weight, [call.weight.dtype], c0=64)
    require(call.k % 2 == 0 and call.k != 2, f"MXFP4 needs K even and not 2, got {call.k}")
    require(call.transposed or call.n % 2 == 0, f"an untransposed FP4 weight needs an even N, got {call.n}")
    return _by_rows(call, "scale", ["FLOAT"])


def w4a8(call):
    """op_api/grouped_matmul_weight_quant_950_checker.cpp, where IsMxA8W4NZ holds."""
    grouped.by_rows_only(call, "MX W4A8")
    grouped.no_sparse_list(call, "MX W4A8")  # grouped_weight_quant_batch_matmul_tiling.cpp, CheckGroupList
    grouped.only(call, "antiquant_scale", "per_token_scale", "bias")
    grouped.output(call, HALVES)
    if call.weight.dtype == E1M2:
        grouped.since_9_2("MX W4A8 with an E1M2 weight")
    checks.one_of("the format of a W4A8 weight", call.weight.format, ["FRACTAL_NZ_C0_32"])
    checks.tensor("weight", call.weight, [call.weight.dtype], c0=32)
    grouped.layout("a W4A8 weight", call.weight, True)
    k, n = call.k, call.n
    require(k % 64 == n % 64 == 0, f"MX W4A8 needs K and N to be multiples of 64, got {k} and {n}")
    return _by_rows(call, "antiquant_scale", [call.out.dtype], by_strides=False)


def _check_scale(name, scale, shape, transposed, by_strides=True):
    """CheckGroupedMatmulMxScaleTranspose, with IsTransposeForMxShape from op_api/grouped_matmul_util.cpp."""
    grouped.tensor(name, scale, [E8M0], (*shape, 2))
    if 0 not in shape:
        checks.layout(f"{name}, like its operand,", scale, transposed=transposed, axis=-3)
    if by_strides and shape[-2:] != (1, 1):
        require(
            (scale.strides[-3:] == (2, 2 * shape[-2], 1)) == transposed,
            f"{name}, like its operand, must {'' if transposed else 'not '}have the strides of a transposed "
            f"view, even in a dimension of 1; got shape {scale.shape} with strides {scale.strides}",
        )


def _by_rows(call, name, bias_types, by_strides=True):
    """CheckMxTypeMCaseInputShape."""
    scale, pairs = getattr(call, name), operands.pairs(call.k)
    _check_scale("per_token_scale", call.per_token_scale, (call.m, pairs), False, by_strides)
    _check_scale(name, scale, (call.groups, pairs, call.n), call.transposed, by_strides)
    x = operands.scaled(call.x.values(), call.per_token_scale.values(), -1)
    weight = operands.scaled(call.weight.values(), scale.values(), -2)
    return grouped.by_rows(x, weight, grouped.bias(call, bias_types))


def _by_contraction(call):
    """CheckMxFp8TypeKCaseInputShape."""
    rows = call.k // 64 + call.groups
    _check_scale("per_token_scale", call.per_token_scale, (call.m, rows), True)
    _check_scale("scale", call.scale, (rows, call.n), False)
    x, x_scale = call.x.swap().values(), call.per_token_scale.swap(-3).values()
    weight, weight_scale = call.weight.values(), call.scale.values()

    def product(group, start, end):
        first = start // 64 + group
        own = slice(first, first + operands.pairs(end - start))
        left = operands.scaled(x[start:end], x_scale[own], -2)
        return left.T @ operands.scaled(weight[start:end], weight_scale[own], -2)

    return product
