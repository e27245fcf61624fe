"""Notices a parameter that a quantizer function uses, since a gradient rule gives it no gradient."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from mxarray.core.record import Record
from mxarray.core.torch_internals import is_concrete, storage_id, tree_leaves
from mxarray.training.recipe import Recipe

_CUTS = (torch.Tensor.detach, torch.detach, torch.Tensor.data.__get__)  # type: ignore[attr-defined]
_MOST_REMEMBERED = 256
_watched: dict[int, object] = {}
"""The functions by their `id`, which holding them keeps from being used again."""


class _Watch(torch.overrides.TorchFunctionMode):
    def __init__(self, operands: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._own = {storage_id(tensor) for tensor in operands}
        self.found: torch.Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not torch.is_grad_enabled() and func not in _CUTS:
            for t in tree_leaves((args, kwargs)):
                if isinstance(t, torch.nn.Parameter) and t.requires_grad and storage_id(t) not in self._own:
                    self.found = t
        return result


def _functions(recipe: Recipe) -> list[object]:
    operands = [q for dot in (recipe.forward, recipe.dgrad, recipe.wgrad) for q in (dot.lhs, dot.rhs)]
    parts = [getattr(q, "scale_rule", None) if isinstance(q, Record) else q for q in operands]
    return [part for part in parts if callable(part) and not isinstance(part, Record)]


@contextlib.contextmanager
def watching(recipe: Recipe, *arguments: object) -> Iterator[None]:
    """Entered around a rule that is to give a gradient. It watches only the first call of each function."""
    new = {id(function): function for function in _functions(recipe) if id(function) not in _watched}
    operands = [t for t in tree_leaves(arguments) if isinstance(t, torch.Tensor)] if new else []
    if not new or not is_concrete(*operands):
        yield
        return
    with _Watch(operands) as watch:
        yield
    if len(_watched) > _MOST_REMEMBERED:
        _watched.clear()
    _watched.update(new)
    if watch.found is not None:
        warnings.warn(
            f"project: a function in the recipe uses a Parameter of shape {tuple(watch.found.shape)}, which "
            "gets no gradient through it. To learn it, write the quantizer as an mx.Adaptive. To keep it "
            "fixed, use its .detach().",
            stacklevel=5,
        )
