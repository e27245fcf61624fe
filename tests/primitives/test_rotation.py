"""The Hadamard transform."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import mxarray as mx
from tests.helpers import DTYPES, assert_equal, assert_same_bytes, spans, varied
from tests.transforms.helpers import jit, pull, same

KEY, SIZES = mx.random.key(0), [16, 32, 64, 128, 256]


def matrix(size):
    return (
        torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)]) / size**0.5
    )


@pytest.mark.parametrize("size", SIZES)
def test_it_is_signs_then_sylvesters_matrix_in_powers_of_two(backend, size):
    signs = torch.randint(0, 2, (size,)) * 2 - 1
    blocks = [
        signs[:, None] * matrix(size),
        signs[:8, None] * matrix(8),
        signs[8:10, None] * matrix(2),
        signs[10:11, None] * matrix(1),
    ]
    h, identity = mx.Hadamard(size, signs), torch.eye(size + 11)
    torch.testing.assert_close(
        (h(identity), h(identity, 0).T, h.inverse(identity).T), (torch.block_diag(*blocks),) * 3
    )


@hypothesis.given(
    st.sampled_from(SIZES),
    st.sampled_from(DTYPES),
    st.lists(st.integers(0, 300), min_size=1, max_size=3),
    st.integers(0, 300),
    st.sampled_from([0, 1, 2]),
    st.booleans(),
)
def test_the_cpu_gives_the_references_bits(size, dtype, counts, columns, axis, inverse):
    x, h = varied(3, sum(counts) + 1, columns, dtype=dtype), mx.Hadamard(size, "keyed")
    x[0, :1, :1] = torch.inf
    arguments = x, axis, mx.Groups.from_counts(counts), KEY
    with mx.backend("reference"):
        expected = (h.inverse if inverse else h)(*arguments)
    assert_equal((h.inverse if inverse else h)(*arguments), expected)


@pytest.mark.parametrize("size", [16, 128])
def test_it_restarts_at_each_group_and_cancels_in_every_product(backend, size):
    counts, h = [37, 0, 150, 1], mx.Hadamard(size, "keyed")
    groups, x, w, dy = mx.Groups.from_counts(counts), varied(190, 45), varied(4, 45, 147), varied(190, 147)
    same(
        h(x, -2, groups, KEY), torch.cat([*(h(x[span], -2, key=KEY) for span in spans(counts)), 0 * x[188:]])
    )

    def step(dot):
        return pull(lambda x, w: mx.project(x, w, groups, mx.Recipe(dot, dot, dot), KEY), dy, x, w)

    torch.testing.assert_close(step(mx.Dot(None, None, h)), step(mx.Dot(None, None)), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("stage", [lambda f: f, jit], ids=["eager", "jit"])
def test_the_gradient_is_the_inverse_for_each_key(stage):
    h, x, g, keys = mx.Hadamard(32, "keyed"), varied(2, 50), varied(2, 50), mx.random.split(KEY)
    y, dx = pull(lambda x: stage(mx.vmap(lambda x, key: h(x, key=key)))(x, keys), g, x)
    same((y[1], dx[1]), (h(x[1], key=keys[1]), h.inverse(g[1], key=keys[1])))
    assert not torch.equal(y[1], h(x[1], key=keys[0]))


def test_the_fused_pass_equals_its_parts(backend):
    h, groups, x = mx.Hadamard(16, "keyed"), mx.Groups.from_counts([21, 0, 40]), varied(64, 40).bfloat16()
    requests = [(mx.nvfp4, axis, None, rotation, KEY) for axis in (-1, -2) for rotation in (None, h)]
    for q, (_, axis, _, rotation, _) in zip(
        mx.quantize_many(x, requests, groups=groups), requests, strict=True
    ):
        assert_same_bytes(
            q, mx.quantize(x if rotation is None else h(x, axis, groups, KEY), mx.nvfp4, axis, groups=groups)
        )
    _, dx = pull(lambda x: mx.dequantize(mx.quantize_many(x, requests[1:2])[0]), x, x)
    same(dx, h.inverse(x, key=KEY))


def test_bad_arguments():
    with pytest.raises(ValueError, match="size must be one of"):
        mx.Hadamard(48)
    with pytest.raises(ValueError, match="16 values of 1 or -1"):
        mx.Hadamard(16, [1, -1])
    with pytest.raises(ValueError, match="needs a key"):
        mx.Hadamard(16, "keyed")(torch.ones(16))
