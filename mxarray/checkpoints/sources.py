"""Where a checkpoint's files are: on disk, or on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

import attrs

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".gguf")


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

    def find(self, filename: str) -> Path | None:
        try:
            import huggingface_hub
            from huggingface_hub.errors import EntryNotFoundError
        except ImportError as error:
            raise ImportError(
                f"{self} is not a local path, and reading from the hub needs the `hub` extra. "
                "Run `pip install huggingface_hub`."
            ) from error
        try:
            return Path(huggingface_hub.hf_hub_download(self.model, filename))
        except EntryNotFoundError:
            return None
        except Exception as error:  # the client also raises its HTTP library's errors, with no common base
            raise OSError(f"{self} is not a local path, and the hub request failed: {error}") from error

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
    raise FileNotFoundError(
        f"no such file or folder: {os.fspath(source)!r}. A hub id is a string of the form owner/model."
    )


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        check_downloaded(file)
        raise ValueError(f"{file} is not valid JSON: {error}.") from error


def check_downloaded(file: Path) -> None:
    pointer = b"version https://git-lfs"
    with file.open("rb") as stream:
        if stream.read(len(pointer)) == pointer:
            raise ValueError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
