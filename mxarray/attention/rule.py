"""The forward and backward passes of attention, one tile of keys at a time.

`q` is `[..., G, L, D]`, and `k` and `v` are `[..., 1, S, D]`, for `G` query heads that share their keys.
`terms` holds what else enters the scores and has a gradient.
"""

from typing import Any

import torch

from mxarray.attention import fused
from mxarray.attention.tiles import LOG2_E, Call, Tile, decoded, for_all_tiles, product, spare
from mxarray.transforms.autograd import is_wanted
from mxarray.transforms.custom_vjp import custom_vjp

Terms = dict[str, torch.Tensor]

_LOWEST = -3e38
"""The maximum of no scores. It is finite, so that a row without keys gives no NaN."""


def _first_maximum(q: Any, terms: Terms, like: torch.Tensor) -> torch.Tensor:
    lowest = like.new_full((*q.shape[:-1], 1), _LOWEST, dtype=torch.float32)
    return torch.maximum(lowest, terms["sinks"] * LOG2_E) if "sinks" in terms else lowest


def _moved(top: torch.Tensor, s: torch.Tensor, call: Call) -> torch.Tensor:
    """The running maximum after a tile, for the last queries, which are those that `s` has."""
    top, highest = top[..., -s.shape[-2] :, :], s.detach().amax(-1, keepdim=True)
    return torch.where(highest - top > call.recipe.slack, highest, top)


def _scaled(x: torch.Tensor, factor: Any) -> torch.Tensor:
    return x if isinstance(factor, float) and factor == 1 else spare(x).mul_(factor)


def _gain(call: Call) -> float:
    return 1 / (1 - call.dropout) if call.dropout < 1 else 0.0


def _over_tiles(call: Call, q_d: Any, k: torch.Tensor, v: torch.Tensor, terms: Terms, saving: bool) -> Any:
    """The running maximum, the softmax's denominator, the sums of `p @ v`, and each tile's copies."""
    recipe, width = call.recipe, v.shape[-1]
    second = saving and not recipe.requantize
    top = _first_maximum(q_d, terms, k)
    total = torch.exp2(terms["sinks"] * LOG2_E - top) if "sinks" in terms else torch.zeros_like(top)
    # The straight-through gradient needs a second output, from unquantized probabilities.
    has_exact = saving and recipe.requantize and recipe.output.lhs is not None
    sums = top.new_zeros(*top.shape[:-1], width * (1 + has_exact))
    finished, copies, queries = [], [], for_all_tiles(q_d)
    for tile in call.tiles(k.shape[-2]):
        k_d, *k_t = tile.quantize(k[..., tile.keys, :], "scores rhs", *["dq rhs"] * second)
        v_t, *v_d = tile.quantize(v[..., tile.keys, :], "output rhs", *["dp rhs"] * second)
        copies += [(k_d, *k_t, *(v_d or [v_t]))] * saving
        s, _ = tile.scores(queries, k_d, terms)
        if done := top.shape[-2] - s.shape[-2]:
            finished.append([part[..., :done, :].clone() for part in (top, total, sums)])
            top, total, sums = [part[..., done:, :] for part in (top, total, sums)]
        old, top = top, _moved(top, s, call)
        p, shrink = s.sub_(top).exp2_(), torch.exp2(old - top)
        total = total * shrink + p.sum(-1, keepdim=True)
        p = _scaled(tile.dropped(p), recipe.p_scale)
        new = product(tile.quantize(p, "output lhs")[0], v_t)
        sums = torch.addcmul(torch.cat([new, product(p, v_t)], -1) if has_exact else new, sums, shrink)
    return *[torch.cat(parts, -2) for parts in zip(*finished, (top, total, sums), strict=True)], copies


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, terms: Terms, call: Call, saving: bool) -> Any:
    recipe, width = call.recipe, v.shape[-1]
    q_d, *q_t = call.quantize(q, "scores lhs", *["dk rhs"] * (saving and not recipe.requantize))
    if context := fused.context_for(call, terms, q):
        top, total, sums, copies = fused.forward(context, call, q_d, k, v, saving)
        if any(map(is_wanted, (q, k, v))):  # for a higher derivative, which the kernels lack
            top, total, sums, _ = _over_tiles(call, q_d, k, v, terms, saving=False)
    else:
        top, total, sums, copies = _over_tiles(call, q_d, k, v, terms, saving)
    is_live, total = total != 0, total.clamp_min(1)  # the maximum's own term is 1
    outputs = (sums * (_gain(call) / recipe.p_scale / total)).to(call.dtype)
    out = outputs[..., :width].contiguous()
    exact = outputs[..., width:].contiguous() if sums.shape[-1] > width else out
    return out, ((q_d, *q_t), copies, exact, top + total.log2(), is_live, terms, (q.dtype, k.dtype, v.dtype))


def _forward_probabilities(tile: Tile, s: torch.Tensor, top: torch.Tensor, lse: torch.Tensor) -> torch.Tensor:
    """The normalized `p` that the forward pass multiplied `v` by."""
    factor = tile.call.recipe.p_scale
    (p,) = tile.quantize(_scaled(tile.dropped((s - top).exp2_()), factor), "output lhs")
    return decoded(p) * (torch.exp2(top - lse) / factor)


