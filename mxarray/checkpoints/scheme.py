"""What the readers of all checkpoint families share."""

import abc
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import attrs
import torch

from mxarray.checkpoints.shards import Shards
from mxarray.core import packing
from mxarray.core.errors import describe
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Format, int4

Config = Mapping[str, Any]
T = TypeVar("T")


@attrs.frozen
class Parts:
    """The stored tensors of one weight, each named by what it adds to the weight's name."""

    shards: Shards
    name: str
    dtype: torch.dtype

    def has(self, suffix: str) -> bool:
        return self.name + suffix in self.shards.names

    def read(self, suffix: str, *dtypes: torch.dtype) -> torch.Tensor:
        name = self.name + suffix
        if not self.has(suffix):
            raise ValueError(f"{name!r} is missing. If this is one shard of several, open their folder.")
        tensor = self.shards.read(name)
        if dtypes and tensor.dtype not in dtypes:
            raise ValueError(f"{name!r} must be {' or '.join(map(str, dtypes))}, got {describe(tensor)}.")
        return tensor

    def sibling(self, name: str) -> "Parts":
        """Another tensor of the same layer."""
        return attrs.evolve(self, name=self.name.removesuffix("weight") + name)

    def wrap(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        format: Format,
        zero_point: torch.Tensor | None = None,
        **options: Any,
    ) -> QuantizedTensor:
        """`from_parts` along K. Scales of whole rows or matrices may lack their axes of length 1."""
        if isinstance(format.block, str):
            covered = 2 if format.covers_matrix else 1
            shape = torch.Size((*data.shape[:-covered], *[1] * covered))
            scales = _unsqueezed(scales, shape)
            zero_point = None if zero_point is None else _unsqueezed(zero_point, shape)
        return QuantizedTensor.from_parts(
            data, scales, format, dtype=self.dtype, zero_point=zero_point, **options
        )

    def wrap_integers(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        format: Format,
        zero_point: torch.Tensor | None = None,
    ) -> QuantizedTensor:
        """`wrap` for one int8 to an element."""
        if format.element != int4:
            return self.wrap(codes, scales, format, zero_point)
        if ((codes < -8) | (codes > 7)).any():
            raise ValueError(f"4-bit codes must be from -8 to 7, got {codes.min()} to {codes.max()}.")
        data = packing.pack(codes.view(torch.uint8) & 15, 4)
        return self.wrap(data, scales, format, zero_point, shape=codes.shape)


def _unsqueezed(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return tensor.reshape(shape) if tensor.squeeze().shape == tuple(n for n in shape if n != 1) else tensor


class Scheme(abc.ABC):
    """One family's conventions. Its constructor takes the config, and refuses what it cannot read."""

    name: str
    suffixes: tuple[str, ...]
    """Those of the stored tensors that go into a weight, besides the one under its own name."""

    def absorbed(self, weight: str) -> list[str]:
        """The stored names that get no entry of their own."""
        return [weight + suffix for suffix in self.suffixes]

    @abc.abstractmethod
    def weights(self, names: Collection[str]) -> set[str]:
        """The logical names of the quantized weights, from the stored names."""

    @abc.abstractmethod
    def build(self, parts: Parts) -> QuantizedTensor: ...


def stems(names: Collection[str], *suffixes: str, of: str = "") -> set[str]:
    """The names that end in `of` and then a suffix, without that suffix."""
    return {name.removesuffix(end) for end in suffixes for name in names if name.endswith(of + end)}


def setting(config: Config, key: str, kind: type[T], default: T | None = None) -> T:
    """A config's entry, which is required unless it has a default."""
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, kind):
        raise ValueError(f"the config's {key} must be of type {kind.__name__}, got {describe(value)}.")
    return value


def tile(config: Config, key: str) -> tuple[int, int]:
    sizes = setting(config, key, list)
    if len(sizes) != 2:
        raise ValueError(f"the config's {key} must be two sizes, got {sizes}.")
    return sizes[0], sizes[1]


def check_known(what: str, value: object, known: Collection[object]) -> None:
    if value not in list(known):
        raise ValueError(f"cannot read the {what} {value!r}, only {', '.join(map(str, known))}.")


def nibbles(data: torch.Tensor, axis: int) -> torch.Tensor:
    """The signed 4-bit integers that bytes hold along `axis`, low nibble first, as int8."""
    data = data.view(torch.int8)
    return torch.stack([data << 4 >> 4, data >> 4], dim=axis).flatten(axis - 1, axis)
