"""`npu_grouped_matmul` with one tensor for each operand.

A mode checks what is particular to it and returns `product(group, start, end)`, which computes one
group's result, bias included. To add a mode, write that function and list it in MODES.

The checks follow gmm/grouped_matmul in ops-transformer, and name its files and functions. A function with
no file is in op_api/aclnn_grouped_matmul.cpp. A card also has these, which the double refuses: lists of
several tensors, activations, `offset`, `tuning_config`, INT4 activations, NZ INT4 weights, and on a 950
16-bit activations with FP8, HiFloat8 or MXFP4 weights.
"""

import functools
import itertools
import types

import numpy as np

from tests.cann import checks, elements
from tests.cann.checks import require
from tests.cann.elements import E4M3, E8M0, FLOATS, FP4, FP8, HALVES, HIF8
from tests.cann.entry import EntryPoint
from tests.cann.kernels import grouped_matmul_mx as mx
from tests.cann.kernels import grouped_matmul_operands as grouped
from tests.cann.kernels import grouped_matmul_scaled as scaled
from tests.cann.kernels import operands
from tests.cann.kernels.grouped_matmul_operands import OPTIONAL, SPLIT_CONTRACTION, SPLIT_ROWS
from tests.cann.kernels.grouped_matmul_weight_only import weight_only

MAX_GROUPS = 1024
MAX_INNER = 65535


def grouped_matmul(api, group_list, group_list_type, group_type, split_item, **arguments):
    call = types.SimpleNamespace(api=api, group_type=group_type, group_list_type=group_list_type)
    for name in ("x", "weight", "out", *OPTIONAL):
        tensors = arguments.pop(name)
        require(len(tensors) <= 1, f"{name} must be a list of one tensor, got {len(tensors)}")
        # CheckOptionalTensorListEmpty
        missing = not tensors or (name in OPTIONAL and tensors[0].shape == (0,))
        setattr(call, name, None if missing else tensors[0])
    checks.absent(**arguments)
    checks.one_of("split_item", split_item, [2, 3])
    checks.one_of("group_type", group_type, [SPLIT_ROWS, SPLIT_CONTRACTION])
    mode = _select_mode(call)
    spans = _spans(group_list, group_list_type, group_type)
    _measure(call, spans)
    product = mode(call)
    if not call.m:
        return

    # The kernels fill an empty group of the contraction with zeros, and leave rows past the last group alone.
    result = np.empty(call.out.shape, elements.NUMPY[call.out.dtype])
    result.view(np.uint8).fill(0xFF)
    for group, start, end in spans:
        place = slice(start, end) if group_type == SPLIT_ROWS else group
        result[place] = operands.rounded(product(group, start, end), call.out.dtype) if start < end else 0
    call.out.write(result)


def _select_mode(call):
    """CheckFunctionParams."""
    x, weight = call.x.dtype, call.weight.dtype
    if {x, weight} & {*FP4, *FP8, HIF8}:
        checks.only_on_950(f"{x} by {weight}")
    modes = [mode for left, right, mode in MODES if x in left and weight in right]
    require(modes, f"no mode multiplies {x} by {weight}")
    return modes[0]


def _spans(group_list, list_type, group_type):
    """(group, start, end) for each group.

    CheckCommonParam and CheckGroupListCommonTensor. The values are on the device, so nothing checks them
    there. What would read out of bounds or skip a group is refused here.
    """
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


