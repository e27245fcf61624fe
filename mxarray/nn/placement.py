"""Which of a checkpoint's quantized matrices make up each weight of a transformers model.

transformers knows how each architecture renames, stacks, fuses and splits what is stored. Its conversions are
run here on the numbers of the rows, which tells where every row of codes belongs.
"""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from mxarray.checkpoints.checkpoint import Checkpoint
from mxarray.nn.weights import Weight, slots_of

_SINGLE_EXPERT = re.compile(
    r"(.*?)(?:\.experts)?\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])\.(weight|bias)"
)
_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Placement(NamedTuple):
    """A weight of the model, in terms of the checkpoint's."""

    sources: list[str]
    rows: torch.Tensor | None
    """`[..., N]`: their rows, counted straight through. None for the one source as it is."""
    is_transposed: bool = False
    """Whether that one source is `[..., K, N]`."""

    def owners(self, checkpoint: Checkpoint) -> torch.Tensor:
        """For each row, the position of its source."""
        if self.rows is None:
            return torch.zeros(1, dtype=torch.int64)
        counts = [checkpoint.outline(name).shape[:-1].numel() for name in self.sources]
        return torch.bucketize(self.rows, torch.tensor(counts).cumsum(0), right=True)


class Stack(NamedTuple):
    """Experts that are stored singly, in an architecture for which transformers expects them stacked."""

    names: dict[str, dict[int, str]]
    """By projection, and then by expert."""
    is_interleaved: bool
    is_transposed: bool

    @property
    def sources(self) -> list[str]:
        return [name for by_expert in self.names.values() for name in by_expert.values()]

    def stacked(self, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
        """`[E, N, ...]`, with gate before up."""
        roles = [self.names[role] for role in sorted(self.names)]
        parts = [torch.stack([read(names[expert]) for expert in sorted(names)]) for names in roles]
        return torch.stack(parts, 2 if self.is_interleaved else 1).flatten(1, 2)


def weights_by_name(model: torch.nn.Module) -> dict[str, Weight]:
    """The weights that can be frozen, under all their names."""
    modules = model.named_modules(remove_duplicate=False)
    weights = [Weight(name, module, slot) for name, module in modules for slot in slots_of(module)]
    return {weight.name: weight for weight in weights if weight.slot.stored_nk is not None}


def out_by_in(weight: Weight) -> torch.Size:
    """Its shape as `[..., N, K]`."""
    shape: torch.Size = weight.slot.oriented(weight.held).mT.shape
    return shape


class Placer:
    """Sorts the entries of a checkpoint by the parameter of `model`, a meta model, that they go into."""

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        from transformers import core_model_loading as loader
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._model, self._checkpoint, self._loader = model, checkpoint, loader
        self._state, self._weights = model.state_dict(), weights_by_name(model)
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, loader.WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, loader.WeightConverter)]

    def _renamed(self, name: str) -> tuple[str, str | None]:
        """The model's name, and the pattern of the converter that leads there."""
        rename, prefix = self._loader.rename_source_key, self._model.base_model_prefix
        found = rename(name, self._renamings, self._converters, prefix, self._state)
        return (name, None) if found[0] not in self._state and name in self._state else found

    def _add_to_stack(self, stacks: dict[str, Stack], name: str, renamed: str) -> bool:
        if (match := _SINGLE_EXPERT.fullmatch(renamed)) is None:
            return False
        layer, expert, role, kind = match.groups()
        role = _ROLES.get(role, role)
        attributes = [role] if role == "down_proj" else ["gate_up_proj", role]
        candidates = [f"{layer}{inner}.{attribute}" for inner in (".experts", "") for attribute in attributes]
        if (weight := next(filter(None, map(self._weights.get, candidates)), None)) is None:
            return False
        is_interleaved = not getattr(weight.module, "is_concatenated", True)
        empty = Stack({}, is_interleaved, kind == "weight" and not weight.slot.stored_nk)
        stack = stacks.setdefault(weight.name + "_bias" * (kind == "bias"), empty)
        stack.names.setdefault(role, {})[int(expert)] = name
        return True

    def sort(self, names: list[str]) -> tuple[dict[str, Placement], dict[str, Stack], list[str]]:
        """The quantized weights, the stacks of plain tensors, and the entries to leave to transformers."""
        groups: dict[str, dict[str, str | None]] = {}
        stacks: dict[str, Stack] = {}
        rest, quantized = dict[str, str](), self._checkpoint.quantized
        for name in sorted(names, key=self._loader.dot_natural_key):
            renamed, pattern = self._renamed(name)
            if renamed not in self._state and self._add_to_stack(stacks, name, renamed):
                continue
            if name in quantized and renamed in self._state:
                groups.setdefault(renamed, {})[name] = pattern
            else:
                rest[name] = renamed
        mixed = [target for target in rest.values() if target in groups]
        mixed += [
            target
            for target, stack in stacks.items()
            if 0 < len(quantized & {*stack.sources}) < len(stack.sources)
        ]
        if mixed:
            raise ValueError(
                f"the model holds {mixed[0]} as one weight, so all its parts must be quantized, or none."
            )
        placements: dict[str, Placement] = {}
        for target, patterns in groups.items():
            placements |= self._converted(target, patterns)
        for target, stack in list(stacks.items()):
            if quantized.issuperset(stack.sources):
                numbers = self._numbered(stack.sources)
                placements[target] = Placement(stack.sources, stacks.pop(target).stacked(numbers.__getitem__))
        return placements, stacks, list(rest)

    def _numbered(self, names: list[str]) -> dict[str, torch.Tensor]:
        shapes = {name: self._checkpoint.outline(name).shape[:-1] for name in names}
        counts = [shape.numel() for shape in shapes.values()]
        numbers = torch.arange(sum(counts), dtype=torch.int32).split(counts)
        return {name: each.view(shapes[name]) for name, each in zip(names, numbers, strict=True)}

    def _converted(self, target: str, patterns: Mapping[str, str | None]) -> dict[str, Placement]:
        sources, pattern = list(patterns), next(iter(patterns.values()))
        if pattern is None:
            if len(sources) > 1:
                raise ValueError(f"both {sources[0]!r} and {sources[1]!r} are the model's {target}.")
            return {target: Placement(sources, None)}
        converter: Any = copy.deepcopy(
            next(each for each in self._converters if pattern in each.source_patterns)
        )
        first, *others = converter.operations
        if isinstance(first, self._loader.Transpose) and not others and target in self._weights:
            shape = self._checkpoint.outline(sources[0]).shape
            if shape[-2] == shape[-1] and not first.check_dims:
                raise ValueError(f"cannot tell whether the square {sources[0]!r} is stored [in, out].")
            return {target: Placement(sources, None, shape != out_by_in(self._weights[target]))}
        for name, numbers in self._numbered(sources).items():
            converter.add_tensor(target, name, patterns[name], numbers[..., None])
        failure = (
            f"cannot make {target} from the {len(sources)} quantized matrices like {sources[0]!r} by "
            f"{' and '.join(type(each).__name__ for each in converter.operations)}"
        )
        try:
            results = converter.convert(target, model=self._model, config=self._model.config)
        except Exception as error:  # each of transformers' operations has its own
            raise ValueError(f"{failure}. Is one of its parts missing? {error}") from error
        found = {name: rows[0] if isinstance(rows, list) else rows for name, rows in results.items()}
        if any(rows.dtype != torch.int32 or rows.shape[-1] != 1 for rows in found.values()):
            raise ValueError(f"{failure}, which does more than move whole rows.")
        return {name: Placement(sources, rows[..., 0]) for name, rows in found.items()}
