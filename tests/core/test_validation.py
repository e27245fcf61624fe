"""Values that were valid when made, then changed in place or rebuilt from other leaves."""

import pytest
import torch

import mxarray as mx
from mxarray.core.torch_internals import tree_flatten, tree_map, tree_unflatten

DATA, SCALES, ENDS = range(3)
USES = {
    "dequantize": lambda q, groups: mx.dequantize(q),
    "matmul": lambda q, groups: mx.matmul(torch.ones(2, 40), q),
    "grouped_matmul": lambda q, groups: mx.grouped_matmul(torch.ones(2, 40), q, groups),
}


def operand():
    groups = mx.Groups.from_counts([5, 35])
    return mx.quantize(torch.ones(40, 8), mx.mxfp4, -2, groups=groups), groups


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize(
    ("leaf", "change", "error", "message"),
    [
        (DATA, lambda t: t.repeat(2, 1), ValueError, "needs scales of shape"),
        (DATA, lambda t: t[:, :1], ValueError, "needs scales of shape"),
        (DATA, lambda t: t[0], ValueError, "at least 2 dimensions"),
        (DATA, lambda t: t.float(), TypeError, "data of mxfp4 must be uint8"),
        (DATA, lambda t: None, TypeError, "data of mxfp4 must be uint8"),
        (SCALES, lambda t: t[:1], ValueError, "needs scales of shape"),
        (SCALES, lambda t: t.to("meta"), ValueError, "one device"),
        (ENDS, lambda t: t.repeat(2), ValueError, "needs scales of shape"),
        (ENDS, lambda t: t.int(), ValueError, "one int64 end each"),
        (ENDS, lambda t: t[0], ValueError, "one int64 end each"),
        (ENDS, lambda t: t[:0], ValueError, "one int64 end each"),
        (ENDS, lambda t: t[None], ValueError, "one int64 end each"),
        (ENDS, lambda t: t.tolist(), ValueError, "one int64 end each"),
        (ENDS, lambda t: t.to("meta"), ValueError, "one device"),
        (ENDS, lambda t: t + 1, ValueError, "fit in the 40 rows|was quantized with"),
    ],
)
def test_corrupted_leaves_are_refused(use, leaf, change, error, message):
    q, groups = operand()
    leaves, tree = tree_flatten(q)
    leaves[leaf] = change(leaves[leaf])
    with pytest.raises(error, match=message):
        use(tree_unflatten(leaves, tree), groups)


@pytest.mark.parametrize("change", [torch.Tensor.int, torch.sum, torch.Tensor.tolist, lambda t: t[:0]])
def test_corrupted_groups_are_refused(change):
    with pytest.raises(ValueError, match="one int64 end each"):
        mx.quantize(torch.ones(4, 32), mx.mxfp8, groups=tree_map(change, mx.Groups.from_counts([1, 3])))


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ([5, 41], "fit in the 40 rows"),
        ([5, 2**63 - 1], "fit in the 40 rows"),
        ([41, 40], "must not be negative"),
        ([-(2**63), 40], "must not be negative"),
    ],
)
def test_ends_changed_in_place_are_refused(backend, ends, message):
    q, groups = operand()
    groups.ends.copy_(torch.tensor(ends))
    for use in USES.values():
        with pytest.raises(ValueError, match=message):
            use(q, groups)
    for axis in (-1, -2):
        with pytest.raises(ValueError, match=message):
            mx.quantize(torch.ones(40, 8), mx.mxfp4, axis, groups=groups)
    with pytest.raises(ValueError, match=message):
        mx.grouped_matmul(torch.ones(40, 8), torch.ones(2, 8, 3), groups)
