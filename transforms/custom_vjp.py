"""Functions with explicit gradient rules."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import torch

from mxarray.core import trees
from mxarray.core.errors import as_int, describe
from mxarray.core.groups import Groups
from mxarray.core.record import Record
from mxarray.core.tensor import QuantizedTensor
from mxarray.core.torch_internals import (
    PyTree,
    in_forward_mode,
    is_exporting,
    is_tracked,
    tree_flatten,
    tree_leaves,
    tree_map,
)
from mxarray.core.trees import Structure
from mxarray.transforms.autograd import Rules, apply_rules, carrier, is_value, is_wanted
from mxarray.transforms.linear import Sparse
from mxarray.transforms.tracing import traceable

T = TypeVar("T")
Rule: TypeAlias = Callable[..., PyTree]


class Definition:
    """A function and its rules. `push(args, tangents)` gives the tangents of the output's leaves."""

    def __init__(
        self,
        kind: str,
        function: Rule,
        nondiff: tuple[int, ...],
        rules: tuple[Rule, Rule] | None = None,
        needs_grad: bool = False,
        push: Rule | None = None,
    ) -> None:
        self.kind, self.push = kind, push
        self.function, self.nondiff, self.rules, self.needs_grad = function, nondiff, rules, needs_grad

    @functools.cached_property
    def name(self) -> str:
        return getattr(self.function, "__name__", self.kind).lstrip("_")

    @functools.cached_property
    def signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(self.function)
        except ValueError:  # a builtin, such as torch.round
            return None


class CustomDerivative(Generic[T]):
    """What `custom_vjp` and `custom_jvp` share."""

    _KIND: str

    def __init__(self, fn: Callable[..., T], nondiff_argnums: Sequence[int] = ()) -> None:
        kind = self._KIND
        if not callable(fn):
            raise TypeError(f"{kind}: needs a function, got {describe(fn)}.")
        if not isinstance(nondiff_argnums, Sequence):
            raise TypeError(f"{kind}: nondiff_argnums must be a tuple, got {describe(nondiff_argnums)}.")
        nondiff = sorted({as_int(kind, "each of nondiff_argnums", i) for i in nondiff_argnums})
        # Dynamo in torch 2.9 cannot trace update_wrapper's own way of passing over a missing attribute.
        present = [name for name in functools.WRAPPER_ASSIGNMENTS if hasattr(fn, name)]
        functools.update_wrapper(self, fn, present, updated=())
        self._definition = Definition(kind, fn, tuple(nondiff))

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> T:
        d = self._definition
        if torch.compiler.is_dynamo_compiling() or is_exporting():
            result: T = _call_in_graph(
                d.kind, d.function, d.nondiff, d.rules, d.needs_grad, d.push, args, kwargs
            )
        else:
            result = _call(d, args, kwargs)
        return result


class custom_vjp(CustomDerivative[T]):
    """A function whose gradient is a pair of rules, as in `jax.custom_vjp`.

    Arguments and results are pytrees. The arguments at `nondiff_argnums` get no cotangent and are
    handed to the backward rule. Tensors that the function captures get no gradient, so pass them in.
    """

    _KIND = "custom_vjp"

    def defvjp(self, fwd: Rule, bwd: Rule, needs_grad: bool = False) -> None:
        """Set the rules: `fwd(*args) -> (out, residuals)`, `bwd(*nondiff, residuals, cotangent) -> tuple`.

        `bwd` returns a cotangent for each differentiable argument, in that argument's structure. None
        stands for zero. The cotangent of a `QuantizedTensor` is a plain tensor of its shape.

        With `needs_grad=True`, both rules take a further first argument: a tuple that says, for each
        differentiable argument, whether its gradient is wanted.
        """
        if not (callable(fwd) and callable(bwd)):
            raise TypeError(f"defvjp: needs two functions, got {describe(fwd)} and {describe(bwd)}.")
        if not isinstance(needs_grad, bool):
            raise TypeError(f"defvjp: needs_grad must be True or False, got {describe(needs_grad)}.")
        old = self._definition
        self._definition = Definition(old.kind, old.function, old.nondiff, (fwd, bwd), needs_grad)


