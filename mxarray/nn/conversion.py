"""Giving a whole model a recipe."""

import copy
import itertools
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch

from mxarray.core.errors import check_flag, describe
from mxarray.nn import experts, projecting
from mxarray.nn.linear import GroupedLinear, Linear
from mxarray.training.prepared import check_recipe
from mxarray.training.recipe import Recipe

M = TypeVar("M", bound=torch.nn.Module)
Patterns = str | Sequence[str]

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


def _adopt(name: str, module: Any, recipe: Recipe, frozen: bool) -> None:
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
    if is_experts:
        experts.adopt(module, recipe)
    else:
        module.__class__, module.recipe = GroupedLinear if type(module) is GroupedLinear else Linear, recipe
    for weight in weights if frozen else ():
        projecting.freeze(module, weight, recipe, not (is_experts and module.is_transposed))


def convert(
    model: M, recipe: Recipe, include: Patterns = "*", *, exclude: Patterns = (), frozen: bool = False
) -> M:
    """A copy of `model` in which the chosen layers use `recipe`. It shares the parameters and buffers.

    `include` and `exclude` are glob patterns over the names of linear layers and of transformers' experts
    modules. Each must match something. The state dict keeps its keys, unless `frozen` replaces those
    layers' weights by their packed form, for inference.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{_NAME}: model must be a torch.nn.Module, got {describe(model)}.")
    check_recipe(_NAME, recipe, None)
    check_flag(_NAME, "frozen", frozen)
    names = selected(model, include, exclude)
    packed = [module.value for module in model.modules() if isinstance(module, projecting.Packed)]
    result = copy.deepcopy(
        model, {id(part): part for part in itertools.chain(model.parameters(), model.buffers(), packed)}
    )
    for module, name in {result.get_submodule(name): name for name in names}.items():
        _adopt(name, module, recipe, frozen)
    return result
