"""The preset `mxfp8` without a mask of its own, by a backend's kernels. `rule.py` defines the results."""

from typing import Any

import torch

from mxarray import attention_recipes
from mxarray.attention.tiles import Call
from mxarray.primitives import attention as kernels
from mxarray.primitives.primitive import Context


def context_for(call: Call, terms: dict[str, torch.Tensor], like: torch.Tensor) -> Context | None:
    is_plain = call.allowed is None and call.softcap is None and not (call.dropout or terms)
    takes = is_plain and call.recipe == attention_recipes.mxfp8 and like.shape[-1] > 0
    return kernels.context_for(like.device) if takes else None


def forward(context: Context, call: Call, q_d: Any, k: torch.Tensor, v: torch.Tensor, saving: bool) -> Any:
    """A tile holds whole blocks, so quantizing all keys at once gives the same codes."""
    k_d, *k_t = call.quantize(k, "scores rhs", *["dq rhs"] * saving)
    v_t, *v_d = call.quantize(v, "output rhs", *["dp rhs"] * saving)
    is_causal = call.positions is not None
    top, total, sums = kernels.FORWARD.bind(context, q_d, k_d, v_t, scale=call.scale, is_causal=is_causal)
    return top, total, sums * call.recipe.p_scale, (k_d, *k_t, *v_d)


def backward(
    context: Context, call: Call, operands: tuple[Any, ...], lse: torch.Tensor, delta: torch.Tensor
) -> list[torch.Tensor]:
    return kernels.BACKWARD.bind(
        context, operands, lse, delta, scale=call.scale, is_causal=call.positions is not None
    )
