"""mx.Fused, against quantizing the joined matrix."""

import copy

import pytest
import torch

import mxarray as mx
from tests.saving.models import IDS, logits, tiny
from tests.transforms.helpers import jit

only = mx.Recipe.forward_only


def fake_quantized(model, format):
    """A float model with the values of the matrices as a server joins them."""
    model = copy.deepcopy(model)
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    for family in (qkv, [mlp.gate_proj, mlp.up_proj], [attention.o_proj], [mlp.down_proj]):
        joined = mx.dequantize(mx.quantize(torch.cat([layer.weight.data for layer in family]), format))
        for layer, rows in zip(family, joined.split([layer.out_features for layer in family]), strict=True):
            layer.weight.data = rows
    return model


@pytest.mark.parametrize("format", [mx.nvfp4, mx.per_tensor(mx.e4m3)], ids=str)
def test_values_and_gradients_are_those_of_the_joined_matrix_as_the_weights_change(format):
    model, recipe = tiny(), only(None, mx.Fused(format))
    low = mx.nn.convert(model, recipe, "*_proj")
    assert low.state_dict().keys() == model.state_dict().keys()
    model.model.layers[0].self_attn.k_proj.weight.data *= 3
    expected = fake_quantized(model, format)
    for each in (low, copy.deepcopy(low), mx.nn.convert(model, recipe, "*_proj", frozen=True)):
        torch.testing.assert_close(logits(each), logits(expected))
    assert not torch.allclose(
        logits(mx.nn.convert(model, only(None, format), "*_proj")), logits(low), atol=1e-3
    )
    for each in (low, expected):
        each(IDS, labels=IDS).loss.backward()
    torch.testing.assert_close([p.grad for p in low.parameters()], [p.grad for p in expected.parameters()])


def test_it_compiles():
    mlp, x = mx.nn.convert(tiny().model.layers[0].mlp, mx.recipes.nvfp4_w4a4_static), torch.randn(5, 128)
    torch.testing.assert_close(jit(mlp)(x), mlp(x))
    assert "recipe=nvfp4_w4a4_static" in repr(mlp)


def test_a_single_weight_is_quantized_as_usual():
    x, w = torch.randn(5, 32), torch.randn(32, 16)
    fused, plain = mx.recipes.nvfp4_w4a16_fused, mx.recipes.nvfp4_w4a16
    assert torch.equal(mx.project(x, w, recipe=fused), mx.project(x, w, recipe=plain))


def test_what_has_nothing_to_share_is_refused():
    with pytest.raises(ValueError, match="nothing to share"):
        mx.Fused(mx.mxfp4)
    with pytest.raises(ValueError, match="only weights share a scale"):
        mx.project(torch.ones(2, 16), torch.ones(16, 2), recipe=only(mx.Fused(mx.nvfp4), None))
