"""Giving a whole model a recipe."""

import copy
import functools
import inspect
import itertools
import zlib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch

from mxarray import random
from mxarray.core.errors import check_flag, describe
from mxarray.core.keys import check_key
from mxarray.nn import experts, projecting, stepping
from mxarray.nn.linear import GroupedLinear, Linear
from mxarray.nn.projecting import Rule
from mxarray.training.recipe import Recipe

M = TypeVar("M", bound=torch.nn.Module)
Patterns = str | Sequence[str]
Rules = Rule | Mapping[str, Rule | None]

_NAME = "nn.convert"


def _is_convertible(module: torch.nn.Module) -> bool:
    """Not subclasses of `torch.nn.Linear`: their forward may do more, or never be called."""
    return type(module) in (torch.nn.Linear, Linear, GroupedLinear) or experts.is_experts(module)


def _matches(option: str, patterns: Patterns, names: list[str]) -> set[str]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, (list, tuple)) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(
            f"{_NAME}: {option} must be a glob pattern or a list of them, got {describe(patterns)}."
        )
    found = [{name for name in names if fnmatchcase(name, pattern)} for pattern in patterns]
    for pattern, matched in zip(patterns, found, strict=True):
        if not matched:
            raise ValueError(
                f"{_NAME}: {option}={pattern!r} matches none of the model's {len(names)} linear layers and "
                f"transformers experts. A pattern covers a whole name, and the first are {names[:8]}."
            )
    return set().union(*found)


def selected(model: torch.nn.Module, include: Patterns, exclude: Patterns) -> list[str]:
    """The names of the modules that `convert` would change."""
    names = [name for name, module in model.named_modules(remove_duplicate=False) if _is_convertible(module)]
    chosen = _matches("include", include, names) - _matches("exclude", exclude, names)
    if not chosen:
        raise ValueError(f"{_NAME}: include={include!r} with exclude={exclude!r} leaves nothing to convert.")
    return [name for name in names if name in chosen]


def _adopt(name: str, module: Any, recipe: Rule, frozen: bool, key: torch.Tensor | None) -> None:
    is_experts = experts.is_experts(module)
    weights = experts.weight_names(module) if is_experts else ("weight",)
    for weight in weights:
        if (
            not isinstance(found := getattr(module, weight), torch.Tensor)
            or not found.is_floating_point()
            or found.itemsize < 2
        ):
            raise ValueError(
                f"{_NAME}: {name}.{weight} is already quantized. Convert the model that it came from."
            )
    if frozen and not isinstance(recipe, Recipe):
        raise ValueError(
            f"{_NAME}: frozen=True needs a recipe that says how to pack the weight, but {name} has a "
            "function. Give it an mx.Recipe, or leave out frozen."
        )
    if isinstance(getattr(module, "recipe", None), torch.nn.Module):
        del module.recipe
    if is_experts:
        experts.adopt(module, recipe)
    else:
        module.__class__, module.recipe = GroupedLinear if type(module) is GroupedLinear else Linear, recipe
    stored_nk = not (is_experts and module.is_transposed)
    for weight in weights:
        # By name, so that a layer's draws do not depend on which others are converted.
        own = None if key is None else random.fold_in(key, zlib.crc32(f"{name}.{weight}".encode()))
        projecting.equip(module, weight, own, stored_nk)
        if frozen:
            projecting.freeze(module, weight, module.recipe, stored_nk)


def _rules(recipe: Rules, names: list[str]) -> dict[str, Rule]:
    """The rule of each of these layers that gets one."""
    if not isinstance(recipe, Mapping):
        projecting.check_rule(_NAME, recipe)
        return dict.fromkeys(names, recipe)
    rules: dict[str, Rule | None] = {}
    for pattern, rule in recipe.items():
        if rule is not None:
            projecting.check_rule(_NAME, rule)
        matched = _matches("a key of recipe", [pattern], names)
        if matched <= rules.keys():
            raise ValueError(
                f"{_NAME}: the first pattern that matches a layer wins, and earlier ones took all that "
                f"{pattern!r} matches. Put it before them."
            )
        rules = dict.fromkeys(matched, rule) | rules
    chosen = {name: rule for name in names if (rule := rules.get(name)) is not None}
    if not chosen:
        raise ValueError(f"{_NAME}: the patterns {list(recipe)} leave nothing to convert.")
    return chosen


def _save_as_held(model: Any) -> None:
    """transformers' Trainer saves experts under their names on the hub, and then cannot resume from those."""
    save = getattr(type(model), "save_pretrained", None)
    if save is not None and "save_original_format" in inspect.signature(save).parameters:
        model.save_pretrained = functools.partial(save, model, save_original_format=False)


def convert(
    model: M,
    recipe: Rules,
    include: Patterns = "*",
    *,
    exclude: Patterns = (),
    frozen: bool = False,
    key: torch.Tensor | None = None,
) -> M:
    """A copy of `model` in which the chosen layers use `recipe`. It shares the parameters and buffers.

    `recipe` is a `Recipe`, a function `(x, w, groups, key)`, or a dict from patterns to either. There the
    first match wins, and a layer with None or without a match stays as it is.

    `include` and `exclude` are glob patterns over the names of linear layers and of transformers' experts
    modules. Each must match something. The state dict keeps its keys, unless `frozen` replaces those
    layers' weights by their packed form, for inference. It gains the variables of adaptive quantizers.

    With `key`, the layers draw from streams of their own, which are in the state dict, and not from torch's
    generator.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{_NAME}: model must be a torch.nn.Module, got {describe(model)}.")
    check_flag(_NAME, "frozen", frozen)
    if key is not None:
        check_key(_NAME, key)
    rules = _rules(recipe, selected(model, include, exclude))
    packed = [module.value for module in model.modules() if isinstance(module, projecting.Packed)]
    result = copy.deepcopy(
        model, {id(part): part for part in itertools.chain(model.parameters(), model.buffers(), packed)}
    )
    for module, name in {result.get_submodule(name): name for name in rules}.items():
        _adopt(name, module, rules[name], frozen, key)
    if stepping.one_clock(result, like=model).members:
        _save_as_held(result)
    return result
