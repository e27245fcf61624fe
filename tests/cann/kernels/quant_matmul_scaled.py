"""The modes of `npu_quant_matmul` with integer operands, or with float32 or packed scales."""

from tests.cann import checks, loader
from tests.cann.checks import require
from tests.cann.elements import FLOATS, HALVES
from tests.cann.kernels import operands, packed_scale
from tests.cann.kernels import quant_matmul_views as views


def integer(call):
    """INT8 by INT8, or INT4 by INT4, with scales for tensors, tokens or channels.

    quant_matmul_checker.cpp: CheckDtypeOnlyL0c2out (A2, A3), CheckDtypeL0c2outOrL0c2ub (950) and
    CheckDimValue. For an NZ weight on an A2 or A3, aclnn_quant_matmul_v4.cpp: CheckDtypeValid and CheckShape.
    """
    out, is_int4 = call.out.dtype, call.x1.dtype == "INT32"
    checks.absent(y_offset=call.y_offset, group_sizes=any(call.group_sizes) and call.group_sizes)
    if out != "INT8":
        checks.absent(offset=call.x2_offset)
    _check_inner_dimensions(call)
    sums = views.matrix(call.x1) @ views.matrix(call.x2)

    if call.x1_scale:
        checks.tensor("out", call.out, HALVES)
        checks.tensor("pertoken_scale", call.x1_scale, ["FLOAT"], call.out.shape[-2:-1])
        scale = _per_channel(call, "scale", call.x2_scale, operands.float_scale_types(out)).floats()
        before, after = operands.split_bias(checked_bias(call, ["INT32", "FLOAT", out]))
        return operands.single(sums + before) * scale * call.x1_scale.floats()[:, None] + after

    if is_int4 or call.x2_scale.dtype in packed_scale.DTYPES:
        outputs = ["FLOAT16"] if is_int4 else operands.packed_scale_outputs()
        checks.tensor("out, with a packed scale,", call.out, outputs)
        before, _ = operands.split_bias(checked_bias(call, ["INT32"]))
        scale, offsets = _unpacked(call)
        values = operands.single(sums + before) * scale
        return packed_scale.requantized(values, _offsets(call, offsets)) if out == "INT8" else values

    checks.tensor("out, with a float scale alone,", call.out, ["BF16", "INT32"])
    scale = _per_channel(call, "scale", call.x2_scale, ["FLOAT", "BF16"]).floats()
    bias = checked_bias(call, ["INT32", "FLOAT", out] if out == "BF16" else ["INT32"])
    before, after = operands.split_bias(bias)
    if out == "INT32":
        return sums + before
    if loader.chip() == "950" and scale.size == 1 and not (bias and bias.dtype != "INT32"):
        scale = packed_scale.t19(scale)
    return operands.single(sums + before) * scale + after


def _check_inner_dimensions(call):
    """quant_batch_matmul_v3_tiling.cpp, CheckShapeInBoundary, which counts elements and not words."""
    inner = [views.inner(call.x1), views.inner(call.x2)]
    exempt = call.x1.dtype == "INT8" and call.x1_scale and loader.release() >= (9, 1)
    if loader.chip() != "950" and not exempt:
        require(max(inner) < 65536, f"innermost dimensions must be below 65536 on this chip, got {inner}")


def _offsets(call, packed):
    if not call.x2_offset:
        return packed
    given = packed_scale.s9(_per_channel(call, "offset", call.x2_offset, ["FLOAT"]).read())
    require(not packed.any() or (packed == given).all(), "offset differs from the one packed in scale")
    return given


def int4(call):
    """quant_matmul_checker.cpp: CheckShapeInt4 and CheckDtypeL0c2outOrL0c2ub."""
    if loader.chip() == "950":
        checks.since((9, 1), "INT4 by INT4 on a 950")
    views.orientation("x1", call.x1, transposed=False, mode="INT4 by INT4")
    checks.tensor("x2", call.x2, ["INT32"], ranks=[2])
    return _int4_per_group(call) if len(call.x2_scale.shape) == 2 else integer(call)


