"""`npu_dual_level_quant_matmul`: MXFP4 operands with a further float32 scale for each 512 elements along K.

The vendor's files are in ops-nn, under matmul/dual_level_quant_batch_matmul.
"""

import numpy as np

from tests.cann import checks, elements
from tests.cann.checks import require
from tests.cann.elements import E2M1, E8M0, HALVES
from tests.cann.entry import EntryPoint
from tests.cann.kernels import operands

SPAN = 512


def dual_level_matmul(x1, x2, x1_level0, x2_level0, x1_level1, x2_level1, bias, out, **attributes):
    # aclnn_dual_level_quant_matmul.cpp: CheckAttrs, CheckTensorX1, CheckTensorX2 and CheckInputOutputShape
    checks.only_on_950("the dual-level product")
    fixed = {"transpose_x1": False, "transpose_x2": True, "level0_size": SPAN, "level1_size": 32}
    checks.one_of("the attributes", attributes, [fixed])
    checks.dense("x1", x1, [E2M1], ranks=[2])
    checks.one_of("the format of x2", x2.format, ["FRACTAL_NZ"])
    checks.dense("x2", x2, ["INT8"], ranks=[2], c0=32)
    (m, k), n = x1.shape, x2.shape[0]
    require(k == 2 * x2.shape[1], f"x1 and x2 must agree on K, got {k} and {2 * x2.shape[1]}")
    checks.dense("out", out, HALVES, (m, n))
    # dual_level_quant_batch_matmul_checker.cpp, CheckDtypes and CheckInputs
    spans = -(-k // SPAN)
    checks.dense("x1_level0_scale", x1_level0, ["FLOAT"], (m, spans))
    checks.dense("x2_level0_scale", x2_level0, ["FLOAT"], (spans, n))
    checks.dense("x1_level1_scale", x1_level1, [E8M0], (m, operands.pairs(k), 2))
    checks.dense("x2_level1_scale", x2_level1, [E8M0], (n, operands.pairs(k), 2))
    if bias:
        checks.dense("bias", bias, ["FLOAT"], (n,))

    left = operands.dequantized(x1, x1_level1, -1)
    right = operands.scaled(_nibbles(x2), x2_level1.values(), -1)
    # dual_level_quant_batch_matmul_vf.h: InitUbToBias, then MulAdd for each span
    total = bias.floats() if bias else np.float32(0)
    for span, (rows, columns) in enumerate(zip(x1_level0.floats().T, x2_level0.floats(), strict=True)):
        part = slice(span * SPAN, (span + 1) * SPAN)
        sums = operands.single(left[:, part] @ right[:, part].T)
        total = operands.single(sums.astype(np.float64) * np.outer(rows, columns) + total)
    out.write(operands.rounded(total, out.dtype))


def _nibbles(x2):
    """The E2M1 values in the bytes of `x2`, low nibble first."""
    packed = x2.read().view(np.uint8)
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    return codes.view(elements.NUMPY[E2M1]).astype(np.float64)


ENTRY_POINTS = {
    "DualLevelQuantMatmulWeightNz": EntryPoint(
        dual_level_matmul,
        "x1 x2 x1_level0 x2_level0 x1_level1 x2_level1 bias "
        "transpose_x1:bool transpose_x2:bool level0_size:int level1_size:int out",
    ),
}
