"""A checkpoint as a lazy mapping from logical names to weights."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from mxarray.checkpoints import configs
from mxarray.checkpoints.scheme import Inputs, Parts, Unapplied, sibling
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
def reading(operation: str, what: object) -> Iterator[None]:
    """Say what was being read. A wrong type in a file is a wrong value to the caller."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if str(error).startswith(f"{operation}: "):
            raise
        reason = str(error).removeprefix("QuantizedTensor.from_parts: ")
        raise ValueError(f"{operation}: {what}: {reason}") from error


def checked_arguments(operation: str, source: object, ignore: object) -> list[str]:
    """`ignore` as a list."""
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"{operation}: source must be a path or a hub id, got {describe(source)}.")
    names = [ignore] if isinstance(ignore, str) else ignore
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{operation}: ignore must be a name or a list of names, got {describe(ignore)}.")
    return list(names)


def refuse(settings: list[Unapplied], can_ignore: bool = True) -> None:
    if effects := {setting.key: setting.effect for setting in settings}:
        found = ", and ".join(f"{key}, which {effect}" for key, effect in effects.items())
        fix = f" To go on without that, pass ignore={list(effects)}." if can_ignore else ""
        raise ValueError(f"cannot apply the config's {found}.{fix}")


def _holds_codes(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 1 and tensor.element_size() == 1 and tensor.dtype != torch.bool


class Checkpoint(Mapping[str, Operand]):
    """What `mx.open_checkpoint` returns. Each lookup reads from the files, and no tensor is kept."""

    def __init__(
        self,
        source: Source,
        operation: str = "open_checkpoint",
        dtype: torch.dtype | None = None,
        headers_only: bool = False,
    ) -> None:
        config = configs.model_config(source)
        self.source, self._operation, self.dtype = source, operation, dtype or configs.model_dtype(config)
        self._scheme = configs.find_scheme(source, config)
        self.family = None if self._scheme is None else self._scheme.name
        self.unapplied = [] if self._scheme is None else self._scheme.unapplied
        self._shards = Shards(source, headers_only)
        stored = self._shards.names
        self.quantized: set[str] = set()
        absorbed = set()
        if self._scheme is not None:
            self.quantized = self._scheme.weights(stored)
            absorbed = {part for name in self.quantized for part in self._scheme.absorbed(name)}
        elif telltale := next((name for name in stored if name.endswith(_TELLTALES)), None):
            raise ValueError(
                f"{telltale!r} belongs to a quantized weight, but the checkpoint {configs.NO_SCHEME}. "
                "Put the model's config files beside its weights."
            )
        self._names = dict.fromkeys(sorted((stored - absorbed) | self.quantized))

    def __getitem__(self, name: str) -> Operand:
        return self._read(name, is_outline=False)

    def outline(self, name: str) -> Operand:
        """The value on the meta device, from the headers alone."""
        return self._read(name, is_outline=True)

    def inputs(self, weight: str, is_outline: bool = False) -> Inputs | None:
        """How the input of a quantized weight's layer is quantized."""
        with reading(self._operation, f"{weight!r} of {self.source}"):
            parts = Parts(self._shards, weight, self.dtype, is_outline)
            return None if self._scheme is None else self._scheme.inputs(parts)

    def companions(self, weight: str) -> list[str]:
        """The entries that belong to a quantized weight's layer, such as the scale of its input."""
        names = [sibling(weight, name) for name in self._scheme.companions] if self._scheme else []
        return [name for name in names if name in self._names]

    def stored_bytes(self, name: str) -> int:
        """Those of an entry in the files, with the scales of a quantized weight."""
        parts = [name, *(self._scheme.absorbed(name) if self._scheme and name in self.quantized else ())]
        return sum(self._shards.outline(part).nbytes for part in parts if part in self._shards.names)

    def _read(self, name: str, is_outline: bool) -> Operand:
        if name not in self._names:
            raise KeyError(not_found(str(name), self._names, self.source))
        with reading(self._operation, f"{name!r} of {self.source}"):
            parts = Parts(self._shards, name, self.dtype, is_outline)
            if self._scheme is not None and name in self.quantized:
                return self._scheme.build(parts)
            return self._plain(name, parts.read(""))

    def _plain(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Codes without their scales would pass for a weight, so they are refused."""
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
        scheme = "" if self._scheme is None else f", {len(self.quantized)} quantized by {self._scheme.name}"
        return f"<checkpoint {self.source}: {len(self)} tensors{scheme}>"


def open_checkpoint(
    source: str | os.PathLike[str], *, ignore: str | Sequence[str] = ()
) -> Mapping[str, Operand]:
    """Open a safetensors checkpoint as a lazy, read-only mapping from names to weights.

    `source` is a folder, a safetensors file or shard index beside its config, or a hub id. A quantized
    weight is a `QuantizedTensor` of shape `[..., out, in]` with the stored codes, and any other tensor is
    returned as it is. Reads gpt-oss, FP8 as DeepSeek's, ModelOpt, compressed-tensors and msModelSlim.

    A key of the quantization config that would change the weights and that mxarray cannot apply, or does not
    know, is refused unless `ignore` names it.
    """
    ignored = checked_arguments("open_checkpoint", source, ignore)
    with reading("open_checkpoint", source):
        checkpoint = Checkpoint(locate(source))
        refuse([each for each in checkpoint.unapplied if each.changes_weights and each.key not in ignored])
        return checkpoint
