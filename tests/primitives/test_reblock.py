"""The first three cases are those that hyper-parallel's transform_grouped_scale gets wrong."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import mxarray as mx
from tests.helpers import assert_equal, assert_same_bytes, spans, varied
from tests.transforms.helpers import jit, pull, same

BLOCK128 = mx.Format(mx.e4m3, 128)


def ones_under(scales, format=BLOCK128):
    scales = torch.tensor(scales, dtype=torch.uint8)
    data = torch.ones(len(scales) * format.block, scales.shape[1]).to(torch.float8_e4m3fn)
    return mx.to_scale_layout(mx.QuantizedTensor.from_parts(data, scales, format, axis=-2), "paired")


def test_the_pair_interleave_is_respected():
    q = mx.reblock(ones_under([[10, 11], [20, 21]]), 32, mx.Groups.from_ends([256]))
    first, second = [[10, 10], [11, 11]], [[20, 20], [21, 21]]
    assert q.scales.tolist() == [first, first, second, second, [[0, 0], [0, 0]]]


def test_a_block_that_needs_two_scales_is_refused():
    q = ones_under([[127], [130]])
    with pytest.raises(ValueError, match=r"rows 100 to 131 spans two.*groups=groups"):
        mx.reblock(q, 32, mx.Groups.from_ends([100, 256]))
    assert (
        mx.dequantize(mx.reblock(q, 32, mx.Groups.from_ends([30, 60]))).flatten().tolist()
        == [1] * 60 + [0] * 196
    )


def test_blocks_of_32_get_the_rows_of_the_grouped_layout():
    q = mx.reblock(ones_under([[127]] * 8, mx.mxfp8), 32, mx.Groups.from_ends([64, 256]))
    assert q.scales.shape == (256 // 64 + 2, 1, 2)


@hypothesis.given(
    st.lists(st.sampled_from([0, 7, 32, 64, 96, 100, 160]), min_size=1, max_size=5), st.integers(0, 40)
)
@hypothesis.example([96, 0, 160, 7], 3)
def test_a_split_is_exact_or_refused(counts, extra):
    q, groups = mx.quantize(varied(sum(counts) + extra, 3), BLOCK128, -2), mx.Groups.from_counts(counts)
    blocks = [range(top, min(top + 32, s.stop)) for s in spans(counts) for top in range(s.start, s.stop, 32)]
    if any(rows[0] // 128 != rows[-1] // 128 for rows in blocks):
        with pytest.raises(ValueError, match="spans two"):
            mx.reblock(q, 32, groups)
        return
    expected = mx.dequantize(q)
    expected[sum(counts) :] = 0
    finer = mx.reblock(q, 32, groups)
    assert_equal(mx.dequantize(finer), expected)
    assert finer.format == mx.mxfp8 and not finer.data[sum(counts) :].any()
    assert_same_bytes(mx.reblock(q.mT, 32, groups), finer.mT)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("counts", [None, [100, 0, 31]])
def test_its_own_groups_allow_any_sizes(axis, counts):
    groups = counts and mx.Groups.from_counts(counts)
    q = mx.to_layout(mx.quantize(varied(3, 140, 150), BLOCK128, axis, groups=groups), mx.NZ)
    for finer in (mx.reblock(q, 16), mx.reblock(q, 16, groups)):
        assert finer.data is q.data and finer.format.block == 16
        assert_equal(mx.dequantize(finer), mx.dequantize(q))


@pytest.mark.parametrize("stage", [lambda f: f, jit], ids=["eager", "jit"])
def test_it_feeds_the_weight_gradient(stage):
    def product(x, dy, groups):
        a, b = (mx.reblock(mx.quantize(t, BLOCK128, -2), 32, groups) for t in (x, dy))
        return mx.grouped_matmul(a.mT, b, groups)

    def expected(x, dy):
        a, b = (mx.dequantize(mx.quantize(t, BLOCK128, -2)) for t in (x, dy))
        return mx.grouped_matmul(a.mT, b, groups)

    groups, x, dy, g = mx.Groups.from_counts([96, 0, 150]), varied(256, 8), varied(256, 5), varied(3, 8, 5)
    torch.testing.assert_close(
        pull(lambda *xs: stage(product)(*xs, groups), g, x, dy), pull(expected, g, x, dy)
    )
    same(
        pull(lambda x: mx.dequantize(mx.reblock(mx.quantize(x, BLOCK128, -2), 32, groups)), x, x)[1][246:],
        0 * x[246:],
    )


@pytest.mark.parametrize(
    ("block", "counts", "message"),
    [
        (256, None, "must divide"),
        (48, None, "must divide"),
        (0, None, "must divide"),
        (32, [9, 1], "was quantized with"),
        (32, [11], "must fit"),
    ],
)
def test_bad_arguments(block, counts, message):
    q = mx.quantize(torch.ones(10, 2), BLOCK128, -2, groups=mx.Groups.from_counts([5, 5]))
    with pytest.raises(ValueError, match=message):
        mx.reblock(q, block, counts and mx.Groups.from_counts(counts))
