"""`npu_grouped_matmul` with one tensor for each operand.

A mode checks what is particular to it and returns `product(group, start, end)`, which computes one
group's result, bias included. To add a mode, write that function and list it in MODES.
"""

import itertools
import types

import numpy as np

from tests.cann import checks, elements
from tests.cann.checks import require
from tests.cann.elements import E2M1, E4M3, E8M0, FLOATS, FP4, FP8, HALVES, HIF8
from tests.cann.entry import EntryPoint
from tests.cann.kernels import grouped_matmul_scaled, operands

SPLIT_ROWS, SPLIT_CONTRACTION = 0, 2
MAX_GROUPS = 1024
OPERANDS = ("x", "weight", "out", "bias", "scale", "antiquant_scale", "per_token_scale")


def grouped_matmul(group_list, group_list_type, group_type, split_item, **arguments):
    call = types.SimpleNamespace(group_type=group_type, group_list_type=group_list_type)
    for name in OPERANDS:
        tensors = arguments.pop(name)
        require(len(tensors) <= 1, f"{name} must be a list of one tensor, got {len(tensors)}")
        setattr(call, name, tensors[0] if tensors else None)
    checks.absent(**arguments)
    checks.one_of("split_item", split_item, [2, 3])
    checks.one_of("group_type", group_type, [SPLIT_ROWS, SPLIT_CONTRACTION])
    mode = operands.select_mode(MODES, call.x, call.weight)
    spans = _spans(group_list, group_list_type, group_type)
    _check_geometry(call, spans)
    product = mode(call)

    result = np.empty(call.out.shape, elements.NUMPY[call.out.dtype])
    result.view(np.uint8).fill(0xFF)
    for group, start, end in spans:
        values = product(group, start, end)
        place = slice(start, end) if group_type == SPLIT_ROWS else group
        result[place] = operands.rounded(values, call.out.dtype)
    call.out.write(result)


def _spans(group_list, list_type, group_type):
    """(group, start, end) for each group."""
    checks.one_of("group_list_type", list_type, [0, 1, 2] if group_type == SPLIT_ROWS else [0, 1])
    checks.dense("group_list", group_list, ["INT64"], ranks=[2 if list_type == 2 else 1])
    count, listed = group_list.shape[0], group_list.read()
    require(count <= MAX_GROUPS, f"there may be at most {MAX_GROUPS} groups, got {count}")
    groups, sizes = list(range(count)), np.diff(listed, prepend=0) if list_type == 0 else listed
    if list_type == 2:
        checks.dense("group_list", group_list, ["INT64"], (count, 2))
        groups, sizes = listed[:, 0].tolist(), listed[:, 1]
        require(sorted(groups) == list(range(count)), f"group_list must name each group once, got {groups}")
        require(sizes[: np.count_nonzero(sizes)].all(), "group_list must list the non-empty groups first")
    require((sizes >= 0).all(), f"group_list must give no group a negative size, got {listed.tolist()}")
    bounds = itertools.pairwise([0, *sizes.cumsum().tolist()])
    return [(group, *span) for group, span in zip(groups, bounds, strict=True)]


def _check_geometry(call, spans):
    x, weight, groups = call.x, call.weight, len(spans)
    by_rows = call.group_type == SPLIT_ROWS
    checks.tensor("x", x, [x.dtype], ranks=[2])
    checks.layout(f"x with group_type {call.group_type}", x, transposed=not by_rows)
    (m, k), n = x.shape, operands.shape(weight)[-1]
    if by_rows:
        shape = (groups, k, n)
        found = operands.shape(weight)
        require(found == shape, f"weight must have shape {shape}, got {found}")
        checks.orientations("weight", weight)
    else:
        checks.dense("weight with group_type 2", weight, [weight.dtype], (k, n))
        checks.absent(bias=call.bias)
    checks.dense("out", call.out, [call.out.dtype], (m, n) if by_rows else (groups, m, n))
    tokens, total = m if by_rows else k, spans[-1][2]
    require(total <= tokens, f"group_list covers {total} rows, but there are only {tokens}")
    operands.check_inner_dimensions(x, weight)


def _check_bias(call, dtypes):
    if call.bias:
        checks.dense("bias", call.bias, dtypes, call.weight.shape[::2])


def _by_rows(x, weight, bias):
    if bias:
        return lambda group, start, end: x[start:end] @ weight[group] + bias.values()[group]
    return lambda group, start, end: x[start:end] @ weight[group]


def _mx_by_rows(call, scale_name):
    scale = getattr(call, scale_name)
    operands.check_mx_scale("per_token_scale", call.per_token_scale, call.x, -1)
    operands.check_mx_scale(scale_name, scale, call.weight, -2)
    x = operands.dequantized(call.x, call.per_token_scale, -1)
    return _by_rows(x, operands.dequantized(call.weight, scale, -2), call.bias)


