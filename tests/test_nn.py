"""mx.nn, on small models of torch and transformers."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import mxarray as mx
from tests.transforms.helpers import jit, pull, same

EXACT = mx.Recipe(*[mx.Dot(None, None)] * 3)
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
SIZES |= {
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}


def moe(kind="GraniteMoe"):
    model = getattr(transformers, f"{kind}ForCausalLM")(getattr(transformers, f"{kind}Config")(**SIZES))
    for name, parameter in model.named_parameters():
        if "bias" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.Dropout(0.1), torch.nn.Linear(48, 32))


def test_the_modules_are_project_plus_a_bias():
    x, groups = torch.randn(9, 32), mx.Groups.from_counts([5, 0, 3])
    linear, grouped = mx.nn.Linear(32, 8, recipe=mx.recipes.w4a8), mx.nn.GroupedLinear(3, 32, 8, bias=True)
    same(linear(x), mx.project(x, linear.weight.mT, recipe=mx.recipes.w4a8) + linear.bias)
    bias = torch.cat([grouped.bias.repeat_interleave(groups.counts, 0), torch.zeros(1, 8)])
    same(grouped(x, groups), mx.project(x, grouped.weight.mT, groups) + bias)
    same(jit(grouped)(x, groups), grouped(x, groups))
    assert "recipe=w4a8" in repr(linear)


@pytest.mark.parametrize("kind", ["GraniteMoe", "Mixtral", "GptOss"])
def test_converted_experts_compute_what_transformers_does(kind):
    model, ids = moe(kind), torch.randint(0, 50, (2, 9))

    def results(model):
        out = model(ids, labels=ids)
        return out.logits, *torch.autograd.grad(out.loss, list(model.parameters()))

    expected = results(model)
    torch.testing.assert_close(
        results(mx.nn.convert(model, EXACT, "*experts*")), expected, rtol=1e-4, atol=1e-5
    )
    low = mx.nn.convert(model, mx.recipes.mxfp8, "*.1.*experts")
    assert "(experts): " in str(low) and str(low).count("recipe=mxfp8") == 1
    assert 1e-4 < (low(ids).logits - expected[0]).norm() / expected[0].norm() < 0.1
    assert list(low.state_dict()) == list(model.state_dict()) and type(low) is type(model)
    assert all(ours is theirs for ours, theirs in zip(low.parameters(), model.parameters(), strict=True))
    same(results(model), expected)
    same(pickle.loads(pickle.dumps(low))(ids).logits, low(ids).logits)
    same(mx.nn.convert(model, mx.recipes.mxfp8, "*.1.*experts", frozen=True)(ids).logits, low(ids).logits)


@pytest.mark.parametrize("name", ["w4a8", "nvfp4", "quartet", "int8"])
def test_a_frozen_model_keeps_only_packed_weights(name):
    model, recipe, x = mlp().eval(), getattr(mx.recipes, name), torch.randn(2, 5, 32)
    frozen = mx.nn.convert(model, recipe, frozen=True)
    same(frozen(x), mx.nn.convert(model, recipe)(x))
    assert [name for name, _ in frozen.named_parameters()] == ["0.bias", "2.bias"] and pull(frozen, x, x)[
        1
    ].any()
    other = mx.nn.convert(mlp().eval(), recipe, frozen=True)
    other.load_state_dict(frozen.state_dict())
    same(other(x), frozen(x))
    assert copy.deepcopy(frozen).to("meta")[0].weight.device.type == "meta"
    with pytest.raises(ValueError, match="already quantized"):
        mx.nn.convert(frozen, recipe)


@pytest.mark.parametrize("reentrant", [False, True])
def test_keys_advance_each_step_and_replay_under_checkpointing_and_resume(reentrant):
    model, x = mx.nn.convert(mlp(), mx.recipes.nvfp4), torch.randn(20, 32, requires_grad=True)

    def step(run=model):
        model.zero_grad()
        run(x).square().sum().backward()
        return model[2].weight.grad

    start, first, middle, second = torch.get_rng_state(), step(), torch.get_rng_state(), step()
    torch.set_rng_state(start)
    same([step(lambda x: checkpoint(model, x, use_reentrant=reentrant)) for _ in range(2)], [first, second])
    torch.set_rng_state(middle)
    same(step(), second)
    model.eval()
    assert not torch.equal(step(), step())


def test_autocast_narrows_activations_and_keeps_master_weights():
    layer, x = mx.nn.Linear(32, 8, bias=False), torch.randn(4, 32, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    same(y, mx.project(x.bfloat16(), layer.weight.mT))
    assert x.grad.dtype == layer.weight.grad.dtype == torch.float32


def test_patterns():
    model = mlp()
    assert [type(layer) for layer in mx.nn.convert(model, EXACT, exclude="0")[::2]] == [
        torch.nn.Linear,
        mx.nn.Linear,
    ]
    assert type(mx.nn.convert(model[0], EXACT)) is mx.nn.Linear and type(model[0]) is torch.nn.Linear
    for options in ({"include": "*experts*"}, {"include": ["0", "1"]}, {"exclude": "head"}):
        with pytest.raises(ValueError, match=r"matches none of the model's 2 .*'0', '2'"):
            mx.nn.convert(model, EXACT, **options)
    with pytest.raises(ValueError, match="nothing to convert"):
        mx.nn.convert(model, EXACT, exclude="*")
