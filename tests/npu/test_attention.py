"""Attention uses only operators that a card has, and never makes the host wait."""

import pytest
import torch

import mxarray as mx
from tests import cann


@pytest.mark.parametrize("name", mx.attention_recipes.__all__)
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_step_is_that_of_the_cpu(name, is_masked):
    q, (k, v), results = torch.randn(1, 4, 160, 64), torch.randn(2, 1, 2, 160, 64), []
    options = {"is_causal": True, "enable_gqa": True, "recipe": getattr(mx.attention_recipes, name)}
    for device in ("cpu", "npu"):
        inputs = [x.bfloat16().to(device).requires_grad_() for x in (q, k, v)]
        mask = (torch.arange(160) > 9).to(device) if is_masked else None
        with cann.record() as calls:
            out = mx.attention(*inputs, mask, **options)
            gradients = torch.autograd.grad(out, inputs, inputs[0].detach())
        assert not calls.reads
        results.append([x.detach().cpu().float() for x in (out, *gradients)])
    for wanted, found in zip(*results, strict=True):
        assert (found - wanted).norm() < 0.01 * wanted.norm()


def test_the_cache():
    x, caches = torch.randn(2, 2, 9, 64).bfloat16(), [mx.nn.KVCache(mx.mxfp8) for _ in range(2)]
    for cache, device in zip(caches, ("cpu", "npu"), strict=True):
        there, beams = x.to(device), torch.tensor([1, 1]).to(device)
        with cann.record() as calls:
            for part in there.split(8, -2):
                cache.update(part, part, 0)
            cache.reorder_cache(beams)
        assert not calls.reads
    assert torch.equal(caches[0].layers[0].keys, caches[1].layers[0].keys.cpu())
