import collections
import json
import os

import numpy as np
import pytest
import safetensors.torch
import torch

import mxarray as mx
from tests.files.samples import library_values, ramp


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def rewrite(path, tensors=(), **changes):
    metadata = safetensors.safe_open(path, "pt").metadata()
    metadata |= {f"mxarray.{name}": text for name, text in changes.items()}
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()) | dict(tensors), path, metadata)


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (
            mx.Dot(None, mx.Quantizer(mx.mxfp4, torch.std)),
            r"\['a'\]\['rhs'\]\['scale_rule'\] is the function",
        ),
        (torch.nn.ReLU(), "state_dict"),
        (collections.namedtuple("Pair", "a")(1), "type Pair"),
        (np.array(["text"]), "number type"),
        (np.ma.array([1]), "mask"),
        (torch.eye(2).to_sparse(), "to_dense"),
        (torch.empty(2, device="meta"), "holds values"),
        ({torch.ones(1): 1}, "keys"),
        (cycle(), "holds itself"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(path, value, message):
    mx.save(path, 1)
    with pytest.raises((TypeError, ValueError), match=message):
        mx.save(path, {"a": value})
    assert mx.load(path) == 1 and list(path.parent.iterdir()) == [path]


def test_an_interrupted_write_leaves_the_old_file(path, monkeypatch):
    def interrupted(tensors, temporary, metadata):
        temporary.write_bytes(b"half")
        raise KeyboardInterrupt

    mx.save(path, 1)
    monkeypatch.setattr(safetensors.torch, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mx.save(path, 2)
    assert mx.load(path) == 1 and list(path.parent.iterdir()) == [path]


def test_permissions_and_links_are_as_for_any_file(path):
    other, link = path.with_name("other"), path.with_name("link")
    other.touch()
    mx.save(path, 1)
    assert path.stat().st_mode == other.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    mx.save(link, 2)
    assert link.is_symlink() and mx.load(path) == 2 and os.stat(path).st_mode & 0o777 == 0o640


def test_wrong_paths(path):
    with pytest.raises(TypeError, match="first argument must be a path"):
        mx.save({}, path)
    with pytest.raises(FileNotFoundError, match="folder"):
        mx.save(path / "below", 1)
    with pytest.raises(OSError, match="regular file"):
        mx.save(path.parent, 1)
    with pytest.raises(FileNotFoundError):
        mx.load(path)
    with pytest.raises(IsADirectoryError, match="open_checkpoint"):
        mx.load(path.parent)


def test_every_truncation(path):
    mx.save(path, ramp(3))
    whole = path.read_bytes()
    for data in [*(whole[:size] for size in range(len(whole))), whole + b"\n", b"\xff" * 8 + whole[8:]]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match="truncated"):
            mx.load(path)


def test_files_of_other_programs(path):
    safetensors.torch.save_file({"w": ramp(2)}, path)
    with pytest.raises(ValueError, match=r"mx\.open_checkpoint"):
        mx.load(path)
    torch.save(ramp(2), path)
    with pytest.raises(ValueError, match=r"torch\.load"):
        mx.load(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="LFS"):
        mx.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": "3"}, "version 3.*Upgrade"),
        ({"tree": "{"}, "not JSON"),
        ({"tree": "[" * 100 + "]" * 100}, "64 levels"),
        ({"tree": "[" * 100_000 + "]" * 100_000}, "64 levels"),
        ({"tree": '{"type":"Module"}'}, "unknown type"),
        ({"tree": "1"}, "leaves out"),
        ({"tensors": {"scales": ramp(2)}}, "should hold uint8"),
        ({"tensors": {"scales": torch.zeros(2, 2, dtype=torch.uint8)}}, "needs scales of shape"),
        ({"tensors": {"groups.ends": torch.tensor([3, 1, 18])}}, "must not decrease"),
        ({"tensors": {"groups.ends": torch.tensor([3, 3, 99])}}, "must fit"),
    ],
)
def test_inconsistent_files(path, changes, message):
    mx.save(path, library_values()["grouped"])
    rewrite(path, **changes)
    with pytest.raises(ValueError, match=message):
        mx.load(path)


@pytest.mark.parametrize("name", ["tiled", "grouped", "prepared", "weights", "cache"])
def test_any_wrong_field_is_refused_before_a_tensor_is_copied(path, name, monkeypatch):
    mx.save(path, library_values()[name])
    node = json.loads(safetensors.safe_open(path, "pt").metadata()["mxarray.tree"])
    clone = torch.Tensor.clone

    def no_copy(tensor, **options):
        assert tensor.is_meta or tensor.numel() == 1
        return clone(tensor, **options)

    monkeypatch.setattr(torch.Tensor, "clone", no_copy)
    for field in node:
        for wrong in ("x", -(2**40), [], {"type": "tuple", "items": [2**40, 2**40]}):
            rewrite(path, tree=json.dumps(node | {field: wrong}))
            with pytest.raises(ValueError, match="inconsistent"):
                mx.load(path)
