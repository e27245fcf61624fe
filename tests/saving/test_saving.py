"""mx.nn.save_pretrained: what it refuses, what it reports, and what it leaves in the folder."""

import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

import mxarray as mx
from mxarray.checkpoints.writing import folder as folders
from tests.saving.models import IDS, converted, save, stored, tiny

R, only = mx.recipes, mx.Recipe.forward_only
CT, SLIM = "compressed-tensors", "modelslim"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "recipe",
    [R.nvfp4_w4a4_static, only(None, mx.Learned(mx.per_block(mx.int4, 32)))],
    ids=["static", "learned"],
)
def test_a_frozen_model_and_its_source_give_the_same_files(recipe, tmp_path):
    low, frozen = (converted(tiny("Mixtral"), recipe, frozen) for frozen in (False, True))
    assert contents(save(low, tmp_path / "qat")) == contents(save(frozen, tmp_path / "frozen"))
    assert not hasattr(low.config, "quantization_config")


def test_codes_are_written_as_they_are(tmp_path):
    """Stochastic codes under searched scales could not be had again."""
    frozen = converted(tiny(), only(None, mx.Quantizer(mx.mxfp4, "mse", "stochastic")), frozen=True)
    tensors, q = stored(save(frozen, tmp_path)), frozen.model.layers[0].mlp.down_proj.weight.value.mT
    assert torch.equal(tensors["model.layers.0.mlp.down_proj.weight_packed"], q.data)
    assert torch.equal(tensors["model.layers.0.mlp.down_proj.weight_scale"], q.scales)


@pytest.mark.parametrize(
    ("recipe", "format", "width", "reason", "nearest"),
    [
        (R.nvfp4, CT, 128, "has no such weights", "nvfp4_w4a4_static"),
        (R.nvfp4_w4a4, CT, 128, "needs a static global scale", "nvfp4_w4a4_static"),
        (R.quartet, CT, 128, "without a rotation", "mxfp4_w4a4"),
        (R.hif8, CT, 128, "unlike Quantizer", "fp8"),
        (only(None, mx.per_block(mx.nf4, 64)), CT, 128, "has no such weights", "mx.int4, 64"),
        (
            only(mx.Delayed(mx.per_tensor(mx.e4m3)), mx.per_tensor(mx.e4m3)),
            CT,
            128,
            "not Delayed",
            "fp8_static",
        ),
        (only(None, mx.Quantizer(mx.mxfp4, prescale=0.75)), CT, 128, "no prescale", "mxfp4_w4a16"),
        (R.w4a16, CT, 192, "multiple of 128, but it is 192", "mx.int4, 64"),
        (R.fp8_blockwise, CT, 192, "multiple of 128", "(64, 64)"),
        (R.fp8_channel, SLIM, 128, "has no such type", "int8"),
        (R.nvfp4_w4a4, SLIM, 128, "has no such type", "mxfp4"),
    ],
)
def test_a_refusal_names_a_recipe_that_can_be_saved(recipe, format, width, reason, nearest, tmp_path):
    model = tiny(intermediate_size=width)
    with pytest.raises(ValueError, match=f"{format} .*{reason}") as refusal:
        save(mx.nn.convert(model, recipe, "*_proj"), tmp_path / "out", format)
    assert not list(tmp_path.iterdir())
    code = re.search(r"that it can store is (.*)\.$", str(refusal.value))[1]
    assert code == f"mx.recipes.{nearest}" if nearest.isidentifier() else nearest in code
    mx.nn.save_pretrained(converted(model, eval(code)), tmp_path / "out", format)


