"""The error and the bias of a gradient rule, measured against an exact gradient."""

import inspect
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn

import attrs
import torch

from mxarray import random
from mxarray.core.errors import as_int, check_choice, check_float_tensor, describe
from mxarray.core.groups import Groups
from mxarray.core.keys import check_key
from mxarray.core.torch_internals import tree_flatten, tree_leaves, tree_unflatten
from mxarray.training.project import project
from mxarray.training.recipe import Dot, Recipe
from mxarray.transforms.autograd import is_value
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.functional import stop_gradient
from mxarray.transforms.rules.quantize import dequantize

_PLAIN = Dot(None, None)
# A bias counts if it lifts the error of the mean this far above the noise, and is this improbable as chance.
_EXCESS, _STANDARD_ERRORS = 1.1, 6
_ACCUMULATION = 1e-5  # float32 sums in another order

_Step = Callable[[Sequence[Any], torch.Tensor], Any]
"""From the arguments and a key to the output."""


@attrs.frozen(repr=False)
class GradientCheck:
    """What `mx.check_vjp` measured, by argument name. An error is `|found - exact| / |exact|`, in L2 norm."""

    keys: tuple[int, ...]
    """How many keys were averaged: 1, 4, 16 and so on."""
    errors: Mapping[str, tuple[float, ...]]
    """The error of the mean gradient, for each entry of `keys`."""
    bias: Mapping[str, float]
    """An estimate of the error that no number of keys removes."""
    biased: Mapping[str, bool]
    """Whether that error stands out from the noise left at `keys[-1]`. True for a non-finite gradient."""

    def __repr__(self) -> str:
        rows = [["keys", *map(str, self.keys), "bias", "verdict"]]
        for name, errors in self.errors.items():
            verdict = "biased" if self.biased[name] else "no bias seen"
            figures = [f"{value:#.3g}" for value in (*errors, self.bias[name])]
            rows.append([name, *figures, verdict if math.isfinite(errors[-1]) else "not finite"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), row[-1]])
            for row in rows
        ]
        return "\n".join(["Relative error of the mean gradient", *lines])

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "check_vjp: the result is a table, not a truth value. Test `not any(result.biased.values())`, "
            "or compare result.errors with a tolerance."
        )


def _dot(a: torch.Tensor, b: torch.Tensor) -> float:
    return float(torch.dot(a, b))


class _Tally:
    """Running sums of one gradient's differences from the exact one, in memory independent of the keys."""

    def __init__(self, like: torch.Tensor) -> None:
        self.rounding = max(torch.finfo(like.dtype).eps / 2, _ACCUMULATION)
        self.total = self.last = torch.zeros(like.numel(), dtype=torch.float64)
        self.count, self.squares, self.exact_squares = 0, 0.0, 0.0
        self.overlaps: list[float] = []

    def add(self, found: torch.Tensor, exact: torch.Tensor) -> None:
        difference = found - exact
        if self.count:
            self.overlaps.append(_dot(difference, self.last))
        self.total, self.last = self.total + difference, difference
        self.count += 1
        self.squares += _dot(difference, difference)
        self.exact_squares += _dot(exact, exact)

    def _relative(self, square: float) -> float:
        if self.exact_squares == 0:
            return square and square * math.inf
        return math.sqrt(square * self.count / self.exact_squares)

    def error(self) -> float:
        return self._relative(_dot(self.total, self.total) / self.count**2)

    def verdict(self) -> tuple[float, bool]:
        """The relative bias, and whether it counts."""
        n, total = self.count, _dot(self.total, self.total)
        if not math.isfinite(total):
            return math.nan, True
        # Noise is independent between keys, so two keys' differences overlap by the squared bias on average.
        square = max((total - self.squares) / (n * (n - 1)), 0.0)
        standard_error = statistics.stdev(self.overlaps) * math.sqrt(2 / (n * (n - 1)))
        noise = total / n**2 - square
        bias = self._relative(square)
        visible = square > max((_EXCESS**2 - 1) * noise, _STANDARD_ERRORS * standard_error)
        return bias, visible and bias > self.rounding


