"""AdamW as pure functions over pytrees, with optax's interface."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from mxarray.core import keys
from mxarray.core.errors import as_number, check_float_tensor, describe
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.core.torch_internals import PyTree, TreeSpec, tree_flatten, tree_unflatten
from mxarray.optim import rule
from mxarray.optim.moments import Moments, encode, in_rows
from mxarray.optim.rule import Scalar, Settings
from mxarray.transforms.functional import stop_gradient
from mxarray.transforms.tracing import traceable

State: TypeAlias = dict[str, Any]
Schedule: TypeAlias = Callable[[torch.Tensor], Scalar]


class Transformation(NamedTuple):
    init: Callable[[PyTree], State]
    update: Callable[[PyTree, State, PyTree], tuple[PyTree, State]]


def adamw(
    learning_rate: float | Schedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 1e-4,
    mask: PyTree | Callable[[PyTree], PyTree] | None = None,
    moments: Moments = "8bit",
    min_size: int = 4096,
    rounding: str = "stochastic",
    eco: bool = False,
    key: torch.Tensor | None = None,
) -> Transformation:
    """AdamW as pure functions: `state = init(params)` and `updates, state = update(grads, state, params)`.

    `params` is a pytree of float tensors and QuantizedTensors. Pass `updates` to `apply_updates`.

    - `learning_rate` is a number, or a function of the number of earlier steps, which it gets as a tensor.
    - `mask` is a pytree of bools like `params`, or a function that makes one. False turns weight decay off.
    - `moments` is `"8bit"`, `"4bit"`, a format, a quantizer, None for float32, or a pair of those for the
      first and second moment. A parameter of fewer than `min_size` values has float32 moments.
    - `rounding` is `"stochastic"` or `"nearest"`. It applies to weights that are quantized or have 16 bits.
    - `eco=True` feeds the rounding error of those weights back into the first moment.
    - `key` seeds all stochastic rounding, and is `mx.random.key(0)` by default.
    """
    settings = rule.checked_settings("adamw", (b1, b2), eps, weight_decay, moments, min_size, rounding, eco)
    if not callable(learning_rate):
        learning_rate = as_number(
            "adamw", "a learning_rate that is not a function", learning_rate, 0, math.inf
        )
    key = keys.key(0) if key is None else key
    keys.check_key("adamw", key)
    options = tuple(settings)

    def init(params: PyTree) -> State:
        # Rebuilt, so that its values share no format object. The compiler would guard on that, and the next
        # state would miss the guard.
        state: State = tree_unflatten(*tree_flatten(_init(params, options, key)))
        return state

    def update(grads: PyTree, state: State, params: PyTree) -> tuple[PyTree, State]:
        if not isinstance(state, dict) or set(state) != {"count", "key", "mu", "nu"}:
            raise TypeError(
                f"adamw.update: state must come from init or update, got {describe(state)}. "
                "The order is update(grads, state, params)."
            )
        rate = learning_rate(state["count"]) if callable(learning_rate) else learning_rate
        decayed = mask(params) if callable(mask) else mask
        updates, mu, nu = _update(grads, state, params, rate, decayed, options)
        return updates, {"count": state["count"] + 1, "key": state["key"], "mu": mu, "nu": nu}

    return Transformation(init, update)


def _is_quantized(value: object) -> bool:
    return isinstance(value, QuantizedTensor)


def _parameters(operation: str, params: PyTree) -> tuple[list[Any], TreeSpec]:
    leaves, tree = tree_flatten(params, is_leaf=_is_quantized)
    for leaf in leaves:
        if not _is_quantized(leaf):
            check_float_tensor(operation, "each parameter that is not a QuantizedTensor", leaf)
    return [stop_gradient(leaf) for leaf in leaves], tree


def _matching(operation: str, name: str, values: PyTree, tree: TreeSpec) -> list[Any]:
    """The value for each parameter. The keys of a dict may come in any order."""
    try:
        leaves: list[Any] = tree.flatten_up_to(values)
    except ValueError as error:
        raise ValueError(f"{operation}: {name} must have the structure of params. {error}") from None
    return leaves


@traceable
def _init(params: PyTree, options: tuple[Any, ...], key: torch.Tensor) -> State:
    settings, (leaves, tree) = Settings(*options), _parameters("adamw.init", params)
    state = {"count": torch.zeros((), dtype=torch.int64, device="cpu"), "key": rule.spread(key)}
    for name, quantizer in zip(("mu", "nu"), settings.quantizers, strict=True):
        zeros = [
            encode(
                torch.zeros(leaf.shape, dtype=torch.float32, device=leaf.device),
                quantizer if leaf.shape.numel() >= settings.min_size else None,
                in_rows(leaf.shape),
                key,
            )
            for leaf in leaves
        ]
        state[name] = tree_unflatten(zeros, tree)
    return state


def _check_leaf(weight: Operand, grad: Any, old: tuple[Any, Any], decays: object, settings: Settings) -> None:
    shape = tuple(weight.shape)
    check_float_tensor("adamw.update", "each gradient", grad)
    if (grad.shape, grad.device) != (shape, weight.device):
        raise ValueError(
            f"adamw.update: a parameter of shape {shape} on {weight.device} needs such a gradient, got "
            f"{describe(grad)} on {grad.device}."
        )
    if not isinstance(decays, bool):
        raise TypeError(
            f"adamw.update: mask must hold True or False for each parameter, got {describe(decays)}."
        )
    for moment, quantizer in zip(old, settings.quantizers, strict=True):
        if quantizer is None or weight.shape.numel() < settings.min_size:
            fits = isinstance(moment, torch.Tensor) and (moment.shape, moment.dtype) == (shape, torch.float32)
        else:
            fits = _is_quantized(moment) and (moment.shape, moment.format) == (
                in_rows(shape),
                quantizer.format,
            )
        if not fits:
            raise ValueError(
                f"adamw.update: the state of a parameter of shape {shape} does not fit it, got "
                f"{moment if _is_quantized(moment) else describe(moment)}. Use the parameters, moments= and "
                "min_size= that made the state."
            )


@traceable
def _update(
    grads: PyTree, state: State, params: PyTree, rate: Scalar, mask: PyTree, options: tuple[Any, ...]
) -> tuple[PyTree, PyTree, PyTree]:
    settings, (leaves, tree) = Settings(*options), _parameters("adamw.update", params)
    if not (isinstance(rate, (int, float)) or (isinstance(rate, torch.Tensor) and rate.ndim == 0)):
        raise TypeError(f"adamw.update: a schedule must return one number, got {describe(rate)}.")
    count = state["count"] + 1
    rates = settings.rates(stop_gradient(rate), count.double() if count.is_cpu else count.float())
    columns = [
        _matching("adamw.update", name, values, tree)
        for name, values in (("grads", grads), ("the state", state["mu"]), ("the state", state["nu"]))
    ]
    columns.append([True] * len(leaves) if mask is None else _matching("adamw.update", "mask", mask, tree))
    updates, firsts, seconds = [], [], []
    for index, (weight, grad, first, second, decays) in enumerate(zip(leaves, *columns, strict=True)):
        _check_leaf(weight, grad, (first, second), decays, settings)
        own = rates if decays else rates._replace(decay=0.0)
        step_keys = settings.keys(state["key"], count, index, weight)
        change, rounded, first, second = rule.step(
            weight, grad.detach(), (first, second), own, settings, step_keys
        )
        if isinstance(rounded, torch.Tensor) and isinstance(weight, torch.Tensor):
            change = rounded.float() - weight
        updates.append(rounded if _is_quantized(rounded) else change)
        firsts.append(first)
        seconds.append(second)
    return tree_unflatten(updates, tree), tree_unflatten(firsts, tree), tree_unflatten(seconds, tree)


@traceable
def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """The new parameters. A tensor's update is added to it, and a QuantizedTensor's replaces it."""
    leaves, tree = _parameters("apply_updates", params)
    results = []
    for weight, update in zip(leaves, _matching("apply_updates", "updates", updates, tree), strict=True):
        kind = QuantizedTensor if _is_quantized(weight) else torch.Tensor
        if not isinstance(update, kind) or update.shape != weight.shape:
            raise TypeError(
                f"apply_updates: needs a {kind.__name__} of shape {tuple(weight.shape)}, as update returns "
                f"for this parameter, got {describe(update)}."
            )
        results.append(update if isinstance(update, QuantizedTensor) else (update + weight).to(weight.dtype))
    return tree_unflatten(results, tree)
