"""`npu_quant_matmul`.

A mode checks what is particular to it and returns the product with its scales and bias applied. To add a
mode, write that function and list it in MODES.
"""

import types

import numpy as np

from tests.cann import checks
from tests.cann.checks import require
from tests.cann.elements import E2M1, E4M3, E8M0, FLOATS, FP8, HALVES, HIF8
from tests.cann.entry import EntryPoint
from tests.cann.kernels import operands, quant_matmul_scaled

# (dtype of x1, dtype of x2)
TAKE_NZ = [("INT8", "INT8"), (E4M3, E4M3), (E4M3, E2M1), (HIF8, HIF8)]


def quant_matmul(group_size, **arguments):
    # torch_npu passes a tensor of shape [0] for an offset that the caller left out.
    for name in "x1_offset", "y_offset":
        if arguments[name] and arguments[name].shape == (0,):
            arguments[name] = None
    checks.absent(
        **{name: arguments[name] for name in ("y_scale", "x1_offset", "transpose_x1", "transpose_x2")}
    )
    group_sizes = [group_size >> shift & 0xFFFF for shift in (32, 16, 0)]
    call = types.SimpleNamespace(group_sizes=group_sizes, **arguments)
    x1, x2, out = call.x1, call.x2, call.out
    mode = operands.select_mode(MODES, x1, x2)
    checks.tensor("x1", x1, [x1.dtype], ranks=range(2, 7))
    checks.tensor("x2", x2, [x2.dtype], ranks=range(2, 7), c0=32 if (x1.dtype, x2.dtype) in TAKE_NZ else None)
    operands.check_inner_dimensions(x1, x2)
    left, right = operands.shape(x1), operands.shape(x2)
    require(left[-1] == right[-2], f"x1 and x2 must agree on K, got shapes {left} and {right}")
    checks.dense("out", out, [out.dtype], (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1]))
    out.write(operands.rounded(mode(call), out.dtype))


def _mx_product(call):
    checks.absent(offset=call.x2_offset, y_offset=call.y_offset)
    k = call.x1.shape[-1]
    # A size of 0 is inferred from the shapes, which gives 32 only if K fills its pairs of blocks.
    inferred = [1, 1, 32 if k % 64 == 0 else None]
    sizes = [given or default for given, default in zip(call.group_sizes, inferred, strict=True)]
    require(sizes == [1, 1, 32], f"MX needs group_sizes [1, 1, 32], got {call.group_sizes} with K = {k}")
    operands.check_mx_scale("pertoken_scale", call.x1_scale, call.x1, -1)
    operands.check_mx_scale("scale", call.x2_scale, call.x2, -2)
    sums = operands.dequantized(call.x1, call.x1_scale, -1) @ operands.dequantized(call.x2, call.x2_scale, -2)
    return sums + call.bias.values() if call.bias else sums


def _fp8(call):
    return _mxfp8(call) if call.x2_scale.dtype == E8M0 else quant_matmul_scaled.float8(call)


def _mxfp8(call):
    checks.only_on_950("MXFP8")
    checks.tensor("out", call.out, FLOATS)
    if call.bias:
        checks.dense("bias", call.bias, ["FLOAT"], call.out.shape[-1:])
    return _mx_product(call)


def _mxfp4(call):
    checks.only_on_950("MXFP4")
    require(call.x1.shape[-1] > 2, f"MXFP4 needs K above 2, got {call.x1.shape[-1]}")
    operands.check_fp4_packing("x1", call.x1)
    operands.check_fp4_packing("x2", call.x2)
    return _mxfp8(call)


def _mx_w4a8(call):
    checks.only_on_950("MX W4A8")
    checks.dense("x1", call.x1, [E4M3], ranks=[2])
    checks.tensor("x2", call.x2, [E2M1], ranks=[2], c0=32)
    checks.layout("x2", call.x2, transposed=True)
    checks.tensor("out", call.out, HALVES)
    k, n = call.x2.shape
    require(k % 8 == 0, f"MX W4A8 needs K to be a multiple of 8, got {k}")
    require(not call.x2.is_nz or k % 64 == n % 64 == 0, f"NZ needs multiples of 64, got K = {k} and N = {n}")
    if call.bias:
        checks.dense("bias", call.bias, [call.out.dtype], (1, n))
    return _mx_product(call)


# (dtypes of x1, dtypes of x2, mode)
MODES = [
    (["INT8"], ["INT8"], quant_matmul_scaled.integer),
    (["INT32"], ["INT32"], quant_matmul_scaled.integer),
    (["INT8"], ["INT32"], quant_matmul_scaled.a8w4),
    ([HIF8], [HIF8], quant_matmul_scaled.float8),
    (FP8, FP8, _fp8),
    ([E2M1], [E2M1], _mxfp4),
    ([E4M3], [E2M1], _mx_w4a8),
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
