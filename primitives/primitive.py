"""The machinery that makes an operation one opaque step for vmap and torch.compile."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import attrs
import torch

from mxarray.core import forks, trees
from mxarray.core.errors import check_choice
from mxarray.core.groups import Groups, check_ends
from mxarray.core.tensor import QuantizedTensor, evolve, parts_of
from mxarray.core.torch_internals import (
    PyTree,
    TreeSpec,
    is_concrete,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
)
from mxarray.formats import Request
from mxarray.primitives import descriptions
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


class _VmapInfo(Protocol):
    batch_size: int


@attrs.frozen(slots=False)
class _Call:
    """All of a call but its tensors."""

    context: Context
    tree: TreeSpec
    present: tuple[bool, ...]
    params: dict[str, object]

    @functools.cached_property
    def _structure(self) -> trees.Structure:
        """Torch's own unflattening would rebuild each format on each call."""
        return trees.flatten(tree_unflatten([0 if present else None for present in self.present], self.tree))[
            1
        ]

    def operands(self, tensors: Sequence[object]) -> PyTree:
        rest = iter(tensors)
        return trees.unflatten([next(rest) if present else None for present in self.present], self._structure)


# A torch operator takes only tensors and plain values, so a call travels as its description. That is complete
# in itself. This table spares reading it, and keeps alive any object that it can name only by address.
_CALLS: dict[str, _Call] = {}


def _describe(call: _Call) -> str:
    operation, backend, check = call.context
    description = descriptions.write((operation, backend.name, check, call.tree, call.present, call.params))
    _CALLS[description] = call
    return description


def _described(name: str, description: str) -> _Call:
    if description not in _CALLS:  # from a program that another process exported
        try:
            operation, backend, check, tree, present, params = descriptions.read(description)
            check_choice(name, "its backend", backend, selection.NAMES)
        except (TypeError, ValueError) as error:
            raise RuntimeError(f"{name}: cannot run this call of an exported program: {error}.") from error
        _CALLS[description] = _Call(Context(operation, selection.load(backend), check), tree, present, params)
    return _CALLS[description]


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
        fold: Callable[[tuple[PyTree, ...], list[bool]], tuple[PyTree, ...] | None] | None = None,
    ) -> None:
        self.name, self._run, self._shapes, self._fold = name, run, shapes, fold
        _LIBRARY.define(f"{name}(Tensor[] tensors, str call) -> Tensor[]")
        _LIBRARY.impl(name, self._kernel, "CompositeExplicitAutograd")
        self._operator = getattr(torch.ops.mxarray, name).default
        torch.library.register_fake(self._operator, self._fake, lib=_LIBRARY)
        torch.library.register_vmap(self._operator, self._vmap, lib=_LIBRARY)

    def context(self, *operands: PyTree, **params: object) -> Context:
        backend = selection.select(self.name, operands[0].device, *operands, **params)
        return Context(self.name, backend, selection.choice.value[1])

    def __call__(self, *operands: PyTree, **params: object) -> Tensors:
        return self.bind(self.context(*operands, **params), *operands, **params)

    def bind(self, context: Context, *operands: PyTree, **params: object) -> Tensors:
        operands = tuple([_unlinked(operand) for operand in operands])
        tensors = _tensors(operands)
        if any([tensor.requires_grad for tensor in tensors]):
            operands = tuple([_detached(operand) for operand in operands])
        if is_concrete(*tensors):
            return self._compute(context, operands, params)
        leaves, tree = tree_flatten(operands)
        call = _Call(context, tree, tuple(leaf is not None for leaf in leaves), params)
        results: Tensors = self._operator([leaf for leaf in leaves if leaf is not None], _describe(call))
        return results

    def _compute(self, context: Context, operands: Sequence[PyTree], params: dict[str, object]) -> Tensors:
        if forks.pool_may_be_dead():
            with forks.one_thread():
                return self._run(context, *operands, **params)
        return self._run(context, *operands, **params)

    def _kernel(self, tensors: Tensors, description: str) -> Tensors:
        call = _described(self.name, description)
        if (wanted := call.context.backend.device_type) not in (None, tensors[0].device.type):
            raise RuntimeError(
                f"{self.name}: this call was traced for {wanted} tensors, got them on {tensors[0].device}. "
                "Export the program on the device that will run it."
            )
        return self._compute(call.context, call.operands(tensors), call.params)

    def _fake(self, tensors: Tensors, description: str) -> Tensors:
        call = _described(self.name, description)
        return self._shapes(call.context, *call.operands(tensors), **call.params)

    def _vmap(
        self, info: _VmapInfo, in_dims: tuple[list[int | None], None], tensors: Tensors, description: str
    ) -> tuple[Tensors, list[int]]:
        call, dims = _described(self.name, description), in_dims[0]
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
        def example(pick: Callable[[torch.Tensor], torch.Tensor]) -> PyTree:
            return call.operands([t if d is None else pick(t) for t, d in zip(tensors, dims, strict=True)])

        if size == 0:
            blank = example(lambda t: t.new_empty(t.shape[1:]))
            return [t.new_empty(0, *t.shape) for t in self._shapes(call.context, *blank, **call.params)]
        rows = [self.bind(call.context, *example(lambda t, i=i: t[i]), **call.params) for i in range(size)]  # type: ignore[misc]
        return [torch.stack(column) for column in zip(*rows, strict=True)]


def _unlinked(operand: PyTree) -> PyTree:
    is_linked = isinstance(operand, QuantizedTensor) and operand._link is not None
    return evolve(operand, _link=None) if is_linked else operand


def _detached(operand: PyTree) -> PyTree:
    """The same pytree, rebuilt only if a tensor in it is tracked."""
    if isinstance(operand, torch.Tensor):
        return operand.detach() if operand.requires_grad else operand
    is_tracked = any([tensor.requires_grad for tensor in _tensors(operand)])
    return tree_map(_detached, operand) if is_tracked else operand


def _tensors(operand: PyTree) -> Tensors:
    """The leaves but for None. The common kinds of operand take a quicker way than flattening."""
    if isinstance(operand, torch.Tensor):
        return [operand]
    if isinstance(operand, QuantizedTensor):
        return [*parts_of(operand).values(), *_tensors(operand.groups)]
    if isinstance(operand, tuple):
        return [tensor for item in operand if item is not None for tensor in _tensors(item)]
    if isinstance(operand, Groups):
        return [operand.ends]
    if isinstance(operand, Request):
        return operand.tensors
    return [] if operand is None else [leaf for leaf in tree_leaves(operand) if leaf is not None]


def _batched(flags: PyTree) -> bool | None:
    """Whether an operand, whose leaves are flags, is batched. None if only a loop can batch it."""
    groups = flags.groups if isinstance(flags, QuantizedTensor) else flags
    if isinstance(groups, Groups) and groups.ends:
        return None
    if isinstance(flags, QuantizedTensor):
        flags = evolve(flags, groups=None)
    found = {bool(flag) for flag in tree_leaves(flags)}
    return bool(found and found.pop()) if len(found) < 2 else None
