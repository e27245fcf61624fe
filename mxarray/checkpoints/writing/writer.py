"""What the writers of all checkpoint families share."""

import abc
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Format, Quantizer

Tensors = dict[str, torch.Tensor]

INPUT_RULES = "mxarray_input_scale_rules"
"""The key of `config.json` that gives, by module, a scale rule of MX inputs that the family cannot store."""


class Inexpressible(Exception):
    """Says what a family needs, as the rest of a sentence that begins with its name."""


class Kind(NamedTuple):
    """How a layer is quantized, as far as a checkpoint tells."""

    weights: Format
    symmetric: bool
    inputs: Quantizer | None
    is_static: bool
    """Whether the input has a stored scale."""

    @property
    def input_format(self) -> Format | None:
        return None if self.inputs is None else self.inputs.format

    def __str__(self) -> str:
        weights = f"{'' if self.symmetric else 'asymmetric '}{self.weights} weights"
        if self.inputs is None:
            return f"{weights} and unquantized inputs"
        manner = ("static" if self.is_static else "dynamic") + (
            "" if self.inputs.symmetric else " asymmetric"
        )
        return f"{weights} and {manner} {self.inputs.format} inputs"


class Layer(NamedTuple):
    """One matrix of a checkpoint. An MoE layer has several for each expert."""

    name: str
    module: str
    """The name of its module in transformers, which may differ from that in the files."""
    kind: Kind
    weight: QuantizedTensor
    """`[N, K]`, in the plain layout and on the CPU."""
    input_state: Tensors
    """The scalar state of its `mx.Static`, if it has one."""
    is_expert: bool


class Contents(NamedTuple):
    tensors: Tensors
    config: dict[str, Any]
    """Entries for `config.json`."""
    files: dict[str, Any]
    """Further JSON files, by name."""


class Writer(abc.ABC):
    """One family's conventions."""

    name: str
    stem: str
    """That of its safetensors files."""
    repeats_tied_weights: bool
    mx_rules: Mapping[Format, str]
    """How its readers choose the scales of MX inputs, which the files do not say."""

    @abc.abstractmethod
    def check(self, kind: Kind, shape: Sequence[int]) -> None:
        """Raise `Inexpressible` unless it can store such a layer `[N, K]`."""

    @abc.abstractmethod
    def contents(
        self, layers: Sequence[Layer], plain: Tensors, skipped: Collection[str], dtype: torch.dtype
    ) -> Contents:
        """The checkpoint of checked `layers` and of the `plain` tensors of a model of that dtype.

        `skipped` are the modules with unquantized matrices.
        """

    def cautions(self, layers: Sequence[Layer]) -> list[str]:
        """What the files can hold, but a server is known not to run."""
        return []


def check_whole_blocks(what: str, length: int, block: int | None) -> None:
    if block and length % block:
        raise Inexpressible(f"needs {what} to be a multiple of {block}, but it is {length}")
