import pickle

import numpy as np
import pytest
import torch

import mxarray as mx
from mxarray.core import row_indices
from mxarray.core.torch_internals import tree_map


@pytest.mark.parametrize("convert", [list, tuple, np.array, torch.tensor, torch.IntTensor])
def test_counts_and_ends_describe_one_split(convert):
    for groups in (mx.Groups.from_counts(convert([5, 0, 27])), mx.Groups.from_ends(convert([5, 5, 32]))):
        assert groups.counts.tolist() == [5, 0, 27]
        assert groups.starts.tolist() == [0, 5, 5]
        assert groups.ends.tolist() == [5, 5, 32]
        assert (len(groups), groups.ends.dtype) == (3, torch.int64)
        assert repr(groups) == "Groups(counts=[5, 0, 27])"


def test_narrow_counts_do_not_wrap():
    assert mx.Groups.from_counts(torch.tensor([200, 200], dtype=torch.uint8)).ends.tolist() == [200, 400]


@pytest.mark.parametrize("make", [mx.Groups.from_counts, mx.Groups.from_ends])
def test_groups_are_frozen_and_own_their_memory(make):
    sizes = torch.tensor([4])
    groups = make(sizes)
    sizes[0] = 9
    assert groups.ends.tolist() == [4]
    with pytest.raises(AttributeError):
        groups.ends = sizes


def test_pickle():
    assert pickle.loads(pickle.dumps(mx.Groups.from_counts([2, 0, 1]))).counts.tolist() == [2, 0, 1]


def test_sizes_on_another_device_are_never_read():
    groups = mx.Groups.from_counts(torch.empty(3, dtype=torch.int32, device="meta"))
    assert (groups.device.type, groups.counts.shape) == ("meta", (3,))
    assert "(3,)" in repr(groups)


@pytest.mark.parametrize(
    ("make", "sizes", "error", "message"),
    [
        (mx.Groups.from_counts, [3, -1, 2], ValueError, "group 1 has -1 rows"),
        (mx.Groups.from_counts, torch.tensor([-2]), ValueError, "group 0 has -2 rows"),
        (mx.Groups.from_ends, [3, 2], ValueError, "ends must not decrease"),
        (mx.Groups.from_counts, [2**62] * 4, ValueError, "overflows 64 bits"),
        (mx.Groups.from_counts, [2**64], TypeError, "64-bit integers"),
        (mx.Groups.from_counts, [], ValueError, "at least one group"),
        (mx.Groups.from_counts, [[1, 2]], ValueError, r"got shape \(1, 2\)"),
        (mx.Groups.from_counts, 3, ValueError, r"got shape \(\)"),
        (mx.Groups.from_counts, [1.0, 2.0], TypeError, "needs integers"),
        (mx.Groups.from_counts, [True], TypeError, "needs integers"),
        (mx.Groups.from_counts, None, TypeError, "list or tensor"),
        (mx.Groups, [1, 2], TypeError, "from_counts or Groups.from_ends"),
    ],
)
def test_bad_sizes_are_refused(make, sizes, error, message):
    with pytest.raises(error, match=message):
        make(sizes)


@pytest.mark.parametrize("ends", [[9, 3, 70], [-5, 40, 2], [2**63 - 1, -(2**63), 0]])
def test_unchecked_ends_are_clamped_into_bounds(ends):
    groups = tree_map(lambda _: torch.tensor(ends), mx.Groups.from_counts([1, 1, 1]))
    bounded = row_indices.bounded_ends(groups, 50).tolist()
    assert [0, *bounded, 50] == sorted([0, *bounded, 50])
    index = row_indices.scale_index(50, 8, groups, groups.device)
    assert 0 <= index.min() <= index.max() < row_indices.scale_count(50, 8, groups)
