"""`npu_quant_matmul`.

A mode checks what is particular to it and returns the product with its scales and bias applied. To add a
mode, write that function and list it in MODES.

The vendor's files named here and in the modes are in ops-nn, under matmul/quant_batch_matmul_v3 and _v4.
An ND weight enters by aclnn_quant_matmul_v5.cpp, and an NZ weight by aclnn_quant_matmul_v4.cpp.
"""

import types

import numpy as np

from tests.cann import checks, loader
from tests.cann.checks import require
from tests.cann.elements import E2M1, E4M3, E8M0, FP8, HIF8
from tests.cann.entry import EntryPoint
from tests.cann.kernels import operands, quant_matmul_mx, quant_matmul_scaled
from tests.cann.kernels import quant_matmul_views as views

# (dtype of x1, dtype of x2): (C0, first release). quant_matmul_checker.cpp, CheckDtype4WeightNz
TAKE_NZ = {
    ("INT8", "INT8"): (32, (9, 0)),
    (E4M3, E4M3): (32, (9, 0)),
    (E4M3, E2M1): (32, (9, 0)),
    (HIF8, HIF8): (32, (9, 1)),
    (E2M1, E2M1): (64, (9, 1)),
}


def quant_matmul(group_size, **arguments):
    # torch_npu passes a tensor of shape [0] for an offset that the caller left out.
    for name in "x1_offset", "y_offset":
        if arguments[name] and arguments[name].shape == (0,):
            arguments[name] = None
    # aclnn_quant_matmul_v5.cpp, CheckInputExistence; aclnn_quant_matmul_v4.cpp, checkNotSupportParam
    checks.absent(
        **{name: arguments[name] for name in ("y_scale", "x1_offset", "transpose_x1", "transpose_x2")}
    )
    group_sizes = [group_size >> shift & 0xFFFF for shift in (32, 16, 0)]
    call = types.SimpleNamespace(group_sizes=group_sizes, **arguments)
    x1, x2, out = call.x1, call.x2, call.out
    mode = operands.select_mode(MODES, x1, x2)
    if _has_nothing_to_do(call):
        return
    _check_operands(x1, x2)
    # quant_matmul_checker.cpp, CheckShape and CheckOutShape
    left, right = views.shape(x1), views.shape(x2)
    require(left[-1] == right[-2], f"x1 and x2 must agree on K, got shapes {left} and {right}")
    checks.dense("out", out, [out.dtype], (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1]))
    out.write(operands.rounded(mode(call), out.dtype))


def _has_nothing_to_do(call):
    """aclnnQuantMatmulGetWorkspaceSizeCommonProcess, in both files: a 950 returns before any check."""
    is_w4a8 = call.x1.dtype != call.x2.dtype and call.x2.dtype in (E2M1, "INT32")
    if loader.chip() != "950" or is_w4a8:
        return False
    return call.x1.shape[-2:-1] == (0,) or (call.x2.shape[-1:] == (0,) and not call.x2.is_nz)


def _check_operands(x1, x2):
    """CheckDimRange, in both files; quant_batch_matmul_v3_tiling_base.cpp, CheckShape4WeightNz."""
    c0 = None
    if x2.is_nz:
        checks.one_of("with an NZ weight, the pair of dtypes", (x1.dtype, x2.dtype), TAKE_NZ)
        c0, release = TAKE_NZ[x1.dtype, x2.dtype]
        checks.since(release, f"an NZ weight of {x2.dtype}")
    checks.tensor("x1", x1, [x1.dtype], ranks=range(2, 7))
    checks.tensor("x2", x2, [x2.dtype], ranks=range(2, 7), c0=c0)
    for name, operand in ("x1", x1), ("x2", x2):
        if operand.dtype == E2M1:  # how a card copies any other view of nibbles is not known
            checks.orientations(name, operand)


def _fp8(call):
    return quant_matmul_mx.mxfp8(call) if call.x2_scale.dtype == E8M0 else quant_matmul_scaled.float8(call)


# (dtypes of x1, dtypes of x2, mode)
MODES = [
    (["INT8"], ["INT8"], quant_matmul_scaled.integer),
    (["INT32"], ["INT32"], quant_matmul_scaled.int4),
    (["INT8"], ["INT32"], quant_matmul_scaled.a8w4),
    ([HIF8], [HIF8], quant_matmul_scaled.float8),
    (FP8, FP8, _fp8),
    ([E2M1], [E2M1], quant_matmul_mx.mxfp4),
    ([E4M3], [E2M1], quant_matmul_mx.w4a8),
]


_QUANT_MATMUL = EntryPoint(
    quant_matmul,
    "x1 x2 x1_scale x2_scale y_scale x1_offset x2_offset y_offset bias "
    "transpose_x1:bool transpose_x2:bool group_size:int out",
)

ENTRY_POINTS = {
    "QuantMatmulV5": _QUANT_MATMUL,
    "QuantMatmulWeightNz": _QUANT_MATMUL,
}
