"""What the modules share: one projection, from a float parameter or a packed weight."""

from collections.abc import Callable
from typing import Any

import torch

from mxarray.core import row_indices
from mxarray.core.blocks import zero_past_groups
from mxarray.core.errors import check_float_tensor
from mxarray.core.groups import Groups
from mxarray.core.record import Record
from mxarray.core.tensor import Operand
from mxarray.training import observing
from mxarray.training.plan import split_keys
from mxarray.training.prepared import laid_out, quantized_weight, rotation_keys
from mxarray.training.project import project
from mxarray.training.recipe import Dot, Recipe
from mxarray.transforms.rules.quantize_many import Skipped


def _draw_key(*dots: Dot) -> torch.Tensor | None:
    """From torch's CPU generator, like dropout: checkpointing replays that, and resuming restores it.

    The draw must not depend on grad mode, which differs between a checkpoint's two passes.
    """
    functions = [
        part
        for dot in dots
        for part in (dot.lhs, dot.rhs)
        if part is not None and not isinstance(part, Record)
    ]
    if functions or any([dot.needs_key for dot in dots]):
        return torch.randint(0, 2**32, (2,), dtype=torch.int64, device="cpu")
    return None


class Packed(torch.nn.Module):
    """Holds the forward copy of a `PreparedWeight`, so that it follows the model and its state dict."""

    def __init__(self, w: torch.Tensor, recipe: Recipe) -> None:
        super().__init__()
        self.key = _draw_key(recipe.forward)
        self.prepared = quantized_weight(w, recipe, self.key, for_dgrad=False)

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
    w = getattr(module, name)
    packed = Packed(w.mT if stored_nk else w, recipe)
    delattr(module, name)
    setattr(module, name, packed)


def apply(
    module: Any, name: str, x: torch.Tensor, groups: Groups | None, stored_nk: bool = True
) -> torch.Tensor:
    """The product of `x` and the module's weight of that name."""
    if torch.compiler.is_compiling() or not observing.WATCHERS:
        return _apply(x, getattr(module, name), groups, module.recipe, stored_nk)
    with observing.layer(module, name):
        return _apply(x, getattr(module, name), groups, module.recipe, stored_nk)


def _apply(
    x: torch.Tensor, weight: torch.Tensor | Packed, groups: Groups | None, recipe: Recipe, stored_nk: bool
) -> torch.Tensor:
    """Under autocast, `x` and so the result take its dtype. The weight is quantized from its own."""
    if not isinstance(x, torch.Tensor):
        check_float_tensor("nn.Linear", "the input", x)
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        x = x.to(torch.get_autocast_dtype(device_type))
    if isinstance(weight, Packed):
        return project(x, weight.prepared, groups, key=_draw_key(weight.prepared.recipe.forward))
    return project(
        x,
        weight.mT if stored_nk else weight,
        groups,
        recipe,
        _draw_key(recipe.forward, recipe.dgrad, recipe.wgrad),
    )


def add_group_bias(y: torch.Tensor, bias: torch.Tensor | None, groups: Groups) -> torch.Tensor:
    if bias is None:
        return y
    groups = groups.to(y.device)
    by_row = bias.to(y.dtype).index_select(0, row_indices.scale_index(y.shape[0], None, groups, y.device))
    return y + zero_past_groups(by_row, groups)
