"""Which layers of a model get which rule, and what the user is told about the rest."""

import glob
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

from mxarray.core.errors import describe
from mxarray.core.torch_internals import storage_id
from mxarray.nn import projecting
from mxarray.nn.projecting import Rule
from mxarray.nn.weights import Slot, loose_slots, matrices, slots_of

Patterns = str | Sequence[str]
Rules = Rule | Mapping[str, Rule | None] | None

NAME = "nn.convert"
_MOST_LISTED = 40


class Choice(NamedTuple):
    rule: Rule
    slots: tuple[Slot, ...]


def _patterns(option: str, patterns: Patterns) -> Sequence[str]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, (list, tuple)) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(
            f"{NAME}: {option} must be a glob pattern or a list of them, got {describe(patterns)}."
        )
    return patterns


def _matches(option: str, patterns: Patterns, names: Collection[str]) -> set[str]:
    found = {
        p: {name for name in names if fnmatchcase(name, p)}
        if glob.has_magic(p)
        else {p}
        if p in names
        else set()
        for p in _patterns(option, patterns)
    }
    for pattern, matched in found.items():
        if not matched:
            raise ValueError(
                f"{NAME}: {option}={pattern!r} matches none of the model's {len(names)} layers that hold a "
                f"matrix. A pattern covers a whole name, and the first are {list(names)[:8]}."
            )
    return set().union(*found.values())


def _is_named(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern spells out the last part of the name, and so does not catch it by accident."""
    return any(
        fnmatchcase(name, p) and p.rpartition(".")[2].lstrip("*") == name.rpartition(".")[2] for p in patterns
    )


def pattern_of(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def listed(names: Iterable[str]) -> str:
    """Names that differ only in their numbers appear once, as a pattern."""
    kinds = defaultdict(list)
    for name in names:
        kinds[pattern_of(name)].append(name)
    shown = [same[0] if len(same) == 1 else kind for kind, same in kinds.items()]
    more = f" and {len(shown) - _MOST_LISTED} more" * (len(shown) > _MOST_LISTED)
    return ", ".join(shown[:_MOST_LISTED]) + more


def warn(message: str) -> None:
    warnings.warn(f"{NAME}: {message}", stacklevel=4)


def _layers(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if slots_of(module) or matrices(module)}


def _included(names: Sequence[str], include: Patterns, exclude: Patterns) -> list[str]:
    chosen = _matches("include", include, names) - _matches("exclude", exclude, names)
    return [name for name in names if name in chosen]


def _slots(name: str, module: torch.nn.Module, patterns: Iterable[str]) -> tuple[Slot, ...]:
    return slots_of(module) or (loose_slots(module) if _is_named(name, patterns) else ())


def selected(model: torch.nn.Module, include: Patterns, exclude: Patterns) -> list[str]:
    """The names of the modules that `convert` would change."""
    layers = _layers(model)
    names = _included(list(layers), include, exclude)
    chosen = [name for name in names if _slots(name, layers[name], _patterns("include", include))]
    if not chosen:
        others = f" It cannot quantize {listed(names)}." if names else ""
        raise ValueError(
            f"{NAME}: include={include!r} with exclude={exclude!r} leaves nothing to convert.{others}"
        )
    return chosen


def _rules(recipe: Rules, names: list[str]) -> dict[str, Rule | None]:
    """The rule of each of these layers that the recipe mentions."""
    if not isinstance(recipe, Mapping):
        projecting.check_rule(NAME, recipe)
        return dict.fromkeys(names, recipe)
    rules, known = dict[str, Rule | None](), dict.fromkeys(names)
    for pattern, rule in recipe.items():
        if rule is not None:
            projecting.check_rule(NAME, rule)
        matched = _matches("a key of recipe", [pattern], known)
        if matched <= rules.keys():
            raise ValueError(
                f"{NAME}: the first pattern that matches a layer wins, and earlier ones took all that "
                f"{pattern!r} matches. Put it before them."
            )
        rules |= dict.fromkeys([name for name in matched if name not in rules], rule)
    return rules


def _check_aliases(layers: dict[str, torch.nn.Module], rules: Mapping[str, Rule | None]) -> None:
    """A layer with two names is one object, so it can have only one rule."""
    first = {module: name for name, module in reversed(layers.items()) if rules.get(name) is not None}
    for name, module in layers.items():
        if module not in first or rules.get(name) == rules[first[module]]:
            continue
        if name in rules:
            raise ValueError(
                f"{NAME}: {first[module]!r} and {name!r} are one layer, but the patterns treat them "
                "differently. Give both names the same recipe, or exclude both."
            )
        warn(f"{first[module]!r} and {name!r} are one layer, so both are converted.")


def _views(model: torch.nn.Module, chosen: Mapping[str, Choice]) -> list[str]:
    """Tensors that are kept on a module and show the memory of a chosen weight."""
    held = [
        model.get_submodule(name)._parameters.get(s.attribute) for name in chosen for s in chosen[name].slots
    ]
    storages = {storage_id(w) for w in held if w is not None}
    return [
        f"{name}.{attribute}".removeprefix(".")
        for name, module in model.named_modules()
        for attribute, part in (*vars(module).items(), *module._buffers.items())
        if type(part) is torch.Tensor and storage_id(part) in storages
    ]


def is_router(model: torch.nn.Module, name: str) -> bool:
    """By the names that mixture-of-experts models use."""
    parent, _, last = name.rpartition(".")
    block = model.get_submodule(parent)
    classes = type(model.get_submodule(name)).__name__ + type(block).__name__
    has_experts = any("expert" in child for child in (*block._modules, *block._parameters))
    if re.search("Router|Gating", classes) or last == "router" or (has_experts and last == "gate"):
        return True
    return parent.endswith(("gate", "router")) and is_router(model, parent)


def choose(model: torch.nn.Module, recipe: Rules, include: Patterns, exclude: Patterns) -> dict[str, Choice]:
    """Each layer to convert, by its name. Warns of the matrices that match and cannot be, and of routers."""
    layers = _layers(model)
    excluded = dict.fromkeys(_matches("exclude", exclude, list(layers)))
    rules = _rules(recipe, _included(list(layers), include, exclude)) | excluded
    patterns = [*_patterns("include", include), *(recipe if isinstance(recipe, Mapping) else ())]
    matched = {
        name: Choice(rule, _slots(name, module, patterns))
        for name, module in layers.items()
        if (rule := rules.get(name)) is not None
    }
    chosen = {name: choice for name, choice in matched.items() if choice.slots}
    if not chosen:
        selected(model, include, exclude)
        raise ValueError(f"{NAME}: the patterns {patterns} leave nothing to convert.")
    _check_aliases(layers, rules)
    left_out = [
        f"{name}.{matrix}".removeprefix(".")
        for name, choice in matched.items()
        for matrix in matrices(layers[name])
        if not any(matrix.startswith(slot.attribute) for slot in choice.slots)  # as `weight_v` does
    ]
    if left_out:
        warn(
            f"these weights match, but stay unquantized: {listed(left_out)}. Exclude their layers to accept "
            "that. A plain matrix, such as a router's, is converted if a pattern ends in its layer's name."
        )
    if views := _views(model, chosen):
        warn(f"{listed(views)} view a converted weight, but a product with such a view is not quantized.")
    if routers := [
        name for name in chosen if name and is_router(model, name) and not _is_named(name, patterns)
    ]:
        warn(
            f"a pattern catches these routers: {listed(routers)}. Quantizing a router changes which experts "
            "run, so most recipes exclude them. If you mean it, end a pattern in the router's name."
        )
    return chosen