def _measure(call, spans):
    """Check the shapes of x, the weight and out, and note their sizes in `call`.

    CheckTransposeStatus, CheckEmptyTensor, SplitMSingleXSingleWeightSingleY and CheckCaseSplitK.
    """
    x, weight, by_rows = call.x, call.weight, call.group_type == SPLIT_ROWS
    checks.one_of("the rank of x", len(x.shape), [2])
    checks.one_of("the rank of weight", len(weight.shape), [3 if by_rows else 2])
    found = grouped.weight_shape(weight)
    call.groups, (call.m, call.k), call.n = groups, (m, k), n = len(spans), x.shape, found[-1]
    call.transposed = by_rows and grouped.is_transposed(weight)
    require(n and (k if by_rows else m), f"only the grouped dimension may be 0, got {x.shape} by {found}")
    shape = (groups, k, n) if by_rows else (k, n)
    require(found == shape, f"weight must have shape {shape}, got {found}")
    grouped.tensor("x", x, [x.dtype], (m, k))
    grouped.layout(f"x with group_type {call.group_type}", x, not by_rows)
    grouped.layout(f"weight with group_type {call.group_type}", weight, call.transposed)
    if not by_rows:
        checks.one_of("the format of weight with group_type 2", weight.format, ["ND"])
        checks.absent(bias=call.bias)
    grouped.dense("out", call.out, [call.out.dtype], (m, n) if by_rows else (groups, m, n))
    tokens, total = m if by_rows else k, spans[-1][2]
    require(total <= tokens, f"group_list covers {total} rows, but there are only {tokens}")
    inner = (k if by_rows else m, k if call.transposed else n)
    require(
        grouped.on_950() or max(inner) <= MAX_INNER,
        f"innermost dimensions must be at most {MAX_INNER} on this chip, got {inner}",
    )


def _unquantized(call):
    """CheckNonQuantMatmulDataType and CheckNoQuantGMMWeightNz. The result has the dtype of the operands."""
    dtype = call.x.dtype
    grouped.only(call, "bias")
    checks.one_of("the dtype of weight", call.weight.dtype, [dtype])
    grouped.output(call, [dtype])
    if call.weight.is_nz:
        checks.one_of("the dtype of an NZ weight", dtype, HALVES)
        grouped.aligned_weight(call)
    if not grouped.on_950():  # op_host/op_tiling/grouped_matmul_tiling.cpp, GMMGetAttrs
        grouped.no_sparse_list(call, "an unquantized product")
    elif call.group_list_type == 2:  # op_host/op_tiling/arch35/grouped_no_quant_matmul_tiling.cpp
        grouped.since_9_2("group_list_type 2 for an unquantized product")
    bias_types = [dtype, "FLOAT"] if grouped.on_950() else ["FLOAT" if dtype == "BF16" else dtype]
    x, weight, bias = call.x.values(), call.weight.values(), grouped.bias(call, bias_types)
    if call.group_type == SPLIT_ROWS:
        return grouped.by_rows(x, weight, bias)
    return lambda group, start, end: x[:, start:end] @ weight[start:end]


def _fp8(call):
    """op_api/grouped_matmul_950_checker.cpp, CheckFp8Params."""
    return mx.mxfp8(call) if call.scale and call.scale.dtype == E8M0 else scaled.float8(call)


# (dtypes of x, dtypes of the weight, mode)
MODES = [
    (FLOATS, FLOATS, _unquantized),
    (HALVES, ["INT8", "INT32"], weight_only),
    (["INT8"], ["INT8"], scaled.int8),
    (["INT8"], ["INT32"], scaled.a8w4),
    ([HIF8], [HIF8], scaled.float8),
    (FP8, FP8, _fp8),
    (FP4, FP4, mx.mxfp4),
    ([E4M3], FP4, mx.w4a8),
]


def _entry_point(api, extra):
    return EntryPoint(
        functools.partial(grouped_matmul, api),
        "x:list weight:list bias:list scale:list offset:list antiquant_scale:list antiquant_offset:list "
        "per_token_scale:list group_list activation_input:list activation_scale:list activation_offset:list "
        f"split_item:int group_type:int group_list_type:int act_type:int {extra} "
        "out:list activation_out:list scale_out:list",
    )


ENTRY_POINTS = {
    "GroupedMatmulV4": _entry_point("V4", ""),
    "GroupedMatmulV5": _entry_point("V5", "tuning_config:ints"),
    "GroupedMatmulWeightNz": _entry_point("WeightNz", "tuning_config:ints quant_group_size:int"),
}
