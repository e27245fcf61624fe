"""What the modules share: one projection, from a float parameter or a packed weight."""

from collections.abc import Callable
from typing import Any

import torch

from mxarray.core import row_indices
from mxarray.core.groups import Groups
from mxarray.core.record import Record
from mxarray.core.tensor import Operand
from mxarray.primitives.axes import zero_past_groups
from mxarray.training.operands import copies, request, split_keys, weight_copies
from mxarray.training.prepared import as_weight
from mxarray.training.project import project
from mxarray.training.recipe import Dot, Recipe
from mxarray.transforms.rules.products import grouped_matmul, matmul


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
    """A weight `[..., K, N]`, quantized once for the forward product. Its state is the quantized value."""

    def __init__(self, w: torch.Tensor, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self.key = recipe, _draw_key(recipe.forward)
        value = weight_copies(w.detach(), recipe, split_keys(self.key), False, False)[0]
        self.value: Operand = as_weight(value, recipe.forward)

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def device(self) -> torch.device:
        return self.value.device

    def forward(self, x: torch.Tensor, groups: Groups | None) -> torch.Tensor:
        keys, rows = split_keys(_draw_key(self.recipe.forward)), x.reshape(x.shape[:-1].numel(), x.shape[-1])
        keys["forward"] = (*keys["forward"][:2], split_keys(self.key)["forward"][2])
        (a,) = copies(rows, groups, request(self.recipe, keys, "forward", 0, -1))
        y = matmul(a, self.value) if groups is None else grouped_matmul(a, self.value, groups)
        return y.view(*x.shape[:-1], y.shape[-1])

    def get_extra_state(self) -> dict[str, Any]:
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
        self.value, self.key = as_weight(state["value"].to(self.device), self.recipe.forward), state["key"]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Packed":
        """Follows the model to another device. Its dtype does not concern codes and scales."""
        device = fn(torch.empty(0, dtype=torch.uint8, device=self.device)).device
        if device != self.device:
            self.value = as_weight(self.value.to(device), self.recipe.forward)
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
    x: torch.Tensor, weight: Any, groups: Groups | None, recipe: Recipe, stored_nk: bool = True
) -> torch.Tensor:
    """Under autocast, `x` and so the result take its dtype. The weight is quantized from its own."""
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        x = x.to(torch.get_autocast_dtype(device_type))
    if isinstance(weight, Packed):
        y: torch.Tensor = weight(x, groups)
        return y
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
