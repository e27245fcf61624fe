"""Quantized attention and the packed cache, in transformers' models."""

import copy
import pickle

import pytest
import torch
import transformers

import mxarray as mx
from tests.nn.sweep import IDS, build
from tests.transforms.helpers import same

PLAIN = mx.AttentionRecipe()
PADDING = (torch.arange(12) >= torch.tensor([[0], [5]])).long()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "gemma2", "bert", "deepseek_v3"])
@pytest.mark.parametrize("mask", [None, PADDING])
def test_converted_attention(kind, mask):
    model, is_real = build(kind), PADDING.bool()

    def results(model):
        logits = model(IDS, attention_mask=mask).logits[is_real]
        return logits, torch.autograd.grad(
            logits.square().mean(), list(model.parameters()), allow_unused=True
        )

    expected = results(model)
    torch.testing.assert_close(
        results(mx.nn.convert(model, None, attention=PLAIN)), expected, rtol=1e-3, atol=1e-5
    )
    low = mx.nn.convert(model, None, attention=mx.attention_recipes.nvfp4_qat)
    assert 1e-4 < (results(low)[0] - expected[0]).norm() / expected[0].norm() < 0.7
    same(results(model)[0], expected[0])


def test_a_position_bias_and_cross_attention():
    config = transformers.T5Config(d_model=64, d_ff=64, num_layers=1, num_heads=2, d_kv=32, vocab_size=99)
    model, inputs = (
        transformers.T5Model(config).eval(),
        {"attention_mask": PADDING, "decoder_input_ids": IDS[:, :7]},
    )
    low = mx.nn.convert(model, None, attention=PLAIN)
    torch.testing.assert_close(low(IDS, **inputs)[0], model(IDS, **inputs)[0], rtol=1e-4, atol=1e-4)
    assert len(mx.nn.summary(low).attention) == 3


def test_with_weights_keys_and_pickles():
    noisy = PLAIN.replace(dq=mx.Dot(mx.Quantizer(mx.mxfp4, rounding="stochastic"), None))
    low = mx.nn.convert(build("llama").train(), mx.recipes.mxfp8, attention=noisy, key=mx.random.key(0))
    copied, state = pickle.loads(pickle.dumps(low)), torch.get_rng_state()

    def step(model):
        return torch.autograd.grad(model(IDS, labels=IDS).loss, model.model.embed_tokens.weight)[0]

    first, second = step(low), step(low)
    same([step(copied), torch.get_rng_state()], [first, state])
    assert not torch.equal(first, second) and "Attention is custom in 4 layers" in repr(mx.nn.summary(low))


def test_what_cannot_be_converted_is_named():
    with pytest.raises(ValueError, match="attention interface"):
        mx.nn.convert(torch.nn.MultiheadAttention(32, 2), None, attention=PLAIN)
    with pytest.raises(ValueError, match="output_attentions"):
        mx.nn.convert(build("llama"), None, attention=PLAIN)(IDS, output_attentions=True)
    mixed = torch.nn.ModuleDict({"text": build("llama"), "other": torch.nn.MultiheadAttention(32, 2)})
    with pytest.warns(UserWarning, match="stay unquantized: other"):
        mx.nn.convert(mixed, None, attention=PLAIN)


class Rounded(transformers.DynamicCache):
    """transformers' own cache, fed values that are already rounded."""

    def update(self, keys, values, *arguments, **options):
        keys, values = (mx.dequantize(mx.quantize(x, mx.mxfp4)) for x in (keys, values))
        return super().update(keys, values, *arguments, **options)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_next"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
def test_generate(kind, options):
    model = build(kind)
    options = options | {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "attention_mask": PADDING,
        "do_sample": False,
    }
    options |= {"output_logits": True, "return_dict_in_generate": True}
    found = model.generate(IDS, cache=mx.nn.KVCache(mx.mxfp4, model.config), **options)
    wanted = model.generate(IDS, cache=Rounded(config=model.config), **options)
    same([found.sequences, found.logits], [wanted.sequences, wanted.logits])
    assert not torch.equal(found.logits[0], model.generate(IDS, **options).logits[0])


def test_speculation_crops_the_cache():
    model, options = build("llama"), {"max_new_tokens": 8, "do_sample": False}
    prompt = IDS[:1].repeat(1, 2)
    found = model.generate(prompt, cache=mx.nn.KVCache(mx.mxfp4), prompt_lookup_num_tokens=3, **options)
    same(found, model.generate(prompt, cache=Rounded(), **options))


@pytest.mark.parametrize(
    "format",
    [
        mx.mxfp8,
        mx.nvfp4,
        mx.hif4,
        mx.per_tensor(mx.e4m3),
        mx.Quantizer(mx.per_block(mx.int4, 32), symmetric=False),
    ],
)
def test_history_never_changes(format):
    cache, x = mx.nn.KVCache(format), torch.randn(2, 2, 600, 64) * torch.logspace(-2, 2, 600)[:, None]
    seen = [cache.update(part, -part, 0)[0] for part in x.split([200, 1, 70, 1, 1, 327], -2)]
    same([seen[-1][..., : each.shape[-2], :] for each in seen], seen)
    same(mx.nn.KVCache(format).update(x, -x, 0), (seen[-1], copy.deepcopy(cache).layers[0].values))
    assert isinstance(cache, mx.nn.KVCache) and cache.get_seq_length() == 600 and not torch.equal(seen[-1], x)
    assert format != mx.mxfp8 or cache.nbytes / (2 * x.bfloat16().nbytes) == 33 / 64


def test_formats_that_would_change_history_are_refused():
    with pytest.raises(ValueError, match="within one token"):
        mx.nn.KVCache(mx.nvfp4_2d)
