"""`mxarray inspect`, and `compare` on quantized weights."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from mxarray.checkpoints.shards import Shards
from mxarray.cli import main
from tests.checkpoints.test_sources import serve


@pytest.fixture
def inspect(capsys, monkeypatch):
    monkeypatch.setattr(Shards, "read", None)

    def run(*arguments):
        assert main(["inspect", *map(str, arguments)]) == 0
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


def test_formats_and_bits(sample, inspect, tmp_path):
    files = sample("modelopt_mixed_mixtral")
    lines = inspect(files.folder, "--json", tmp_path / "report.json")
    # 1536 codes of 4 bits, 96 scales of 8 and a global scale of 32.
    assert (
        "model.layers.*.block_sparse_moe.experts.*.w1.weight 2 48x32 nvfp4 static nvfp4 4.52 1.7 kB" in lines
    )
    assert "lm_head.weight 1 4x32 bfloat16 - 16.00 256 B" in lines and not any(
        "norm" in line for line in lines
    )
    tensors = json.loads((tmp_path / "report.json").read_text())["tensors"]
    assert sum(each["bytes"] for each in tensors) == sum(each.nbytes for each in files.stored.values())
    shapes = {each["name"]: tuple(each["shape"]) for each in tensors if each["is_quantized"]}
    assert shapes == {name: value.shape for name, value in files.decoded.items()}
    assert len(inspect(files.folder, "--all")) == len(tensors) + 7


def test_what_cannot_be_read_or_applied_is_listed(sample, inspect):
    files = sample("modelslim_mixed")
    files.configure("quant_model_description.json", "dynamic.weight", "W16A16S")
    files.configure("quant_model_description.json", "kv_cache_type", "C8")
    *lines, unreadable, unapplied = inspect(files.folder)
    assert "mxfp4.weight 1 10x64 mxfp4 dynamic mxfp4 4.25 340 B" in lines
    assert unreadable.startswith("Unreadable: dynamic.weight: cannot read the msModelSlim type 'W16A16S'")
    assert unapplied == "Not applied: kv_cache_type, which quantizes the KV cache."


def test_no_shard_is_downloaded(sample, inspect, monkeypatch):
    files = sample("gpt_oss")
    wanted, fetched = inspect(files.folder)[1:], serve(files.folder, monkeypatch)
    kinds = {torch.uint8: "U8", torch.float32: "F32"}
    tensors = {
        name: SimpleNamespace(dtype=kinds[t.dtype], shape=[*t.shape]) for name, t in files.stored.items()
    }
    header = SimpleNamespace(tensors=tensors)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", lambda *_: header)
    assert inspect("owner/model")[1:] == wanted and fetched == ["config.json"]


def test_a_name_cannot_steer_the_terminal(tmp_path, inspect):
    save_file({"a\x1b[2J\nb": torch.ones(2, 2)}, tmp_path / "w.safetensors")
    assert r"a\x1b[2J\nb 1 2x2 float32 - 32.00 16 B" in inspect(tmp_path)


@pytest.mark.parametrize("command", ["inspect", "compare --model", "compare --tensor w --weights"])
@pytest.mark.parametrize(
    ("source", "message"), [("./absent", "no such file or folder"), ("m.gguf", "GGUF file")]
)
def test_the_cause_is_named(tmp_path, monkeypatch, capsys, command, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.gguf").write_bytes(b"GGUF\x03" + bytes(19))
    assert main([*command.split(), source]) == 2
    error = capsys.readouterr().err
    assert message in error and "hub" not in error and error.count("\n") == 1


def test_compare_decodes_a_quantized_weight(sample, capsys):
    arguments = ["--tensor", "nvfp4.weight", "--recipe", "mxfp8", "--tokens", "8", "--repeats", "1"]
    assert main(["compare", "--weights", str(sample("compressed_mixed").folder), *arguments]) == 0
    assert "[10, 64] read as [N,K], decoded from nvfp4" in capsys.readouterr().out
