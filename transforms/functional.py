"""JAX's function transforms, over torch.func and torch.compile."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from mxarray.core.dynamo_internals import require_dynamo
from mxarray.core.errors import as_int, describe
from mxarray.core.groups import wrap_ends
from mxarray.core.layouts import ND
from mxarray.core.tensor import QuantizedTensor, evolve, link_of, own_axes
from mxarray.core.torch_internals import PyTree, tree_leaves, tree_map
from mxarray.transforms.autograd import is_value, unlinked
from mxarray.transforms.budget import with_own_budget
from mxarray.transforms.rules.quantize_many import Prequantized

P = ParamSpec("P")
T = TypeVar("T")


def _holds_value(tree: PyTree) -> bool:
    return any([is_value(leaf) for leaf in tree_leaves(tree, is_leaf=is_value)])


def _check_sources(operation: str, tree: PyTree) -> None:
    for leaf in tree_leaves(tree, is_leaf=lambda node: isinstance(node, (QuantizedTensor, Prequantized))):
        if isinstance(leaf, Prequantized):
            raise TypeError(
                f"{operation}: a prepared weight is frozen, so it cannot be differentiated. Pass its float "
                "source, or one QuantizedTensor."
            )
        is_float = isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())
        if not (is_float or is_value(leaf)):
            raise TypeError(
                f"{operation}: can differentiate only with respect to floating-point tensors, got "
                f"{describe(leaf)}. Convert it with torch.as_tensor(value, dtype=torch.float32), or pass it "
                "as an argument that is not differentiated."
            )


def _check_function(operation: str, fn: object, has_aux: object = False) -> None:
    if not callable(fn):
        raise TypeError(f"{operation}: needs a function, got {describe(fn)}. Pass it without calling it.")
    if not isinstance(has_aux, bool):
        raise TypeError(f"{operation}: has_aux must be True or False, got {describe(has_aux)}.")


def _with_aux(operation: str, result: PyTree) -> tuple[PyTree, PyTree]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(
            f"{operation}: with has_aux=True the function must return (output, aux), got {describe(result)}. "
            "Return a pair, or leave out has_aux."
        )
    return result[0], result[1]


def _tensors_of(tree: PyTree, box: list[PyTree]) -> list[torch.Tensor]:
    """The part of `tree` that torch.func can return. All of it goes in `box`, for `_refilled`."""
    box.append(tree)
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _refilled(box: list[PyTree], tensors: list[torch.Tensor]) -> PyTree:
    rest = iter(tensors)
    return tree_map(lambda leaf: next(rest) if isinstance(leaf, torch.Tensor) else leaf, box.pop())


def _carriers(tree: PyTree) -> PyTree:
    """`tree` with each quantized tensor replaced by the plain one that its derivative flows through."""
    return tree_map(lambda value: link_of(value) if is_value(value) else value, tree, is_leaf=is_value)


def _on_values(tree: PyTree, carriers: PyTree) -> PyTree:
    """The inverse of `_carriers`."""
    return tree_map(lambda v, c: evolve(v, _link=c) if is_value(v) else c, tree, carriers, is_leaf=is_value)


def _check_argnums(operation: str, chosen: tuple[int, ...], count: int) -> None:
    if not all([-count <= i < count for i in chosen]):
        raise ValueError(
            f"{operation}: argnums must name some of the {count} positional arguments, got {chosen}. "
            "Pass the arguments to differentiate by position."
        )
    if not chosen or len({i % count for i in chosen}) != len(chosen):
        raise ValueError(f"{operation}: argnums must name at least one argument, each once, got {chosen}.")


def _value_and_grad(
    operation: str, fn: Callable[..., PyTree], argnums: int | tuple[int, ...], has_aux: bool
) -> Callable[..., tuple[PyTree, PyTree]]:
    _check_function(operation, fn, has_aux)
    is_single = not isinstance(argnums, (tuple, list))
    subject = "argnums" if is_single else "each of argnums"
    numbers = argnums if isinstance(argnums, (tuple, list)) else (argnums,)
    chosen = tuple([as_int(operation, subject, number) for number in numbers])

    def scalar(result: PyTree, box: list[PyTree]) -> PyTree:
        out, aux = _with_aux(operation, result) if has_aux else (result, None)
        if not (isinstance(out, torch.Tensor) and out.ndim == 0):
            raise TypeError(
                f"{operation}: the function must return a scalar tensor, got {describe(out)}. Reduce it with "
                ".sum(), use mx.vjp, or pass has_aux=True if it returns (scalar, aux)."
            )
        return (out, _tensors_of(aux, box)) if has_aux else out

    def evaluate(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
        _check_argnums(operation, chosen, len(args))
        _check_sources(operation, [args[i] for i in chosen])
        box: list[PyTree] = []
        quantized = [i % len(args) for i in chosen if _holds_value(args[i])]

        def of_carriers(*given: PyTree, **kwargs: PyTree) -> PyTree:
            values = [_on_values(args[i], arg) if i in quantized else arg for i, arg in enumerate(given)]
            return scalar(fn(*values, **kwargs), box)

        both = torch.func.grad_and_value(of_carriers, chosen[0] if is_single else chosen, has_aux)
        carriers = [_carriers(arg) if i in quantized else arg for i, arg in enumerate(args)]
        gradients, value = both(*carriers, **kwargs)
        return (value[0], _refilled(box, value[1])) if has_aux else value, gradients

    return evaluate


def value_and_grad(
    fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `(value, gradients)` of the scalar function `fn`.

    With `has_aux`, `fn` returns `(scalar, aux)`, and so is the value.
    """
    return _value_and_grad("value_and_grad", fn, argnums, has_aux)