def _recipe_steps(
    recipe: Recipe, args: Sequence[Any], groups: Groups | None, against: str
) -> tuple[_Step, _Step]:
    check_choice("check_vjp", "against", against, ("unquantized", "quantized"))
    if len(args) != 2:
        raise TypeError(
            f"check_vjp: a recipe needs the two arguments x and w, got {len(args)}. "
            "Call check_vjp(recipe, x, w, groups=groups)."
        )
    check_float_tensor("check_vjp", "x", args[0])
    check_float_tensor("check_vjp", "w", args[1])
    straight_through = recipe.replace(dgrad=_PLAIN, wgrad=_PLAIN, requantize=True)

    def exact(args: Sequence[Any], key: torch.Tensor) -> torch.Tensor:
        if against == "quantized":
            return project(args[0], args[1], groups, straight_through, key)
        return project(args[0].float(), args[1].float(), groups, Recipe(_PLAIN, _PLAIN, _PLAIN))

    return lambda args, key: project(args[0], args[1], groups, recipe, key), exact


def _parameters(fn: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fn).parameters
    except ValueError:  # a builtin, such as torch.matmul
        return {}


def _argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    names = [name for name, p in _parameters(fn).items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [names[index] if index < len(names) else f"args[{index}]" for index in range(count)]


def _function_step(fn: Callable[..., Any], count: int) -> _Step:
    if "key" in _argument_names(fn, count):
        raise TypeError(
            "check_vjp: needs to vary the function's `key`, but the arguments already fill it. Make `key` "
            "the last parameter and leave it out; check_vjp(..., key=key) seeds the check."
        )
    if "key" in _parameters(fn):
        return lambda args, key: fn(*args, key=key)
    return lambda args, key: fn(*args)


def _leaves(tree: Any) -> list[Any]:
    return list(tree_leaves(tree, is_leaf=is_value))


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _variables(name: str, tree: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    """`tree` with fresh leaves in place of its float tensors, and those by their paths."""
    if _is_float(tree):
        leaf = tree.detach().requires_grad_()
        return leaf, {name: leaf}
    children, spec = tree_flatten(tree, is_leaf=lambda node: node is not tree)
    if is_value(tree) or spec.is_leaf():
        return tree, {}
    labels = tree if isinstance(tree, Mapping) else range(len(children))
    parts = [_variables(f"{name}[{label!r}]", child) for label, child in zip(labels, children, strict=True)]
    found = {path: leaf for part in parts for path, leaf in part[1].items()}
    return tree_unflatten([part[0] for part in parts], spec), found


def _outputs(tree: Any) -> list[torch.Tensor]:
    values = [dequantize(leaf) if is_value(leaf) else leaf for leaf in _leaves(tree)]
    return [value for value in values if _is_float(value)]


def _cotangents(given: Any, outputs: list[torch.Tensor], key: torch.Tensor) -> list[torch.Tensor]:
    if not outputs:
        raise TypeError("check_vjp: the function must return a float tensor, got none. Return one.")
    if given is None:
        # A derived key, so that the default does not repeat inputs drawn after torch.manual_seed(0).
        generator = torch.Generator().manual_seed(int(key[1]))
        return [torch.randn(out.shape, generator=generator).to(out) for out in outputs]
    leaves = _leaves(given)
    if [leaf.shape if _is_float(leaf) else None for leaf in leaves] != [out.shape for out in outputs]:
        raise ValueError(
            f"check_vjp: cotangent needs float tensors of the output's shapes {_shapes(outputs)}, got "
            f"{', '.join(map(describe, leaves))}. Leave it out for a Gaussian one."
        )
    return [leaf.detach().to(out) for leaf, out in zip(leaves, outputs, strict=True)]


def _shapes(tensors: list[torch.Tensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors]


def _gradients(
    outputs: list[torch.Tensor], cotangents: list[torch.Tensor], variables: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Each variable's gradient, as a float64 vector on the host."""
    if _shapes(outputs) != _shapes(cotangents):
        raise ValueError(
            f"check_vjp: the reference must return the function's shapes {_shapes(cotangents)}, got "
            f"{_shapes(outputs)}. Pass the unquantized form of the same function."
        )
    live = [index for index, out in enumerate(outputs) if out.requires_grad]
    gradients = torch.autograd.grad(
        [outputs[i] for i in live], variables, [cotangents[i] for i in live], materialize_grads=True
    )
    return [gradient.cpu().double().flatten() for gradient in gradients]


def check_vjp(
    rule: Recipe | Callable[..., Any],
    /,
    *args: Any,
    groups: Groups | None = None,
    against: Literal["unquantized", "quantized"] | None = None,
    reference: Callable[..., Any] | None = None,
    cotangent: Any = None,
    keys: int = 64,
    key: torch.Tensor | None = None,
) -> GradientCheck:
    """The error of each gradient of `rule`, and how it falls as 1, 4, 16, ... `keys` keys are averaged.

    Four times as many keys halve the error of an unbiased gradient. That of a biased one levels off.

    A `Recipe` takes `x`, `w` and `groups` as `mx.project` does. It is compared with the unquantized
    gradient or, with `against="quantized"`, with the exact straight-through gradient of its own forward
    product, rotation and clip mask included.

    A function is called as `rule(*args)`, with `key=` if it has a parameter of that name, and is checked
    for each float tensor in `args`. It is compared with the gradient of `reference`, which is called in
    the same way. For a `custom_vjp`, that defaults to the function it wraps, under plain autograd.

    `cotangent` is the gradient of the output, Gaussian by default, and the same for all keys. `key` seeds
    the check, which repeats exactly and leaves torch's random state and the arguments' `.grad` alone.
    """
    if as_int("check_vjp", "keys", keys) < 4:
        raise ValueError(f"check_vjp: telling bias from noise needs keys of 4 or more, got {keys}.")
    key = random.key(0) if key is None else key
    check_key("check_vjp", key)
    fixed = rule._definition.nondiff if isinstance(rule, custom_vjp) else ()
    if isinstance(rule, Recipe):
        if reference is not None:
            raise TypeError(
                "check_vjp: reference is for functions, got a recipe. Choose with against=, or pass a "
                "function that calls mx.project."
            )
        names = ["x", "w"]
        step, exact_step = _recipe_steps(rule, args, groups, "unquantized" if against is None else against)
    elif callable(rule):
        if groups is not None or against is not None:
            raise TypeError(
                "check_vjp: groups and against are for recipes, got a function. Put the groups among its "
                "arguments, and say what to compare with by reference=."
            )
        target = (
            rule._definition.function if reference is None and isinstance(rule, custom_vjp) else reference
        )
        if not callable(target):
            raise TypeError(
                f"check_vjp: needs a function to compare with, got reference={describe(reference)}. "
                "Pass its unquantized form; only an mx.custom_vjp has a default."
            )
        names = _argument_names(rule, len(args))
        step, exact_step = _function_step(rule, len(args)), _function_step(target, len(args))
    else:
        raise TypeError(f"check_vjp: needs an mx.Recipe or a function, got {describe(rule)}.")

    parts = [
        (arg, {}) if index in fixed else _variables(name, arg)
        for index, (name, arg) in enumerate(zip(names, stop_gradient(args), strict=True))
    ]
    inputs = [part[0] for part in parts]
    variables = {path: leaf for part in parts for path, leaf in part[1].items()}
    if not variables:
        raise TypeError(
            "check_vjp: needs a float tensor to differentiate, got none among the arguments. For a "
            "QuantizedTensor, pass its source and quantize inside the function."
        )
    leaves = list(variables.values())
    tallies = {path: _Tally(leaf) for path, leaf in variables.items()}
    counts = (*[4**power for power in range(16) if 4**power < keys], keys)
    errors: dict[str, tuple[float, ...]] = dict.fromkeys(variables, ())
    cotangent_key, *step_keys = random.split(key.to(leaves[0].device), keys + 1)
    previous: list[torch.Tensor] = []
    with torch.enable_grad():
        for count, step_key in enumerate(step_keys, 1):
            outputs = _outputs(step(inputs, step_key))
            if count == 1:
                cotangents = _cotangents(cotangent, outputs, cotangent_key)
            found = _gradients(outputs, cotangents, leaves)
            # The exact gradient changes only where the forward pass does.
            if count == 1 or not all(map(torch.equal, outputs, previous)):
                exact = _gradients(_outputs(exact_step(inputs, step_key)), cotangents, leaves)
            previous = outputs
            for (path, tally), a, b in zip(tallies.items(), found, exact, strict=True):
                if reference is None and not isinstance(rule, Recipe) and not b.any() and a.any():
                    raise ValueError(
                        f"check_vjp: needs a gradient to compare with, but plain autograd gives zero for "
                        f"{path}, as it does through rounding. Pass the unrounded function as reference=."
                    )
                tally.add(a, b)
                if count in counts:
                    errors[path] += (tally.error(),)
    verdicts = {path: tally.verdict() for path, tally in tallies.items()}
    bias, biased = {p: v[0] for p, v in verdicts.items()}, {p: v[1] for p, v in verdicts.items()}
    return GradientCheck(counts, errors, bias, biased)
