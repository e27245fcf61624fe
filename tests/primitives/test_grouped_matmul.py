import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mxarray as mx
from tests.helpers import assert_equal, assert_product, decoded, dirty_allocator, spans, varied


def operand(x, format, axis, groups=None):
    return x if format is None else mx.quantize(x, format, axis, groups=groups)


def by_group(a, b, counts):
    if b.ndim == 2:
        return torch.stack([a[:, span] @ b[span] for span in spans(counts)])
    parts = [a[span] @ weight for span, weight in zip(spans(counts), b, strict=True)]
    return torch.cat([*parts, a.new_zeros(len(a) - sum(counts), b.shape[-1])])


def check(a, b, counts, out_dtype=None):
    left, right = decoded(a), decoded(b)
    exact = by_group(left, right, counts)
    dirty_allocator(exact.numel() * 2, exact.numel() * 4)
    actual = mx.grouped_matmul(a, b, mx.Groups.from_counts(counts), out_dtype)
    assert actual.dtype == (out_dtype or a.dtype)
    assert_product(actual, exact, by_group(left.abs(), right.abs(), counts), a.shape[-1])


def check_three_forms(counts, spare, k, n, left, right, dtype=torch.float32, out_dtype=None):
    groups, rows = mx.Groups.from_counts(counts), sum(counts) + spare
    x, g, w = (varied(*shape, dtype=dtype) for shape in [(rows, k), (rows, n), (len(counts), k, n)])
    x[sum(counts) :] = g[sum(counts) :] = w[groups.counts == 0] = math.nan
    check(operand(x, left, -1), operand(w, right, -2), counts, out_dtype)
    check(operand(g, left, -1, groups), operand(w, right, -1).mT, counts, out_dtype)
    check(operand(x, left, -2, groups).mT, operand(g, right, -2, groups), counts, out_dtype)


