"""Reading one tensor of a safetensors checkpoint, from disk or from the Hugging Face Hub."""

import contextlib
import difflib
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch

from mxarray.cli.arguments import CommandError

_INDEX = "model.safetensors.index.json"
_UNSHARDED = "model.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".gguf")
_LFS_POINTER = b"version https://git-lfs"


def read_tensor(source: str, name: str | None) -> torch.Tensor:
    """The tensor `name` of a file, a shard index, a folder or a hub id. No other tensor is read.

    Without a name, the error lists some to choose from.
    """
    try:
        file = _locate(source, name)
        with _opened(file) as tensors:
            tensor: torch.Tensor = tensors.get_tensor(_known(name, tensors.keys(), source))
    except OSError as error:
        raise CommandError(f"cannot read {source}: {error}") from error
    return tensor


def _locate(source: str, name: str | None) -> Path:
    path = Path(source)
    if path.is_file():
        return path.parent / _shard(path, name, source) if path.suffix == ".json" else path
    if source and path.is_dir():
        return _in_folder(path, name)
    if _HUB_ID.fullmatch(source) and path.suffix not in _FILE_SUFFIXES:
        return _on_hub(source, name)
    raise CommandError(f"no such file or folder: {source!r}. A hub id has the form owner/model.")


def _in_folder(folder: Path, name: str | None) -> Path:
    if (folder / _INDEX).exists():
        return folder / _shard(folder / _INDEX, name, str(folder))
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise CommandError(f"{folder} holds no .safetensors file.")
    homes: dict[str, list[Path]] = {}
    for file in files:
        with _opened(file) as tensors:
            for key in tensors.offset_keys():
                homes.setdefault(key, []).append(file)
    first, *others = homes[_known(name, homes, str(folder))]
    if others:
        raise CommandError(f"both {first} and {others[0]} hold {name!r}. Pass one of them as --weights.")
    return first


def _on_hub(model: str, name: str | None) -> Path:
    if name is None:  # listing the names could cost a download of the whole model
        raise CommandError("--weights needs --tensor NAME.")
    index = _download(model, _INDEX)
    filename = _UNSHARDED if index is None else _shard(index, name, model)
    file = _download(model, filename)
    if file is None:
        raise CommandError(
            f"cannot get {filename} of {model}: the model has no such file, or the hub is out of reach "
            "and the file is not cached."
        )
    return file


def _download(model: str, filename: str) -> Path | None:
    """One file of a model, or None if it is not to be had."""
    try:
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError as error:
        raise CommandError(
            f"{model} is not a local path, and reading from the hub needs the `hub` extra. "
            "Run `pip install huggingface_hub`."
        ) from error
    try:
        return Path(huggingface_hub.hf_hub_download(model, filename))
    except EntryNotFoundError:
        return None
    except Exception as error:  # the client also raises its HTTP library's errors, which have no common base
        raise CommandError(f"{model} is not a local path, and the hub request failed: {error}") from error


def _shard(index: Path, name: str | None, source: str) -> str:
    """The name of the file that holds a tensor, according to a shard index."""
    try:
        content = json.loads(index.read_bytes())
    except ValueError as error:
        raise CommandError(f"{index} is not valid JSON: {error}.") from error
    shards = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
        raise CommandError(f"{index} is not a shard index: it needs a weight_map from tensors to files.")
    return str(shards[_known(name, shards, source)])


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CommandError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    try:
        with safetensors.safe_open(file, framework="pt") as tensors:
            yield tensors
    except safetensors.SafetensorError as error:
        raise CommandError(f"{file} is truncated or is not a safetensors file ({error}).") from error


def _known(name: str | None, names: Collection[str], source: str) -> str:
    if name is not None and name in names:
        return name
    if not names:
        raise CommandError(f"{source} holds no tensors.")
    some = ", ".join(sorted(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    if name is None:
        raise CommandError(f"--weights needs --tensor NAME. {source} holds {some}.")
    close = difflib.get_close_matches(name, names) or sorted(key for key in names if name in key)[:3]
    hint = f"Close names: {', '.join(close)}." if close else f"It holds {some}."
    raise CommandError(f"{source} has no tensor {name!r}. {hint}")
