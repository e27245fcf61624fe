"""Array operations stay on the vector cores, never make the host wait, and give what the kernels can read."""

import pytest
import torch

import mxarray as mx
from tests.helpers import assert_equal
from tests.npu.test_new_formats import on_the_vector_cores

FORMATS = [mx.mxfp8, mx.mxfp4, mx.mxfp6_e2m3, mx.nvfp4, mx.hif4, mx.per_axis(mx.int8), mx.per_axis(mx.int4)]
OPERATIONS = [
    lambda q: q[1, 32:, 64:],
    lambda q: mx.concatenate([q[:, 32:], q[:, :5]], 1),
    lambda q: mx.concatenate([q[..., 64:], q], -1),
    lambda q: mx.stack([q, q], 1).permute(1, 0, 2, 3),
    lambda q: q.reshape(2, 64, 2, 64),
]


@pytest.mark.parametrize("layout", [mx.ND, mx.NZ], ids=str)
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_results_can_be_decoded_and_multiplied(format, layout):
    q = mx.to_layout(mx.quantize(torch.randn(2, 64, 128).bfloat16().npu(), format), layout)
    values = q.to("cpu").dequantize(torch.float32)
    for operation in OPERATIONS:
        with on_the_vector_cores():
            result = operation(q)
            decoded, product = result.dequantize(torch.float32), result @ result.mT
        expected = operation(values)
        assert_equal(decoded.cpu(), expected)
        torch.testing.assert_close(product.cpu().float(), expected @ expected.mT, rtol=2e-2, atol=0.2)


def test_scales_are_compared_only_on_request():
    parts = [mx.quantize(torch.randn(4, 32).npu(), mx.nvfp4, global_scale=0.01) for _ in range(2)]
    with pytest.raises(ValueError, match="would make the host wait"):
        mx.concatenate(parts)
    with mx.backend(check=True):
        assert mx.concatenate(parts).shape == (8, 32)


@pytest.mark.parametrize("name", ["mxfp8", "int8"])
def test_einsum_with_a_quantized_weight(name):
    recipe = getattr(mx.recipes, name)

    def step(x, w, dy):
        y, pullback = mx.vjp(lambda x, w: mx.einsum("thd,hnd->htn", x, w, recipe), x, w)
        return [y, *pullback(dy)]

    x, w, dy = (torch.randn(shape).bfloat16() for shape in ((40, 2, 128), (2, 64, 128), (2, 40, 64)))
    here = x, recipe.forward.rhs(w), dy
    there = [value.to("npu") for value in here]
    with on_the_vector_cores():
        found = step(*there)
    torch.testing.assert_close([t.cpu() for t in found], step(*here), rtol=2e-2, atol=0.2)
