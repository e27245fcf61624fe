"""The checkpoints that `--weights` and `--model` name."""

from pathlib import Path
from typing import Any

import torch

from mxarray.checkpoints import configs
from mxarray.checkpoints.checkpoint import Checkpoint, reading, refuse
from mxarray.checkpoints.shards import Shards, not_found, some_of
from mxarray.checkpoints.sources import Hub, Local, Source, check_signature, locate
from mxarray.cli.arguments import CommandError
from mxarray.core.tensor import Operand
from mxarray.nn import loading


def _opened(option: str, source: Source, dtype: torch.dtype | None = None) -> Checkpoint:
    with reading(option, source):
        checkpoint = Checkpoint(source, option, dtype)
        refuse([each for each in checkpoint.unapplied if each.changes_weights], can_ignore=False)
        return checkpoint


def read_tensor(source: str, name: str | None) -> Operand:
    """The weight `name` of a file, a shard index, a folder or a hub id. No other tensor is read.

    Without a name, the error lists some to choose from.
    """
    try:
        place = locate(source)
        if name is None and isinstance(place, Hub):  # listing the names could download the whole model
            raise CommandError(f"--weights needs --tensor NAME. `mxarray inspect {source} --all` lists them.")
        checkpoint = _opened("--weights", place)
        if name is None:
            raise CommandError(f"--weights needs --tensor NAME. {source} holds {some_of(checkpoint)}.")
        if name not in checkpoint:
            raise CommandError(not_found(name, checkpoint, place))
        return checkpoint[name]
    except (ImportError, OSError, ValueError) as error:
        raise CommandError(str(error)) from error


def quantized_source(name: str) -> Source | None:
    """Where a model is, if it is quantized. Unlike elsewhere, its hub id may lack the owner."""
    is_bare = Path(name).name == name and name[:1].isalnum() and not Path(name).exists()
    source = Hub(name) if is_bare and not name.endswith(".gguf") else locate(name)
    if isinstance(source, Local) and source.path != source.folder:
        check_signature(source.path)
        raise ValueError("needs the model's folder or its hub id, not one file.")
    if isinstance(source, Local) and source.find("config.json") is None:
        Shards(source)  # it says what the folder holds instead
    return source if configs.is_quantized(source) else None


def decoded_model(source: Source, dtype: torch.dtype) -> Any:
    return loading.decoded_model(_opened("--model", source, dtype))


def as_stored(name: str, dtype: torch.dtype) -> tuple[Any, list[str]]:
    """A quantized checkpoint's own model, and the config keys that it goes without. Otherwise None."""
    if (source := quantized_source(name)) is None:
        return None, []
    try:
        ignored = list(dict.fromkeys(each.key for each in _opened("--model", source).unapplied))
        return loading.from_pretrained(name, dtype=dtype, ignore=ignored), ignored
    except (OSError, ValueError) as error:
        raise CommandError(str(error)) from error
