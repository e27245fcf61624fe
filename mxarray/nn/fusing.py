"""The layers that a server joins into one matrix, and the scale that `mx.Fused` gives them."""

from typing import Any

import torch

from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Format
from mxarray.nn.packed import Packed
from mxarray.nn.weights import held
from mxarray.training.fused import Fused
from mxarray.training.recipe import Recipe
from mxarray.training.static import scale_for
from mxarray.training.variables import Variables

# Children of one module, as vLLM fuses them.
_FAMILIES = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def is_fused(rule: object) -> bool:
    return isinstance(rule, Recipe) and isinstance(rule.forward.rhs, Fused)


def families(model: torch.nn.Module) -> list[dict[str, torch.nn.Module]]:
    """Each holds several linear layers, by their whole names."""
    found = []
    for prefix, parent in model.named_modules():
        # peft puts a layer of its own around a linear one.
        children = {name: getattr(child, "base_layer", child) for name, child in parent.named_children()}
        for names in _FAMILIES:
            members = [name for name in names if isinstance(children.get(name), torch.nn.Linear)]
            found.append({f"{prefix}.{name}".removeprefix("."): children[name] for name in members})
    return [family for family in found if len(family) > 1]


def link(model: torch.nn.Module) -> None:
    for family in families(model):
        for module in family.values():
            vars(module)["_mxarray_family"] = tuple(family.values())


def whole_scale(q: QuantizedTensor) -> torch.Tensor | None:
    """The one scale of a matrix, if it has one."""
    if q.format.outer == "tensor":
        return q.global_scale
    return q.scales.float().reshape(()) if q.format.block == "tensor" else None


def _wanted_scale(module: torch.nn.Module, format: Format, device: torch.device) -> torch.Tensor | None:
    w = held(module, "weight")
    w = w.value if isinstance(w, Packed) else w
    if isinstance(w, QuantizedTensor):
        return whole_scale(w) if w.format == format else None
    if w.device != device or hasattr(w, "device_mesh"):
        raise ValueError(
            f"Fused: needs the weights that share a scale to be whole and on one device, got one on "
            f"{device} and a {type(w).__name__} on {w.device}. Do not offload or shard them, or use the "
            "format itself."
        )
    low, high = w.detach().aminmax()
    return scale_for(format, torch.maximum(-low, high).float())


def with_shared_scale(module: Any, variables: Variables | None) -> Variables | None:
    """`variables`, with the scale that the module's float weight shares with its family, if it does."""
    family = module.__dict__.get("_mxarray_family", ())
    if not (family and is_fused(module.recipe)) or "weight" in module._modules:
        return variables
    format, device = module.recipe.forward.rhs.format, held(module, "weight").device
    scales = [scale for member in family if (scale := _wanted_scale(member, format, device)) is not None]
    scale = torch.stack(scales).amax()
    variables = variables or Variables({}, {}, {})
    return variables.replace(
        params=variables.params | {"forward_rhs": {"scale": scale.masked_fill(scale == 0, 1)}}
    )
