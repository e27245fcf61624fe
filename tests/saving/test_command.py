"""`mxarray quantize`."""

import pytest
import torch
import transformers

import mxarray as mx
from mxarray.cli import main
from tests.saving.models import converted, logits, publish, stored, tiny


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("tiny [model]"), tiny("Mixtral"))


def quantize(*arguments):
    return main(["quantize", *map(str, arguments)])


@pytest.mark.parametrize(
    ("options", "recipe"),
    [
        (["--recipe", "nvfp4_w4a16"], mx.recipes.nvfp4_w4a16_fused),
        (["--recipe", "int8", "--format", "modelslim", "--max-shard-size", "100KB"], mx.recipes.int8),
    ],
)
def test_it_writes_the_converted_model_and_its_tokenizer(source, options, recipe, tmp_path, capsys):
    assert quantize(source, *options, "--out", tmp_path / "a" / "b") == 0
    out, err = capsys.readouterr()
    assert "Quantized 5 layers" in out and "6/6" in err and "warning" not in err
    assert torch.equal(
        logits(mx.nn.from_pretrained(tmp_path / "a/b")), logits(converted(tiny("Mixtral"), recipe))
    )
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "a/b")("ab")["input_ids"] == [2, 3]
    assert quantize(tmp_path / "a/b", *options, "--out", tmp_path / "c") == 2
    assert "already quantized" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_it_calibrates_and_reports_the_held_out_divergence(source, tmp_path, capsys, encoding):
    text = "abc cab bca aab " * 20
    (tmp_path / "text").write_text(text, encoding)
    options = "--recipe", "nvfp4_w4a4_static", "--calibrate", tmp_path / "text", "--tokens", 48
    assert quantize(source, *options, "--out", tmp_path / "out") == 0
    ids, model = (
        transformers.AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids,
        tiny("Mixtral"),
    )
    wanted = mx.nn.calibrate(model, mx.recipes.nvfp4_w4a4_static, ids[:, :48], ["*_proj", "*experts"])
    assert torch.equal(logits(mx.nn.from_pretrained(tmp_path / "out")), logits(wanted))
    p, q = (torch.distributions.Categorical(logits=m(ids[:, 48:60]).logits) for m in (model, wanted))
    out = capsys.readouterr().out
    assert f"calibrated: {torch.distributions.kl_divergence(p, q).mean():.4f} at 4.5" in out
    assert "rounded to nearest: " in out and "Tokens per expert" in out


def test_it_mixes_recipes_and_plots(source, tmp_path, capsys):
    options = "--recipe", "nvfp4_w4a16", "--bits", 6, "--tokens", 100, "--plot", tmp_path / "kl.svg"
    assert quantize(source, *options, "--out", tmp_path / "out") == 0
    rows = [row for row in mx.nn.summary(mx.nn.from_pretrained(tmp_path / "out")).rows if row.frozen]
    assert len({row.recipe for row in rows}) == 2 and "bits per weight" in (tmp_path / "kl.svg").read_text()
    assert 4.5 < float(capsys.readouterr().out.partition(" bits per weight")[0].rpartition(" ")[2]) <= 6


def test_patterns_choose_the_layers_and_warnings_are_shown(source, tmp_path, capsys):
    assert (
        quantize(source, "--recipe", "int8", "--out", tmp_path, "--include", "*_proj", "--exclude", "*k_proj")
        == 0
    )
    assert sorted(name.split(".")[-2] for name in stored(tmp_path) if "scale" in name) == [
        "o_proj",
        "q_proj",
        "v_proj",
    ]
    assert "mxarray: warning: vLLM joins" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recipe", "fp8_channel", "--format", "modelslim"], "it can store is --recipe int8."),
        (["--recipe", "nvfp4"], "--recipe nvfp4_w4a4_static"),
        (["--recipe", "nvfp4", "--calibrate"], "The nearest that it can store"),
        (["--recipe", "int8_static"], "needs --calibrate"),
        (["--recipe", "int8", "w4a16"], "need --bits"),
        (["--recipe", "int8", "--tokens", "9"], "need --calibrate or --bits"),
        (["--recipe", "nvfp4_w4a16", "--bits", "3", "--tokens", "50"], "got --bits 3"),
        (["--recipe", "int8", "--calibrate", "no such file"], "cannot read --calibrate"),
        (["--recipe", "fp3"], "invalid choice"),
        (["--recipe", "int8", "--recipe", "w4a16"], "only once"),
        (["--recipe", "int8", "--exclude", "*ffn"], "--exclude '*ffn' matches none"),
        (["--recipe", "int8", "--max-shard-size", "big"], "a size such as"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(source, options, message, tmp_path, capsys):
    assert quantize(source, *options, "--out", tmp_path / "out") == 2
    assert message in capsys.readouterr().err.splitlines()[-1] and not list(tmp_path.iterdir())


def test_it_does_not_replace_its_source_or_a_file(source, capsys):
    for out, message in [
        (source, "the model's own weights"),
        (source / "config.json", "is a file"),
        (source / "config.json" / "out", "cannot write --out"),
    ]:
        assert quantize(source, "--recipe", "int8", "--out", out) == 2
        assert message in capsys.readouterr().err
