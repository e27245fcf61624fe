"""Files, shards and hub ids, and the mapping over them."""

import json

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import save_file

import mxarray as mx

INDEX = "model.safetensors.index.json"


def reads_correctly(source, files, name="o.weight"):
    return torch.equal(mx.dequantize(mx.open_checkpoint(source)[name], torch.float32), files.decoded[name])


def serve(folder, monkeypatch):
    fetched = []

    def download(model, filename):
        if not (folder / filename).exists():
            raise EntryNotFoundError(filename)
        fetched.append(filename)
        return str(folder / filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return fetched


def test_is_a_read_only_mapping(sample):
    checkpoint = mx.open_checkpoint(sample("deepseek_float").folder)
    assert list(checkpoint) == ["experts.up_proj", "o.weight"] and len(checkpoint) == 2
    assert "o.weight_scale_inv" not in checkpoint and checkpoint.get("absent", 3) == 3
    assert "2 quantized by block FP8" in repr(checkpoint)
    with pytest.raises(KeyError, match=r"Close names: o\.weight"):
        checkpoint["o.weights"]
    with pytest.raises(TypeError):
        checkpoint["o.weight"] = None


def test_file_index_and_folder(sample):
    files = sample("deepseek_float")
    assert reads_correctly(files.file, files)
    homes = files.shard()
    assert reads_correctly(files.folder, files) and reads_correctly(files.folder / INDEX, files)
    with pytest.raises(ValueError, match="open their folder"):
        mx.open_checkpoint(files.folder / homes["o.weight"])["o.weight"]
    (files.folder / INDEX).unlink()
    (files.folder / "._0.safetensors").write_bytes(b"\x00\x05\x16\x07")
    assert reads_correctly(files.folder, files)


def test_missing_shard_affects_only_its_tensors(sample):
    files = sample("deepseek_float")
    home = files.shard()["experts.up_proj_scale_inv"]
    (files.folder / home).unlink()
    checkpoint = mx.open_checkpoint(files.folder)
    assert "experts.up_proj" in checkpoint and reads_correctly(files.folder, files)
    with pytest.raises(FileNotFoundError, match=home):
        checkpoint["experts.up_proj"]


def test_hub_shards_are_fetched_once_and_when_needed(sample, monkeypatch):
    files = sample("deepseek_float")
    homes, fetched = files.shard(), serve(files.folder, monkeypatch)
    checkpoint = mx.open_checkpoint("owner/model")
    assert "o.weight" in checkpoint and fetched == ["config.json", INDEX]
    assert checkpoint["o.weight"].shape == checkpoint["o.weight"].shape == (16, 64)
    assert fetched[2:] == [homes["o.weight"], homes["o.weight_scale_inv"]]


@pytest.mark.parametrize("name", ["modelslim_mixed", "modelslim_bfloat16"])
def test_modelslim_on_the_hub(sample, monkeypatch, name):
    serve(sample(name).folder, monkeypatch)
    assert mx.open_checkpoint("owner/model")["static.weight"].shape == (10, 64)


def test_unknown_scheme_costs_no_download_of_weights(sample, monkeypatch):
    files = sample("deepseek_float")
    files.configure("config.json", "quantization_config/quant_method", "gptq")
    fetched = serve(files.folder, monkeypatch)
    with pytest.raises(ValueError, match="'gptq'"):
        mx.open_checkpoint("owner/model")
    assert fetched == ["config.json"]


@pytest.mark.parametrize("home", ["../x.safetensors", "a/../../x", "{}/x.safetensors", "..\\x", "C:x"])
def test_index_cannot_lead_outside_the_folder(sample, tmp_path, home):
    files = sample("deepseek_float")
    files.shard()
    files.configure(INDEX, "weight_map/o.weight", home.format(tmp_path))
    with pytest.raises(ValueError, match="outside the checkpoint's folder"):
        mx.open_checkpoint(files.folder)


def test_index_that_names_the_wrong_shard(sample):
    files = sample("deepseek_float")
    files.configure(INDEX, "weight_map/o.weight", files.shard()["experts.up_proj"])
    with pytest.raises(ValueError, match=r"should hold 'o\.weight'"):
        mx.open_checkpoint(files.folder)["o.weight"]


def test_folder_of_links_as_in_the_hubs_cache(sample, tmp_path):
    files, snapshot = sample("deepseek_float"), tmp_path / "snapshot"
    files.shard()
    snapshot.mkdir()
    for number, file in enumerate(list(files.folder.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(tmp_path / f"blob{number}"))
    assert reads_correctly(snapshot, files) and reads_correctly(snapshot / INDEX, files)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_nested_config_saved_on_windows(sample, encoding):
    files = sample("deepseek_float")
    config = files.folder / "config.json"
    nested = {"text_config": json.loads(config.read_text()), "quantization_config": None}
    config.write_text(json.dumps(nested, indent=2), encoding, newline="\r\n")
    assert reads_correctly(files.folder, files)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid JSON"), ("[]", "JSON object"), ("version https://git-lfs", "lfs pull")],
)
def test_damaged_config(sample, text, message):
    files = sample("deepseek_float")
    (files.folder / "config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"config\.json .*{message}"):
        mx.open_checkpoint(files.folder)


def test_plain_tensors_outlive_their_file_and_the_working_folder(tmp_path, monkeypatch):
    file = tmp_path / "w.safetensors"
    save_file({"w": torch.ones(4, 4), "mask": torch.ones(2, 2).byte()}, file)
    monkeypatch.chdir(tmp_path)
    checkpoint = mx.open_checkpoint("w.safetensors")
    monkeypatch.chdir(tmp_path.parent)
    checkpoint["w"].zero_()
    w = checkpoint["w"]
    assert checkpoint["mask"].dtype == torch.uint8
    file.write_bytes(b"")
    assert w.sum() == 16
    with pytest.raises(ValueError, match="truncated"):
        checkpoint["w"]


def test_wrong_source(tmp_path):
    with pytest.raises(TypeError, match="a path or a hub id"):
        mx.open_checkpoint(None)
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        mx.open_checkpoint(tmp_path / "absent")


@pytest.mark.parametrize("is_folder", [False, True])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.gguf", b"GGUF\x03" + bytes(19), "is a GGUF file"),
        ("pytorch_model.bin", b"PK\x03\x04", "torch.save"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, name, content, message, is_folder):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        mx.open_checkpoint(tmp_path if is_folder else tmp_path / name)


def test_a_mistyped_folder_is_not_taken_for_a_hub_id():
    with pytest.raises(FileNotFoundError, match=r"^no such file or folder: '\./absent'\.$"):
        mx.open_checkpoint("./absent")
