"""What the readers of all checkpoint families share."""

import abc
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import attrs
import torch

from mxarray.checkpoints.shards import Shards
from mxarray.core import packing
from mxarray.core.errors import FLOAT_DTYPES, describe
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Format, Quantizer

Config = Mapping[str, Any]
T = TypeVar("T")

_CACHE_PARTS = ("scale", "global_scale", "zero_point", "offset", "bias")


class Inputs(NamedTuple):
    """How a layer's input is quantized."""

    quantizer: Quantizer
    static: Mapping[str, torch.Tensor] = {}
    """The state of `mx.Static`, if the scale is calibrated: one number, or one for each expert."""


class Unapplied(NamedTuple):
    """A setting of the config that mxarray does not carry out."""

    key: str
    effect: str
    """Completes "which ..."."""
    changes_weights: bool = True
    """If not, the weights can be read, and only a running model would differ."""
    tensors: tuple[str, ...] = ()
    """The endings of the stored names that serve only this setting."""


@attrs.frozen
class Parts:
    """The stored tensors of one weight, each named by what it adds to the weight's name.

    In an outline they are meta tensors, so readers skip the checks that need values.
    """

    shards: Shards
    name: str
    dtype: torch.dtype
    is_outline: bool = False

    def has(self, suffix: str) -> bool:
        return self.name + suffix in self.shards.names

    def read(self, suffix: str, *dtypes: torch.dtype) -> torch.Tensor:
        name = self.name + suffix
        if not self.has(suffix):
            raise ValueError(f"{name!r} is missing. If this is one shard of several, open their folder.")
        tensor = self.shards.outline(name) if self.is_outline else self.shards.read(name)
        if dtypes and tensor.dtype not in dtypes:
            raise ValueError(f"{name!r} must be {' or '.join(map(str, dtypes))}, got {describe(tensor)}.")
        return tensor

    def sibling(self, name: str) -> "Parts":
        """Another tensor of the same layer."""
        return attrs.evolve(self, name=sibling(self.name, name))

    def static(self, *names: str) -> torch.Tensor:
        """The layer's calibrated scale in float32, under the first of these names that is stored."""
        name = next((name for name in names if self.sibling(name).has("")), names[0])
        scale = self.sibling(name).read("", *FLOAT_DTYPES).float().squeeze()
        if not self.is_outline and not (good := (scale > 0) & scale.isfinite()).all():
            raise ValueError(f"{name} must be positive and finite, got {scale[~good].flatten()[0].item()}.")
        return scale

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
        element = format.element
        if element.bits == 8:
            return self.wrap(codes, scales, format, zero_point)
        if not self.is_outline and codes.numel() and (codes.min() < element.min or codes.max() > element.max):
            raise ValueError(
                f"{element.bits}-bit codes must be from {element.min:g} to {element.max:g}, got "
                f"{codes.min()} to {codes.max()}."
            )
        data = packing.pack(codes.view(torch.uint8) & (1 << element.bits) - 1, element.bits)
        return self.wrap(data, scales, format, zero_point, shape=codes.shape)


def sibling(weight: str, name: str) -> str:
    """`proj.weight` has `proj.input_scale`, and a stack such as `down_proj` has `down_proj_input_scale`."""
    return weight.removesuffix("weight") + name if weight.endswith("weight") else f"{weight}_{name}"


def _unsqueezed(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return tensor.reshape(shape) if tensor.squeeze().shape == tuple(n for n in shape if n != 1) else tensor


class Scheme(abc.ABC):
    """One family's conventions.

    Its constructor takes the config, and raises if no layer could be read. What is wrong with only some
    layers is raised when they are read.
    """

    name: str
    suffixes: tuple[str, ...]
    """Those of the stored tensors that go into a weight, besides the one under its own name."""
    companions: tuple[str, ...] = ()
    """A quantized layer's other tensors, which `inputs` accounts for."""
    unapplied: list[Unapplied]

    def absorbed(self, weight: str) -> list[str]:
        """The stored names that get no entry of their own."""
        return [weight + suffix for suffix in self.suffixes]

    @abc.abstractmethod
    def weights(self, names: Collection[str]) -> set[str]:
        """The logical names of the quantized weights, from the stored names."""

    @abc.abstractmethod
    def build(self, parts: Parts) -> QuantizedTensor: ...

    @abc.abstractmethod
    def inputs(self, parts: Parts) -> Inputs | None:
        """None if only the weight is quantized."""


def attempt(function: Callable[..., T], *arguments: Any) -> T | ValueError:
    """The result, or the error to raise once a layer needs it."""
    try:
        return function(*arguments)
    except (TypeError, ValueError) as error:
        return ValueError(str(error))


def succeeded(result: T | ValueError) -> T:
    if isinstance(result, ValueError):
        raise ValueError(str(result))
    return result


def check_any_succeeded(results: Iterable[object]) -> None:
    results = [result for result in results if result is not None]
    if results and all(isinstance(result, ValueError) for result in results):
        succeeded(results[0])


def unknown_keys(config: Config, known: str) -> list[Unapplied]:
    """A key that a later writer adds may change the values. One that is null, false or empty cannot."""
    return [
        Unapplied(key, "mxarray does not know, so it may change the values")
        for key, value in config.items()
        if value and key not in known.split()
    ]


def quantized_cache(config: Config, *keys: str) -> list[Unapplied]:
    """One entry, under the first of these keys that is set."""
    names = [f".{x}_{part}" for x in ("q", "k", "v", "kv", "kv_cache") for part in _CACHE_PARTS]
    found = [key for key in keys if config.get(key) not in (None, "", "none", "None", {})]
    return [Unapplied(key, "quantizes the KV cache", False, tuple(names)) for key in found[:1]]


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
