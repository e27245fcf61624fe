"""The kernels of the clip mask, against the torch operators that define it."""

import pytest
import torch

import mxarray as mx
from mxarray.primitives import clipping
from tests.cpu.agreement import hard

GROUPS = mx.Groups.from_counts([0, 33, 1, 30])
TIGHT = {
    "quartet": mx.recipes.quartet.forward.lhs,
    "nvfp4": mx.Quantizer(mx.nvfp4.replace(outer="axis"), target_max=8),
    "tiles": mx.Quantizer(mx.per_block(mx.e5m2, (16, 16)), target_max=1e5),
}


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("name", TIGHT)
def test_the_mask_is_that_of_the_definition(name, axis):
    for x, groups in [
        (hard(2, 70, 75, dtype=torch.bfloat16), None),
        (hard(75, 70, dtype=torch.float32).mT, GROUPS),
    ]:
        q = TIGHT[name](x, axis, groups)
        with mx.backend("reference"):
            assert clipping.clipped(x, q) is None
            expected = mx.clipped(x, q)
        assert expected.any() and not expected.all()
        assert torch.equal(clipping.clipped(x, q), expected)
        assert torch.equal(mx.clipped(x.mT, q.mT), expected.mT)


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gradient_is_masked_as_it_is_rotated_back(axis, dtype):
    g, mask = torch.randn(70, 75).to(dtype), torch.rand(75, 70).mT < 0.2
    g[mask] = torch.nan
    rotation, key = mx.Hadamard(32, "keyed"), mx.random.key(0)
    with mx.backend("reference"):
        expected = rotation.inverse(g.masked_fill(mask, 0), axis, GROUPS, key)
    assert torch.equal(
        clipping.pulled_back(g, mask, GROUPS, rotation.sign_vector(key, g.device), axis), expected
    )
