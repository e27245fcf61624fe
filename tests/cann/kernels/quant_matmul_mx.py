"""The modes of `npu_quant_matmul` with E8M0 scales."""

from tests.cann import checks, loader
from tests.cann.checks import require
from tests.cann.elements import E8M0, FLOATS, HALVES
from tests.cann.kernels import operands, quant_matmul_scaled
from tests.cann.kernels import quant_matmul_views as views


def mxfp8(call):
    """quant_matmul_checker.cpp: CheckMicroScaling, InferGroupSize, CheckGroupSize and CheckScaleDimRange."""
    checks.only_on_950("MXFP8")
    checks.tensor("out", call.out, FLOATS)
    quant_matmul_scaled.checked_bias(call, ["FLOAT"])
    if len(call.out.shape) > 2:  # older releases take only scales of rank 3
        checks.since((9, 2), "a batch of MX matrices")
    k = call.x1.shape[-1]
    # A size of 0 is inferred from the shapes, which gives 32 only if K fills its pairs of blocks.
    inferred = [1, 1, 32 if k % 64 == 0 else None]
    sizes = [given or default for given, default in zip(call.group_sizes, inferred, strict=True)]
    require(sizes == [1, 1, 32], f"MX needs group_sizes [1, 1, 32], got {call.group_sizes} with K = {k}")
    return _product(call, lenient=loader.release() >= (9, 1))


def mxfp4(call):
    """quant_matmul_checker.cpp: CheckMicroScaling and CheckMXFP4FP8ParamsNDOrNZ.

    In 9.0 the second is CheckKDimValueFp4Fp8WeightNZMicroScaling, which applies to ND weights too.
    """
    checks.only_on_950("MXFP4")
    k = call.x1.shape[-1]
    if views.is_transposed(call.x1) or not views.is_transposed(call.x2):
        checks.since((9, 1), "MXFP4 in any layout but a plain x1 by a transposed x2")
    if -(-k // 32) % 2:
        checks.since((9, 1), f"MXFP4 with an odd number of blocks along K = {k}")
    if call.x2.is_nz:
        views.orientation("x1", call.x1, transposed=False, mode="MXFP4 with an NZ weight")
    require(k > 2, f"MXFP4 needs K above 2, got {k}")
    operands.check_fp4_packing("x1", call.x1)
    operands.check_fp4_packing("x2", call.x2)
    return mxfp8(call)


def w4a8(call):
    """In both entry files: CheckInputAttrExistence, A8W4InferGroupSize and CheckParamsA8W4Float."""
    checks.only_on_950("MX W4A8")
    checks.one_of("the rank of out", len(call.out.shape), [2])
    views.orientation("x1", call.x1, transposed=False, mode="MX W4A8")
    views.orientation("x2", call.x2, transposed=True, mode="MX W4A8")
    checks.one_of("group_sizes", call.group_sizes, [[0, 0, 32], [1, 1, 32]])
    checks.tensor("out", call.out, HALVES)
    k, n = call.x2.shape
    step = 8 if loader.release() >= (9, 1) else 64
    require(k % step == 0, f"MX W4A8 needs K to be a multiple of {step}, got {k}")
    if call.x2.is_nz:
        require(n % step == 0, f"MX W4A8 with an NZ weight needs N to be a multiple of {step}, got {n}")
        if call.out.dtype == "FLOAT16":  # aclnn_quant_matmul_v4.cpp, CheckWeightNzParamsDAV3510
            checks.since((9, 1), "MX W4A8 from an NZ weight to FLOAT16")
    if call.bias:
        checks.dense("bias", call.bias, [call.out.dtype], (1, n))
    return _product(call, lenient=False)


def _product(call, lenient):
    checks.absent(offset=call.x2_offset, y_offset=call.y_offset)
    _check_scale("pertoken_scale", call.x1_scale, call.x1, -1, lenient=False)
    _check_scale("scale", call.x2_scale, call.x2, -2, lenient)
    sums = operands.dequantized(call.x1, call.x1_scale, -1) @ operands.dequantized(call.x2, call.x2_scale, -2)
    return sums + call.bias.values() if call.bias else sums


def _check_scale(name, scale, operand, axis, lenient):
    """quant_matmul_checker.cpp, CheckDimValueMicroScaling.

    A `lenient` check lets a scale with a dimension of 1 lie either way. The tiling allows that only for the
    weight's: arch35/quant_batch_matmul_v3_checker.cpp, MxScaleShapeCheck and MxPertokenScaleShapeCheck.
    """
    shape = list(operand.shape)
    shape[axis] = operands.pairs(shape[axis])
    checks.tensor(name, scale, [E8M0], (*shape, 2))
    if not (lenient and 1 in shape[-2:]):
        views.like_operand(name, scale, operand, axis=-3)
