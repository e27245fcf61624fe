"""`npu_quant_matmul`.

A mode checks what is particular to it and returns the product in float64, without the bias. To add a
mode, write that function and list it in MODES.
"""

import types

import numpy as np

from tests.cann import checks
from tests.cann.checks import require
from tests.cann.elements import E2M1, E4M3, FLOATS, FP8, HALVES
from tests.cann.kernels import operands


def quant_matmul(x1, x2, x1_scale, x2_scale, bias, group_size, out, **unused):
    # torch_npu passes a tensor of shape [0] for an offset that the caller left out.
    checks.absent(**{name: value for name, value in unused.items() if getattr(value, "shape", None) != (0,)})
    mode = operands.select_mode(MODES, x1, x2)
    checks.tensor("x1", x1, [x1.dtype], ranks=range(2, 7))
    checks.tensor(
        "x2",
        x2,
        [x2.dtype],
        ranks=range(2, 7),
        c0=32 if x1.dtype == E4M3 and x2.dtype in (E4M3, E2M1) else None,
    )
    (m, k), n = x1.shape[-2:], x2.shape[-1]
    require(x2.shape[-2] == k, f"x1 and x2 must agree on K, got shapes {x1.shape} and {x2.shape}")
    checks.dense("out", out, [out.dtype], (*np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), m, n))
    group_sizes = [group_size >> shift & 0xFFFF for shift in (32, 16, 0)]
    call = types.SimpleNamespace(
        x1=x1, x2=x2, x1_scale=x1_scale, x2_scale=x2_scale, bias=bias, group_sizes=group_sizes, out=out
    )
    values = mode(call)
    out.write(operands.rounded(values + bias.values() if bias else values, out.dtype))


def _mx_product(call):
    k = call.x1.shape[-1]
    # A size of 0 is inferred from the shapes, which gives 32 only if K fills its pairs of blocks.
    inferred = [1, 1, 32 if k % 64 == 0 else None]
    sizes = [given or default for given, default in zip(call.group_sizes, inferred, strict=True)]
    require(sizes == [1, 1, 32], f"MX needs group_sizes [1, 1, 32], got {call.group_sizes} with K = {k}")
    operands.check_mx_scale("pertoken_scale", call.x1_scale, call.x1, -1)
    operands.check_mx_scale("scale", call.x2_scale, call.x2, -2)
    return operands.dequantized(call.x1, call.x1_scale, -1) @ operands.dequantized(call.x2, call.x2_scale, -2)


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
    (FP8, FP8, _mxfp8),
    ([E2M1], [E2M1], _mxfp4),
    ([E4M3], [E2M1], _mx_w4a8),
]
