"""What the modules share: one projection, from a float parameter or a packed weight."""

import abc
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import torch

from mxarray import random, recipes
from mxarray.core import row_indices
from mxarray.core.blocks import zero_past_groups
from mxarray.core.errors import check_float_tensor, describe
from mxarray.core.groups import Groups, wrap_ends
from mxarray.core.record import Record
from mxarray.core.tensor import Operand
from mxarray.core.torch_internals import tree_map
from mxarray.nn import fusing, sharded
from mxarray.nn.key_stream import KeyStream
from mxarray.nn.packed import Packed  # pickles of format version 1 find it here
from mxarray.nn.variables import LayerVariables
from mxarray.nn.weights import Slot, Weight, held
from mxarray.training import observing
from mxarray.training.project import project
from mxarray.training.recipe import Recipe
from mxarray.training.variables import Variables, adaptives
from mxarray.transforms.rules.products import grouped_matmul

Rule: TypeAlias = Recipe | Callable[[torch.Tensor, torch.Tensor, Groups | None, torch.Tensor], torch.Tensor]
"""A recipe, or a function `(x, w, groups, key)`."""


def check_rule(operation: str, rule: object) -> None:
    if not isinstance(rule, Recipe) and (not callable(rule) or isinstance(rule, (Record, type))):
        raise TypeError(
            f"{operation}: recipe must be one such as mx.recipes.mxfp8, or a function (x, w, groups, key), "
            f"got {describe(rule)}. Make a recipe of formats with mx.Recipe.forward_only(activations, "
            "weights)."
        )


def rule_name(rule: Rule | None) -> str:
    if not isinstance(rule, Recipe):
        return getattr(rule, "__name__", type(rule).__name__)
    presets = {name: each for name, each in vars(recipes).items() if isinstance(each, Recipe)}
    return next((name for name, each in presets.items() if each == rule), "custom")


def draw_key(stream: KeyStream | None) -> torch.Tensor:
    """By default from torch's CPU generator, like dropout: checkpointing and resuming restore that.

    The draw must not depend on grad mode, which differs between a checkpoint's two passes.
    """
    return torch.randint(0, 2**32, (2,), dtype=torch.int64, device="cpu") if stream is None else stream.key


def _attribute(weight: str, kind: str) -> str:
    """No weight's own name appears in it, because transformers renames such keys when it saves."""
    return kind if weight == "weight" else f"{weight.removesuffix('_proj').removeprefix('gate_')}_{kind}"


def _stream(module: torch.nn.Module, weight: str) -> KeyStream | None:
    return cast("KeyStream | None", module._modules.get(_attribute(weight, "keys")))


def variables_of(module: torch.nn.Module, weight: str) -> LayerVariables | None:
    return cast("LayerVariables | None", module._modules.get(_attribute(weight, "variables")))


def needs_variables(rule: Rule) -> bool:
    return isinstance(rule, Recipe) and any(q.has_variables for q in adaptives(rule).values())


def equip(module: Any, slot: Slot, key: torch.Tensor | None = None) -> None:
    """Give a weight the variables that the module's recipe needs, and with `key` a stream of its own."""
    name = slot.attribute
    w, old = held(module, name), variables_of(module, name)
    if key is not None:
        setattr(module, _attribute(name, "keys"), KeyStream(key, w.device).train(module.training))
    if old is not None:
        delattr(module, _attribute(name, "variables"))
    if needs_variables(module.recipe):
        new = LayerVariables(module.recipe, slot.oriented(w), old)
        setattr(module, _attribute(name, "variables"), new.train(module.training))


def packed(module: Any, slot: Slot, value: Operand | None = None) -> Packed:
    """A parameter as its layer quantizes it now, or `value [..., K, N]`."""
    name, recipe = slot.attribute, module.recipe
    w, variables = held(module, name), variables_of(module, name)
    key = draw_key(_stream(module, name)) if recipe.forward._may_draw else None
    result = Packed(slot.oriented(w).detach() if value is None else value, recipe, key, slot)
    if value is None:
        result.pack(w, fusing.with_shared_scale(module, None if variables is None else variables.current()))
    return result


def freeze(module: Any, slot: Slot, value: Operand | None = None) -> None:
    """Replace a parameter by what `packed` gives."""
    name = slot.attribute
    frozen, variables = packed(module, slot, value), variables_of(module, name)
    if variables is not None:
        delattr(module, _attribute(name, "variables"))
    if variables is not None and "forward_lhs" in variables.quantizers:
        setattr(module, _attribute(name, "variables"), variables.only("forward_lhs"))
    delattr(module, name)
    setattr(module, name, frozen.train(module.training))


def repack(frozen: Packed, name: str, w: torch.Tensor) -> None:
    weights = adaptives(frozen.prepared.recipe).get("forward_rhs")
    if w.shape != frozen.shape or (weights is not None and weights.has_variables):
        raise ValueError(
            f"nn: the frozen weight {name} can be packed again only from a tensor of shape "
            f"{tuple(frozen.shape)}, and without an adaptive quantizer, got {describe(w)}. Change the float "
            "model, and convert it again."
        )
    frozen.pack(w)


