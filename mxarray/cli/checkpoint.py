"""Reading the tensor that `--weights` and `--tensor` name."""

import torch

from mxarray.checkpoints.shards import Shards, not_found, some_of
from mxarray.checkpoints.sources import Hub, locate
from mxarray.cli.arguments import CommandError


def read_tensor(source: str, name: str | None) -> torch.Tensor:
    """The stored tensor `name` of a file, a shard index, a folder or a hub id. No other tensor is read.

    Without a name, the error lists some to choose from.
    """
    try:
        place = locate(source)
        if name is None and isinstance(place, Hub):  # listing the names could download the whole model
            raise CommandError("--weights needs --tensor NAME.")
        shards = Shards(place)
        if name is None:
            raise CommandError(f"--weights needs --tensor NAME. {source} holds {some_of(shards.names)}.")
        if name not in shards.names:
            raise CommandError(not_found(name, shards.names, place))
        return shards.read(name)
    except (ImportError, OSError, ValueError) as error:
        raise CommandError(str(error)) from error
