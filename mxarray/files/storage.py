"""Writing and reading the safetensors file."""

import contextlib
import errno
import functools
import json
import os
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from mxarray.core.errors import describe
from mxarray.files.tree import MAX_DEPTH, Decoder, Encoder
from mxarray.files.values import VERSION, MissingClass

_VERSION_KEY, _TREE_KEY = "mxarray.version", "mxarray.tree"
_MAX_HEADER = 100_000_000  # safetensors reads no more


def _as_path(operation: str, path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{operation}: the first argument must be a path, got {describe(path)}.")
    return Path(path)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A temporary file that takes the place of `path`, or of what it links to, if the block succeeds."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"save: the folder of {path} does not exist. Create it first.")
    if target.exists() and not target.is_file():
        raise OSError(f"save: needs the path of a regular file, but {path} is a folder or a device.")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "save: the file is read-only", str(path))
    temporary = target.with_name(f".mxarray-{uuid.uuid4().hex}.tmp")
    temporary.touch(exist_ok=False)
    try:
        mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)  # safetensors may have made it private
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write a tree of tensors, arrays, plain Python values and mxarray's values to a safetensors file.

    The file appears whole or not at all. Gradients are left behind, and functions are refused.
    """
    import safetensors.torch

    path, encoder = _as_path("save", path), Encoder()
    text = json.dumps(encoder.encode(tree), separators=(",", ":"), allow_nan=False)
    metadata = {"format": "pt", _VERSION_KEY: str(encoder.version), _TREE_KEY: text}
    if len(text) > _MAX_HEADER:
        raise ValueError(
            f"save: all but the arrays must fit in 100 MB, got {len(text)} bytes. "
            "Turn long lists into tensors."
        )
    with _replacing(path) as temporary:
        try:
            safetensors.torch.save_file(encoder.tensors, temporary, metadata)
            with safetensors.safe_open(temporary, "pt"):  # some versions write headers that they cannot read
                pass
        except safetensors.SafetensorError as error:
            raise OSError(f"save: could not write {path}, which is unchanged: {error}") from error


def _open(path: Path) -> Any:
    import safetensors

    if path.is_dir():
        raise IsADirectoryError(f"load: needs a file, but {path} is a folder. Try mx.open_checkpoint.")
    with path.open("rb") as file:
        start = file.read(24)
    try:
        return safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        cause = f"is truncated, damaged or not a safetensors file ({error})"
        if start.startswith(b"PK\x03\x04"):
            cause = "is a zip archive. Unpack it, or if torch.save wrote it, use torch.load"
        elif start.startswith(b"version https://git-lfs"):
            cause = "is a Git LFS pointer. Fetch the file with git lfs pull"
        raise ValueError(f"load: {path} {cause}.") from error


def _nodes(path: Path, metadata: dict[str, str]) -> Any:
    if _VERSION_KEY not in metadata:
        raise ValueError(
            f"load: {path} is a safetensors file that mx.save did not write. Read it with mx.open_checkpoint."
        )
    if metadata[_VERSION_KEY] not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"load: {path} has format version {metadata[_VERSION_KEY]:.20}, but this mxarray reads up "
            "to version "
            f"{VERSION}. Upgrade mxarray."
        )
    try:
        return json.loads(metadata.get(_TREE_KEY, ""))
    except RecursionError:
        raise ValueError(f"load: {path} is nested more than {MAX_DEPTH} levels deep.") from None
    except ValueError as error:
        raise ValueError(f"load: {path} is inconsistent: its tree is not JSON ({error}).") from error


def load(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> Any:
    """Read the tree that `mx.save` wrote, with its tensors on `device`. Nothing is unpickled."""
    import safetensors

    path, device = _as_path("load", path), torch.device(device)
    with _open(path) as file:
        nodes = _nodes(path, file.metadata() or {})
        # A first pass checks everything on views of the mapped file, before any tensor is copied.
        mapped = functools.cache(file.get_tensor)
        trial = Decoder(mapped, torch.device("cpu"))
        try:
            trial.decode(nodes)
        except MissingClass as error:
            raise ValueError(f"load: cannot read {path} at {trial.place}: {error}") from None
        except (TypeError, ValueError, RuntimeError, OverflowError, safetensors.SafetensorError) as error:
            raise ValueError(f"load: {path} is inconsistent at {trial.place}: {error}") from error
        if unused := sorted(set(file.keys()) - trial.used):
            raise ValueError(f"load: {path} is inconsistent: its tree leaves out the tensors {unused[:5]}.")
        return Decoder(lambda name: mapped(name).clone(), device).decode(nodes)