def with_a_shared_layer():
    model = tiny(num_hidden_layers=2)
    model.model.layers[1].mlp = model.model.layers[0].mlp
    return mx.nn.convert(model, R.int8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (tiny, "no weight of this model is quantized"),
        (lambda: converted(tiny(), R.mxfp4_unbiased), "no weight of this model is quantized"),
        (lambda: converted(tiny(), lambda x, w, groups, key: x @ w), "got a function"),
        (lambda: converted(tiny(), only(mx.mxfp8, None)), "leaves it in floating point"),
        (lambda: mx.nn.convert(tiny(), R.fp8_static), "q_proj.weight has never seen data"),
        (lambda: mx.nn.convert(tiny(), R.fp8_static, frozen=True), "has never seen data"),
        (lambda: converted(tiny(), R.int8).to("meta"), "needs whole tensors"),
        (lambda: converted(tiny("GptOss"), R.int8), "experts have biases"),
        (lambda: mx.nn.convert(tiny("GPT2"), R.int8), "c_attn.weight belongs to a Conv1D"),
        (
            lambda: converted(tiny("Mixtral", intermediate_size=64), only(None, R.fp8_blockwise.forward.rhs)),
            "cut tiles",
        ),
        (lambda: peft.get_peft_model(converted(tiny(), R.int8), peft.LoraConfig()), "merge_and_unload"),
        (with_a_shared_layer, "cannot tie quantized layers"),
        (lambda: mx.nn.Linear(32, 32), "needs a transformers model"),
    ],
)
def test_models_that_cannot_be_stored_are_refused_by_name(make, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        save(make(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_bad_arguments(tmp_path):
    low = mx.nn.convert(tiny(), R.int8)
    (tmp_path / "file").write_text("mine")
    for options, message in [
        ({"format": "gguf"}, "format must be"),
        ({"max_shard_size": "big"}, "max_shard_size must be"),
        ({"max_shard_size": 0}, "max_shard_size must be"),
        ({"tokenizer": "gpt2"}, "tokenizer must be"),
        ({"folder": tmp_path / "file"}, "is a file"),
        ({"folder": ""}, "must be a path"),
    ]:
        with pytest.raises((ValueError, TypeError, OSError), match=message):
            save(low, **{"folder": tmp_path} | options)
    assert contents(tmp_path) == {"file": b"mine"}


@pytest.mark.parametrize(
    ("recipe", "format", "message"),
    [
        (R.nvfp4_w4a16, CT, r"In 2 such groups the scales differ.*mx.Fused\(nvfp4\)"),
        (R.fp8, CT, "the scales differ"),
        ({"*k_proj": None, "*": R.int8}, CT, "refuses them unless they have one recipe"),
        (R.mxfp4, CT, "by the rule 'even', and this model by 'floor'"),
        (R.mxfp8, SLIM, "by the rule 'floor', and this model by 'round_up'"),
    ],
)
def test_what_a_server_would_do_differently_is_reported(recipe, format, message, tmp_path):
    with pytest.warns(UserWarning, match=message) as caught:
        mx.nn.save_pretrained(converted(tiny(), recipe), tmp_path, format)
    assert caught[-1].filename == __file__


def test_an_expert_without_tokens_is_reported_and_takes_the_largest_scale(tmp_path):
    low = converted(tiny("Mixtral", num_local_experts=8), R.fp8_static, ids=IDS[:1, :2])
    seen = low.model.layers[0].mlp.experts.down_variables.forward_lhs.scale
    with pytest.warns(UserWarning, match="had no tokens"):
        mx.nn.save_pretrained(low, tmp_path)
    found = [
        stored(tmp_path)[f"model.layers.0.block_sparse_moe.experts.{n}.w2.input_scale"] for n in range(8)
    ]
    assert torch.equal(torch.cat(found), torch.where(seen > 0, seen, seen.max()))


def test_a_new_checkpoint_replaces_the_old_one_and_nothing_else(tmp_path):
    low = converted(tiny(), R.int8)
    save(low, tmp_path, SLIM, max_shard_size="40KB")
    (tmp_path / "README.md").write_text("mine")
    names = {"README.md", "config.json", "generation_config.json", "model.safetensors"}
    assert contents(save(low, tmp_path)).keys() == names
    assert len({(tmp_path / name).stat().st_mode for name in names}) == 1


@pytest.mark.parametrize(
    ("owner", "name", "survivors", "error"),
    [
        (folders, "save_file", 1, OSError(28, "No space left on device")),
        (transformers.GenerationConfig, "save_pretrained", 0, KeyboardInterrupt()),
        (Path, "rename", 1, PermissionError()),
        (Path, "rename", 5, PermissionError()),
    ],
)
@pytest.mark.parametrize("is_new", [False, True])
def test_a_failed_write_leaves_the_folder_as_it_was(
    owner, name, survivors, error, is_new, tmp_path, monkeypatch
):
    out = tmp_path / "out"
    before = None if is_new else contents(save(converted(tiny(), R.int8), out))
    original, calls = getattr(owner, name), iter(range(1000))

    def failing(*arguments):
        if next(calls) == survivors:
            raise error
        return original(*arguments)

    monkeypatch.setattr(owner, name, failing)
    with pytest.raises(type(error)):
        save(mx.nn.convert(tiny(), R.w4a16), out, max_shard_size="20KB")
    assert (contents(out) if out.exists() else None) == before


def test_a_computed_weight_must_be_frozen_first(tmp_path):
    model = tiny()
    torch.nn.utils.parametrizations.weight_norm(model.model.layers[0].mlp.down_proj)
    with pytest.raises(ValueError, match=r"down_proj\.weight is computed from others.*frozen=True"):
        save(converted(model, R.int8), tmp_path)
    names = stored(save(converted(model, R.int8, frozen=True), tmp_path))
    assert [name.rpartition(".")[2] for name in sorted(names) if "down_proj" in name] == [
        "weight",
        "weight_scale",
    ]
