"""Where a checkpoint's files are: on disk, or on the Hugging Face Hub."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".gguf")
# How files begin that are often taken for safetensors.
_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    b"GGUF": "a GGUF file, and only safetensors can be read. Use the model's safetensors release",
    b"PK\x03\x04": "a zip archive, as torch.save writes, and not a safetensors file",
}

Header = dict[str, tuple[str, list[int]]]
"""The dtype, as safetensors names it, and the shape of each tensor in a file."""


@attrs.frozen
class Local:
    """A folder, or one safetensors file or shard index in a folder."""

    path: Path
    folder: Path

    def __str__(self) -> str:
        return str(self.path)

    def find(self, filename: str) -> Path | None:
        file = self.folder / filename
        return file if file.is_file() else None

    def missing(self, filename: str) -> FileNotFoundError:
        return FileNotFoundError(f"{self.folder} has no file {filename}. Finish downloading the checkpoint.")


@attrs.frozen
class Hub:
    """A model whose files are downloaded when they are first asked for."""

    model: str

    def __str__(self) -> str:
        return self.model

    @contextlib.contextmanager
    def _request(self) -> Iterator[Any]:
        """The hub's client. A file that the model lacks ends the block without an error."""
        try:
            import huggingface_hub
            from huggingface_hub.errors import EntryNotFoundError
        except ImportError as error:
            raise ImportError(
                f"{self} is not a local path, and reading from the hub needs the `hub` extra. "
                "Run `pip install huggingface_hub`."
            ) from error
        try:
            yield huggingface_hub
        except EntryNotFoundError:
            pass
        except Exception as error:  # the client also raises its HTTP library's errors, with no common base
            raise OSError(f"{self} is not a local path, and the hub request failed: {error}") from error

    def find(self, filename: str) -> Path | None:
        with self._request() as hub:
            return Path(hub.hf_hub_download(self.model, filename))
        return None

    def header(self, filename: str) -> Header | None:
        """Fetches only the start of the file."""
        with self._request() as hub:
            tensors = hub.parse_safetensors_file_metadata(self.model, filename).tensors
            return {name: (info.dtype, info.shape) for name, info in tensors.items()}
        return None

    def missing(self, filename: str) -> FileNotFoundError:
        return FileNotFoundError(
            f"cannot get {filename} of {self}: the model has no such file, or the hub is out of reach "
            "and the file is not cached."
        )


Source = Local | Hub


def locate(source: str | os.PathLike[str]) -> Source:
    """A path that exists wins over a hub id."""
    path = Path(os.path.expanduser(source)).absolute()  # files are read later, perhaps after a chdir
    if path.is_file():
        return Local(path, path.parent)
    if source and path.is_dir():
        return Local(path, path)
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and path.suffix not in _FILE_SUFFIXES:
        return Hub(source)
    is_path = not isinstance(source, str) or source.startswith((".", "~")) or os.path.isabs(source)
    hint = "" if is_path or path.suffix in _FILE_SUFFIXES else " A hub id has the form owner/model."
    raise FileNotFoundError(f"no such file or folder: {os.fspath(source)!r}.{hint}")


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        check_signature(file)
        raise ValueError(f"{file} is not valid JSON: {error}.") from error


def check_signature(file: Path) -> None:
    with file.open("rb") as stream:
        start = stream.read(max(map(len, _SIGNATURES)))
    for signature, cause in _SIGNATURES.items():
        if start.startswith(signature):
            raise ValueError(f"{file} is {cause}.")
