"""Layouts put each byte where the vendors say, and change no result."""

import copy
import itertools
import pickle

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from torchao.prototype.mx_formats.utils import to_blocked

import mxarray as mx
from tests.helpers import PRESETS, assert_equal, assert_same_bytes, unpacked, varied
from tests.transforms.helpers import jit, pull, same

NZ64 = mx.NZ.replace(c0=64)
LAYOUTS = list(itertools.product([mx.ND, mx.NZ, NZ64], ["plain", "paired", "swizzled"]))[1:]
each_layout = pytest.mark.parametrize("layouts", LAYOUTS, ids=str)


def convert(q, layouts):
    return mx.to_scale_layout(mx.to_layout(q, layouts[0]), layouts[1])


@pytest.mark.parametrize(
    ("format", "c0"), [(mx.mxfp8, 32), (mx.mxfp4, 32), (mx.mxfp4, 64), (mx.mxfp6_e2m3, 32)]
)
def test_nz_puts_each_code_at_the_documented_offset(format, c0):
    q = mx.quantize(varied(2, 19, 71), format)
    tiled = mx.to_layout(q, mx.NZ.replace(c0=c0))
    assert tiled.data.shape == (2, -(-71 // c0), 2, 16, c0 * format.element.storage_bits // 8)
    data = tiled.data.flatten(1)
    scales = torch.zeros(2, data.shape[1] * 8 // format.element.storage_bits // 32, dtype=torch.uint8)
    flat = unpacked(mx.QuantizedTensor.from_parts(data, scales, format))
    r, c = torch.arange(19)[:, None], torch.arange(71)
    expected = torch.zeros_like(flat)
    expected[:, c // c0 * 32 * c0 + r * c0 + c % c0] = unpacked(q)
    assert_equal(flat, expected)


def test_nz_is_reversible_and_idempotent():
    q = mx.quantize(varied(2, 32, 64), mx.mxfp4)
    before = q.data.clone()
    tiled = mx.to_layout(q, mx.NZ)
    assert mx.to_layout(tiled, mx.NZ).data is tiled.data
    assert_same_bytes(mx.to_layout(mx.to_layout(tiled, NZ64), mx.ND), q)
    assert_equal(q.data, before)
    assert "layout=NZ" in repr(tiled) and q.layout == mx.ND


@pytest.mark.parametrize("axis", [-1, -2, -3])
def test_pairs_interleave_two_blocks(axis):
    q = mx.quantize(varied(70, 70, 70), mx.mxfp8, axis)
    paired, plain = mx.to_scale_layout(q, "paired").scales.movedim(axis - 1, 0), q.scales.movedim(axis, 0)
    assert paired.shape == (2, 70, 70, 2) and not paired[1, ..., 1].any()
    for block in range(3):
        assert_equal(paired[block // 2, ..., block % 2], plain[block])


def test_grouped_pairs_begin_at_each_groups_own_row():
    q = mx.quantize(varied(256, 3), mx.mxfp8, -2, groups=mx.Groups.from_ends([100, 100, 256]))
    paired = mx.to_scale_layout(q, "paired")
    expected = torch.zeros(14, 3, dtype=torch.uint8)
    expected[0:4], expected[6:11] = q.scales[0:4], q.scales[5:10]
    assert_equal(paired.scales, expected.view(7, 2, 3).mT)

    dirty = torch.where(paired.scales == 0, 255, paired.scales)
    wrapped = mx.QuantizedTensor.from_parts(
        q.data, dirty, q.format, axis=-2, groups=q.groups, scale_layout="paired"
    )
    assert_same_bytes(mx.to_scale_layout(wrapped, "plain"), q)


@pytest.mark.parametrize("axis", [-1, -2])
def test_the_swizzle_is_torchaos(axis):
    q = mx.quantize(varied(200, 210), mx.mxfp8, axis)
    expected = to_blocked(q.scales if axis == -1 else q.scales.mT.contiguous())
    assert_equal(mx.to_scale_layout(q, "swizzled").scales.flatten(), expected.flatten())


@pytest.mark.parametrize("name", ["paired", "swizzled"])
def test_scale_padding_is_zero_and_unread(backend, name):
    q = mx.to_scale_layout(mx.quantize(torch.ones(1, 32), mx.mxfp8), name)
    assert q.scales.count_nonzero() == 1
    assert mx.matmul(q, torch.ones(32, 1)).item() == 32


@hypothesis.given(
    st.sampled_from(PRESETS),
    st.sampled_from(LAYOUTS),
    st.lists(st.integers(0, 70), min_size=1, max_size=4),
    st.integers(0, 80),
    st.sampled_from([-1, -2]),
    st.booleans(),
    st.booleans(),
)
def test_any_value_survives_any_layout(backend, format, layouts, counts, columns, axis, grouped, flipped):
    groups = mx.Groups.from_counts(counts) if grouped else None
    q = mx.quantize(varied(2, sum(counts) + columns % 3, columns), format, axis, groups=groups)
    q = q.mT if flipped else q
    converted = convert(q, layouts)
    assert (converted.shape, converted.layout, converted.scale_layout) == (q.shape, *layouts)
    assert_equal(mx.dequantize(converted), mx.dequantize(q))
    assert_same_bytes(convert(converted, (mx.ND, "plain")), q)
    assert_same_bytes(converted[1], convert(q[1], layouts))
    assert_same_bytes(converted.mT, convert(q.mT, layouts))


@each_layout
@pytest.mark.parametrize("format", [mx.mxfp8, mx.mxfp4])
def test_every_product_takes_every_layout(backend, layouts, format):
    groups, x, w, dy = (
        mx.Groups.from_counts([70, 0, 21]),
        varied(96, 200),
        varied(3, 200, 170),
        varied(96, 170),
    )

    def products(change):
        def q(tensor, axis, groups=None):
            return change(mx.quantize(tensor, format, axis, groups=groups))

        return [
            mx.grouped_matmul(q(x, -1), q(w, -2), groups),
            mx.grouped_matmul(q(dy, -1), q(w, -1).mT, groups),
            mx.grouped_matmul(q(x, -2, groups).mT, q(dy, -2, groups), groups),
            q(x.view(2, 48, 200), -1) @ q(w[0], -2),
            q(x[:4, :40], -1) @ q(w[:, :40, :5], -2),
        ]

    same(products(lambda q: convert(q, layouts)), products(lambda q: q))


@each_layout
def test_indexing_copying_and_moving_keep_the_layout(layouts):
    q = mx.quantize(varied(3, 20, 70), mx.mxfp4)
    converted = convert(q, layouts)
    assert_same_bytes(converted[:, 3:7], convert(q[:, 3:7], layouts))
    assert_equal(mx.dequantize(converted[1, 2]), mx.dequantize(q)[1, 2])
    for twin in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)), converted.to("cpu")):
        assert_same_bytes(twin, converted)
    assert converted.to("meta").data.shape == converted.data.shape


@pytest.mark.parametrize("layouts", [(mx.NZ, "paired"), (NZ64, "swizzled")], ids=str)
@pytest.mark.parametrize("stage", [lambda f: f, jit], ids=["eager", "jit"])
def test_transforms_see_through_layouts(layouts, stage):
    def decode(x, ends):
        return mx.dequantize(convert(mx.quantize(x, mx.mxfp4, -2, groups=mx.Groups.from_ends(ends)), layouts))

    x, g, ends = varied(2, 70, 9), varied(2, 70, 9), torch.tensor([[5, 70], [40, 70]])
    expected = torch.stack([decode(*pair) for pair in zip(x, ends, strict=True)])
    same(pull(lambda x: stage(mx.vmap(decode))(x, ends), g, x), (expected, g))
    q = convert(mx.quantize(x, mx.mxfp8), layouts)
    same(stage(mx.vmap(lambda q, b: mx.matmul(q, b.mT)))(q, g), q @ g.mT)


def test_a_result_of_vmap_converts_each_split():
    def encode(x, ends):
        return mx.quantize(x, mx.mxfp8, -2, groups=mx.Groups.from_ends(ends))

    q = mx.vmap(encode)(varied(2, 150, 3), torch.tensor([[5, 150], [70, 140]]))
    for i in range(2):
        assert_same_bytes(mx.to_scale_layout(q, "paired")[i], mx.to_scale_layout(q[i], "paired"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: mx.to_layout(q, "NZ"), TypeError, "must be mx.ND or mx.NZ"),
        (lambda q: mx.to_layout(q.data, mx.NZ), TypeError, "needs a QuantizedTensor"),
        (lambda q: mx.to_layout(q[0], mx.NZ), ValueError, "tiles a matrix"),
        (lambda q: mx.NZ.replace(c0=48), ValueError, "32 or 64"),
        (lambda q: mx.ND.replace(c0=32), ValueError, "None for ND"),
        (lambda q: mx.to_scale_layout(q, "blocked"), ValueError, "'plain', 'paired', 'swizzled'"),
        (lambda q: mx.to_scale_layout(q[0], "swizzled"), ValueError, "need a matrix"),
        (lambda q: mx.vmap(mx.dequantize)(mx.to_layout(q, mx.NZ)), ValueError, "must lie before"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(mx.quantize(torch.ones(4, 32), mx.mxfp8))
