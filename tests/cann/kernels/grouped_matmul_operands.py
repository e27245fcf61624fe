"""How the grouped matmul sees its operands, and the checks that its modes share.

Vendor files are named relative to gmm/grouped_matmul in ops-transformer.
"""

import numpy as np

from tests.cann import checks, elements, loader
from tests.cann.checks import require

SPLIT_ROWS, SPLIT_CONTRACTION = 0, 2
OPTIONAL = ("bias", "scale", "per_token_scale", "antiquant_scale", "antiquant_offset")


def on_950():
    return loader.chip() == "950"


def since_9_2(what):
    """For what the sources versioned 9.0.0 refuse and later ones accept. Release 9.1 is not modelled."""
    require(loader.release() >= (9, 2), f"{what} is not in CANN 9.0")


def is_transposed(given):
    """op_api/grouped_matmul_util.cpp, IsTransposeLastTwoDims. The stride of a dimension of 1 counts too."""
    *batch, rows, columns = given.shape
    wanted = [1, rows]
    size = rows * columns
    for length in reversed(batch):
        wanted.insert(0, size)
        size *= length
    return list(given.strides) == wanted


def layout(name, given, transposed):
    """Require that CANN takes a matrix as transposed or as plain, and that it has to copy nothing.

    Storage that is neither is valid on a card, which makes a contiguous copy. The double refuses it.
    """
    if given.shape[-2:] != (1, 1):
        require(
            is_transposed(given) == transposed,
            f"{name} must {'' if transposed else 'not '}have the strides of a transposed view, "
            f"got shape {given.shape} with strides {given.strides}",
        )
    if 0 not in given.shape:
        checks.layout(name, given, transposed=transposed)


def tensor(name, given, dtypes, shape):
    """As `checks.tensor`, but empty if `shape` is: a call may have no tokens."""
    if 0 not in shape:
        return checks.tensor(name, given, dtypes, shape)
    require(given is not None, f"{name} is required")
    checks.one_of(f"the dtype of {name}", given.dtype, dtypes)
    require(given.shape == tuple(shape), f"{name} must have shape {tuple(shape)}, got {given.shape}")


def dense(name, given, dtypes, *shapes):
    """Require a contiguous ND tensor with one of `shapes`."""
    require(given is not None, f"{name} is required")
    checks.one_of(f"the shape of {name}", given.shape, shapes)
    tensor(name, given, dtypes, given.shape)
    if 0 not in given.shape:
        checks.layout(name, given, transposed=False)


def only(call, *names):
    """Refuse the optional operands that a mode does not take."""
    checks.absent(**{name: getattr(call, name) for name in OPTIONAL if name not in names})


def output(call, dtypes):
    checks.one_of("the dtype of out", call.out.dtype, dtypes)


def by_rows_only(call, what):
    checks.one_of(f"group_type for {what}", call.group_type, [SPLIT_ROWS])


def no_sparse_list(call, what):
    checks.one_of(f"group_list_type for {what}", call.group_list_type, [0, 1])


def nd_weight(call):
    checks.tensor("weight", call.weight, [call.weight.dtype])


def aligned_weight(call):
    """An ND weight, or an NZ one of whole tiles.

    op_api/aclnn_grouped_matmul.cpp, TransWeightToNzCheckAlign. CANN 9.0 ignores that function's verdict, but
    its tilings (CheckWeightNZShape) refuse a partial strip, and a partial tile of rows is not modelled.
    """
    c0 = 256 // elements.bits(call.weight.dtype)
    checks.tensor("weight", call.weight, [call.weight.dtype], c0=c0)
    rows, columns = (call.n, call.k) if call.transposed else (call.k, call.n)
    require(
        not call.weight.is_nz or rows % 16 == columns % c0 == 0,
        f"an NZ weight must be stored as whole tiles of 16 by {c0}, got {rows} by {columns}",
    )


def bias(call, dtypes):
    """The bias of each group, or zeros."""
    if not call.bias:
        return np.zeros((call.groups, 1))
    dense("bias", call.bias, dtypes, (call.groups, call.n))
    return call.bias.values()


def weight_shape(weight):
    """op_api/aclnn_grouped_matmul.cpp, UnpackB32ToB4: an INT32 holds eight INT4 along the stored rows."""
    sizes = list(weight.shape)
    if weight.dtype == "INT32":
        sizes[-2 if is_transposed(weight) else -1] *= 8
    return tuple(sizes)


def weight_values(weight):
    if weight.dtype != "INT32":
        return weight.values()
    axis = -2 if is_transposed(weight) else -1
    return elements.unpack_int4(weight.read().swapaxes(axis, -1)).swapaxes(axis, -1).astype(np.float64)


def by_rows(x, weight, bias):
    return lambda group, start, end: x[start:end] @ weight[group] + bias[group]
