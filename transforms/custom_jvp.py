"""Functions with an explicit rule for forward mode, whose transpose serves reverse mode."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from mxarray.core.errors import describe
from mxarray.core.torch_internals import PyTree, tree_flatten, tree_leaves, tree_unflatten
from mxarray.transforms.autograd import check_tangents, is_value
from mxarray.transforms.custom_vjp import CustomDerivative, Definition, Rule, is_leaf, matched, structure
from mxarray.transforms.linear import Sparse, Tensors, transposed

T = TypeVar("T")


class custom_jvp(CustomDerivative[T]):
    """A function whose derivative is a rule on tangents, as in `jax.custom_jvp`. It serves both modes.

    Arguments and results are pytrees. The arguments at `nondiff_argnums` have no tangent, and come first
    in the rule. Tensors that the function captures get no gradient, so pass them in.
    """

    _KIND = "custom_jvp"

    def defjvp(self, jvp: Callable[..., tuple[T, PyTree]]) -> Callable[..., tuple[T, PyTree]]:
        """Set the rule, `jvp(*nondiff, primals, tangents) -> (out, tangent)`, and return it.

        `primals` and `tangents` are tuples with an entry for each differentiable argument. The tangent of a
        `QuantizedTensor` is a plain tensor of its shape, and that of an integer is None. For reverse mode,
        the rule must be linear in the tangents.
        """
        if not callable(jvp):
            raise TypeError(f"defjvp: needs a function, got {describe(jvp)}.")
        function, nondiff = self._definition.function, self._definition.nondiff
        push = functools.partial(_push, function, nondiff, jvp)
        rules = functools.partial(_forward, function), functools.partial(_backward, function, nondiff, jvp)
        self._definition = Definition(self._KIND, function, nondiff, rules, True, push)
        return jvp


def _name(function: Rule) -> str:
    return Definition(custom_jvp._KIND, function, ()).name


def _is_float(leaf: object) -> bool:
    return is_value(leaf) or (isinstance(leaf, torch.Tensor) and leaf.is_floating_point())


def _zeros(leaf: PyTree) -> torch.Tensor:
    return torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device)


def _push(
    function: Rule, nondiff: Sequence[int], jvp: Rule, args: Sequence[PyTree], tangents: Sparse
) -> Sparse:
    """The tangent of each leaf of the output, from that of each leaf of the arguments."""
    leaves, tree = tree_flatten(tuple(args), is_leaf=is_leaf)
    filled = [_zeros(x) if t is None and _is_float(x) else t for x, t in zip(leaves, tangents, strict=True)]
    trees = tree_unflatten(filled, tree)
    others = [i for i in range(len(args)) if i not in nondiff]
    pair = jvp(*[args[i] for i in nondiff], tuple(args[i] for i in others), tuple(trees[i] for i in others))
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"{_name(function)}: the rule must return (output, tangent), got {structure(pair)}.")
    return matched(f"{_name(function)}: the tangent of the output", pair[1], pair[0])


def _forward(function: Rule, _: object, *args: PyTree) -> tuple[PyTree, PyTree]:
    return function(*args), args


def _backward(
    function: Rule, nondiff: Sequence[int], jvp: Rule, needs: Sequence[bool], *rest: PyTree
) -> PyTree:
    args, cotangent = rest[-2:]
    leaves, tree = tree_flatten(tuple(args), is_leaf=is_leaf)
    others = [i for i in range(len(args)) if i not in nondiff]
    wanted = dict(zip(others, needs, strict=True))
    flags = [wanted.get(i) for i, arg in enumerate(args) for _ in tree_leaves(arg, is_leaf=is_leaf)]
    chosen = [i for i, leaf in enumerate(leaves) if flags[i] and _is_float(leaf)]

    def spread(tensors: Tensors) -> Sparse:
        return list(map(dict(zip(chosen, tensors, strict=True)).get, range(len(leaves))))

    def linear(tangents: Tensors) -> Sparse:
        pushed = _push(function, nondiff, jvp, args, spread(tangents))
        check_tangents(
            _name(function), pushed, [None if g is None else g.shape for g in tree_leaves(cotangent)]
        )
        return pushed

    found = transposed(
        linear,
        [_zeros(leaves[i]) for i in chosen],
        tree_leaves(cotangent),
        f"{_name(function)}: reverse mode needs a rule that is linear in the tangents, but this one is not. "
        "Multiply the tangents only by values that come from the primals, or use mx.custom_vjp.",
    )
    trees = tree_unflatten(spread(found), tree)
    return tuple(trees[i] if wanted[i] else None for i in others)
