"""mxarray as an implementation in transformers' experts interface."""

import copy
import inspect
from typing import Any

import torch

from mxarray.core import row_indices
from mxarray.nn import projecting
from mxarray.nn.weights import Slot, slots_of
from mxarray.routing import combine, dispatch

_IMPLEMENTATION = "mxarray"


def _forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    rows, routing = dispatch(hidden_states, top_k_index, module.num_experts)
    groups, (up, down) = routing.groups, slots_of(module)

    def layer(x: torch.Tensor, slot: Slot) -> torch.Tensor:
        y = projecting.apply(module, slot, x, groups)
        return projecting.add_group_bias(
            y, getattr(module, f"{slot.attribute}_bias") if module.has_bias else None, groups
        )

    rows = layer(rows, up)
    rows = layer(module._apply_gate(rows) if module.has_gate else module.act_fn(rows), down)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(
            rows, row_indices.scale_index(len(rows), None, groups, rows.device)
        )
    return combine(rows, routing, top_k_weights).to(hidden_states.dtype)


def _implementation(module: Any, *arguments: Any, **keywords: Any) -> torch.Tensor:
    """Models name the routing's two arguments differently, but agree on their order."""
    bound = (
        inspect.signature(type(module).forward).bind(module, *arguments, **keywords).args
        if keywords
        else (module, *arguments)
    )
    return _forward(*bound)


class _Registration:
    """Registers the implementation whenever it is made, so also when a pickled model is loaded."""

    def __init__(self) -> None:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _implementation)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Registration, ()


def adopt(module: Any) -> None:
    """The module gets a configuration of its own, so that the model's other experts keep their way."""
    module._mxarray_registration, module.config = _Registration(), copy.deepcopy(module.config)
    vars(module).pop("extra_repr", None)  # a pickle of format version 1 has its own
    module.config._experts_implementation = _IMPLEMENTATION
