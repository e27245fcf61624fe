"""What the modules share: one projection, from a float parameter or a packed weight."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from mxarray.core import row_indices
from mxarray.core.blocks import zero_past_groups
from mxarray.core.errors import check_float_tensor, describe
from mxarray.core.groups import Groups
from mxarray.core.record import Record
from mxarray.core.tensor import Operand
from mxarray.nn.key_stream import KeyStream
from mxarray.nn.variables import LayerVariables
from mxarray.training import observing
from mxarray.training.plan import split_keys
from mxarray.training.prepared import laid_out, quantized_weight, rotation_keys
from mxarray.training.project import project
from mxarray.training.recipe import Dot, Recipe
from mxarray.training.variables import Variables, adaptives
from mxarray.transforms.rules.quantize_many import Skipped

Rule: TypeAlias = Recipe | Callable[[torch.Tensor, torch.Tensor, Groups | None, torch.Tensor], torch.Tensor]
"""A recipe, or a function `(x, w, groups, key)`."""


def check_rule(operation: str, rule: object) -> None:
    if not isinstance(rule, Recipe) and (not callable(rule) or isinstance(rule, (Record, type))):
        raise TypeError(
            f"{operation}: recipe must be one such as mx.recipes.mxfp8, or a function (x, w, groups, key), "
            f"got {describe(rule)}. Make a recipe of formats with mx.Recipe.forward_only(activations, "
            "weights)."
        )


def _may_draw(*dots: Dot) -> bool:
    """A user's quantizer may, unless it says otherwise."""
    parts = [part for dot in dots for part in (dot.lhs, dot.rhs, dot.rotation) if part is not None]
    return any([not isinstance(part, Record) or getattr(part, "needs_key", True) for part in parts])


def _draw_key(stream: KeyStream | None) -> torch.Tensor:
    """By default from torch's CPU generator, like dropout: checkpointing and resuming restore that.

    The draw must not depend on grad mode, which differs between a checkpoint's two passes.
    """
    return torch.randint(0, 2**32, (2,), dtype=torch.int64, device="cpu") if stream is None else stream.key


def _attribute(weight: str, kind: str) -> str:
    """No weight's own name appears in it, because transformers renames such keys when it saves."""
    return kind if weight == "weight" else f"{weight.removesuffix('_proj').removeprefix('gate_')}_{kind}"


def _stream(module: torch.nn.Module, weight: str) -> KeyStream | None:
    return getattr(module, _attribute(weight, "keys"), None)


def _variables(module: torch.nn.Module, weight: str) -> LayerVariables | None:
    return getattr(module, _attribute(weight, "variables"), None)


def equip(module: Any, name: str, key: torch.Tensor | None = None, stored_nk: bool = True) -> None:
    """Give a weight the variables that the module's recipe needs, and with `key` a stream of its own."""
    w, old = getattr(module, name), _variables(module, name)
    if key is not None:
        setattr(module, _attribute(name, "keys"), KeyStream(key, w.device).train(module.training))
    if old is not None:
        delattr(module, _attribute(name, "variables"))
    if isinstance(module.recipe, Recipe) and any(q.has_variables for q in adaptives(module.recipe).values()):
        new = LayerVariables(module.recipe, w.mT if stored_nk else w, old)
        setattr(module, _attribute(name, "variables"), new.train(module.training))


class Packed(torch.nn.Module):
    """Holds the forward copy of a `PreparedWeight`, so that it follows the model and its state dict."""

    def __init__(
        self, w: torch.Tensor, recipe: Recipe, key: torch.Tensor | None, variables: Variables | None
    ) -> None:
        super().__init__()
        self.key, self.prepared = key, quantized_weight(w, recipe, key, variables, for_dgrad=False)

    @property
    def value(self) -> Operand:
        return self.prepared.forward

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def device(self) -> torch.device:
        return self.value.device

    def _adopt(self, value: Operand, recipe: Recipe, key: torch.Tensor | None) -> None:
        self.key, self.prepared = (
            key,
            laid_out(value, Skipped(), recipe, rotation_keys(recipe, split_keys(key), "forward")),
        )

    def __getstate__(self) -> dict[str, object]:
        state = {name: item for name, item in vars(self).items() if name != "prepared"}
        return state | {"value": self.value, "recipe": self.prepared.recipe}

    def __setstate__(self, state: dict[str, Any]) -> None:
        value, recipe = state.pop("value"), state.pop("recipe")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._adopt(value, recipe, self.key)

    def get_extra_state(self) -> dict[str, object]:
        return {"value": self.value, "key": self.key}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        found, wanted = (
            (tuple(w.shape), getattr(getattr(w, "format", None), "element", None))
            for w in (state["value"], self.value)
        )
        if found != wanted:
            raise ValueError(
                f"load_state_dict: a frozen weight needs the shape and element {wanted}, got {found}."
            )
        self._adopt(state["value"].to(self.device), self.prepared.recipe, state["key"])

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Packed":
        """Follows the model to another device. Its dtype does not concern codes and scales."""
        device = fn(torch.empty(0, dtype=torch.uint8, device=self.device)).device
        if device != self.device:
            self.prepared = self.prepared.to(device)
        return self

    def extra_repr(self) -> str:
        return repr(self.value) if not isinstance(self.value, torch.Tensor) else "unquantized"


def freeze(module: torch.nn.Module, name: str, recipe: Recipe, stored_nk: bool) -> None:
    """Replace a parameter by its packed form."""
    w, held = getattr(module, name), _variables(module, name)
    key = _draw_key(_stream(module, name)) if _may_draw(recipe.forward) else None
    packed = Packed(w.mT if stored_nk else w, recipe, key, None if held is None else held.current())
    if held is not None:
        delattr(module, _attribute(name, "variables"))
    if held is not None and "forward_lhs" in held.quantizers:
        setattr(module, _attribute(name, "variables"), held.only("forward_lhs"))
    delattr(module, name)
    setattr(module, name, packed)


def apply(
    module: Any, name: str, x: torch.Tensor, groups: Groups | None, stored_nk: bool = True
) -> torch.Tensor:
    """The product of `x` and the module's weight of that name."""
    if not isinstance(x, torch.Tensor):
        check_float_tensor("nn.Linear", "the input", x)
    if (device_type := x.device.type) != "meta" and torch.is_autocast_enabled(device_type):
        x = x.to(torch.get_autocast_dtype(device_type))  # the weight is quantized from its own dtype
    if torch.compiler.is_compiling() or not observing.WATCHERS:
        return _apply(module, name, x, groups, stored_nk)
    with observing.layer(module, name):
        return _apply(module, name, x, groups, stored_nk)


def _apply(module: Any, name: str, x: torch.Tensor, groups: Groups | None, stored_nk: bool) -> torch.Tensor:
    w, rule, stream, held = (
        getattr(module, name),
        module.recipe,
        _stream(module, name),
        _variables(module, name),
    )
    if isinstance(w, Packed):
        key = _draw_key(stream) if _may_draw(w.prepared.recipe.forward) else None
        return project(x, w.prepared, groups, key=key, variables=None if held is None else held.current())
    w = w.mT if stored_nk else w
    if isinstance(rule, Recipe):
        key = _draw_key(stream) if _may_draw(rule.forward, rule.dgrad, rule.wgrad) else None
        y = project(x, w, groups, rule, key, variables=None if held is None else held.for_step(x, w))
    else:
        y = _call_function(rule, x, w, groups, key := _draw_key(stream))
    return y if stream is None or key is None else stream.ticking(y)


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
