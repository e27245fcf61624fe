"""JAX's function transforms, over torch.func and torch.compile."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from mxarray.core.dynamo_internals import require_dynamo
from mxarray.core.groups import wrap_ends
from mxarray.core.layouts import ND
from mxarray.core.tensor import QuantizedTensor, evolve, own_axes
from mxarray.core.torch_internals import tree_leaves, tree_map
from mxarray.transforms.autograd import is_value, unlinked

P = ParamSpec("P")
T = TypeVar("T")


def _holds_value(tree: Any) -> bool:
    return any([is_value(leaf) for leaf in tree_leaves(tree, is_leaf=is_value)])


def _check_sources(operation: str, tree: Any) -> None:
    if _holds_value(tree):
        raise TypeError(
            f"{operation}: cannot differentiate with respect to a QuantizedTensor. Pass its float source "
            "and quantize inside the function."
        )


def value_and_grad(
    fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `(value, gradients)` of the scalar function `fn`.

    With `has_aux`, `fn` returns `(scalar, aux)`, and so is the value.
    """

    def evaluate(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        chosen = (argnums,) if isinstance(argnums, int) else argnums
        _check_sources("grad", [args[i] for i in chosen if -len(args) <= i < len(args)])
        gradients, value = torch.func.grad_and_value(fn, argnums, has_aux)(*args, **kwargs)
        return value, gradients

    return evaluate


def grad(
    fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns the gradients of the scalar function `fn`, or `(gradients, aux)`."""
    both = value_and_grad(fn, argnums, has_aux)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return evaluate


def vjp(fn: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(out, pullback)` or `(out, pullback, aux)`. `pullback(cotangent)` returns one cotangent a primal.

    The cotangent of a quantized output is a plain tensor of its shape.
    """
    _check_sources("vjp", primals)

    def carrier(value: Any) -> Any:
        if not isinstance(value, QuantizedTensor):
            return value
        if value._link is None:
            return value.data.new_zeros((), dtype=value.dtype).expand(value.shape)
        return value._link

    def split(*args: Any) -> tuple[Any, Any]:
        out, aux = fn(*args) if has_aux else (fn(*args), ())
        return tree_map(carrier, out, is_leaf=is_value), (stop_gradient(out), aux)

    carriers, pullback, (out, aux) = torch.func.vjp(split, *primals, has_aux=True)  # type: ignore[misc]
    out = tree_map(lambda v, c: evolve(v, _link=c) if is_value(v) else c, out, carriers, is_leaf=is_value)
    return (out, pullback, aux) if has_aux else (out, pullback)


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


def _in_dims(axis: Any, arg: Any) -> Any:
    """`in_dims` for one argument. The examples of a grouped tensor share its one split."""
    if not isinstance(axis, int):
        return tree_map(_in_dims, axis, arg) if axis is not None and _holds_value(arg) else axis

    def expand(value: Any) -> Any:
        if not isinstance(value, QuantizedTensor):
            return None if value is None else axis
        position = _batch_position("in_axes", axis, value)
        axes = tree_map(lambda _: position, value)
        if value.groups is not None and position >= value.groups.ends.ndim - 1:
            return evolve(axes, groups=wrap_ends(None))  # type: ignore[arg-type]
        return axes

    return tree_map(expand, arg, is_leaf=is_value)


def _check_out_axes(axis: Any, out: Any) -> None:
    if axis in (0, None) or not _holds_value(out):
        return
    if not isinstance(axis, int):
        tree_map(_check_out_axes, axis, out)
        return
    for value in tree_leaves(out, is_leaf=is_value):
        if is_value(value) and _batch_position("out_axes", axis, value) and value.groups is not None:
            raise ValueError(f"vmap: out_axes must be 0 for a grouped tensor, got {axis}.")


def vmap(fn: Callable[..., T], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., T]:
    """Map `fn` over an axis of its arguments. An axis of None shares that argument among the examples."""

    def evaluate(*args: Any, **kwargs: Any) -> T:
        axes = in_axes if isinstance(in_axes, (tuple, list)) else (in_axes,) * len(args)
        if len(axes) != len(args):
            raise ValueError(
                f"vmap: in_axes needs an entry for each of {len(args)} arguments, got {in_axes}."
            )
        in_dims = tuple([_in_dims(axis, arg) for axis, arg in zip(axes, args, strict=True)])
        result: T = torch.func.vmap(fn, in_dims, out_axes)(*args, **kwargs)
        _check_out_axes(out_axes, result)
        return result

    return evaluate


def jit(fn: Callable[P, T], **options: Any) -> Callable[P, T]:
    """`torch.compile(fn, fullgraph=True, **options)`. Apply it outermost, around `grad` and `vmap`.

    Dynamo cannot trace `@` on a quantized tensor, so write `mx.matmul` in `fn`.
    """
    require_dynamo()
    compiled: Callable[P, T] = torch.compile(fn, **{"fullgraph": True, **options})
    return compiled


def _stopped(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else unlinked(value)


def stop_gradient(tree: T) -> T:
    """The same pytree of tensors and quantized tensors, through which no gradient flows."""
    result: T = tree_map(_stopped, tree, is_leaf=is_value)
    return result
