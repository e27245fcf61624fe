"""What the two matmul kernels share."""

import numpy as np

from tests.cann import checks, elements
from tests.cann.checks import require


def pairs(length):
    """The number of scale pairs that cover `length` elements."""
    return -(-length // 64)


def select_mode(modes, left, right):
    """The function in `modes`, a table of (left dtypes, right dtypes, function), for two operands."""
    for left_dtypes, right_dtypes, mode in modes:
        if left.dtype in left_dtypes and right.dtype in right_dtypes:
            return mode
    raise checks.Refusal(f"no mode multiplies {left.dtype} by {right.dtype}")


def check_mx_scale(name, scale, operand, axis):
    """Require the scale of a matrix with blocks along `axis`, -1 or -2, transposed as the matrix is."""
    shape = list(operand.shape)
    shape[axis] = pairs(shape[axis])
    checks.tensor(name, scale, [elements.E8M0], (*shape, 2))
    flags = checks.orientations(f"the operand of {name}", operand)
    if not any((scale.swap(-3) if flag else scale).is_contiguous for flag in flags):
        checks.layout(f"{name}, like its operand,", scale, transposed=flags[0], axis=-3)


def check_fp4_packing(name, operand):
    inner = operand.shape[-2 if checks.orientations(name, operand)[0] else -1]
    require(inner % 2 == 0, f"{name} is FP4 and needs an even innermost dimension, got {inner}")


def scaled(values, scales, axis):
    """Apply MX scales along `axis`, -1 or -2.

    The axis is padded with zeros to whole pairs of blocks, so a NaN in a pad byte reaches the result.
    """
    factors = np.moveaxis(scales, axis - 1, -2)
    factors = factors.reshape(*factors.shape[:-2], 2 * factors.shape[-2]).repeat(32, axis=-1)
    values = np.moveaxis(values, axis, -1)
    padding = [(0, 0)] * (values.ndim - 1) + [(0, factors.shape[-1] - values.shape[-1])]
    return np.moveaxis(np.pad(values, padding) * factors, -1, axis)


def dequantized(operand, scale, axis):
    return scaled(operand.values(), scale.values(), axis)


def rounded(values, dtype):
    """Round exact sums as if they had passed through a float32 accumulator."""
    return values.astype(np.float32).astype(elements.NUMPY[dtype])