def _mx_by_contraction(call):
    (m, tokens), n = call.x.shape, call.weight.shape[1]
    rows = tokens // 64 + call.out.shape[0]
    checks.tensor("per_token_scale", call.per_token_scale, [E8M0], (m, rows, 2))
    checks.layout("per_token_scale", call.per_token_scale, transposed=True, axis=-3)
    checks.dense("scale", call.scale, [E8M0], (rows, n, 2))
    x, x_scale = call.x.swap().values(), call.per_token_scale.swap(-3).values()
    weight, weight_scale = call.weight.values(), call.scale.values()

    def product(group, start, end):
        first = start // 64 + group
        own = slice(first, first + operands.pairs(end - start))
        left = operands.scaled(x[start:end], x_scale[own], -2)
        return left.T @ operands.scaled(weight[start:end], weight_scale[own], -2)

    return product


def _unquantized(call):
    checks.absent(
        scale=call.scale, antiquant_scale=call.antiquant_scale, per_token_scale=call.per_token_scale
    )
    checks.tensor("weight", call.weight, [call.x.dtype])
    checks.tensor("out", call.out, [call.x.dtype])
    _check_bias(call, ["FLOAT16" if call.x.dtype == "FLOAT16" else "FLOAT"])
    x, weight = call.x.values(), call.weight.values()
    if call.group_type == SPLIT_ROWS:
        return _by_rows(x, weight, call.bias)
    return lambda group, start, end: x[:, start:end] @ weight[start:end]


def _fp8(call):
    has_float_scale = call.scale and call.scale.dtype == "FLOAT"
    return grouped_matmul_scaled.float8(call) if has_float_scale else _mxfp8(call)


def _mxfp8(call):
    checks.only_on_950("MXFP8")
    checks.absent(bias=call.bias, antiquant_scale=call.antiquant_scale)
    checks.tensor("weight", call.weight, FP8, c0=32)
    checks.tensor("out", call.out, FLOATS)
    if call.weight.is_nz:
        require(call.x.dtype == call.weight.dtype == E4M3, "with an NZ weight both operands must be E4M3")
    return _mx_by_rows(call, "scale") if call.group_type == SPLIT_ROWS else _mx_by_contraction(call)


def _mxfp4(call):
    checks.only_on_950("MXFP4")
    checks.one_of("group_type for MXFP4", call.group_type, [SPLIT_ROWS])
    checks.absent(antiquant_scale=call.antiquant_scale)
    checks.tensor("weight", call.weight, FP4, c0=64)
    checks.tensor("out", call.out, FLOATS)
    require(call.weight.is_nz or call.x.dtype == call.weight.dtype == E2M1, "E1M2 needs an NZ weight")
    k = call.x.shape[1]
    require(k % 2 == 0 and k != 2, f"MXFP4 needs K even and not 2, got {k}")
    operands.check_fp4_packing("weight", call.weight)
    _check_bias(call, ["FLOAT"])
    return _mx_by_rows(call, "scale")


def _mx_w4a8(call):
    checks.only_on_950("MX W4A8")
    checks.one_of("group_type for MX W4A8", call.group_type, [SPLIT_ROWS])
    checks.absent(bias=call.bias, scale=call.scale)
    checks.one_of("the format of a W4A8 weight", call.weight.format, ["FRACTAL_NZ_C0_32"])
    checks.tensor("weight", call.weight, [E2M1], c0=32)
    checks.layout("a W4A8 weight", call.weight, transposed=True)
    checks.tensor("out", call.out, HALVES)
    # The vendor asks for 32-byte alignment, which may mean 32 or 64 elements. This takes the stricter.
    _, k, n = call.weight.shape
    require(k % 64 == n % 64 == 0, f"MX W4A8 needs K and N to be multiples of 64, got {k} and {n}")
    return _mx_by_rows(call, "antiquant_scale")


# (dtypes of x, dtypes of the weight, mode)
MODES = [
    (FLOATS, FLOATS, _unquantized),
    (["INT8"], ["INT8"], grouped_matmul_scaled.int8),
    (["INT8"], ["INT32"], grouped_matmul_scaled.a8w4),
    ([HIF8], [HIF8], grouped_matmul_scaled.float8),
    (FP8, FP8, _fp8),
    (FP4, FP4, _mxfp4),
    ([E4M3], [E2M1], _mx_w4a8),
]


def _entry_point(extra):
    return EntryPoint(
        grouped_matmul,
        "x:list weight:list bias:list scale:list offset:list antiquant_scale:list antiquant_offset:list "
        "per_token_scale:list group_list activation_input:list activation_scale:list activation_offset:list "
        f"split_item:int group_type:int group_list_type:int act_type:int {extra} "
        "out:list activation_out:list scale_out:list",
    )


ENTRY_POINTS = {
    "GroupedMatmulV4": _entry_point(""),
    "GroupedMatmulV5": _entry_point("tuning_config:ints"),
    "GroupedMatmulWeightNz": _entry_point("tuning_config:ints quant_group_size:int"),
}
