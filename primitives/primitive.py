"""The machinery that makes an operation one opaque step for vmap and torch.compile."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mxarray.core import forks
from mxarray.core.groups import Groups, check_ends
from mxarray.core.tensor import QuantizedTensor, evolve, parts_of
from mxarray.core.torch_internals import (
    PyTree,
    TreeSpec,
    is_concrete,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)
from mxarray.primitives.backends import selection
from mxarray.primitives.backends.base import Backend

Tensors = list[torch.Tensor]

_LIBRARY = torch.library.Library("mxarray", "DEF")


class Context(NamedTuple):
    """What was in force when a call was made."""

    operation: str
    backend: Backend
    check: bool

    def can_read(self, groups: Groups) -> bool:
        return self.check or groups.ends.is_cpu

    def check_groups(self, groups: Groups | None, rows: int) -> None:
        if groups is not None and self.can_read(groups):
            check_ends(self.operation, groups.ends.tolist(), rows)


class _Call(NamedTuple):
    """All of a call but its tensors."""

    context: Context
    tree: TreeSpec
    present: tuple[bool, ...]
    params: dict[str, Any]

    def operands(self, tensors: Sequence[Any]) -> Any:
        rest = iter(tensors)
        return tree_unflatten([next(rest) if present else None for present in self.present], self.tree)


# A torch operator takes only tensors and plain values, so a call travels as its description.
_CALLS: dict[str, _Call] = {}


class Primitive:
    """An operation from tensors, groups and quantized tensors to a list of new tensors.

    - `run(context, *operands, **params)` computes it from real memory.
    - `shapes(context, *operands, **params)` returns empty results, from shapes alone.
    - `fold(operands, batched)` is the vmap rule. Its batched operands have the batch axis first, and
      it returns operands on which one call does the whole batch. If it returns None, or if
      group sizes are batched, the examples run one by one.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Tensors],
        shapes: Callable[..., Tensors],
        fold: Callable[[tuple[Any, ...], list[bool]], tuple[Any, ...] | None] | None = None,
    ) -> None:
        self.name, self._run, self._shapes, self._fold = name, run, shapes, fold
        _LIBRARY.define(f"{name}(Tensor[] tensors, str call) -> Tensor[]")
        _LIBRARY.impl(name, self._kernel, "CompositeExplicitAutograd")
        self._operator = getattr(torch.ops.mxarray, name).default
        torch.library.register_fake(self._operator, self._fake, lib=_LIBRARY)
        torch.library.register_vmap(self._operator, self._vmap, lib=_LIBRARY)

    def context(self, *operands: Any, **params: Any) -> Context:
        backend = selection.select(self.name, operands[0].device, *operands, **params)
        return Context(self.name, backend, selection.choice.value[1])

    def __call__(self, *operands: Any, **params: Any) -> Tensors:
        return self.bind(self.context(*operands, **params), *operands, **params)

    def bind(self, context: Context, *operands: Any, **params: Any) -> Tensors:
        operands = tuple([_untracked(operand) for operand in operands])
        if is_concrete(*[tensor for operand in operands for tensor in _tensors(operand)]):
            return self._compute(context, operands, params)
        leaves, tree = tree_flatten(operands)
        present = tuple(leaf is not None for leaf in leaves)
        description = " ".join(f"{self.name} {context.backend.name} {context.check} {params}".split())
        description += " ".join(f" {tree} {present}".split())
        _CALLS[description] = _Call(context, tree, present, params)
        results: Tensors = self._operator([leaf for leaf in leaves if leaf is not None], description)
        return results

    def _compute(self, context: Context, operands: Sequence[PyTree], params: dict[str, object]) -> Tensors:
        if forks.pool_may_be_dead():
            with forks.one_thread():
                return self._run(context, *operands, **params)
        return self._run(context, *operands, **params)

    def _kernel(self, tensors: Tensors, description: str) -> Tensors:
        call = _CALLS[description]
        return self._compute(call.context, call.operands(tensors), call.params)

    def _fake(self, tensors: Tensors, description: str) -> Tensors:
        call = _CALLS[description]
        return self._shapes(call.context, *call.operands(tensors), **call.params)

    def _vmap(self, info: Any, in_dims: Any, tensors: Tensors, description: str) -> tuple[Tensors, list[int]]:
        call, dims = _CALLS[description], in_dims[0]
        moved = [t if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, dims, strict=True)]
        batched = [_batched(flags) for flags in call.operands([dim is not None for dim in dims])]
        folded = None
        if self._fold is not None and None not in batched:
            folded = self._fold(call.operands(moved), [bool(flag) for flag in batched])
        if folded is not None:
            results = self.bind(call.context, *folded, **call.params)
        else:
            results = self._loop(call, moved, dims, info.batch_size)
        return results, [0] * len(results)

    def _loop(self, call: _Call, tensors: Tensors, dims: list[int | None], size: int) -> Tensors:
        def example(pick: Callable[[torch.Tensor], torch.Tensor]) -> Any:
            return call.operands([t if d is None else pick(t) for t, d in zip(tensors, dims, strict=True)])

        if size == 0:
            blank = example(lambda t: t.new_empty(t.shape[1:]))
            return [t.new_empty(0, *t.shape) for t in self._shapes(call.context, *blank, **call.params)]
        rows = [self.bind(call.context, *example(lambda t, i=i: t[i]), **call.params) for i in range(size)]  # type: ignore[misc]
        return [torch.stack(column) for column in zip(*rows, strict=True)]


def _untracked(operand: Any) -> Any:
    if isinstance(operand, QuantizedTensor):
        return operand if operand._link is None else evolve(operand, _link=None)
    return operand.detach() if isinstance(operand, torch.Tensor) and operand.requires_grad else operand


def _tensors(operand: Any) -> Tensors:
    if isinstance(operand, QuantizedTensor):
        return [*parts_of(operand).values(), *_tensors(operand.groups)]
    if isinstance(operand, tuple):
        return [tensor for item in operand if item is not None for tensor in _tensors(item)]
    if isinstance(operand, Groups):
        return [operand.ends]
    return [] if operand is None else [operand]


def _batched(flags: Any) -> bool | None:
    """Whether an operand, whose leaves are flags, is batched. None if only a loop can batch it."""
    groups = flags.groups if isinstance(flags, QuantizedTensor) else flags
    if isinstance(groups, Groups) and groups.ends:
        return None
    if isinstance(flags, QuantizedTensor):
        flags = evolve(flags, groups=None)
    found = {bool(flag) for flag in tree_leaves(flags)}
    return found.pop() if len(found) == 1 else None
