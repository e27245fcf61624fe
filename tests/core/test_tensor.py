import copy
import pickle

import pytest
import torch

import mxarray as mx
from mxarray.core.torch_internals import tree_flatten, tree_map, tree_unflatten
from tests.helpers import assert_equal, assert_same_bytes, decoded, varied


def grouped():
    return mx.quantize(varied(2, 40, 7), mx.mxfp4, -2, groups=mx.Groups.from_counts([5, 0, 33]))


def test_metadata():
    q = mx.quantize(varied(3, 5, 70, dtype=torch.bfloat16), mx.mxfp8, axis=2)
    assert (q.shape, q.ndim, len(q), q.axis) == ((3, 5, 70), 3, 3, -1)
    assert (q.format, q.dtype, q.device.type) == (mx.mxfp8, torch.bfloat16, "cpu")
    assert (q.layout, q.scale_layout) == (mx.ND, "plain")
    assert (q.global_scale, q.zero_point, q.groups, q.group_axis) == (None,) * 4
    assert not isinstance(q, torch.Tensor)


@pytest.mark.parametrize(("format", "width"), [(mx.mxfp8, 65), (mx.mxfp6_e2m3, 51), (mx.mxfp4, 33)])
def test_storage_is_packed(format, width):
    q = mx.quantize(varied(4, 65), format)
    assert (q.data.shape, q.scales.shape, q.nbytes) == ((4, width), (4, 3), 4 * (width + 3))
    assert q.data.dtype == q.scales.dtype == torch.uint8


def test_repr_is_one_line():
    assert (
        repr(grouped()) == "QuantizedTensor(mxfp4, shape=(2, 40, 7), axis=-2, dtype=torch.float32, groups=3)"
    )
    assert "device='meta'" in repr(grouped().to("meta"))


@pytest.mark.parametrize("function", [lambda part: None, lambda part: part.shape, torch.sum])
def test_repr_works_with_any_leaves(function):
    q = tree_map(function, grouped())
    assert repr(q).startswith("QuantizedTensor(mxfp4")
    assert repr(q.groups).startswith("Groups(")


def test_values_are_frozen():
    q = grouped()
    for name in ("data", "scales", "axis", "groups"):
        with pytest.raises(AttributeError):
            setattr(q, name, None)
    with pytest.raises(TypeError, match="item assignment"):
        q[0] = q[1]
    with pytest.raises(TypeError, match="from_parts"):
        mx.QuantizedTensor(q.data, q.scales)


@pytest.mark.parametrize("shape", [(2, 40, 7), (1, 1, 7), (2, 7, 1), (1, 1, 1)])
@pytest.mark.parametrize(("axis", "swapped"), [(-1, -2), (-2, -1), (-3, -3)])
def test_transposing_copies_nothing(backend, shape, axis, swapped):
    q = mx.quantize(varied(*shape), mx.mxfp4, axis)
    assert q.mT.data is q.data
    assert q.mT.scales.data_ptr() == q.scales.data_ptr()
    assert q.mT.axis == swapped
    assert_equal(mx.dequantize(q.mT), mx.dequantize(q).mT)
    assert_same_bytes(q.mT.mT, q)


def test_groups_follow_a_transpose(backend):
    q = grouped()
    assert (q.group_axis, q.mT.group_axis) == (-2, -1)
    assert_equal(mx.dequantize(q.mT), mx.dequantize(q).mT)


def test_a_vector_has_no_transpose():
    with pytest.raises(ValueError, match="at least 2 dimensions"):
        _ = mx.quantize(torch.ones(32), mx.mxfp8).mT


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda q: pickle.loads(pickle.dumps(q)),
        copy.deepcopy,
        lambda q: tree_unflatten(*tree_flatten(q)),
        lambda q: q.to("cpu"),
    ],
)
def test_round_trips(rebuild):
    q = grouped().mT
    assert_same_bytes(rebuild(q), q)
    assert_equal(decoded(rebuild(q)), decoded(q))


def test_pickle_leaves_the_graph_behind():
    q = mx.quantize(torch.randn(2, 32, requires_grad=True), mx.mxfp8)
    assert not mx.dequantize(pickle.loads(pickle.dumps(q))).requires_grad


def test_to_moves_every_part():
    q = grouped().mT.to("meta")
    assert {part.device.type for part in (q.data, q.scales, q.groups)} == {"meta"}
    assert mx.dequantize(q).shape == (2, 7, 40)
    with pytest.raises(TypeError, match=r"use mx\.dequantize"):
        q.to(torch.float16)
