"""The modes of `npu_grouped_matmul` with integer activations, or with float32 or packed scales.

A function with no file is in op_api/grouped_matmul_950_checker.cpp.
"""

import numpy as np

from tests.cann import checks
from tests.cann.checks import require
from tests.cann.elements import FLOATS, HALVES
from tests.cann.kernels import grouped_matmul_operands as grouped
from tests.cann.kernels import packed_scale

PACKED = list(packed_scale.DTYPES)
BLOCK = 128
f32 = np.float32


def int8(call):
    """No chip has an INT8 product with group_type 2: CheckInt8QuantParams, and for an A2
    op_host/grouped_matmul_infershape.cpp, CheckGroupedMatmulQuant.
    """
    grouped.by_rows_only(call, "INT8")
    grouped.only(call, "scale", "per_token_scale", "bias")
    out = call.out.dtype
    grouped.output(call, [*HALVES, "INT32"] if call.weight.is_nz else [*HALVES, "INT32", "INT8"])
    if call.per_token_scale:
        checks.one_of("the dtype of out, with per_token_scale,", out, HALVES)
        grouped.dense("per_token_scale", call.per_token_scale, ["FLOAT"], (call.m,))
    bias = grouped.bias(call, _check_int8_on_950(call) if grouped.on_950() else _check_int8_on_a2(call))
    is_late = call.bias and call.bias.dtype != "INT32"
    before, after = (np.zeros_like(bias), bias.astype(f32)) if is_late else (bias, np.zeros(bias.shape, f32))
    sums = grouped.by_rows(call.x.values(), call.weight.values(), before)
    if out == "INT32":
        return sums

    x_scale = call.per_token_scale.floats()[:, None] if call.per_token_scale else np.ones((call.m, 1), f32)
    if call.scale.dtype in PACKED:
        scale, offsets = packed_scale.unpack("scale", call.scale)
    else:
        scale = call.scale.floats()
        if grouped.on_950() and _is_per_tensor(call.scale) and not (call.per_token_scale or is_late):
            scale = packed_scale.t19(scale)

    def product(group, start, end):
        values = sums(group, start, end).astype(f32) * scale[group] * x_scale[start:end] + after[group]
        return packed_scale.requantized(values, offsets[group]) if out == "INT8" else values

    return product


def _check_int8_on_950(call):
    """Return the dtypes that the bias may have. CheckInt8QuantDtype and CheckNonPerGroupQuantShape.

    An INT32 result ignores its scale. op_api lets it be absent, but then CheckShapeValid, in
    op_host/grouped_matmul_infershape_quant_checker.cpp, refuses the empty tensor put in its place.
    """
    out, groups = call.out.dtype, call.groups
    checks.tensor("weight", call.weight, ["INT8"], c0=32)
    floats = {"BF16": ["FLOAT", "BF16"], "FLOAT16": ["FLOAT"]}.get(out, [])
    shapes = [(groups, call.n)] if out == "INT8" else [(groups, call.n), (groups,), (groups, 1)]
    grouped.dense("scale", call.scale, floats if call.per_token_scale else floats + PACKED, *shapes)
    # The checker also passes a float bias with a packed scale, whose arithmetic is not modelled.
    return ["INT32"] if call.scale.dtype in PACKED else ["INT32", "FLOAT", out]


def _check_int8_on_a2(call):
    """Return the dtypes that the bias may have.

    op_api/aclnn_grouped_matmul.cpp, CheckFunctionQuantParams and CheckQuantParamsDtype, narrowed to the
    combinations that op_host/grouped_matmul_def.cpp has a kernel for.
    """
    out = call.out.dtype
    grouped.aligned_weight(call)
    if call.scale or out != "INT32":
        dtypes = {"BF16": ["BF16"], "FLOAT16": ["FLOAT"]}.get(out, PACKED)
        grouped.dense(f"scale, with out in {out},", call.scale, dtypes, (call.groups, call.n))
    return ["INT32", "BF16"] if out == "BF16" and call.weight.is_nz else ["INT32"]


