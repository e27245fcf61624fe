"""The modes of `npu_grouped_matmul` with integer operands, or with float32 or packed scales."""

import numpy as np

from tests.cann import checks
from tests.cann.checks import require
from tests.cann.elements import E5M2, FLOATS, HALVES
from tests.cann.kernels import operands, packed_scale


def int8(call):
    checks.one_of("group_type for INT8", call.group_type, [0])
    checks.absent(antiquant_scale=call.antiquant_scale)
    checks.tensor("weight", call.weight, ["INT8"], c0=32)
    (groups, _, n), out = call.weight.shape, call.out.dtype
    x, weight = call.x.values(), call.weight.values()
    shapes = [(groups, n), (groups,), (groups, 1)]
    bias_types, x_scale = ["INT32"], np.ones((len(x), 1), np.float32)
    if call.per_token_scale:
        checks.tensor("out", call.out, HALVES)
        checks.dense("per_token_scale", call.per_token_scale, ["FLOAT"], (len(x),))
        x_scale = call.per_token_scale.floats()[:, None]

    if out == "INT32":
        if call.scale:  # accepted and ignored
            _check_scale(call, [*packed_scale.DTYPES, "FLOAT", "BF16"], shapes)
    elif call.scale and call.scale.dtype in packed_scale.DTYPES and not call.per_token_scale:
        checks.tensor("out, with a packed scale,", call.out, operands.packed_scale_outputs())
        _check_scale(call, packed_scale.DTYPES, shapes)
        scale, offsets = packed_scale.unpack("scale", call.scale)
    else:
        checks.tensor("out, without a packed scale,", call.out, HALVES)
        _check_scale(call, operands.float_scale_types(out), shapes)
        scale, bias_types = call.scale.floats(), ["INT32", "FLOAT", out]
    if call.bias:
        checks.dense("bias", call.bias, bias_types, (groups, n))
    before, after = (np.broadcast_to(part, (groups, n)) for part in operands.split_bias(call.bias))

    def product(group, start, end):
        sums = x[start:end] @ weight[group] + before[group]
        if out == "INT32":
            return sums
        values = operands.single(sums) * scale[group] * x_scale[start:end] + after[group]
        return packed_scale.requantized(values, offsets[group]) if out == "INT8" else values

    return product


def a8w4(call):
    checks.one_of("group_type for INT8 by INT4", call.group_type, [0])
    checks.one_of("group_list_type for INT8 by INT4", call.group_list_type, [1])
    checks.absent(antiquant_scale=call.antiquant_scale)
    checks.dense("weight", call.weight, ["INT32"])
    checks.tensor("out", call.out, HALVES)
    groups, k, n = operands.shape(call.weight)
    require(k % 256 == 0 and k <= 18432, f"INT8 by INT4 needs K a multiple of 256 up to 18432, got {k}")
    checks.dense("scale", call.scale, packed_scale.DTYPES, (groups, k // 256, n))
    checks.dense("bias", call.bias, ["FLOAT"], (groups, n))
    checks.dense("per_token_scale", call.per_token_scale, ["FLOAT"], call.x.shape[:1])
    x, weight, bias = call.x.values(), operands.matrix(call.weight), call.bias.values()
    scale, x_scale = packed_scale.unpack("scale", call.scale)[0], call.per_token_scale.floats()[:, None]

    def product(group, start, end):
        return operands.a8w4(x[start:end], weight[group], scale[group], bias[group]) * x_scale[start:end]

    return product


def float8(call):
    """FP8 by FP8, or HiFloat8 by HiFloat8. The shapes of the scales decide the mode."""
    checks.only_on_950(call.x.dtype)
    checks.absent(bias=call.bias, antiquant_scale=call.antiquant_scale)
    by_rows = call.group_type == 0
    takes_nz = by_rows and E5M2 not in (call.x.dtype, call.weight.dtype)
    checks.tensor("weight", call.weight, [call.weight.dtype], c0=32 if takes_nz else None)
    checks.tensor("out", call.out, FLOATS)
    checks.tensor("scale", call.scale, ["FLOAT"])
    checks.tensor("per_token_scale", call.per_token_scale, ["FLOAT"])
    (m, k), n = call.x.shape, call.weight.shape[-1]
    groups = (call.weight if by_rows else call.out).shape[0]
    if by_rows and len(call.scale.shape) == 3:
        x = operands.block_dequantized("per_token_scale", call.per_token_scale, call.x, 1)
        weight = operands.block_dequantized("scale", call.scale, call.weight, 128)
        return lambda group, start, end: x[start:end] @ weight[group]
    rows = k // 128 + groups
    if not by_rows and (call.per_token_scale.shape, call.scale.shape) == ((m, rows), (rows, -(-n // 128))):
        return _blocks_by_contraction(call)

    _check_scale(call, ["FLOAT"], [(groups, n), (groups,)])
    fine = (m,) if by_rows else (groups, m)
    checks.one_of("the shape of per_token_scale", call.per_token_scale.shape, [fine, (groups,)])
    checks.layout("per_token_scale", call.per_token_scale, transposed=False)
    per_row = call.per_token_scale.shape == fine  # this reading wins if there are as many groups as rows
    x, weight = call.x.values(), call.weight.values()
    x_scale, scale = call.per_token_scale.floats(), call.scale.floats()

    def product(group, start, end):
        span = slice(start, end)
        if start == end and not by_rows:
            return np.zeros((m, n))
        sums = operands.single(x[span] @ weight[group] if by_rows else x[:, span] @ weight[span])
        if not per_row and scale.ndim == 1:
            return sums * packed_scale.t19(x_scale[group] * scale[group])
        return sums * scale[group] * x_scale[span if per_row and by_rows else group].reshape(-1, 1)

    return product


def _blocks_by_contraction(call):
    checks.layout("per_token_scale", call.per_token_scale, transposed=True)
    checks.layout("scale", call.scale, transposed=False)
    x, x_scale = call.x.swap().values(), call.per_token_scale.swap().values()
    weight = call.weight.values()
    scale = call.scale.values().repeat(128, axis=1)[:, : weight.shape[1]]

    def product(group, start, end):
        rows = start // 128 + group + np.arange(end - start) // 128
        return (x[start:end] * x_scale[rows]).T @ (weight[start:end] * scale[rows])

    return product


def _check_scale(call, dtypes, shapes):
    checks.dense("scale", call.scale, dtypes)
    checks.one_of("the shape of scale", call.scale.shape, shapes)
