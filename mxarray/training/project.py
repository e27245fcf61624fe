"""A linear layer, dense or grouped, whose forward and backward products are quantized."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import torch

from mxarray import recipes
from mxarray.core import contraction
from mxarray.core.errors import check_float_tensor, describe
from mxarray.core.groups import Groups, equal_groups
from mxarray.core.keys import required_key
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.core.validation import check_operand, check_same_device
from mxarray.formats import Quantizer
from mxarray.primitives import plans
from mxarray.primitives.groups import groups_for
from mxarray.training import adaptive_rule, captures, following_rule, observing, planned_rule
from mxarray.training.plan import Plan, Signature, split_keys
from mxarray.training.prepared import PreparedWeight, check_recipe
from mxarray.training.recipe import Dot, Recipe
from mxarray.training.variables import PLACES, Variables, adaptives, check_variables, first_variables
from mxarray.transforms.autograd import is_wanted
from mxarray.transforms.rules.products import matmul
from mxarray.transforms.rules.quantize import dequantize
from mxarray.transforms.rules.quantize_many import Skipped
from mxarray.transforms.tracing import traceable

Rule = Callable[[Any, Any, Groups | None, Plan], torch.Tensor]
Weight: TypeAlias = Operand | PreparedWeight

# A weight that comes quantized is multiplied as it is.
_FOR_QUANTIZED = recipes.mxfp8.replace(forward=recipes.mxfp8.forward.replace(rhs=None))


def _signature(operation: str, x: Operand, w: Weight, recipe: Recipe, key: torch.Tensor | None) -> Signature:
    if isinstance(w, PreparedWeight):
        wanted = False, is_wanted(x) and not isinstance(w.dgrad, Skipped), False
    else:
        is_transposed = w.transposed if isinstance(w, QuantizedTensor) else w.stride(-2) < w.stride(-1)
        wanted = is_transposed, is_wanted(x), is_wanted(w)
    for name, is_run in zip(("dgrad", "wgrad"), wanted[1:], strict=True):
        if is_run and key is None and getattr(recipe, name).needs_key:  # better now than in the backward pass
            required_key(operation, key, f"the recipe's {name}", x.device)
    return Signature(recipe, x.dtype, w.dtype, *wanted)


def _plan(signature: Signature, w: Weight, key: torch.Tensor | None) -> Plan:
    keys = split_keys(key)
    if isinstance(w, PreparedWeight):  # the input needs the same rotation as the weight
        keys |= w.rotation_keys
    return Plan(signature, keys, observing.next_observer())


def _rule_for(w: Weight, recipe: Recipe) -> Rule:
    if isinstance(w, PreparedWeight) and isinstance(w.dgrad, Skipped):
        return following_rule.project  # no rule, so the gradient passes straight through the operands
    rule: Rule = (following_rule if recipe.follows_forward else planned_rule.general()).rule
    return rule


def _weight_settings(recipe: Recipe) -> tuple[object, ...]:
    forward, dgrad = recipe.forward, recipe.dgrad
    return forward.rhs, dgrad.rhs, forward.rotation, dgrad.rotation, recipe.requantize, recipe.follows_forward


def _recipe_for(w: Weight, recipe: Recipe | None, key: torch.Tensor | None) -> Recipe:
    if recipe is None:
        default = _FOR_QUANTIZED if isinstance(w, QuantizedTensor) else recipes.mxfp8
        recipe = w.recipe if isinstance(w, PreparedWeight) else default
    check_recipe("project", recipe, key)
    if isinstance(w, PreparedWeight) and recipe is not w.recipe:
        made, asked = (_weight_settings(r) for r in (w.recipe, recipe))
        if made != asked:
            raise ValueError(
                f"project: the recipe quantizes the weight with {asked}, but it was prepared with {made}. "
                "Leave out the recipe, or prepare the weight again."
            )
    return recipe


def _checked_recipe(
    x: torch.Tensor, w: Weight, recipe: Recipe | None, key: torch.Tensor | None, rule: Rule | None
) -> Recipe:
    check_float_tensor("project", "x", x)
    if not isinstance(w, PreparedWeight):
        check_operand("project", "w", w)
    recipe = _recipe_for(w, recipe, key)
    if not (rule is None or callable(rule)):
        raise TypeError(f"project: rule must be a function (x, w, groups, plan), got {describe(rule)}.")
    if rule is not None and recipe.follows_forward:
        raise ValueError(
            "project: requantize and clip_mask choose a built-in rule, so they cannot go with rule=. "
            "Turn them off with recipe.replace, and take those steps in your rule."
        )
    return recipe


def _is_built_in(*dots: Dot) -> bool:
    """Whether the signatures of all quantized operands follow from those of the inputs."""
    return all(isinstance(q, Quantizer | None) for dot in dots for q in (dot.lhs, dot.rhs))


def _planned(
    x: torch.Tensor,
    w: Weight,
    groups: Groups | None,
    recipe: Recipe | None,
    key: torch.Tensor | None,
    rule: Rule | None,
) -> Callable[..., torch.Tensor] | None:
    """`project` without its checks, for calls of this signature that have no variables."""
    recipe = _checked_recipe(x, w, recipe, key, rule)
    if adaptives(recipe) or (groups is None and len(w.shape) > 2):
        return None
    rows, own_groups = _checked_rows("project", x, w, groups)
    signature, built_in = _signature("project", x, w, recipe, key), _rule_for(w, recipe)
    is_served = isinstance(w, PreparedWeight) and key is None and not (w.rotation_keys or is_wanted(x))
    is_usual = isinstance(w, torch.Tensor) and not recipe.follows_forward
    serve, planned = None, None
    if rule is None and is_served and _is_built_in(recipe.forward):
        serve = planned_rule.serving(rows, own_groups, Plan(signature, {}))
    elif rule is None and is_usual and _is_built_in(recipe.forward, recipe.dgrad, recipe.wgrad):
        planned = planned_rule.PlannedRule(
            rows, cast(torch.Tensor, w), own_groups, Plan(signature, split_keys(key))
        )
    matrix, shape = (None, None) if x.ndim == 2 else (tuple(rows.shape), (*x.shape[:-1], w.shape[-1]))
    as_matrix = torch.Tensor.view if x.is_contiguous() else torch.Tensor.reshape  # the first is quicker

    def run(
        x: torch.Tensor, w: Any, groups: Groups | None, key: torch.Tensor | None, rule: Rule | None
    ) -> torch.Tensor:
        x = x if matrix is None else as_matrix(x, *matrix)
        if groups is not None and not x.is_cpu:
            groups = groups_for("project", groups, x.shape[0], x.device)
        if observing.CURRENT.get() is not None:
            y = (rule or built_in)(x, w, groups, _plan(signature, w, key))
        elif serve is not None:
            y = serve(x, w.forward, groups)
        else:
            y = (rule or planned or built_in)(x, w, groups, _plan(signature, w, key))
        return y if shape is None else y.view(*shape)

    return run


def _planned_for(
    x: torch.Tensor,
    w: Weight,
    groups: Groups | None,
    recipe: Recipe | None,
    key: torch.Tensor | None,
    rule: Rule | None,
) -> Callable[..., torch.Tensor] | None:
    """A recipe with functions gets no plan, which would keep them alive, with all that they capture."""
    asked = () if recipe is None else recipe._signature if type(recipe) is Recipe else None
    operands: tuple[object, ...] = x, w, groups, key
    options: tuple[object, ...] = asked, type(rule)
    if type(w) is PreparedWeight:
        operands = x, w.forward, groups, key, None if type(w.dgrad) is Skipped else w.dgrad
        options += w.recipe._signature, not w.rotation_keys
    if None in options:
        return None
    return plans.eager(_planned, operands, options, x, w, groups, recipe, key, rule)


@traceable
def project(
    x: torch.Tensor,
    w: Weight,
    groups: Groups | None = None,
    recipe: Recipe | None = None,
    key: torch.Tensor | None = None,
    *,
    rule: Rule | None = None,
    variables: Variables | None = None,
) -> torch.Tensor:
    """`x @ w` in the dtype of `x`, with all three products of a training step quantized by `recipe`.

    With `groups`, `x` is `[T, K]` and `w` is `[G, K, N]`. Without, `x` is `[..., K]` and `w` is `[K, N]`, or
    `x` is `[..., M, K]` and `w` is a batch `[..., K, N]` of no higher rank. Only the quantized operands that
    the wanted gradients need are saved for the backward pass.

    `w` may be a transposed view, come from `mx.prepare`, or be a `QuantizedTensor`. That gets a gradient, and
    its codes serve each product for which the recipe asks for its format and blocks. `recipe` defaults to
    that of a prepared weight, and otherwise to `mx.recipes.mxfp8`, whose forward product then takes a
    quantized weight in any format as it is.

    `rule(x, w, groups, plan)` replaces the built-in gradient rule. It gets `x` as a matrix, and an `mx.Plan`.
    `variables`, from `mx.init`, are those of the recipe's adaptive quantizers.
    """
    if variables is None and (run := _planned_for(x, w, groups, recipe, key, rule)):
        return run(x, w, groups, key, rule)
    recipe = _checked_recipe(x, w, recipe, key, rule)
    if groups is None and 2 < len(w.shape) <= x.ndim:
        rows, w, groups, batches = _as_groups("project", x, w)
        y = project_rows("project", rows, w, groups, recipe, key, rule, variables)
        return batches.result(y)
    rows, groups = _checked_rows("project", x, w, groups)
    y = project_rows("project", rows, w, groups, recipe, key, rule, variables)
    return y if groups is not None else y.reshape(*x.shape[:-1], y.shape[-1])


def _decoded(x: Any) -> Any:
    return dequantize(x) if isinstance(x, QuantizedTensor) else x


def project_rows(
    operation: str,
    x: Operand,
    w: Weight,
    groups: Groups | None,
    recipe: Recipe,
    key: torch.Tensor | None,
    rule: Rule | None = None,
    variables: Variables | None = None,
) -> torch.Tensor:
    """`project` for a matrix `x` and checked arguments."""
    if groups is not None and len(groups) == 0:  # an empty batch, which has nothing to quantize
        empty = w.forward if isinstance(w, PreparedWeight) else _decoded(w)
        return matmul(_decoded(x).unsqueeze(1), empty).squeeze(1)
    # An adaptive quantizer is differentiated by its plain input.
    x = _decoded(x) if "forward_lhs" in adaptives(recipe) else x
    w = _decoded(w) if "forward_rhs" in adaptives(recipe) else w
    plan, rule = _plan(_signature(operation, x, w, recipe, key), w, key), rule or _rule_for(w, recipe)
    is_differentiated = plan.dgrad.wanted or plan.wgrad.wanted
    with captures.watching(recipe, x, w, variables) if is_differentiated else contextlib.nullcontext():
        if variables is None and not adaptives(recipe):
            return rule(x, w, groups, plan)
        return _adaptively(rule, x, w, groups, plan, variables)


def _adaptively(
    rule: Rule,
    x: Any,
    w: Weight,
    groups: Groups | None,
    plan: Plan,
    variables: Variables | None,
) -> torch.Tensor:
    is_prepared = isinstance(w, PreparedWeight)
    names = [name for name, place in PLACES.items() if not (is_prepared and place.role == "weight")]
    if rule is following_rule.project:  # a frozen layer
        check_variables("project", plan.recipe, variables, ["forward_lhs"])
        y: torch.Tensor = following_rule.forward(x, w, groups, adaptive_rule.bound(plan, groups, variables))[
            0
        ]
        return y
    check_variables("project", plan.recipe, variables, names)
    return adaptive_rule.project(rule, x, w, groups, plan, variables)


def _checked_rows(
    operation: str, x: torch.Tensor, w: Weight, groups: Groups | None
) -> tuple[torch.Tensor, Groups | None]:
    """`x` as a matrix, and the groups on its device."""
    check_same_device(operation, x=x, w=w.forward if isinstance(w, PreparedWeight) else w)
    ranks_fit = (x.ndim >= 1 and len(w.shape) == 2) if groups is None else (x.ndim, len(w.shape)) == (2, 3)
    if not ranks_fit or x.shape[-1] != w.shape[-2]:
        form = "without groups, needs x [..., K] and w [K, N]"
        if groups is not None:
            form = "with groups, needs x [T, K] and w [G, K, N]"
        fix = " For weights stored [N, K], pass w.mT." if ranks_fit else ""
        if groups is None and len(w.shape) > 2:
            fix = " For experts, pass groups. For a batch of weights, give x as many dimensions as w."
        raise ValueError(f"{operation}: {form}, got shapes {tuple(x.shape)} and {tuple(w.shape)}.{fix}")
    if groups is None:
        return x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), None
    groups = groups_for(operation, groups, x.shape[0], x.device)
    if groups.ends.shape[0] != w.shape[0]:
        raise ValueError(
            f"{operation}: needs one weight for each of the {len(groups)} groups, got {w.shape[0]}."
        )
    return x, groups


def _as_groups(
    operation: str, x: torch.Tensor, w: Any
) -> tuple[torch.Tensor, Any, Groups, contraction.Contraction]:
    """A batch of products as one grouped product. Examples that share a weight form one group."""
    check_same_device(operation, x=x, w=w.forward if isinstance(w, PreparedWeight) else w)
    own = (*[1] * (x.ndim - len(w.shape)), *w.shape[:-2])
    pairs = list(zip(x.shape[:-2], own, strict=True))
    if x.shape[-1] != w.shape[-2] or any([m != n and m != 1 and n != 1 for m, n in pairs]):
        raise ValueError(
            f"{operation}: needs x [..., M, K] and w [..., K, N] whose batch dimensions are equal or 1, got "
            f"shapes {tuple(x.shape)} and {tuple(w.shape)}. For weights stored [N, K], pass w.mT."
        )
    x, count = x.expand(*[n if m == 1 else m for m, n in pairs], -1, -1), math.prod(own)
    labels = contraction.terms(operation, contraction.matmul_spec(2, 2), (x.ndim, len(w.shape)))
    batches = contraction.contraction(operation, labels, x.shape, w.shape)
    w = w if len(w.shape) == 3 else w.reshape(count, *w.shape[-2:])
    return (
        batches.left(x).flatten(0, -2),
        w,
        equal_groups(count, batches.size(batches.rows), x.device),
        batches,
    )


@traceable
def init(recipe: Recipe, x: torch.Tensor, w: Operand, groups: Groups | None = None) -> Variables:
    """The first parameters and state of the recipe's adaptive quantizers, for a call of `mx.project`.

    Later calls may have other tokens and another routing. A recipe without such quantizers gets empty dicts.
    """
    check_recipe("init", recipe, None)
    check_float_tensor("init", "x", x)
    check_operand("init", "w", w)
    if groups is None and 2 < w.ndim <= x.ndim:
        rows, w, groups, _ = _as_groups("init", x, w)
    else:
        rows, groups = _checked_rows("init", x, w, groups)
    return first_variables(recipe, rows, _decoded(w), groups)
