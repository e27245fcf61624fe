"""A frozen weight, as a module that follows its model through devices, dtypes and state dicts."""

import json
import warnings
from collections.abc import Callable
from typing import Any

import torch

from mxarray.core.errors import FLOAT_DTYPES
from mxarray.core.record import Record
from mxarray.core.tensor import Operand, QuantizedTensor, evolve, map_parts, parts_of
from mxarray.core.torch_internals import without_torch_function, writes_in_place
from mxarray.files.frozen_state import FrozenState, value_of
from mxarray.nn.weights import WEIGHT, Slot
from mxarray.training.plan import split_keys
from mxarray.training.prepared import PreparedWeight, laid_out, quantized_weight, rotation_keys
from mxarray.training.recipe import Dot, Recipe
from mxarray.training.variables import Variables
from mxarray.transforms.rules.quantize import dequantize
from mxarray.transforms.rules.quantize_many import Skipped


class Packed(torch.nn.Module):
    """Holds the forward copy of a `PreparedWeight`. `value` is `[..., K, N]`, and `shape` is as stored."""

    slot = WEIGHT
    is_filled = True
    """False from `to_empty` until a state dict is loaded."""
    tokens: tuple[int, ...] | None = None
    """How many tokens each expert was calibrated on."""
    requires_grad = False
    _is_hf_initialized = True  # or transformers would draw new values for it

    def __init__(self, value: Operand, recipe: Recipe, key: torch.Tensor | None, slot: Slot) -> None:
        super().__init__()
        self.slot = slot
        self._hold(value, recipe, key)

    def _hold(self, value: Operand, recipe: Recipe, key: torch.Tensor | None) -> None:
        keys = rotation_keys(recipe, split_keys(key), "forward")
        self.key, self.prepared = key, laid_out(value, Skipped(), recipe, keys)
        # Tools count a model's memory by its parameters and buffers.
        self._buffers.clear()
        parts = parts_of(self.value) if isinstance(self.value, QuantizedTensor) else {"data": self.value}
        for name, part in parts.items():
            self.register_buffer(f"_{name}", part, persistent=False)

    def replace(self, value: Operand) -> None:
        """Hold other codes, made under the same recipe and rotation."""
        self._hold(value, self.prepared.recipe, self.key)

    def pack(self, stored: torch.Tensor, variables: Variables | None = None) -> None:
        """Hold this float weight from now on."""
        recipe = self.prepared.recipe
        w = quantized_weight(self.slot.oriented(stored), recipe, self.key, variables, for_dgrad=False)
        self.replace(w.forward)
        self.is_filled, self.tokens = True, None

    @property
    def value(self) -> Operand:
        return self.prepared.forward

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def device(self) -> torch.device:
        return self.value.device

    @property
    def is_meta(self) -> bool:
        return self.device.type == "meta"

    @property
    def shape(self) -> torch.Size:
        *experts, rows, columns = self.value.shape
        rows, columns = (columns, rows) if self.slot.stored_nk else (rows, columns)
        return torch.Size(
            [*experts, rows, columns] if self.slot.stacked is None else [experts[0] * rows, columns]
        )

    def weight(self, expert: int | slice | None = None) -> PreparedWeight:
        """What to multiply by."""
        if not self.is_filled:
            raise RuntimeError("nn: to_empty left a frozen weight without values. Load a state dict first.")
        w = self.prepared
        return w if expert is None else PreparedWeight(w.forward[expert], w.dgrad, w.recipe, w.rotation_keys)

    def decoded(self, expert: int | None = None) -> torch.Tensor:
        """The values `[..., K, N]`, with the recipe's rotation undone."""
        w = self.weight(expert)
        values = dequantize(w.forward) if isinstance(w.forward, QuantizedTensor) else w.forward.clone()
        rotation = w.recipe.forward.rotation
        return (
            values if rotation is None else rotation.inverse(values, -2, None, w.rotation_keys.get("forward"))
        )

    @property
    def decoded_recipe(self) -> Recipe:
        """The recipe for a product with decoded values, which must not be quantized again."""
        return Recipe(self.prepared.recipe.forward.replace(rhs=None), Dot(None, None), Dot(None, None))

    @property
    def data(self) -> torch.Tensor:
        """The decoded weight. Writing to it, as peft does to merge an adapter, leaves the weight in float."""
        values = self.slot.as_stored(self.decoded()).as_subclass(_Decoded)
        values.packed = self
        return values

    @data.setter
    def data(self, stored: torch.Tensor) -> None:
        if isinstance(self.value, QuantizedTensor):
            warnings.warn(
                "nn: a frozen weight was written to, as in merging an adapter. Rounding would lose most of a "
                "small change, so the weight is now held in floating point and is not quantized. To pack it "
                "again, call mx.nn.convert(model, recipe, frozen=True).",
                stacklevel=2,
            )
        self._hold(self.value, self.decoded_recipe, self.key)
        self.pack(stored.as_subclass(torch.Tensor))

    def __getstate__(self) -> dict[str, object]:
        state = {name: item for name, item in vars(self).items() if name != "prepared"}
        return state | {"value": self.value, "recipe": self.prepared.recipe, "_buffers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        value, recipe = state.pop("value"), state.pop("recipe")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold(value, recipe, self.key)

    def _made_with(self) -> dict[str, object]:
        forward, format = self.prepared.recipe.forward, getattr(self.value, "format", None)
        parts = {"format": format, "quantizer": forward.rhs, "rotation": forward.rotation}
        return {name: _spelled_out(part) for name, part in parts.items()} | {"shape": list(self.value.shape)}

    def get_extra_state(self) -> dict[str, object]:
        return FrozenState(self.value, key=self.key, made_with=json.dumps(self._made_with()))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        if (state := state_dict.get(f"{prefix}_extra_state")) is not None:
            value = self._checked(prefix.removesuffix("."), state)
            if not local_metadata.get("assign_to_params_buffers", False):
                if self.is_meta and value.device.type != "meta":
                    warnings.warn(
                        f"load_state_dict: {prefix[:-1]} is on the meta device, so loading it does nothing. "
                        "Pass assign=True, or call to_empty first.",
                        stacklevel=2,
                    )
                value = _cast(_mapped(torch.clone, value).to(self.device), self.dtype)
            self._hold(value, self.prepared.recipe, state["key"])
            self.is_filled = True
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """`_load_from_state_dict` has done it, since that knows the layer's name and the mode of loading."""

    def _checked(self, name: str, state: dict[str, Any]) -> Operand:
        if "made_with" in state:
            found = json.loads(state["made_with"])
        else:  # format version 1, where only the value can tell
            format = _spelled_out(getattr(state["value"], "format", None))
            found = {"format": format, "shape": list(state["value"].shape)}
            found |= {"rotation": None} if self.prepared.rotation_keys and state["key"] is None else {}
        if difference := _difference(found, self._made_with()):
            raise ValueError(
                f"load_state_dict: the frozen weight {name} was made for another layer or under another "
                f"recipe: {difference}. Convert the model with the recipe that the state was made with."
            )
        is_copy = "parts" in state and not isinstance(state, FrozenState)
        return value_of(state, getattr(self.value, "format", None), self.dtype) if is_copy else state["value"]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Packed":
        """A cast changes the dtype of decoded values, and leaves codes and scales alone."""
        like, value = fn(torch.empty(0, dtype=self.dtype, device=self.device)), self.value
        if self.is_meta and not like.is_meta:  # only `to_empty` gets here
            value = _mapped(lambda part: torch.zeros_like(part, device=like.device), value)
            self.is_filled = False
        elif like.device != self.device:
            value = value.to(like.device)
        self._hold(_cast(value, like.dtype), self.prepared.recipe, self.key)
        return self

    def extra_repr(self) -> str:
        return repr(self.value) if not isinstance(self.value, torch.Tensor) else "unquantized"


def _mapped(function: Callable[[torch.Tensor], torch.Tensor], value: Operand) -> Operand:
    return map_parts(function, value) if isinstance(value, QuantizedTensor) else function(value)


def _cast(value: Operand, dtype: torch.dtype) -> Operand:
    if dtype not in FLOAT_DTYPES or dtype == value.dtype:
        return value
    return evolve(value, dtype=dtype) if isinstance(value, QuantizedTensor) else value.to(dtype)


def _spelled_out(part: object) -> object:
    """A format, quantizer or rotation as JSON can hold it. Of a function, that is its name."""
    if isinstance(part, Record):
        fields = {name: _spelled_out(getattr(part, name)) for name in part.__match_args__}
        return {"type": type(part).__name__} | fields
    if isinstance(part, tuple):
        return [_spelled_out(item) for item in part]
    if part is None or isinstance(part, (str, int)):
        return part
    if isinstance(part, (float, torch.dtype)):
        return str(part)
    return getattr(part, "__name__", type(part).__name__).lstrip("_")


def _difference(found: Any, wanted: Any, name: str = "") -> str | None:
    """Only the fields that both sides have count, so that a later release can add some."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        differences = (
            _difference(found[key], wanted[key], f"{name} {key}") for key in wanted if key in found
        )
        return next(filter(None, differences), None)
    return None if found == wanted else f"its{name} is {found}, and the layer's is {wanted}"


class _Decoded(torch.Tensor):
    """Hands a write in place on to the weight that it was decoded from."""

    packed: Packed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            result = func(*args, **(kwargs or {}))
            if writes_in_place(func.__name__) and isinstance(
                target := (*args, *(kwargs or {}).values())[0], cls
            ):
                target.packed.data = target
        return result
