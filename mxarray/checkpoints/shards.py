"""The tensors of a checkpoint as they are stored, in one safetensors file or many."""

import difflib
import functools
from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import Any

import safetensors
import torch

from mxarray.checkpoints.sources import Header, Hub, Local, Source, check_signature, read_json

_USUAL_FILES = ("model.safetensors", "quant_model_weights.safetensors")
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Shards:
    """Knows every stored name. With an index, a shard is not touched until one of its tensors is read.

    With `headers_only`, the outlines of a hub model come from requests for its shards' first bytes.
    """

    def __init__(self, source: Source, headers_only: bool = False) -> None:
        self.source, self._headers_only = source, headers_only
        # Parsing a header for each tensor would be quadratic. A weight's parts may straddle two shards.
        self._open = functools.lru_cache(maxsize=2)(lambda file, _version: _open(file))
        self._header = functools.cache(self._read_header)
        self._find = functools.cache(source.find)  # asking the hub is a request
        self._homes: dict[str, list[str]] = {}
        for entry in self._entries():
            is_index = entry.endswith(".json")
            homes = _index(self._file(entry)) if is_index else dict.fromkeys(self._header(entry) or (), entry)
            for name, home in homes.items():
                self._homes.setdefault(name, []).append(home)
        if not self._homes:
            raise ValueError(f"{source} holds no tensors.")
        self.names = self._homes.keys()

    def _entries(self) -> list[str]:
        """One index, or the files to list."""
        source = self.source
        if isinstance(source, Local) and source.path != source.folder:
            return [source.path.name]
        for usual in _USUAL_FILES:
            if self._find(index := f"{usual}.index.json"):
                return [index]
        if isinstance(source, Local):
            return _listed(source.folder)
        for usual in _USUAL_FILES:
            if self._header(usual) is not None:
                return [usual]
        raise source.missing(_USUAL_FILES[0])

    def _file(self, filename: str) -> Path:
        if (file := self._find(filename)) is None:
            self._find.cache_clear()  # it may yet arrive
            raise self.source.missing(filename)
        return file

    def _tensors(self, file: Path) -> Any:
        status = file.stat()
        return self._open(file, (status.st_ino, status.st_size, status.st_mtime_ns))

    def _read_header(self, filename: str) -> Header | None:
        if self._headers_only and isinstance(self.source, Hub):
            return self.source.header(filename)
        if (file := self._find(filename)) is None:
            return None
        tensors = self._tensors(file)
        slices = {name: tensors.get_slice(name) for name in tensors.offset_keys()}
        return {name: (part.get_dtype(), part.get_shape()) for name, part in slices.items()}

    def _home(self, name: str) -> str:
        home, *others = self._homes[name]
        if others:
            raise ValueError(f"both {home} and {others[0]} in {self.source} hold {name!r}. Pass one of them.")
        return home

    def outline(self, name: str) -> torch.Tensor:
        """A meta tensor with the stored dtype and shape."""
        home = self._home(name)
        if (header := self._header(home)) is None:
            raise self.source.missing(home)
        if name not in header:
            raise ValueError(f"{home} in {self.source} should hold {name!r}, but its header does not.")
        dtype, shape = header[name]
        if dtype not in _DTYPES:
            raise ValueError(f"cannot read the dtype {dtype} of {name!r}.")
        return torch.empty(shape, dtype=_DTYPES[dtype], device="meta")

    def read(self, name: str) -> torch.Tensor:
        file = self._file(self._home(name))
        try:
            tensor: torch.Tensor = self._tensors(file).get_tensor(name)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{file} should hold {name!r}, but reading it failed ({error}).") from error
        return tensor


def _listed(folder: Path) -> list[str]:
    # macOS leaves a ._NAME beside each file that it copies to a foreign disk.
    if files := sorted(folder.glob("[!.]*.safetensors")):
        return [file.name for file in files]
    for other in sorted([*folder.glob("[!.]*.gguf"), *folder.glob("pytorch_model*.bin")]):
        check_signature(other)
    raise FileNotFoundError(f"{folder} holds no .safetensors file.")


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
    """Not mapped: a mapped tensor changes with its file, and a copy of it would be resident twice."""
    try:
        return safetensors.safe_open(file, framework="pt", backend="pread")
    except safetensors.SafetensorError as error:
        check_signature(file)
        raise ValueError(f"{file} is truncated or is not a safetensors file ({error}).") from error


def some_of(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def not_found(name: str, names: Collection[str], source: Source) -> str:
    """The message for a wrong name."""
    close = difflib.get_close_matches(name, names) or sorted(key for key in names if name in key)[:3]
    hint = f"Close names: {', '.join(close)}." if close else f"It holds {some_of(names)}."
    return f"{source} has no tensor {name!r}. {hint}"