class Use(NamedTuple):
    """What a product takes of a layer's weight."""

    w: torch.Tensor | None = None
    """`[..., K, N]`, if it is not simply what the layer holds."""
    expert: int | None = None
    is_whole: bool = True
    """Whether it has the shape and the summed axis of the weight, or of that expert's."""


ALL = Use()


class Probe(abc.ABC):
    """A rule that is told which weight it multiplies by, for tools that study a float model."""

    @abc.abstractmethod
    def __call__(
        self, module: Any, slot: Slot, x: torch.Tensor, w: torch.Tensor, groups: Groups | None, use: Use
    ) -> torch.Tensor: ...

    @staticmethod
    def product(x: torch.Tensor, w: torch.Tensor, groups: Groups | None) -> torch.Tensor:
        return x @ w.to(x.dtype) if groups is None else grouped_matmul(x, w, groups)


def apply(
    module: Any,
    slot: Slot,
    x: torch.Tensor,
    groups: Groups | None,
    use: Use = ALL,
    fused: Sequence[Weight] = (),
) -> torch.Tensor:
    """The product of `x` and one of the module's weights. `fused` are other weights within `use`."""
    if not isinstance(x, torch.Tensor):
        check_float_tensor("nn.Linear", "the input", x)
    if (device_type := "cpu" if x.is_cpu else x.device.type) != "meta" and torch.is_autocast_enabled(
        device_type
    ):
        x = x.to(torch.get_autocast_dtype(device_type))  # the weight is quantized from its own dtype
    if torch.compiler.is_compiling() or not observing.WATCHERS:
        return _apply(module, slot, x, groups, use)
    with contextlib.ExitStack() as stack:
        for each in (*fused, Weight("", module, slot)):
            stack.enter_context(observing.layer(each.module, each.slot.attribute))
        return _apply(module, slot, x, groups, use)


def _apply(module: Any, slot: Slot, x: torch.Tensor, groups: Groups | None, use: Use) -> torch.Tensor:
    name = slot.attribute
    layer_variables, frozen = variables_of(module, name), module._modules.get(name)
    if frozen is None:
        w, rule = slot.oriented(held(module, name)) if use.w is None else use.w, module.recipe
        if isinstance(rule, Probe):
            return rule(module, slot, x, w, groups, use)
        draws = (
            not isinstance(rule, Recipe)
            or rule.forward._may_draw
            or rule.dgrad._may_draw
            or rule.wgrad._may_draw
        )
    else:
        w, rule = (frozen.weight(use.expert), None) if use.w is None else (use.w, frozen.decoded_recipe)
        draws = frozen.prepared.recipe.forward._may_draw
    stream = _stream(module, name) if draws else None
    key = draw_key(stream) if draws else None
    if key is not None and use.expert is not None:
        key = random.fold_in(key, use.expert)
    if sharded.is_sharded(x) or sharded.is_sharded(w):
        sharded.check(Weight(getattr(module, "_mxarray_name", ""), module, slot), x, w, rule)
        y = sharded.product(lambda x, w, rule: _product(x, w, groups, rule, key), x, w, rule)
    elif layer_variables is None:
        y = _product(x, w, groups, rule, key, fusing.with_shared_scale(module, None))
    elif not use.is_whole:
        raise ValueError(
            "nn.convert: the model multiplies by a part or a transpose of "
            f"{getattr(module, '_mxarray_name', '')}.{name}, which the variables of an adaptive quantizer "
            "do not fit. Give that layer another recipe."
        )
    else:
        variables = layer_variables.for_step(x, w) if frozen is None else layer_variables.current()
        if use.expert is not None:
            one = slice(use.expert, use.expert + 1)  # variables have an axis of experts
            w = w[None] if isinstance(w, torch.Tensor) else frozen.weight(one)
            groups = wrap_ends(torch.full((1,), len(x), device=x.device))
            variables = tree_map(lambda each: each[one], variables)
        y = _product(x, w, groups, rule, key, fusing.with_shared_scale(module, variables))
    return y if stream is None or frozen is not None else stream.ticking(y)


def _product(
    x: torch.Tensor,
    w: Any,
    groups: Groups | None,
    rule: Rule | None,
    key: Any,
    variables: Variables | None = None,
) -> torch.Tensor:
    if rule is None or isinstance(rule, Recipe):
        return project(x, w, groups, rule, key, variables=variables)
    return _call_function(rule, x, w, groups, key)


def _call_function(
    rule: Callable[..., torch.Tensor],
    x: torch.Tensor,
    w: torch.Tensor,
    groups: Groups | None,
    key: torch.Tensor,
) -> torch.Tensor:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = rule(rows, w, groups, key)
    if not isinstance(y, torch.Tensor) or y.shape != (rows.shape[0], w.shape[-1]):
        raise TypeError(
            f"nn.Linear: a rule (x, w, groups, key) must return the product of x {tuple(rows.shape)} and w "
            f"{tuple(w.shape)}, got {describe(y)}."
        )
    return y.reshape(*x.shape[:-1], w.shape[-1])


def add_group_bias(y: torch.Tensor, bias: torch.Tensor | None, groups: Groups) -> torch.Tensor:
    if bias is None:
        return y
    groups = groups.to(y.device)
    by_row = bias.to(y.dtype).index_select(0, row_indices.scale_index(y.shape[0], None, groups, y.device))
    return y + zero_past_groups(by_row, groups)
