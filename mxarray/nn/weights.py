"""Which matrices a module multiplies by, and how it stores them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn.utils.parametrize import ParametrizationList

if TYPE_CHECKING:
    from mxarray.nn.projecting import Rule


class Slot(NamedTuple):
    """Where a module keeps a weight."""

    attribute: str
    stored_nk: bool | None = True
    """Whether it is `[..., N, K]`, as in `torch.nn.Linear`. None until a product has shown which it is."""
    stacked: int | None = None
    """The number of experts, if their matrices are stored as the rows of one."""

    def unstacked(self, stored: torch.Tensor) -> torch.Tensor:
        return stored if self.stacked is None else stored.unflatten(0, (self.stacked, -1))

    def oriented(self, stored: torch.Tensor) -> torch.Tensor:
        """A view `[..., K, N]`."""
        return self.unstacked(stored).mT if self.stored_nk else self.unstacked(stored)

    def as_stored(self, oriented: torch.Tensor) -> torch.Tensor:
        w = oriented.mT if self.stored_nk else oriented
        return w if self.stacked is None else w.flatten(0, 1)


WEIGHT = Slot("weight")

# transformers' layers that are neither a `torch.nn.Linear` nor behind its experts interface.
_KNOWN = {
    "Conv1D": (Slot("weight", False),),
    "DbrxExpertGLU": (Slot("w1"), Slot("v1"), Slot("w2", False)),
    "GroupedLinearLayer": (Slot("weight", False),),
    "InklingSharedExperts": (Slot("gate_proj"), Slot("up_proj"), Slot("down_proj")),
    "JetMoeParallelExperts": (WEIGHT,),
    "Llama4TextExperts": (Slot("gate_up_proj", False), Slot("down_proj", False)),
}
LOOKUPS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (torch.nn.ConvTranspose1d, torch.nn.ConvTranspose2d, torch.nn.ConvTranspose3d)
OTHER_PRODUCTS = (*_CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS, torch.nn.Bilinear, torch.nn.RNNBase)
"""Layers whose weights go into an operator that is not a matrix product."""


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it uses transformers' experts interface."""
    return all(hasattr(module, name) for name in ("config", "has_gate", "is_transposed", "_apply_gate")) and (
        held(module, "down_proj") is not None
    )


def held(module: torch.nn.Module, attribute: str) -> Any:
    """A weight itself, usually a Parameter or a `Packed`, or None. A running model is given a stand-in."""
    for store in (module._parameters, module._modules, vars(module), module._buffers):
        if attribute in store:
            return store[attribute]
    computed = module._modules.get("parametrizations")
    return getattr(computed, attribute)() if hasattr(computed, attribute) else None


def matrices(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The module's own parameters that may be the matrix of a product."""
    if isinstance(module, (*LOOKUPS, ParametrizationList)) or getattr(module, "_mxarray_slots", None) == ():
        return {}
    found: dict[str, torch.Tensor] = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    for name, chain in getattr(module, "parametrizations", {}).items():
        found[name] = max(chain.parameters(recurse=False), key=torch.numel, default=torch.empty(0))
    return {
        name: p
        for name, p in found.items()
        if "bias" not in name and "embed" not in name
        if torch.nn.parameter.is_lazy(p) or sum(length > 1 for length in p.shape) > 1
    }


def is_float(w: object) -> bool:
    return isinstance(w, torch.Tensor) and w.is_floating_point() and w.itemsize > 1


def _is_usable(w: torch.Tensor, ndim: int) -> bool:
    return is_float(w) and not torch.nn.parameter.is_lazy(w) and w.ndim == ndim


def slots_of(module: Any) -> tuple[Slot, ...]:
    """The weights that `convert` takes when a pattern matches the module."""
    own: tuple[Slot, ...] | None = getattr(module, "_mxarray_slots", None)
    if own is not None:
        return own
    if is_experts(module):
        names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        return tuple(Slot(name, not module.is_transposed) for name in names)
    if isinstance(module, torch.nn.Linear):
        return (WEIGHT,) if type(module) is torch.nn.Linear or _is_usable(held(module, "weight"), 2) else ()
    if isinstance(module, torch.nn.MultiheadAttention):
        names = "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"  # type: ignore[assignment]
        return tuple(Slot(name) for name in names if held(module, name) is not None)
    for cls in type(module).__mro__:
        if cls.__name__ in _KNOWN and cls.__module__.startswith("transformers."):
            stacked = getattr(module, "moe_num_experts", None)
            return tuple(slot._replace(stacked=stacked) for slot in _KNOWN[cls.__name__])
    if isinstance(module, OTHER_PRODUCTS):
        return ()
    return tuple(
        Slot(name, None) for name, p in matrices(module).items() if _is_usable(p, 3) and min(p.shape) > 1
    )


def loose_slots(module: torch.nn.Module) -> tuple[Slot, ...]:
    """Plain matrices such as a router's, which `convert` takes only when a pattern names their module."""
    if isinstance(module, OTHER_PRODUCTS):
        return ()
    return tuple(
        Slot(name, name == "weight" or None) for name, p in matrices(module).items() if _is_usable(p, 2)
    )


def is_converted(module: torch.nn.Module) -> bool:
    return bool(getattr(module, "_mxarray_slots", None)) or hasattr(module, "_mxarray_registration")


class Weight(NamedTuple):
    """One matrix, or one stack of experts, of a model."""

    layer: str
    """The module's name."""
    module: Any
    slot: Slot

    @property
    def name(self) -> str:
        """Its key in the float model's state dict."""
        return f"{self.layer}.{self.slot.attribute}".removeprefix(".")

    @property
    def label(self) -> str:
        """Its name in a table."""
        return self.name if self.slot.attribute != "weight" else self.layer or type(self.module).__name__

    @property
    def held(self) -> Any:
        return held(self.module, self.slot.attribute)

    @property
    def rule(self) -> "Rule | None":
        """What its products use, or None if it is not converted. A frozen weight keeps its own recipe."""
        if not is_converted(self.module):
            return None
        frozen = self.module._modules.get(self.slot.attribute)
        rule: Rule = self.module.recipe if frozen is None else frozen.prepared.recipe
        return rule


def weights_of(model: torch.nn.Module) -> Iterator[Weight]:
    """Every weight that is converted or can be. A module with two names comes once."""
    for name, module in model.named_modules():
        for slot in slots_of(module):
            yield Weight(name, module, slot)