def grad(
    fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns the gradients of the scalar function `fn`, or `(gradients, aux)`.

    The gradient of a `QuantizedTensor` is a plain tensor of its shape and dtype.
    """
    both = _value_and_grad("grad", fn, argnums, has_aux)

    def evaluate(*args: PyTree, **kwargs: PyTree) -> PyTree:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return evaluate


def _on_carriers(
    operation: str, fn: Callable[..., PyTree], primals: PyTree, has_aux: bool, box: list[PyTree]
) -> Callable[..., tuple[PyTree, PyTree]]:
    """`fn` with plain tensors for its arguments and output, and with the output itself beside the aux."""

    def split(*carriers: PyTree) -> tuple[PyTree, PyTree]:
        args = _on_values(primals, carriers)
        out, aux = _with_aux(operation, fn(*args)) if has_aux else (fn(*args), ())
        return _carriers(out), _tensors_of((stop_gradient(out), aux), box)

    return split


def vjp(fn: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(out, pullback)` or `(out, pullback, aux)`. `pullback(cotangent)` returns one cotangent per primal.

    The cotangent of a quantized primal or output is a plain tensor of its shape.
    """
    _check_function("vjp", fn, has_aux)
    _check_sources("vjp", primals)
    box: list[PyTree] = []
    split = _on_carriers("vjp", fn, primals, has_aux, box)
    carriers, pullback, tensors = torch.func.vjp(split, *_carriers(primals), has_aux=True)  # type: ignore[misc]
    out, aux = _refilled(box, tensors)
    out = _on_values(out, carriers)
    return (out, pullback, aux) if has_aux else (out, pullback)


def _tangent_of(primal: PyTree, tangent: PyTree) -> PyTree:
    if not isinstance(tangent, torch.Tensor) or (tangent.shape, tangent.dtype) != (
        primal.shape,
        primal.dtype,
    ):
        raise TypeError(
            f"jvp: each tangent needs the shape and dtype of its primal, {describe(primal)}, got "
            f"{describe(tangent)}. For a constant, pass zeros or let the function capture it."
        )
    return tangent


def jvp(
    fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`(out, tangent)` or `(out, tangent, aux)`: `fn(*primals)`, and its derivative along `tangents`.

    `primals` and `tangents` are tuples of one structure. The tangent of a quantized primal or output is a
    plain tensor of its shape.
    """
    _check_function("jvp", fn, has_aux)
    if not (isinstance(primals, (tuple, list)) and isinstance(tangents, (tuple, list))):
        raise TypeError(
            f"jvp: primals and tangents must be tuples, got {describe(primals)} and {describe(tangents)}. "
            "For one argument, write (x,)."
        )
    _check_sources("jvp", primals)
    point = _carriers(tuple(primals))
    try:
        tangents = tree_map(_tangent_of, point, tuple(tangents))
    except ValueError as error:
        raise TypeError(f"jvp: tangents must have the structure of primals. {error}") from None
    # A tangent takes the strides of its primal.
    point = tree_map(lambda x: x.contiguous() if 0 in x.stride() else x, point)
    box: list[PyTree] = []
    split = _on_carriers("jvp", fn, tuple(primals), has_aux, box)
    carriers, tangent, tensors = torch.func.jvp(split, point, tangents, has_aux=True)  # type: ignore[misc]
    out, aux = _refilled(box, tensors)
    out = _on_values(out, carriers)
    return (out, tangent, aux) if has_aux else (out, tangent)


def _batch_position(name: str, axis: int, q: QuantizedTensor) -> int:
    position = axis + q.ndim if axis < 0 else axis
    if q._device_tiles or (name == "out_axes" and axis < 0 and (q.layout, q.scale_layout) != (ND, "plain")):
        raise ValueError(
            f"vmap: cannot take {name}={axis} for {q}. Convert it with mx.to_layout(q, mx.ND), and count "
            "axes from the front."
        )
    if not 0 <= position < q.ndim - own_axes(q):
        raise ValueError(
            f"vmap: {name} must lie before a quantized tensor's blocked, grouped and packed axes, "
            f"got axis {axis} of {q}. Map over the float source instead."
        )
    return position


def _in_dims(axis: PyTree, arg: PyTree) -> PyTree:
    """`in_dims` for one argument. The examples of a grouped tensor share its one split."""
    if not isinstance(axis, int):
        return tree_map(_in_dims, axis, arg) if axis is not None and _holds_value(arg) else axis

    def expand(value: PyTree) -> PyTree:
        if value is None:
            return None
        if not isinstance(value, (torch.Tensor, QuantizedTensor)):
            raise TypeError(
                f"vmap: can map only over tensors, got {describe(value)}. Convert it with torch.as_tensor, "
                "or share it among the examples with None in in_axes."
            )
        if isinstance(value, torch.Tensor):
            return axis
        position = _batch_position("in_axes", axis, value)
        axes = tree_map(lambda _: position, value)
        if value.groups is not None and position >= value.groups.ends.ndim - 1:
            return evolve(axes, groups=wrap_ends(None))  # type: ignore[arg-type]
        return axes

    return tree_map(expand, arg, is_leaf=is_value)


def _check_out_axes(axis: PyTree, out: PyTree) -> None:
    if axis in (0, None) or not _holds_value(out):
        return
    if not isinstance(axis, int):
        tree_map(_check_out_axes, axis, out)
        return
    for value in tree_leaves(out, is_leaf=is_value):
        if is_value(value) and _batch_position("out_axes", axis, value) and value.groups is not None:
            raise ValueError(f"vmap: out_axes must be 0 for a grouped tensor, got {axis}.")


def _check_axes(name: str, axes: PyTree) -> None:
    for axis in tree_leaves(axes):
        if axis is not None and (isinstance(axis, bool) or not isinstance(axis, int)):
            raise TypeError(
                f"vmap: {name} must be an integer, None, or a pytree of them, got {describe(axis)}."
            )


def _mapped(
    fn: Callable[..., PyTree], in_dims: PyTree, out_axes: PyTree, args: PyTree, kwargs: PyTree
) -> PyTree:
    """Torch's generator gives each example its own numbers, as in a loop."""
    if not isinstance(out_axes, int):
        return torch.func.vmap(fn, in_dims, out_axes, randomness="different")(*args, **kwargs)
    box: list[PyTree] = []

    def tensors(*args: PyTree) -> list[torch.Tensor]:
        return _tensors_of(fn(*args, **kwargs), box)

    return _refilled(box, torch.func.vmap(tensors, in_dims, out_axes, randomness="different")(*args))


def vmap(fn: Callable[..., T], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., T]:
    """Map `fn` over an axis of its arguments. An axis of None shares that argument among the examples.

    Each example draws its own numbers from torch's generator.
    """
    _check_function("vmap", fn)
    _check_axes("in_axes", in_axes)
    _check_axes("out_axes", out_axes)

    def evaluate(*args: PyTree, **kwargs: PyTree) -> T:
        axes = in_axes if isinstance(in_axes, (tuple, list)) else (in_axes,) * len(args)
        if len(axes) != len(args):
            raise ValueError(
                f"vmap: in_axes needs an entry for each of {len(args)} arguments, got {in_axes}."
            )
        in_dims = tuple([_in_dims(axis, arg) for axis, arg in zip(axes, args, strict=True)])
        result: T = _mapped(fn, in_dims, out_axes, args, kwargs)
        _check_out_axes(out_axes, result)
        return result

    return evaluate


def jit(fn: Callable[P, T], **options: Any) -> Callable[P, T]:
    """`torch.compile(fn, fullgraph=True, **options)`. Apply it outermost, around `grad` and `vmap`.

    Dynamo cannot trace `@` on a quantized tensor, so write `mx.matmul` in `fn`.
    """
    _check_function("jit", fn)
    require_dynamo()
    compiled: Callable[P, T] = torch.compile(with_own_budget(fn), **{"fullgraph": True, **options})
    return compiled


def _stopped(value: PyTree) -> PyTree:
    return value.detach() if isinstance(value, torch.Tensor) else unlinked(value)


def stop_gradient(tree: T) -> T:
    """The same pytree of tensors and quantized tensors, through which no gradient flows."""
    result: T = tree_map(_stopped, tree, is_leaf=is_value)
    return result