def _add_rows(total: torch.Tensor | None, part: torch.Tensor, tile: Tile) -> torch.Tensor:
    """`total + part`, where the part lacks the queries that skip the tile."""
    if total is None:
        return torch.nn.functional.pad(part, (0, 0, tile.first, 0)) if tile.first else part
    total = spare(total)
    total[..., tile.first :, :].add_(part)
    return total


def backward(needs: tuple[bool, ...], call: Call, saved: Any, do: torch.Tensor) -> Any:
    (q_d, *q_t), copies, out, lse, is_live, terms, dtypes = saved
    recipe, gain = call.recipe, _gain(call)
    do = torch.where(is_live, do, 0)
    delta = (do.float() * out.float()).sum(-1, keepdim=True)
    do_d, do_t = call.quantize(do, "dp lhs", "dv rhs")
    (q_t,) = q_t or call.quantize(decoded(q_d), "dk rhs")
    if isinstance(copies, tuple):  # the kernels' forward pass has saved all keys at once
        if (context := fused.context_for(call, terms, do)) and not any(map(is_wanted, (do, out))):
            whole = fused.backward(context, call, (q_d, do_d, q_t, do_t, *copies), lse, delta)
            return *[g.to(dtype) for g, dtype in zip(whole, dtypes, strict=True)], {}
        copies = [[x[..., tile.keys, :] for x in copies] for tile in call.tiles(copies[0].shape[-2])]
    q_d, q_t, do_d, do_t = map(for_all_tiles, (q_d, q_t, do_d, do_t))
    top, dq, dks, dvs = _first_maximum(q_d, terms, lse), None, [], []
    by_tile: dict[str, list[torch.Tensor]] = {"bias": [], "plain_k": []}
    d_terms: dict[str, Any] = dict.fromkeys(terms)
    for tile, (k_d, *k_t, v_d) in zip(call.tiles(len(copies) * recipe.tile), copies, strict=True):
        (k_t,) = k_t or tile.quantize(decoded(k_d), "dq rhs")
        s, slope = tile.scores(q_d, k_d, terms)
        if recipe.requantize:
            (v_d,), top = tile.quantize(decoded(v_d), "dp rhs"), _moved(top, s, call)
            rounded = _forward_probabilities(tile, s, top, tile.rows(lse))
        p = s.sub_(tile.rows(lse)).exp2_()
        dp = _scaled(tile.dropped(product(tile.rows(do_d), v_d.mT)), gain)
        ds = _scaled(spare(dp).sub_(tile.rows(delta)), p)
        used = _scaled(rounded if recipe.requantize else tile.dropped(p), recipe.backward_p_scale)
        (p_t,) = tile.quantize(used, "dv lhs")
        dvs.append(product(p_t.mT, tile.rows(do_t)).sum(-3, keepdim=True) * (gain / recipe.backward_p_scale))
        if "bias" in terms and needs[3]:
            by_tile["bias"].append(_bias_gradient(ds, terms["bias"], tile))
        ds = _scaled(ds, slope)
        ds_k, ds_t = tile.quantize(ds, "dq lhs", "dk lhs")
        dq = _add_rows(dq, product(ds_k, k_t), tile)
        dks.append(product(ds_t.mT, tile.rows(q_t)).sum(-3, keepdim=True))
        if "shift" in terms:
            d_terms["shift"] = _add_rows(d_terms["shift"], ds.sum(-1, keepdim=True), tile)
        if "centres" in terms:
            centres, plain_k = terms["centres"], terms["plain_k"][..., tile.keys, :]
            pooled = ds.new_zeros(*centres.shape[:-1], ds.shape[-1])
            pooled = pooled.index_add(-2, tile.centre_of_rows(ds.shape[-2], ds.device), ds)
            d_terms["centres"] = product(pooled, plain_k) + (0 if tile.number == 0 else d_terms["centres"])
            by_tile["plain_k"].append(product(pooled.mT, centres).sum(-3, keepdim=True))
    if "sinks" in terms:
        d_terms["sinks"] = (-torch.exp2(terms["sinks"] * LOG2_E - lse) * delta).sum_to_size(
            terms["sinks"].shape
        )
    d_terms |= {
        name: torch.cat(parts, -1 if name == "bias" else -2) for name, parts in by_tile.items() if parts
    }
    gradients: list[Any] = [dq, torch.cat(dks, -2), torch.cat(dvs, -2)]
    return *[g.to(dtype) for g, dtype in zip(gradients, dtypes, strict=True)], d_terms


def _bias_gradient(ds: torch.Tensor, bias: torch.Tensor, tile: Tile) -> torch.Tensor:
    summed = ds.sum_to_size(tile.of_mask(bias).shape).to(bias.dtype, copy=True)
    return summed if bias.shape[-2] == 1 else _add_rows(None, summed, tile)


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, terms: Terms, call: Call) -> torch.Tensor:
    out: torch.Tensor = _attend(q, k, v, terms, call, saving=False)[0]
    return out


rule = custom_vjp(attend, nondiff_argnums=(4,))
rule.defvjp(
    lambda _, q, k, v, terms, call: _attend(q, k, v, terms, call, saving=True), backward, needs_grad=True
)
