import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mxarray as mx
from tests.helpers import assert_equal, assert_same_bytes, decoded, varied


def items(length):
    position = st.integers(-length, length - 1)
    bound = st.none() | st.integers(-length - 1, length + 1)
    return position | st.builds(slice, bound, bound, st.integers(1, 3))


@given(st.data(), st.sampled_from([mx.mxfp8, mx.mxfp6_e2m3, mx.mxfp4]), st.booleans(), st.booleans())
def test_indexing_commutes_with_decoding(backend, data, format, transposed, grouped):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=2, max_size=4))
    axis = data.draw(st.integers(-len(shape), -1))
    shape[axis] += 32
    groups = mx.Groups.from_counts([shape[-2] // 3, shape[-2] // 2]) if grouped else None
    q = mx.quantize(varied(*shape), format, axis, groups=groups)
    q = q.mT if transposed else q
    index = [data.draw(items(length)) for length in q.shape]
    if grouped:
        index[-2:] = [slice(item, None) if isinstance(item, int) else item for item in index[-2:]]
        index[q.group_axis] = slice(None)
    index[q.axis] = slice(None)
    assert_equal(mx.dequantize(q[tuple(index)]), mx.dequantize(q)[tuple(index)])


@pytest.mark.parametrize(
    "index",
    [
        [2, 0, 2],
        [],
        np.int64(1),
        np.array([1, 0]),
        torch.tensor(-1),
        torch.tensor([True, False, True]),
        (..., [6, 1, 1]),
        (1, ..., torch.tensor([0, 3])),
        ([0, 2], slice(None), 4),
        (..., slice(1, 4)),
        ...,
    ],
    ids=str,
)
def test_indexing_gives_the_bytes_of_the_indexed_source(index):
    x = varied(3, 40, 7)
    q = mx.quantize(x, mx.mxfp4, -2)[index]
    assert q.shape[q.axis] == 40
    assert_same_bytes(q, mx.quantize(x[index], mx.mxfp4, q.axis))


def test_an_expert_is_a_view():
    q = mx.quantize(varied(3, 32, 8), mx.mxfp8, -2)
    assert q[1].data.data_ptr() == q.data[1].data_ptr()


def test_iteration_yields_the_leading_slices():
    q = mx.quantize(varied(3, 32), mx.mxfp8)
    assert_equal(torch.stack([decoded(row) for row in q]), decoded(q))


def test_iterating_over_the_blocked_axis_raises():
    with pytest.raises(IndexError, match="axis 0 is blocked"):
        list(mx.quantize(varied(32, 3), mx.mxfp8, 0))


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ((..., 0), "axis 2 is blocked"),
        ((..., slice(40)), "axis 2 is blocked.* multiples of 32, or to the end, got :40"),
        ((..., slice(8, None)), "axis 2 is blocked"),
        ((0, slice(2)), "axis 1 is split into groups"),
        (3, "out of bounds"),
        ([0, 3], "out of bounds"),
        ((0, 0, 0, 0), "4 indices for 3 dimensions"),
        ((..., ...), "at most one"),
        (([0], [0]), "at most one"),
        (None, "takes integers"),
        (True, "takes integers"),
        (1.0, "takes integers"),
        (torch.tensor(1.0), "takes integers"),
        (torch.tensor(True), "takes integers"),
        ([[0]], "takes integers"),
    ],
    ids=str,
)
def test_bad_indices_are_refused(index, message):
    q = mx.quantize(varied(3, 5, 64), mx.mxfp8, groups=mx.Groups.from_counts([2, 3]))
    with pytest.raises(IndexError, match=message):
        q[index]


def test_a_grouped_tensor_keeps_its_columns_axis():
    q = mx.quantize(varied(5, 4), mx.mxfp8, -2, groups=mx.Groups.from_counts([2, 3]))
    with pytest.raises(IndexError, match="Use 1:2 for 1"):
        q[:, 1]
    with pytest.raises(IndexError, match="Use -1: for -1"):
        q[:, -1]