def _int4_per_group(call):
    """quant_matmul_checker.cpp, IsA4W4PergroupNonSymmetric; quant_batch_matmul_v4_pergroup_tiling.cpp.

    CANN wants the scale stored as [K / 256, N], and torch_npu wants it transposed like x2. Only the
    [N, K / 256] view of that storage satisfies both.
    """
    x1, x2 = views.matrix(call.x1), views.matrix(call.x2)
    k, n = x2.shape
    checks.absent(bias=call.bias, y_offset=call.y_offset)
    checks.tensor("x1", call.x1, ["INT32"], ranks=[2])
    views.orientation("x2", call.x2, transposed=True, mode="INT4 per group")
    checks.tensor("out", call.out, HALVES)
    require(k % 1024 == n % 256 == 0, f"INT4 per group needs K % 1024 = N % 256 = 0, got {k} and {n}")
    checks.one_of("group_sizes", call.group_sizes, [[rows, cols, 256] for rows in (0, 1) for cols in (0, 1)])
    if call.group_sizes[1] == 0 and n % (k // 256):  # InferGroupSize reads the wrong axis in 9.0
        checks.since((9, 1), f"inferring the group size along N = {n} with {k // 256} groups along K")
    x1_scale = views.stored_as("pertoken_scale", call.x1_scale, ["FLOAT"], (len(x1), 1))
    scale = views.stored_as("scale", call.x2_scale, ["FLOAT"], (k // 256, n))
    offset = views.stored_as("offset", call.x2_offset, ["FLOAT16"], (k // 256, n))
    weight = (x2 - offset.values().repeat(256, 0)) * scale.values().repeat(256, 0)
    return operands.single(x1 @ weight) * x1_scale.floats()


def a8w4(call):
    """aclnn_quant_matmul_v5.cpp: CheckA8W4IntGroupSize and CheckParamsA8W4Int.

    quant_batch_matmul_v4_msd_tiling.cpp, AnalyzeAttrs, refuses a transposed weight.
    """
    require(loader.chip() != "950", "INT8 by INT4 needs an A2 or an A3, and this is a 950")
    checks.absent(bias=call.bias, x2_offset=call.x2_offset)
    for name, operand in ("x1", call.x1), ("x2", call.x2):
        checks.one_of(f"the rank of {name}", len(operand.shape), [2])
        views.orientation(name, operand, transposed=False, mode="INT8 by INT4")
    checks.tensor("out", call.out, HALVES)
    k, n = views.shape(call.x2)
    require(k % 256 == 0 and k <= 29576, f"INT8 by INT4 needs K a multiple of 256 up to 29576, got {k}")
    checks.one_of("group_sizes", call.group_sizes, [[0, 0, 256]])
    x1_scale = views.stored_as("pertoken_scale", call.x1_scale, ["FLOAT"], (call.out.shape[0], 1))
    words = views.stored_as("scale", call.x2_scale, packed_scale.DTYPES, (k // 256, n))
    checks.dense("offset", call.y_offset, ["FLOAT"], (n,))
    scale, _ = packed_scale.unpack("scale", words)
    sums = operands.a8w4(call.x1.values(), views.matrix(call.x2), scale, call.y_offset.values())
    return sums * x1_scale.floats()


def float8(call):
    """FP8 by FP8, or HiFloat8 by HiFloat8.

    quant_matmul_checker.cpp: CheckDoubleScaleAndFp8Hif8PertokenPerblock, CheckDimValuePertokenDoubleScale
    and, without a pertoken_scale, CheckL0c2outOrL0c2ubPertensorPerchannel.
    """
    checks.only_on_950(call.x1.dtype)
    checks.absent(offset=call.x2_offset, y_offset=call.y_offset)
    checks.tensor("out", call.out, FLOATS)
    if call.x2.is_nz:
        _check_float8_nz(call)
    if call.x1_scale and len(call.x1_scale.shape) > 1:
        return _float8_blocks(call)
    checks.absent(group_sizes=any(call.group_sizes) and call.group_sizes)
    sums = operands.single(call.x1.values() @ call.x2.values())
    _, bias = operands.split_bias(checked_bias(call, ["FLOAT"]))
    if not call.x1_scale:
        return (sums + bias) * _unpacked(call)[0]
    scale = _per_channel(call, "scale", call.x2_scale, ["FLOAT"]).floats()
    m = call.out.shape[-2]
    checks.tensor("pertoken_scale", call.x1_scale, ["FLOAT"])
    checks.one_of("the shape of pertoken_scale", call.x1_scale.shape, [(1,), (m,)])
    if call.bias and call.x1_scale.shape != (m,) and scale.size > 1:
        checks.since((9, 2), "a bias with one scale for x1 and a scale for each channel")
    if call.x1_scale.shape == scale.shape == (1,) and not call.bias:
        return sums * packed_scale.t19(call.x1_scale.floats() * scale)
    return sums * scale * call.x1_scale.floats()[:, None] + bias


def _check_float8_nz(call):
    """quant_matmul_checker.cpp: CheckWeightNzDtype4Fp8E4M3 and CheckWeightNzDtype4Hifloat8."""
    if not call.x1_scale:
        checks.since((9, 1), "an NZ weight of 8-bit floats with a packed scale")
        return
    checks.since((9, 2), "an NZ weight of 8-bit floats with float32 scales")
    views.orientation("x1", call.x1, transposed=False, mode="an NZ weight with float32 scales")
    # arch35/quant_batch_matmul_v3_checker.cpp, PerTokenDimValueCheck
    require(
        call.x1_scale.shape != (1,) or call.out.shape[-2] == 1,
        "an NZ weight needs a pertoken_scale for each row, not one for all of x1",
    )


def _float8_blocks(call):
    """quant_matmul_checker.cpp: InferGroupSize, CheckPerblockGroupSize and CheckDimValuePerblock."""
    checks.absent(bias=call.bias)
    checks.tensor("scale", call.x2_scale, ["FLOAT"], ranks=[len(call.x2.shape)])
    # aclnn_quant_matmul_v4.cpp, CheckParamsDAV3510, infers sizes only for MX.
    require(all(call.group_sizes) or not call.x2.is_nz, "with an NZ weight, no group size may be 0")
    lengths = (*call.out.shape[-2:], call.x1.shape[-1])
    counts = (call.x1_scale.shape[-2], call.x2_scale.shape[-1], call.x1_scale.shape[-1])
    sizes = [
        given or (length // count if count and length % count == 0 else None)
        for given, length, count in zip(call.group_sizes, lengths, counts, strict=True)
    ]
    checks.one_of("group_sizes, once zeros are inferred,", sizes, [[1, 128, 128], [128, 128, 128]])
    x1 = _block_dequantized("pertoken_scale", call.x1_scale, call.x1, sizes[0])
    return x1 @ _block_dequantized("scale", call.x2_scale, call.x2, 128)


def _block_dequantized(name, scale, operand, rows):
    *batch, m, n = operand.shape
    checks.tensor(name, scale, ["FLOAT"], (*batch, -(-m // rows), -(-n // 128)))
    views.like_operand(name, scale, operand)
    return operand.values() * scale.values().repeat(rows, -2)[..., :m, :].repeat(128, -1)[..., :n]


def _per_channel(call, name, given, dtypes):
    checks.tensor(name, given, dtypes)
    checks.one_of(f"the shape of {name}", given.shape, [(1,), call.out.shape[-1:]])
    return given


def _unpacked(call):
    return packed_scale.unpack("scale", _per_channel(call, "scale", call.x2_scale, packed_scale.DTYPES))


def checked_bias(call, dtypes):
    """quant_matmul_checker.cpp, CheckBiasShape."""
    if call.bias:
        *batch, _, n = call.out.shape
        batched = [(*batch, 1, n)] if len(batch) == 1 and call.x1.dtype != "INT32" else []
        checks.tensor("bias", call.bias, dtypes)
        checks.one_of("the stored shape of bias", views.stored(call.bias).shape, [(n,), *batched])
        checks.one_of("the shape of bias", call.bias.shape, [(n,), *batched])
    return call.bias
