"""Quantizing and decoding over shapes, strides, axes, dtypes, blocks and groups."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mxarray as mx
from tests.helpers import assert_equal, assert_same_bytes, dirty_allocator, fake_quantize, varied

VIEWS = {
    "contiguous": lambda x: x,
    "reversed axes": lambda x: x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1]),
    "transposed": lambda x: x.mT.contiguous().mT if x.ndim > 1 else x,
    "stepped": lambda x: torch.stack([x + math.nan, x], dim=-1)[..., 1],
    "inset": lambda x: torch.nn.functional.pad(x, (3, 2), value=math.nan)[..., 3:-2],
    "expanded": lambda x: x[:1].expand(x.shape),
}


@st.composite
def problems(draw, dtype):
    """A tensor, the axis to block, and group counts or None."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    rank = draw(st.sampled_from([2, 3, 4, 1]))
    axis = draw(st.integers(-rank, -1))
    lengths = st.sampled_from([33, 64, 7, 100, 1, 17, 0])
    shape = [draw(lengths if i >= -2 else st.sampled_from([2, 1, 3])) for i in range(-rank, 0)]
    if axis < -2:
        shape[axis], shape[-2] = draw(lengths), min(shape[-2], 7)
    x = varied(*shape, dtype=dtype)
    for special in draw(st.lists(st.sampled_from([math.nan, -math.inf, -0.0, 6e4, 1e-7]), max_size=3)):
        if x.numel():
            x.view(-1)[torch.randint(x.numel(), ())] = special
    counts = None
    if rank > 1 and draw(st.booleans()):
        ends = sorted(draw(st.lists(st.integers(0, shape[-2]), min_size=1, max_size=5)))
        counts = mx.Groups.from_ends(ends).counts.tolist()
    return VIEWS[draw(st.sampled_from(list(VIEWS)))](x), axis, counts


@pytest.mark.parametrize(
    ("format", "dtype", "odd_block"),
    [
        (mx.mxfp8, torch.bfloat16, None),
        (mx.mxfp4, torch.float32, None),
        (mx.mxfp6_e2m3, torch.float32, None),
        (mx.Format(mx.int8, 8), torch.float16, 1),
        (mx.Format(mx.e3m2, 24), torch.bfloat16, 5),
        (mx.Format(mx.e2m1, 128), torch.float16, 33),
    ],
    ids=str,
)
@given(data=st.data())
def test_backends_agree_with_each_other_and_the_oracle(format, dtype, odd_block, data):
    x, axis, counts = data.draw(problems(dtype))
    if odd_block and axis != -1:  # along the last axis the cpu backend needs a multiple of 8
        format = format.replace(block=odd_block)
    groups = counts and mx.Groups.from_counts(counts)
    expected, results = fake_quantize(x, format, axis, counts).to(dtype), []
    shapes = mx.quantize(x.to("meta"), format, axis, groups=groups)
    for name in ("reference", "cpu"):
        with mx.backend(name):
            dirty_allocator(shapes.data.numel(), shapes.scales.numel(), x.numel() * x.element_size())
            q = mx.quantize(x, format, axis, groups=groups)
            values = mx.dequantize(q)
        assert_equal(values, expected)
        assert (q.data.shape, q.scales.shape) == (shapes.data.shape, shapes.scales.shape)
        assert all(part.is_contiguous() for part in (q.data, q.scales, values))
        results.append(q)
    assert_same_bytes(*results)


@given(problems(torch.float32))
def test_quantizing_decoded_values_changes_nothing(backend, problem):
    x, axis, counts = problem
    groups = counts and mx.Groups.from_counts(counts)
    q = mx.quantize(x, mx.mxfp4, axis, groups=groups)
    assert_same_bytes(mx.quantize(mx.dequantize(q), mx.mxfp4, axis, groups=groups), q)


@pytest.mark.parametrize("axis", [-1, -2])
def test_backends_agree_on_a_tensor_that_spans_many_tasks(axis):
    x, groups = varied(2, 700, 555, dtype=torch.bfloat16), mx.Groups.from_counts([1, 0, 390, 257])
    with mx.backend("reference"):
        expected = mx.quantize(x, mx.mxfp8, axis, groups=groups)
        values = mx.dequantize(expected)
    with mx.backend("cpu"):
        assert_same_bytes(mx.quantize(x, mx.mxfp8, axis, groups=groups), expected)
        assert_equal(mx.dequantize(expected), values)