def _is_per_tensor(scale):
    """op_host/op_tiling/arch35/grouped_quant_matmul_tiling.cpp, SetQuantMode.

    SetKernelType there leaves a product with only such scales to the cube unit, which keeps 19 bits of one.
    """
    return scale.shape[1:] in ((), (1,))


def a8w4(call):
    """op_api/grouped_matmul_weight_quant_950_checker.cpp, where IsS8S4PseudoQuant holds, and for an A2
    op_host/op_tiling/grouped_matmul_tiling.cpp, A8W4Tiling.

    An A2 checks neither the list type nor the transposition. It reads counts and an untransposed weight.
    """
    groups, k, n = call.groups, call.k, call.n
    if grouped.on_950():
        grouped.since_9_2("INT8 by INT4 with packed scales on a 950")
        require(
            call.api != "V4",
            "INT8 by INT4 needs aclnnGroupedMatmulV5 on a 950. torch_npu calls V4 for good if the first "
            "grouped matmul of the process with an ND weight had FP8 operands, x_dtype or weight_dtype",
        )
    grouped.by_rows_only(call, "INT8 by INT4")
    checks.one_of("group_list_type for INT8 by INT4", call.group_list_type, [1])
    grouped.only(call, "scale", "per_token_scale", "bias")
    grouped.output(call, HALVES)
    grouped.nd_weight(call)
    grouped.layout("an INT4 weight with INT8 activations", call.weight, False)
    require(k % 256 == 0 and k <= 18432, f"INT8 by INT4 needs K a multiple of 256 up to 18432, got {k}")
    grouped.dense("scale", call.scale, PACKED, (groups, k // 256, n))
    grouped.dense("bias", call.bias, ["FLOAT"], (groups, n))
    shapes = [(call.m,)] if grouped.on_950() else [(call.m,), (call.m, 1)]
    grouped.dense("per_token_scale", call.per_token_scale, ["FLOAT"], *shapes)
    x, weight, bias = call.x.values(), grouped.weight_values(call.weight), call.bias.floats()
    scale, x_scale = packed_scale.unpack("scale", call.scale)[0], call.per_token_scale.floats().reshape(-1, 1)

    def in_float16(rows, group):
        """The cube unit scales each 256 terms and hands them on in float16, whatever the dtype of out."""
        total = np.float16(0)
        for index in range(k // 256):
            span = slice(256 * index, 256 * index + 256)
            total = total + (rows[:, span] @ weight[group, span] * scale[group, index]).astype(np.float16)
        return total.astype(f32)

    def product(group, start, end):
        rows = x[start:end]
        if grouped.on_950():  # gmm_s8s4_perchannel_tensor_api.h widens the weight, and never reads the bias
            return in_float16(rows, group) * x_scale[start:end]
        # op_kernel/grouped_matmul_antiquant_a8w4_msd.h: two signed INT4 digits, which add up to x - 8.
        digits = in_float16(rows // 16, group) * f32(16) + in_float16(rows % 16 - 8, group)
        return (digits + bias[group]) * x_scale[start:end]

    return product


def float8(call):
    """FP8 by FP8, or HiFloat8 by HiFloat8. CheckFp8Hif8QuantParams.

    CheckWeightNzSpecialParams allows these dtypes an NZ weight only with MX scales.
    """
    by_rows, groups, m = call.group_type == grouped.SPLIT_ROWS, call.groups, call.m
    grouped.only(call, "scale", "per_token_scale")
    grouped.output(call, FLOATS)
    grouped.nd_weight(call)
    takes_packed = by_rows and not call.per_token_scale
    checks.tensor("scale", call.scale, ["FLOAT", *PACKED] if takes_packed else ["FLOAT"])
    if _has_blocks(call):
        return _blocks_by_rows(call) if by_rows else _blocks_by_contraction(call)

    # CheckNonPerGroupQuantShape and CheckNonPerGroupQuantPertokenShape
    grouped.dense("scale", call.scale, [call.scale.dtype], (groups, call.n), (groups,), (groups, 1))
    scale = packed_scale.unpack("scale", call.scale)[0] if call.scale.dtype in PACKED else call.scale.floats()
    x_scale, per_row = np.ones(groups, f32), False
    if call.per_token_scale:
        fine = (m,) if by_rows else (groups, m)
        grouped.dense("per_token_scale", call.per_token_scale, ["FLOAT"], fine, (groups,), (groups, 1))
        # The tiling's SetQuantMode takes any M values in one dimension as a scale for each row.
        is_flat = call.per_token_scale.shape == (m,)
        require(
            by_rows or not is_flat or m == 1,
            f"with group_type 2 and as many groups as rows, per_token_scale must not have shape {(m,)}",
        )
        x_scale, per_row = call.per_token_scale.floats(), is_flat or not _is_per_tensor(call.per_token_scale)
    x, weight = call.x.values(), call.weight.values()

    def product(group, start, end):
        span = slice(start, end)
        sums = (x[span] @ weight[group] if by_rows else x[:, span] @ weight[span]).astype(f32)
        if not per_row and _is_per_tensor(call.scale):
            return sums * packed_scale.t19(x_scale[group] * scale[group])
        return sums * scale[group] * x_scale[span if per_row and by_rows else group].reshape(-1, 1)

    return product


def _block_shapes(call):
    """CheckGroupedMatmulPerTileShape: the shapes of per_token_scale and scale."""
    columns = -(-call.n // BLOCK)
    if call.group_type == grouped.SPLIT_ROWS:
        return (call.m, -(-call.k // BLOCK)), (call.groups, -(-call.k // BLOCK), columns)
    rows = call.k // BLOCK + call.groups
    return (call.m, rows), (rows, columns)


def _has_blocks(call):
    """IsPerTileQuantMode. With group_type 2 and K below 128, other scales can have the shape of blocks."""
    x_scale = call.per_token_scale
    if not x_scale or len(x_scale.shape) != 2:
        return False
    if call.group_type == grouped.SPLIT_ROWS:
        return len(call.scale.shape) == 3
    if call.scale.shape != _block_shapes(call)[1]:
        return False
    if call.k >= BLOCK or call.n > BLOCK:
        return True
    return x_scale.shape == (1, 1) or grouped.is_transposed(x_scale) or x_scale.shape[0] == call.m > 1


def _check_blocks(call):
    """CheckGroupedMatmulPerTile."""
    flags = call.group_type != grouped.SPLIT_ROWS, call.transposed
    for name, shape, transposed in zip(("per_token_scale", "scale"), _block_shapes(call), flags, strict=True):
        grouped.tensor(name, getattr(call, name), ["FLOAT"], shape)
        grouped.layout(f"{name}, like its operand,", getattr(call, name), transposed)


def _blocks_by_rows(call):
    _check_blocks(call)
    x = call.x.values() * call.per_token_scale.values().repeat(BLOCK, 1)[:, : call.k]
    scale = call.scale.values().repeat(BLOCK, 1)[:, : call.k].repeat(BLOCK, 2)[..., : call.n]
    return grouped.by_rows(x, call.weight.values() * scale, grouped.bias(call, []))


def _blocks_by_contraction(call):
    _check_blocks(call)
    x, x_scale = call.x.swap().values(), call.per_token_scale.swap().values()
    weight, scale = call.weight.values(), call.scale.values().repeat(BLOCK, axis=1)[:, : call.n]

    def product(group, start, end):
        rows = start // BLOCK + group + np.arange(end - start) // BLOCK
        return (x[start:end] * x_scale[rows]).T @ (weight[start:end] * scale[rows])

    return product
