"""`mxarray compare`, as a user runs it."""

import json
import re
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import save_file

import mxarray as mx
from mxarray.cli import devices, main, measures, steps
from mxarray.cli.layer import layer_around, skewed_routing, synthetic_weights

NAME = "layers.0.experts.weight"
INDEX = "model.safetensors.index.json"
QUICK = ("--tokens", "96", "--repeats", "1", "--recipe", "mxfp8")


def weights(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def row(out, recipe="mxfp8"):
    (line,) = (line for line in out.splitlines() if line.startswith(f"{recipe} "))
    y, dx, dw, saved, share, _, _ = map(float, re.findall(r"(?<= )[\d.]+", line.replace(",", "")))
    return {"snr": (y, dx, dw), "saved": saved, "share": share}


@pytest.fixture
def compare(capsys):
    def run(*arguments):
        assert main(["compare", *QUICK, *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def refused(capsys):
    def run(*arguments):
        assert main(["compare", *map(str, arguments)]) == 2
        out, err = capsys.readouterr()
        assert out == "" and err.startswith("mxarray: error: ") and err.count("\n") == 1
        return err

    return run


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({NAME: weights(4, 32, 64), "norm": weights(64)}, path)
    return path


@pytest.fixture
def sharded(tmp_path):
    """A checkpoint whose other shard cannot be read."""
    save_file({NAME: weights(4, 32, 64)}, tmp_path / "b.safetensors")
    (tmp_path / "a.safetensors").write_text("damaged")
    shards = {"norm": "a.safetensors", NAME: "b.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": shards}))
    return tmp_path


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Serves `tmp_path` as the model owner/model, and lists the files fetched."""
    fetched = []

    def download(model, filename):
        if model != "owner/model":
            raise OSError("404 Client Error.\n\nRepository Not Found")
        if not (tmp_path / filename).exists():
            raise EntryNotFoundError(filename)
        fetched.append(filename)
        return str(tmp_path / filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return fetched


def test_default_run_reports_every_recipe():
    out = subprocess.check_output([sys.executable, "-m", "mxarray", "compare"], text=True)
    assert re.search(r"Weights: +synthetic", out) and "2 experts are empty" in out
    assert all(min(row(out, name)["snr"]) > 5 for name in mx.recipes.__all__)
    assert all(27 < snr < 30 for snr in row(out)["snr"])
    assert 0.5 < row(out)["share"] <= 0.53


def test_exit_status_reaches_the_shell():
    result = subprocess.run([sys.executable, "-m", "mxarray"], capture_output=True, text=True)
    assert result.returncode == 2 and "required: command" in result.stderr


def test_new_recipes_can_be_chosen_and_get_a_key(compare, file, monkeypatch):
    keys = []

    def recording(x, axis, groups, key):
        keys.append(key)
        return mx.quantize(x, mx.mxfp4, axis, groups=groups)

    recipe = mx.recipes.mxfp8.replace(wgrad=mx.Dot(recording, recording))
    monkeypatch.setattr(mx.recipes, "coarse", recipe, raising=False)
    monkeypatch.setattr(mx.recipes, "__all__", [*mx.recipes.__all__, "coarse"])
    assert "coarse" not in compare("--weights", file, "--tensor", NAME)
    out = compare("--weights", file, "--tensor", NAME, "--recipe", "coarse")
    fine, coarse = row(out)["snr"], row(out, "coarse")["snr"]
    assert coarse[:2] == fine[:2] and coarse[2] < fine[2] - 6
    assert keys and all(key is not None for key in keys)


def test_file_is_read_as_gnk_unless_told_otherwise(compare, file):
    out = compare("--weights", file, "--tensor", NAME)
    assert "G=4, K=64, N=32, T=96" in out and "Activations: synthetic" in out and "padded" not in out
    assert "G=4, K=32, N=64" in compare("--weights", file, "--tensor", NAME, "--stored", "KN")


@pytest.mark.parametrize("stored", ["NK", "KN"])
@pytest.mark.parametrize("shape", [(64, 32), (3, 33, 50), (2, 1, 40), (2, 40, 1), (2, 1, 1)], ids=str)
def test_matrices_and_unaligned_shapes(compare, file, shape, stored):
    save_file({NAME: weights(*shape).float()}, file)
    out = compare("--weights", file, "--tensor", NAME, "--stored", stored)
    assert min(row(out)["snr"]) > 15 and "rounded from float32" in out
    assert ("zero-padded" in out) == (len(shape) == 3)


def test_folder_without_an_index(compare, refused, file):
    save_file({"other": weights(8, 8), "norm": weights(8)}, file.with_name("a.safetensors"))
    assert "G=4, K=64" in compare("--weights", file.parent, "--tensor", NAME)
    assert "Pass one of them" in refused("--weights", file.parent, "--tensor", "norm")


@pytest.mark.parametrize("entry", ["", INDEX])
def test_only_the_tensors_shard_is_opened(compare, sharded, entry):
    assert "G=4, K=64" in compare("--weights", sharded / entry, "--tensor", NAME)


def test_only_the_tensors_shard_is_downloaded(compare, sharded, downloads):
    assert "G=4, K=64" in compare("--weights", "owner/model", "--tensor", NAME)
    assert downloads == [INDEX, "b.safetensors"]


def test_unsharded_hub_model(compare, file, downloads):
    assert "G=4, K=64" in compare("--weights", "owner/model", "--tensor", NAME)
    assert downloads == [file.name]


def test_hub_failures(refused, downloads, monkeypatch):
    assert "Repository Not Found" in refused("--weights", "owner/typo", "--tensor", NAME)
    assert "cannot get model.safetensors" in refused("--weights", "owner/model", "--tensor", NAME)
    assert "needs --tensor" in refused("--weights", "owner/model")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "`hub` extra" in refused("--weights", "owner/model", "--tensor", NAME)


@pytest.mark.parametrize("source", ["", "absent", "absent/model.safetensors", "./absent/folder"])
def test_missing_path_is_not_taken_for_a_hub_id(refused, downloads, source):
    assert "no such file or folder" in refused("--weights", source, "--tensor", NAME)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"PK\x03\x04 some other kind of file", "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\nsize 5\n", "git lfs pull"),
    ],
)
def test_damaged_file(refused, file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    assert message in refused("--weights", file, "--tensor", NAME)


def test_damaged_folder(refused, tmp_path):
    arguments = ("--weights", tmp_path, "--tensor", NAME)
    assert "no .safetensors file" in refused(*arguments)
    for content, message in [
        ("{", "not valid JSON"),
        ("[]", "not a shard index"),
        (json.dumps({"weight_map": {NAME: 3}}), "not a shard index"),
        (json.dumps({"weight_map": {NAME: "absent.safetensors"}}), "absent.safetensors"),
    ]:
        (tmp_path / INDEX).write_text(content)
        assert message in refused(*arguments)


def test_wrong_or_missing_name_gets_suggestions(refused, file):
    for guess in ("layer.0.expert.weight", "exp"):
        assert f"Close names: {NAME}." in refused("--weights", file, "--tensor", guess)
    assert f"holds {NAME}, norm" in refused("--weights", file, "--tensor", "zzz")
    assert f"holds {NAME}, norm" in refused("--weights", file)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(8, 8, dtype=torch.int8), "int8"),
        (torch.ones(8, 8).to(torch.float8_e4m3fn), "float8_e4m3fn"),
        (torch.ones(8), "2-D or 3-D"),
        (torch.ones(2, 2, 8, 8), "2-D or 3-D"),
        (torch.ones(0, 8), "non-empty"),
        (torch.zeros(8, 8), "all zeros"),
        (torch.tensor([[1, torch.nan]]), "not finite"),
        (torch.tensor([[1, 1e300]], dtype=torch.float64), "not finite"),
    ],
)
def test_unusable_tensor(refused, file, tensor, message):
    save_file({NAME: tensor}, file)
    assert message in refused("--weights", file, "--tensor", NAME)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tensor w", "needs --weights"),
        ("--stored NK", "needs --weights"),
        ("--recipe fp1", "mxfp8"),
        ("--tokens 0", "positive integer"),
        ("--repeats x", "positive integer"),
        ("--tokens 8 --tokens 9", "only once"),
        ("--device abacus", "--device abacus cannot be used here"),
        ("--device npu", "torch_npu is not installed"),
        ("--device meta --model absent", "--device meta cannot be used here"),
        ("--colour", "unrecognized"),
    ],
)
def test_bad_options(refused, arguments, message):
    assert message in refused(*arguments.split())


def test_routing_is_skewed_and_uses_every_token():
    counts = skewed_routing(32, 3584).counts
    assert counts.sum() == 3584 and (counts == 0).sum() == 8 and counts.max() > 4 * counts.median()


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize(("k", "n"), [(32, 16), (33, 10)])
def test_timed_baseline_computes_the_exact_step(k, n, tokens):
    layer = layer_around(synthetic_weights(4, k, n), tokens)
    y, dx, dw = steps.unquantized(layer)["float32"]()
    torch.testing.assert_close((y[:, :n], dx[:, :k], dw[:, :k, :n]), steps.exact(layer)())


def test_snr_is_in_decibels():
    assert measures.snr(torch.ones(9), torch.full((9,), 1.01)) == pytest.approx(40, abs=1e-3)


def test_saved_bytes_count_each_storage_once():
    x = torch.ones(4, 4)
    assert measures.run_counting_saved_bytes(steps.Step(torch.mul, x, x.clone(), x))[1] == 2 * x.nbytes
    assert measures.run_counting_saved_bytes(steps.Step(torch.mul, x, x.mT, x))[1] == x.nbytes


def test_timed_functions_take_turns_after_a_warm_up():
    calls = []
    seconds = measures.median_seconds({"a": lambda: calls.append("a"), "b": lambda: calls.append("b")}, 2)
    assert "".join(calls) == "ababab" and list(seconds) == ["a", "b"]


def test_a_time_includes_the_wait_for_the_device(monkeypatch):
    events, device = [], torch.device("meta")
    monkeypatch.setattr(devices, "synchronize", events.append)
    monkeypatch.setattr(measures.time, "perf_counter", lambda: events.append("clock") or 0)
    measures.median_seconds({"a": lambda: events.append("a")}, 1, device)
    assert events == ["a", device, "clock", "a", device, "clock"]


def test_the_device_is_named_when_it_is_given(compare, file):
    default, given = (
        compare("--weights", file, "--tensor", NAME, *more) for more in ([], ["--device", "cpu"])
    )
    assert default.startswith("Weights:") and given.startswith("Device:      cpu (")
    assert row(default) == row(given)


def test_a_device_without_a_grouped_product_multiplies_expert_by_expert():
    layer = layer_around(synthetic_weights(4, 33, 10), 37)
    product, step = steps.accelerator_baseline(layer)
    assert product == "per-expert torch.matmul"
    assert all(40 < measures.snr(*pair) < 70 for pair in zip(steps.exact(layer)(), step(), strict=True))