class _Slot(NamedTuple):
    """What the cotangent of one leaf must look like."""

    shape: torch.Size | None
    wanted: bool


_NO_SLOT = _Slot(None, False)


def _slot(value: PyTree) -> _Slot:
    if (tensor := carrier(value)) is not None:
        return _Slot(value.shape, is_tracked(tensor))
    return _Slot(value.shape, False) if is_value(value) else _NO_SLOT


def _positional(
    definition: Definition, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[PyTree, ...]:
    signature = definition.signature
    if signature is not None and (kwargs or len(args) < len(signature.parameters)):
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{definition.name}: {error}. Its signature is {signature}.") from None
        given = set(kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, {name: value for name, value in bound.kwargs.items() if name in given}
    if kwargs:
        raise TypeError(
            f"{definition.name}: the rules of a {definition.kind} take arguments by position, but "
            f"{', '.join(kwargs)} can only be a keyword. Make it a positional parameter."
        )
    if definition.nondiff and not (definition.nondiff[0] >= 0 and definition.nondiff[-1] < len(args)):
        raise ValueError(
            f"{definition.name}: nondiff_argnums must be from 0 to {len(args) - 1} for {len(args)} "
            f"arguments, got {definition.nondiff}."
        )
    return args


# Most calls have only arguments of these types, and need no flattening to see that no gradient is wanted.
_FLAT = frozenset([torch.Tensor, QuantizedTensor, torch.dtype, type(None), int])


_LEAVES = (QuantizedTensor, Record)


def is_leaf(node: object) -> bool:
    return isinstance(node, _LEAVES)


@traceable
def _call_in_graph(
    kind: str,
    function: Rule,
    nondiff: tuple[int, ...],
    rules: tuple[Rule, Rule] | None,
    needs_grad: bool,
    push: Rule | None,
    args: PyTree,
    kwargs: PyTree,
) -> PyTree:
    """A definition made in compiled code is no object yet, so it enters the graph in pieces."""
    return _call(Definition(kind, function, tuple(map(int, nondiff)), rules, needs_grad, push), args, kwargs)


def _call(definition: Definition, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
    name, nondiff = definition.name, definition.nondiff
    if definition.rules is None:
        fix = ".defvjp(fwd, bwd)" if definition.kind == "custom_vjp" else ".defjvp(jvp)"
        raise RuntimeError(f"{name}: this {definition.kind} has no rules yet. Call {fix} first.")
    fwd, bwd = definition.rules
    args = _positional(definition, args, kwargs)
    if not (torch.is_grad_enabled() or in_forward_mode()):
        return definition.function(*args)
    if _FLAT.issuperset(map(type, args)) and not any(map(is_wanted, args)):
        return definition.function(*args)
    # For each argument: its structure, and a slot for each leaf.
    values: list[PyTree] = []
    layouts: list[tuple[Structure, list[_Slot]]] = []
    wanted: list[bool] = []
    needs: list[bool] = []
    for index, arg in enumerate(args):
        leaves, spec = trees.flatten(arg, _LEAVES)
        slots = list(map(_slot, leaves))
        values += leaves
        layouts.append((spec, slots))
        if index in nondiff:
            wanted += [False] * len(slots)
        else:
            wanted += (own := [slot.wanted for slot in slots])
            needs.append(True in own)
    if True not in needs and not any([slot.wanted for _, slots in layouts for slot in slots]):
        return definition.function(*args)
    prefix = (tuple(needs),) if definition.needs_grad else ()

    def arguments(leaves: list[PyTree]) -> list[PyTree]:
        rest = iter(leaves)
        return [next(rest) if spec is None else trees.unflatten(rest, spec) for spec, _ in layouts]

    def forward(leaves: list[PyTree]) -> tuple[PyTree, PyTree]:
        given = arguments(leaves)
        pair = fwd(*prefix, *given)
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(
                f"{name}: the forward rule must return (output, residuals), got {structure(pair)}. "
                "Return `out, None` if it saves nothing."
            )
        return pair[0], ([given[index] for index in nondiff], pair[1])

    def backward(saved: PyTree, cotangent: PyTree) -> list[torch.Tensor | None]:
        results = bwd(*prefix, *saved[0], saved[1], cotangent)
        if not isinstance(results, (tuple, list)) or len(results) != len(needs):
            raise TypeError(
                f"{name}: the backward rule must return a tuple with one cotangent for each of its "
                f"{len(needs)} differentiable arguments, got {structure(results)}. "
                "Use None for zero, and `(g,)` for a single one."
            )
        rest, found = iter(results), []
        for index, (spec, slots) in enumerate(layouts):
            found += _checked(
                f"{name}: the cotangent of argument {index}",
                None if index in nondiff else next(rest),
                spec,
                slots,
            )
        return found

    def push(leaves: list[PyTree], tangents: Sparse) -> Sparse:
        found: Sparse = definition.push(tuple(arguments(leaves)), tangents) if definition.push else ()
        return found

    return apply_rules(Rules(name, forward, backward, push if definition.push else None), values, wanted)


def matched(subject: str, tangent: PyTree, primal: PyTree) -> Sparse:
    """The leaves of `tangent`, checked against `primal`. Only a leaf that is not floating-point has None."""
    leaves, spec = trees.flatten(primal, _LEAVES)
    slots = [_Slot(shape, shape is not None) for shape, _ in map(_slot, leaves)]
    return [
        torch.zeros(x.shape, dtype=x.dtype, device=x.device) if found is None and slot.wanted else found
        for x, slot, found in zip(leaves, slots, _checked(subject, tangent, spec, slots), strict=True)
    ]


def structure(tree: PyTree) -> str:
    def show(leaf: object) -> object:
        shape = leaf.shape if isinstance(leaf, (torch.Tensor, QuantizedTensor, _Slot)) else None
        if shape is None:
            return None if isinstance(leaf, _Slot) else leaf
        return f"{'QuantizedTensor' if is_value(leaf) else 'Tensor'}{list(shape)}"

    return repr(tree_map(show, tree, is_leaf=lambda node: is_leaf(node) or isinstance(node, _Slot)))


def _is_slot(node: object) -> bool:
    return isinstance(node, _Slot)


def _match(expected: PyTree, found: PyTree) -> list[PyTree] | None:
    """The leaves of `found` in the order of `expected`, or None if the structures differ."""
    if found is None:
        return [None] * len(tree_leaves(expected, is_leaf=_is_slot))
    if isinstance(expected, _Slot):
        return [found]
    if isinstance(expected, Groups):
        return [None]
    if isinstance(expected, dict) and isinstance(found, dict) and expected.keys() == found.keys():
        pairs = [(expected[key], found[key]) for key in expected]
    else:
        left, left_spec = tree_flatten(expected, is_leaf=lambda node: node is not expected)
        right, right_spec = tree_flatten(found, is_leaf=lambda node: node is not found)
        if left_spec != right_spec:
            return None
        pairs = list(zip(left, right, strict=True))
    parts = [_match(*pair) for pair in pairs]
    return None if any(part is None for part in parts) else [leaf for part in parts for leaf in part or ()]


def _checked(
    subject: str, cotangent: PyTree, spec: Structure, slots: list[_Slot]
) -> list[torch.Tensor | None]:
    if cotangent is None:
        return [None] * len(slots)
    if spec is None and _fits(slots[0], cotangent):
        return [cotangent if slots[0].wanted else None]
    expected = trees.unflatten(slots, spec)
    leaves = _match(expected, cotangent)
    if leaves is None or not all(map(_fits, slots, leaves)):
        raise TypeError(
            f"{subject} must be None or have its structure and shapes, in floating point: "
            f"{structure(expected)}, got {structure(cotangent)}."
        )
    return [leaf if slot.wanted else None for slot, leaf in zip(slots, leaves, strict=True)]


def _fits(slot: _Slot, leaf: object) -> bool:
    if leaf is None or slot.shape is None:
        return True
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.shape == slot.shape