@given(
    st.lists(st.sampled_from([5, 0, 1, 32, 33, 70]), min_size=1, max_size=5),
    st.sampled_from([0, 3, 40]),
    st.sampled_from([45, 1, 64]),
    st.sampled_from([7, 1, 48]),
    st.sampled_from([mx.mxfp8, mx.mxfp4, None]),
    st.sampled_from([mx.mxfp8, mx.mxfp4, None]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([None, torch.float32, torch.bfloat16, torch.float16]),
)
def test_three_forms_against_float64(backend, counts, spare, k, n, left, right, dtype, out_dtype):
    torch.manual_seed(0)
    check_three_forms(counts, spare, k, n, left, right, dtype, out_dtype)


@pytest.mark.parametrize("format", [mx.mxfp8, None], ids=str)
@pytest.mark.parametrize(
    ("counts", "spare", "k", "n"),
    [([0, 0], 0, 32, 8), ([0, 0], 5, 32, 8), ([2, 3], 1, 0, 8), ([2, 3], 1, 32, 0)],
    ids=str,
)
def test_no_tokens_and_zero_size_dimensions(backend, counts, spare, k, n, format):
    check_three_forms(counts, spare, k, n, format, format)


def test_experts_larger_than_one_panel(backend):
    check_three_forms([150, 3], 9, 1100, 520, mx.mxfp8, mx.mxfp8, torch.bfloat16)


def test_packed_fp6_with_groups_that_start_anywhere(backend):
    check_three_forms([3, 0, 37, 1], 2, 35, 13, mx.mxfp6_e2m3, mx.mxfp6_e2m3)


def weight_gradient(x, counts):
    groups = mx.Groups.from_counts(counts)
    a, g = (mx.quantize(t, mx.mxfp8, -2, groups=groups) for t in (x, torch.ones(len(x), 8)))
    dirty_allocator(len(counts) * 32 * 8 * 4)
    return mx.grouped_matmul(a.mT, g, groups)


@pytest.mark.parametrize("counts", [[2, 0, 1], [0, 0], [1], [133]], ids=str)
def test_the_weight_gradient_of_ones_counts_the_tokens(backend, counts):
    expected = torch.tensor(counts).float()[:, None, None].expand(-1, 32, 8)
    assert_equal(weight_gradient(torch.ones(sum(counts), 32), counts), expected)


def test_a_large_expert_does_not_flush_its_neighbour(backend):
    x = torch.ones(32, 32)
    x[:5] = 2.0**20
    expected = torch.tensor([5 * 2.0**20, 27])[:, None, None].expand(-1, 32, 8)
    assert_equal(weight_gradient(x, [5, 27]), expected)


def test_nan_stays_in_its_expert(backend):
    x = torch.ones(8, 32)
    x[4, 3] = math.nan
    assert weight_gradient(x, [4, 1, 3]).isnan().nonzero().tolist() == [[1, 3, n] for n in range(8)]


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_extreme_scales_in_some_experts(backend, out_dtype):
    counts, groups = [16, 16, 16], mx.Groups.from_counts([16, 16, 16])
    size = torch.tensor([2.0**-130, 1, 2.0**120])[:, None, None]
    x, w = (torch.randn(3, 16, 32) * size).flatten(0, 1), torch.randn(3, 32, 16) * size.flip(0)
    check(mx.quantize(x, mx.mxfp8), mx.quantize(w, mx.mxfp8, -2), counts, out_dtype)
    a, g = (mx.quantize(t, mx.mxfp8, -2, groups=groups) for t in (x, w.mT.flatten(0, 1)))
    check(a.mT, g, counts, out_dtype)


def test_shapes_come_from_the_number_of_groups_alone():
    groups = mx.Groups.from_counts(torch.empty(3, dtype=torch.int64, device="meta"))
    x, w = torch.empty(70, 32, device="meta"), torch.empty(3, 32, 8, device="meta")
    columns = mx.quantize(x, mx.mxfp8, -2, groups=groups)
    assert columns.scales.shape == (5, 32)
    assert mx.grouped_matmul(mx.quantize(x, mx.mxfp8), w, groups).shape == (70, 8)
    assert mx.grouped_matmul(columns.mT, columns, groups).shape == (3, 32, 32)


def ones(*shape, axis=None, counts=None):
    groups = counts and mx.Groups.from_counts(counts)
    return operand(torch.ones(shape), None if axis is None else mx.mxfp8, axis, groups)


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        (lambda: (ones(4, 32), ones(2, 32, 8)), "fit in the 4 rows"),
        (lambda: (ones(32, 4), ones(4, 8)), "fit in the 4 rows"),
        (lambda: (ones(5, 32), ones(3, 32, 8)), "each of the 2 groups, got 3"),
        (lambda: (ones(5, 32), ones(2, 8, 32)), "pass w.mT"),
        (lambda: (ones(1, 5, 32), ones(2, 32, 8)), r"needs \[T, K\]"),
        (lambda: (ones(5, 32), ones(2, 32, 8).to("meta")), "a on cpu, b on meta"),
        (lambda: (ones(5, 32, axis=-2), ones(2, 32, 8)), "a must .* with axis=-1"),
        (lambda: (ones(5, 32), ones(2, 32, 8, axis=-1)), "b must .* with axis=-2"),
        (lambda: (ones(5, 32, axis=-1).mT, ones(5, 8)), "its source with axis=-2"),
        (lambda: (ones(5, 32, axis=-2).mT, ones(5, 8)), "could span two groups"),
        (lambda: (ones(32, 5), ones(5, 8, axis=-2)), "could span two groups"),
        (lambda: (ones(32, 5), ones(5, 8, axis=-2, counts=[3, 2])), r"\[2, 3\], but b .* \[3, 2\]"),
        (lambda: (ones(5, 32, axis=-1, counts=[5]), ones(2, 32, 8)), "2 groups, but a was quantized with 1"),
        (lambda: (ones(5, 5, axis=-1, counts=[2, 3]), ones(5, 8)), "its groups split axis -2"),
        (lambda: (ones(5, 32), ones(2, 32, 8, axis=-2, counts=[2, 3])), "without groups"),
    ],
)
def test_mismatched_operands_are_refused(operands, message):
    a, b = operands()
    with pytest.raises(ValueError, match=message):
        mx.grouped_matmul(a, b, mx.Groups.from_counts([2, 3]))


def test_wrong_types_are_refused():
    x, w, groups = torch.ones(5, 32), torch.ones(2, 32, 8), mx.Groups.from_counts([2, 3])
    with pytest.raises(TypeError, match=r"must be an mx\.Groups"):
        mx.grouped_matmul(x, w, groups.ends)
    with pytest.raises(TypeError, match="b must be float32"):
        mx.grouped_matmul(x, w.int(), groups)
