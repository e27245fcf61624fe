"""What the two matmul kernels share."""

import numpy as np

from tests.cann import checks, elements, loader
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
    """Round exact sums as if they had passed through a float32 accumulator, unless they stay integers."""
    if dtype in elements.INTEGER_RANGES:
        return values.astype(np.int64).astype(elements.NUMPY[dtype])
    return values.astype(np.float32).astype(elements.NUMPY[dtype])


def single(sums):
    """Exact sums as the float32 numbers that scales are applied to."""
    return sums.astype(np.float32)


def _packed_axis(operand):
    return -2 if checks.orientations("an INT4 operand", operand)[0] else -1


def shape(operand):
    """The shape in elements. An INT32 operand holds eight INT4 values a word along its stored last axis."""
    sizes = list(operand.shape)
    if operand.dtype == "INT32":
        sizes[_packed_axis(operand)] *= 8
    return tuple(sizes)


def matrix(operand):
    """The elements in float64, which holds integer sums exactly."""
    if operand.dtype != "INT32":
        return operand.values()
    axis = _packed_axis(operand)
    return elements.unpack_int4(operand.read().swapaxes(axis, -1)).swapaxes(axis, -1).astype(np.float64)


def check_inner_dimensions(*matrices):
    inner = [t.shape[-2 if checks.orientations("an operand", t)[0] else -1] for t in matrices]
    if loader.chip() != "950":
        require(max(inner) < 65536, f"innermost dimensions must be below 65536 on this chip, got {inner}")


def float_scale_types(out):
    return ["FLOAT", "BF16"] if out == "BF16" else ["FLOAT"]


def packed_scale_outputs():
    return ["INT8", "FLOAT16", "BF16"] if loader.chip() == "950" else ["INT8", "FLOAT16"]


def split_bias(bias):
    """What is added to an integer sum before scaling, and what is added in float32."""
    if bias and bias.dtype == "INT32":
        return bias.values(), np.float32(0)
    return 0, bias.floats() if bias else np.float32(0)


def a8w4(x, weight, scale, correction):
    """The device multiplies the two halves of each INT8 value as signed INT4 values, which gives x - 8."""
    return single((x - 8) @ (weight * scale.repeat(256, axis=0)) + correction)


def block_dequantized(name, scale, operand, rows):
    """Apply float32 scales for blocks of `rows` by 128, which must be transposed as the matrix is."""
    *batch, m, n = operand.shape
    checks.tensor(name, scale, ["FLOAT"], (*batch, -(-m // rows), -(-n // 128)))
    flags = checks.orientations(f"the operand of {name}", operand)
    if not set(flags) & set(checks.orientations(name, scale)):
        checks.layout(f"{name}, like its operand,", scale, transposed=flags[0])
    return operand.values() * scale.values().repeat(rows, -2)[..., :m, :].repeat(128, -1)[..., :n]
