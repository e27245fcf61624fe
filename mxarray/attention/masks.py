"""Takes padding out of attention, so that it cannot move a scale, a mean or the edge of a block."""

from typing import NamedTuple

import torch


class Inputs(NamedTuple):
    """Shaped as in `rule.py`. A mask has as many axes as `q`, and a column for each key."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    bias: torch.Tensor | None
    allowed: torch.Tensor | None
    positions: torch.Tensor | None
    live_keys: torch.Tensor | None = None
    live_queries: torch.Tensor | None = None


def _taken(x: torch.Tensor, index: torch.Tensor, axis: int) -> torch.Tensor:
    shape = [max(a, b) for a, b in zip(x.shape, index.shape, strict=True)]
    return x.expand(shape).gather(axis, index.expand(shape))


def masked(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, is_causal: bool
) -> Inputs:
    """Keys that no query sees go to the end, and they and the queries that see no key become zeros."""
    count = min(q.shape[-2], k.shape[-2]) if is_causal else k.shape[-2]
    k, v = k[..., :count, :], v[..., :count, :]
    places, queries = (
        torch.arange(count, device=q.device),
        torch.arange(q.shape[-2], device=q.device)[:, None],
    )
    if mask is None:
        return Inputs(q, k, v, None, None, places if is_causal else None)
    mask = mask[..., :count].expand(*mask.shape[:-1], count)
    bias = mask if mask.is_floating_point() else None
    allowed = mask if bias is None else ~(bias <= torch.finfo(bias.dtype).min)
    if is_causal and allowed.shape[-2] > 1:
        allowed = allowed & (places <= queries)
    live_queries = allowed.any(-1, keepdim=True)
    seen = allowed.any(-2, keepdim=True).any(-3, keepdim=True).int().cumsum(-1)
    order = torch.searchsorted(seen, (places + 1).expand(seen.shape).contiguous())
    live_keys, order = order < count, order.clamp_max(count - 1)
    if is_causal and allowed.shape[-2] == 1:
        live_queries = live_queries & (torch.where(allowed, places, count).amin(-1, keepdim=True) <= queries)
    return Inputs(
        torch.where(live_queries, q, 0),
        torch.where(live_keys.mT, _taken(k, order.mT, -2), 0),
        torch.where(live_keys.mT, _taken(v, order.mT, -2), 0),
        None if bias is None else _taken(bias, order, -1),
        _taken(allowed, order, -1) & live_keys,
        order if is_causal else None,
        live_keys.mT,
        live_queries,
    )
