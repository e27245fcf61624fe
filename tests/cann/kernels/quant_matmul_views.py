"""How the dense products tell a transposed tensor from a plain one, and which shape they then check.

CANN goes by the strides, even those of a dimension of 1. It turns a transposed view back into the tensor
that is stored, and copies any other view. An operand remembers that it was transposed; a scale does not.
"""

import math

import numpy as np

from tests.cann import checks, elements
from tests.cann.checks import require


def is_transposed(given, axis=-2):
    """Whether `axis` and the next one count as exchanged.

    ops-nn: matmul_util.cpp, IsTransposeLastTwoDims; aclnn_quant_matmul_v5.cpp, MxScaleContiguousProcess.
    """
    if len(given.shape) < -axis or given.shape[axis] == given.shape[axis + 1] == 1:
        return False
    back = given.swap(axis)
    return all(back.strides[i] == math.prod(back.shape[i + 1 :]) for i in range(len(back.shape) + axis + 2))


def stored(given, axis=-2):
    return given.swap(axis) if is_transposed(given, axis) else given


def shape(operand):
    """The shape in elements. An INT32 operand holds eight INT4 values a word along its stored last axis."""
    sizes = list(operand.shape)
    if operand.dtype == "INT32":
        sizes[-2 if is_transposed(operand) else -1] *= 8
    return tuple(sizes)


def inner(operand):
    """The number of elements along the stored last axis."""
    return shape(operand)[-2 if is_transposed(operand) else -1]


def matrix(operand):
    """The elements in float64, which holds integer sums exactly."""
    if operand.dtype != "INT32":
        return operand.values()
    values = elements.unpack_int4(stored(operand).read()).astype(np.float64)
    return values.swapaxes(-1, -2) if is_transposed(operand) else values


def orientation(name, operand, *, transposed, mode):
    require(
        is_transposed(operand) == transposed,
        f"{mode} needs {name} {'to' if transposed else 'not to'} be a transposed view, "
        f"got shape {operand.shape} with strides {operand.strides}",
    )


def stored_as(name, given, dtypes, wanted):
    """The tensor that is stored under `given`, which must have the shape `wanted`."""
    checks.tensor(name, given, dtypes, ranks=[len(wanted)])
    require(
        stored(given).shape == wanted,
        f"{name} must be stored as {wanted}, but shape {given.shape} with strides {given.strides} "
        f"is stored as {stored(given).shape}",
    )
    return stored(given)


def like_operand(name, scale, operand, axis=-2):
    """Require a scale that is transposed if and only if its operand is.

    A card compares only the stored shape, so it would misread a square scale and not refuse it.
    """
    if not scale.shape[axis] == scale.shape[axis + 1] == 1:
        require(
            is_transposed(scale, axis) == is_transposed(operand),
            f"{name} must be a transposed view if and only if its operand is, got strides {scale.strides} "
            f"for shape {scale.shape}, and {operand.strides} for the operand's {operand.shape}",
        )
