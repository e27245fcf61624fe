"""A checkpoint as a lazy mapping from logical names to weights."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from mxarray.checkpoints import configs
from mxarray.checkpoints.scheme import Parts
from mxarray.checkpoints.shards import Shards, not_found
from mxarray.checkpoints.sources import Source, locate
from mxarray.core.errors import describe
from mxarray.core.tensor import Operand

# Names that betray quantized weights when no config explains them.
_TELLTALES = (
    ".weight_scale",
    ".weight_scale_inv",
    ".weight_packed",
    ".qweight",
    "proj_blocks",
    "weight.blocks",
)


@contextlib.contextmanager
def _reading(what: object) -> Iterator[None]:
    """Say what was being read. A wrong type in a file is a wrong value to the caller."""
    try:
        yield
    except (TypeError, ValueError) as error:
        reason = str(error).removeprefix("QuantizedTensor.from_parts: ")
        raise ValueError(f"open_checkpoint: {what}: {reason}") from error


def _holds_codes(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 1 and tensor.element_size() == 1 and tensor.dtype != torch.bool


class Checkpoint(Mapping[str, Operand]):
    """What `mx.open_checkpoint` returns. Each lookup reads from the files, and no tensor is kept."""

    def __init__(self, source: Source) -> None:
        config = configs.model_config(source)
        self._dtype = configs.model_dtype(config)
        self._scheme = configs.find_scheme(source, config)
        self._shards = Shards(source)
        stored = self._shards.names
        self._quantized: set[str] = set()
        absorbed = set()
        if self._scheme is not None:
            self._quantized = self._scheme.weights(stored)
            absorbed = {part for name in self._quantized for part in self._scheme.absorbed(name)}
        elif telltale := next((name for name in stored if name.endswith(_TELLTALES)), None):
            raise ValueError(
                f"{telltale!r} belongs to a quantized weight, but the checkpoint {configs.NO_SCHEME}. "
                "Put the model's config files beside its weights."
            )
        self._names = dict.fromkeys(sorted((stored - absorbed) | self._quantized))

    def __getitem__(self, name: str) -> Operand:
        if name not in self._names:
            raise KeyError(not_found(str(name), self._names, self._shards.source))
        with _reading(f"{name!r} of {self._shards.source}"):
            if self._scheme is not None and name in self._quantized:
                return self._scheme.build(Parts(self._shards, name, self._dtype))
            return self._plain(name)

    def _plain(self, name: str) -> torch.Tensor:
        """Codes without their scales would pass for a weight, so they are refused."""
        tensor = self._shards.read(name)
        if not _holds_codes(tensor):
            return tensor
        if self._scheme is not None and (name.endswith(("weight", "proj")) or tensor.is_floating_point()):
            raise ValueError(
                f"it is {describe(tensor)}, but no {self._scheme.name} scales were found for it. "
                "If this is one shard of several, open their folder."
            )
        if self._scheme is None and name.endswith(".weight"):
            raise ValueError(f"it is {describe(tensor)}, but the checkpoint {configs.NO_SCHEME}.")
        return tensor

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._names else default

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        scheme = "" if self._scheme is None else f", {len(self._quantized)} quantized by {self._scheme.name}"
        return f"<checkpoint {self._shards.source}: {len(self)} tensors{scheme}>"


def open_checkpoint(source: str | os.PathLike[str]) -> Mapping[str, Operand]:
    """Open a safetensors checkpoint as a lazy, read-only mapping from names to weights.

    `source` is a folder, a safetensors file or shard index beside its config, or a hub id. A quantized
    weight is a `QuantizedTensor` of shape `[..., out, in]` with the stored codes, and any other tensor is
    returned as it is. Reads gpt-oss, DeepSeek block FP8, ModelOpt, compressed-tensors and msModelSlim.
    """
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"open_checkpoint: source must be a path or a hub id, got {describe(source)}.")
    with _reading(source):
        return Checkpoint(locate(source))
