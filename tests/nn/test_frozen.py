"""Frozen models under the tools of torch, transformers and peft."""

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)

import mxarray as mx
from tests.transforms.helpers import same

X, IDS = torch.linspace(-2, 2, 5 * 64).view(5, 64), torch.arange(12).view(2, 6)


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.Linear(64, 32))


def frozen(model=None, recipe=mx.recipes.w4a8, **options):
    return mx.nn.convert(mlp() if model is None else model, recipe, frozen=True, **options)


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("name", ["w4a8", "nvfp4", "quartet", "mxfp4_unbiased"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_built_on_meta(name, is_packed):
    recipe, model = getattr(mx.recipes, name), mlp()
    source = frozen(model, recipe)
    state = (source if is_packed else model).state_dict()
    with torch.device("meta"):
        assigned, emptied = frozen(recipe=recipe), frozen(recipe=recipe)
    assigned.load_state_dict(state, assign=True)
    with pytest.raises(RuntimeError, match="to_empty left a frozen weight without values"):
        emptied.to_empty(device="cpu")(X)
    emptied.load_state_dict(state)
    same([assigned(X), emptied(X)], [source(X)] * 2)


def test_loading_onto_meta_without_assign_says_so():
    with pytest.warns(UserWarning) as caught:
        frozen().to("meta").load_state_dict(frozen().state_dict())
    assert any("0.weight is on the meta device" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    "made, wanted, cause",
    [
        ("quartet", "mxfp4", "scale_rule"),
        ("nvfp4", "nvfp4_w4a4", "format"),
        ("w4a8", "w4a8_block128", "format"),
    ],
)
def test_another_recipes_state_is_refused(made, wanted, cause):
    model = frozen(recipe=getattr(mx.recipes, wanted))
    before = model[0].weight.value
    with pytest.raises(ValueError, match=rf"0\.weight was made .* its .*{cause}.* is"):
        model.load_state_dict(frozen(recipe=getattr(mx.recipes, made)).state_dict())
    assert model[0].weight.value is before


@pytest.mark.parametrize("name", ["w4a8", "mxfp4_unbiased"])
def test_it_and_the_original_do_not_move_each_other(name):
    model = mlp()
    low = frozen(model, getattr(mx.recipes, name))
    before = low(X)
    model(X).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    same(low(X), before)
    y = low.to(torch.bfloat16)(X.bfloat16())
    assert y.dtype == low[0].weight.dtype == torch.bfloat16 and model(X).dtype == torch.float32
    assert (y - before).norm() < 0.1 * before.norm()


def test_distributed_checkpoints(tmp_path):
    source, saved, loaded = frozen(), frozen(), frozen()
    set_model_state_dict(saved, get_model_state_dict(source, options=StateDictOptions(cpu_offload=True)))
    with pytest.warns(UserWarning, match="distributed"):
        dcp.save(get_model_state_dict(saved), checkpoint_id=tmp_path)
        dcp.load(state := get_model_state_dict(loaded), checkpoint_id=tmp_path)
    set_model_state_dict(loaded, state)
    same(loaded(X), source(X))


def test_the_state_is_saved_as_whole_values(tmp_path):
    state = (source := frozen()).state_dict()
    mx.save(tmp_path / "a", state)
    torch.save(state, tmp_path / "b")
    for each in (state, mx.load(tmp_path / "a"), torch.load(tmp_path / "b", weights_only=True)):
        same(mx.dequantize(each["0.weight._extra_state"]["value"]), mx.dequantize(source[0].weight.value))
        (other := frozen()).load_state_dict(each)
        same(other(X), source(X))


def test_transformers_tools(tmp_path):
    model = llama()
    low = frozen(model)
    before, keys = low(IDS).logits, list(low.state_dict())
    low.tie_weights()
    same(low(IDS).logits, before)
    assert list(low.state_dict()) == keys and low.dtype == torch.float32
    others = sum(t.nbytes for t in (*model.buffers(), *model.parameters()) if t.ndim == 1)
    assert low.get_memory_footprint() == others + 64 * 64 * 4 + 8 * 64 * 64 * 17 // 32
    with pytest.raises(TypeError, match=r"Call mx\.nn\.save_pretrained"):
        low.save_pretrained(tmp_path)
    assert low.generate(IDS, max_new_tokens=2, do_sample=False).shape == (2, 8)


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("rotation", [None, mx.Hadamard(32, "keyed")])
def test_lora_trains_and_merges(safe, rotation):
    recipe = mx.recipes.mxfp4_w4a16
    recipe = recipe.replace(forward=recipe.forward.replace(rotation=rotation))
    tuned = peft.get_peft_model(frozen(llama(), recipe), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    before = tuned(IDS, labels=IDS)
    before.loss.backward()
    torch.optim.SGD([p for p in tuned.parameters() if p.requires_grad], 3.0).step()
    after = tuned(IDS, labels=IDS)
    assert after.loss < before.loss - 1e-3
    with pytest.warns(UserWarning, match="now held in floating point"):
        merged = tuned.merge_and_unload(safe_merge=safe)
    torch.testing.assert_close(merged(IDS).logits, after.logits)
    assert [row.layer[-6:] for row in mx.nn.summary(merged).rows[1:] if not row.covered] == [
        "q_proj",
        "v_proj",
    ]
    again = frozen(merged, recipe)
    assert all(row.covered for row in mx.nn.summary(again).rows[1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, kind",
    [(name, "dense") for name in mx.recipes.__all__]
    + [(name, kind) for name in ("nvfp4", "quartet", "quartet2") for kind in ("grouped", "frozen")],
)
def test_a_new_token_count_does_not_recompile(name, kind):
    """Torch specializes on a length of 1, so tokens that fit in one block have a graph of their own."""
    torch.compiler.reset()
    layer = mx.nn.GroupedLinear(3, 64, 32) if kind == "grouped" else torch.nn.Linear(64, 32)
    recipe, key = getattr(mx.recipes, name), mx.random.key(0)
    layer = mx.nn.convert(layer, recipe, frozen=kind == "frozen", key=key).eval()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for count, tokens in enumerate([130, 144, 161, 256, 384]):
        x = torch.randn(tokens, 64, requires_grad=True)
        groups = [mx.Groups.from_counts([tokens - 9, 0, 9])] * (kind == "grouped")
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            results = [run(x, *groups) for run in (compiled, layer)]
        same(*[(y, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])) for y in results])
