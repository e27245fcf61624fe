"""The tensors of a checkpoint as they are stored, in one safetensors file or many."""

import difflib
import functools
from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import Any

import safetensors
import torch

from mxarray.checkpoints.sources import Local, Source, check_downloaded, read_json

_USUAL_FILES = ("model.safetensors", "quant_model_weights.safetensors")


class Shards:
    """Knows every stored name. With an index, a shard is not touched until one of its tensors is read."""

    def __init__(self, source: Source) -> None:
        self.source = source
        # Parsing a header for each tensor would be quadratic. A weight's parts may straddle two shards.
        self._open = functools.lru_cache(maxsize=2)(lambda file, _version: _open(file))
        self._homes: dict[str, list[str]] = {}
        self._files = {file.name: file for file in _entry_files(source)}  # asking the hub is a request
        for file in self._files.values():
            homes = _index(file) if file.suffix == ".json" else dict.fromkeys(_open(file).keys(), file.name)
            for name, home in homes.items():
                self._homes.setdefault(name, []).append(home)
        if not self._homes:
            raise ValueError(f"{source} holds no tensors.")
        self.names = self._homes.keys()

    def read(self, name: str) -> torch.Tensor:
        home, *others = self._homes[name]
        if others:
            raise ValueError(f"both {home} and {others[0]} in {self.source} hold {name!r}. Pass one of them.")
        file = self._files.get(home) or self.source.find(home)
        if file is None:
            raise self.source.missing(home)
        self._files[home] = file
        status = file.stat()
        tensors = self._open(file, (status.st_ino, status.st_size, status.st_mtime_ns))
        try:
            mapped: torch.Tensor = tensors.get_tensor(name)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{file} should hold {name!r}, but reading it failed ({error}).") from error
        return mapped.clone()  # a mapped tensor would change with the file


def _entry_files(source: Source) -> list[Path]:
    """One index, or the files to list."""
    if isinstance(source, Local) and source.path != source.folder:
        return [source.path]
    for usual in _USUAL_FILES:
        if index := source.find(f"{usual}.index.json"):
            return [index]
    if isinstance(source, Local):
        # macOS leaves a ._NAME beside each file that it copies to a foreign disk.
        if files := sorted(source.folder.glob("[!.]*.safetensors")):
            return files
        raise FileNotFoundError(f"{source} holds no .safetensors file.")
    for usual in _USUAL_FILES:
        if file := source.find(usual):
            return [file]
    raise source.missing(_USUAL_FILES[0])


def _index(file: Path) -> dict[str, str]:
    content = read_json(file)
    homes = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise ValueError(f"{file} is not a shard index: it needs a weight_map from tensors to files.")
    for home in set(homes.values()):
        # Judged by its text, with either slash, because the hub's cache is made of links that do lead out.
        path = PureWindowsPath(home)
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{file} names the shard {home!r}, which is outside the checkpoint's folder.")
    return homes


def _open(file: Path) -> Any:
    check_downloaded(file)
    try:
        return safetensors.safe_open(file, framework="pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is truncated or is not a safetensors file ({error}).") from error


def some_of(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def not_found(name: str, names: Collection[str], source: Source) -> str:
    """The message for a wrong name."""
    close = difflib.get_close_matches(name, names) or sorted(key for key in names if name in key)[:3]
    hint = f"Close names: {', '.join(close)}." if close else f"It holds {some_of(names)}."
    return f"{source} has no tensor {name!r}. {hint}"
