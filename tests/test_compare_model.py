"""`mxarray compare --model`, on a tiny model in a folder."""

import json

import pytest
import tokenizers
import torch
import transformers

import mxarray as mx
from mxarray.cli import main
from tests.test_nn import moe

TEXT = "a b c\nd e f g\n" * 5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny $model$")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate("?abcdefg")}, "?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(path)
    moe("Mixtral").save_pretrained(path)
    return path


def compare(folder, *arguments):
    return main(["compare", "--model", str(folder), "--dtype", "float32", *map(str, arguments)])


@pytest.mark.parametrize(
    "content", [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig")], ids=["clean", "Notepad"]
)
def test_the_figures_are_those_of_the_converted_model(folder, tmp_path, capsys, content):
    (tmp_path / "text").write_bytes(content)
    outputs = "--json", tmp_path / "report.json", "--plot", tmp_path / "plot.png"
    assert (
        compare(folder, "--text", tmp_path / "text", "--recipe", "mxfp8", "mxfp4", "mxfp4_unbiased", *outputs)
        == 0
    )
    plain, fp8, fp4, exact = json.loads((tmp_path / "report.json").read_text())["results"]
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.arange(1, 8).repeat(1, 5)
    before, after = (m(ids, labels=ids) for m in (model, mx.nn.convert(model, mx.recipes.mxfp4, "*experts")))
    p, q = (torch.distributions.Categorical(logits=out.logits[0, :-1]) for out in (before, after))
    kl = torch.distributions.kl_divergence(p, q).mean()
    assert [plain["loss"], fp4["loss"], fp4["kl"]] == pytest.approx(
        [before.loss.item(), after.loss.item(), kl.item()], rel=1e-4
    )
    assert exact["kl"] < 1e-6 < fp8["kl"] < fp4["kl"] and len(fp4["layers"]) == 2
    assert f"mxfp4: {min(fp4['layers'], key=fp4['layers'].get)} " in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_nvfp4_is_measured_as_it_is_served_and_the_report_says_so(folder, tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT)
    options = "--text", tmp_path / "text", "--json", tmp_path / "report.json"
    assert compare(folder, *options, "--recipe", "nvfp4", "nvfp4_w4a4") == 0
    _, trained, served = json.loads((tmp_path / "report.json").read_text())["results"]
    assert trained["kl"] == pytest.approx(served["kl"], rel=1e-3) and trained["untiled"] > served["untiled"]
    assert "\nnvfp4: weights in 1 x 16 blocks, as they are served" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ([], TEXT.encode("utf-16"), "is not UTF-8"),
        ([], b"", "at least 2 tokens"),
        (["--include", "*ffn*"], TEXT.encode(), "--include '*ffn*' matches none"),
        (["--plot", "plot.gif"], b"", "needs a .png"),
        (["--repeats", "2"], b"", "cannot go with --model"),
    ],
)
def test_mistakes_get_one_line(folder, tmp_path, capsys, arguments, content, message):
    (tmp_path / "text").write_bytes(content)
    assert compare(folder, "--text", tmp_path / "text", *arguments) == 2
    assert message in capsys.readouterr().err


def test_a_folder_without_a_model_and_options_without_one(tmp_path, capsys):
    assert compare(tmp_path) == main(["compare", "--json", str(tmp_path / "x")]) == 2
    errors = capsys.readouterr().err
    assert "cannot load --model" in errors and "--json needs --model" in errors


@pytest.mark.parametrize("format", ["compressed-tensors", "modelslim"])
def test_a_quantized_checkpoint_is_compared_with_its_decoded_weights(folder, tmp_path, capsys, format):
    model = mx.nn.convert(moe("Mixtral"), mx.recipes.int8, "*experts", frozen=True).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    mx.nn.save_pretrained(model, tmp_path / "int8", format, tokenizer=tokenizer)
    (tmp_path / "text").write_text(TEXT)
    outputs = "--json", tmp_path / "report.json", "--plot", tmp_path / "plot.png"
    assert compare(tmp_path / "int8", "--text", tmp_path / "text", "--recipe", "mxfp4", *outputs) == 0
    plain, stored, fp4 = json.loads((tmp_path / "report.json").read_text())["results"]
    ids = torch.arange(1, 8).repeat(1, 5)
    assert stored["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-6)
    assert plain["kl"] == 0 and abs(stored["kl"]) < fp4["kl"] and plain["loss"] != stored["loss"]
    assert "'as stored' has its packed weights" in capsys.readouterr().out


def test_attention_and_the_cache(folder, tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT)
    files = "--text", tmp_path / "text", "--json", tmp_path / "report.json", "--plot", tmp_path / "plot.png"
    assert compare(folder, *files, "--attention", "sage3", "--kv-cache", "mxfp4") == 0
    _, attention, cache = json.loads((tmp_path / "report.json").read_text())["results"]
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.arange(1, 8).repeat(1, 5)
    losses = [
        mx.nn.convert(model, None, attention=mx.attention_recipes.sage3)(ids, labels=ids).loss.item(),
        model(ids, labels=ids, cache=mx.nn.KVCache(mx.mxfp4)).loss.item(),
    ]
    assert [attention["loss"], cache["loss"]] == pytest.approx(losses, rel=1e-4)
    assert min(attention["kl"], cache["kl"]) > 1e-4 and "KV cache mxfp4" in capsys.readouterr().out
