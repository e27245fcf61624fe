"""`mx.attention`: its checks, its shapes and the smoothing."""

import math

import torch

from mxarray import attention_recipes, random
from mxarray.attention import masks
from mxarray.attention.recipe import AttentionRecipe, check_recipe
from mxarray.attention.rule import Terms, rule
from mxarray.attention.tiles import KEYS_PER_TILE, Call, product
from mxarray.core.errors import as_number, check_flag, check_float_tensor, describe
from mxarray.core.keys import check_key, required_key
from mxarray.core.validation import check_same_device
from mxarray.transforms.tracing import traceable

_NAME = "attention"


def _batch(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], int]:
    """The result's leading axes, and how many query heads share their keys."""
    shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
    if (
        min(q.ndim, k.ndim, v.ndim) < 2 + enable_gqa
        or q.shape[-1] != k.shape[-1]
        or k.shape[-2] != v.shape[-2]
    ):
        heads = "heads, " * enable_gqa
        raise ValueError(
            f"{_NAME}: needs q [..., {heads}L, D], k [..., {heads}S, D] and v [..., {heads}S, E], got "
            f"{shapes}."
        )
    if enable_gqa and (
        0 in (k.shape[-3], v.shape[-3]) or q.shape[-3] % k.shape[-3] or q.shape[-3] % v.shape[-3]
    ):
        raise ValueError(f"{_NAME}: the heads of k and v must divide those of q, got {shapes}.")
    try:
        batch = torch.broadcast_shapes(*[x.shape[: -2 - enable_gqa] for x in (q, k, v)])
    except RuntimeError:
        raise ValueError(
            f"{_NAME}: the leading axes must be equal or 1, got {shapes}. If k and v have fewer heads than "
            "q, pass enable_gqa=True."
        ) from None
    if not enable_gqa:
        return tuple(batch), 1
    return (*batch, q.shape[-3]), q.shape[-3] // math.lcm(k.shape[-3], v.shape[-3])


def _fitted(name: str, x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """With as many axes as `shape`, to which it must broadcast."""
    if x.ndim > len(shape) or any(a not in (b, 1) for a, b in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{_NAME}: {name} must broadcast to {shape}, got {tuple(x.shape)}.")
    return x.reshape((1,) * (len(shape) - x.ndim) + x.shape)


def _grouped(x: torch.Tensor, group: int) -> torch.Tensor:
    return x.unsqueeze(-3) if group == 1 or x.shape[-3] == 1 else x.unflatten(-3, (-1, group))


def _shared(x: torch.Tensor, batch: tuple[int, ...], group: int) -> torch.Tensor:
    """Keys or values, with one head for each group of query heads."""
    heads = (*batch[:-1], batch[-1] // group) if batch else ()
    if x.ndim > 2 and x.shape[-3] not in (1, heads[-1]):
        x = x.repeat_interleave(heads[-1] // x.shape[-3], -3)
    return x.expand(*heads, *x.shape[-2:]).unsqueeze(-3)


def _centred(x: torch.Tensor, is_live: torch.Tensor | None, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` without the mean of each `size` tokens, and those means. Padding is zero, and stays so."""
    weights = torch.ones_like(x[..., :1], dtype=torch.float32) * (1 if is_live is None else is_live)
    owner = torch.arange(x.shape[-2], device=x.device) // size
    rows = torch.cat([x.float(), weights], -1)
    sums = rows.new_zeros(*x.shape[:-2], -(-x.shape[-2] // size), rows.shape[-1]).index_add(-2, owner, rows)
    means = sums[..., :-1] / sums[..., -1:].clamp_min(1)
    return (x - means.index_select(-2, owner)) * weights, means


def _smoothed(
    inputs: masks.Inputs, recipe: AttentionRecipe, is_softmax: bool
) -> tuple[torch.Tensor, torch.Tensor, Terms]:
    """A plain softmax does not see the mean key. With sinks or a soft cap, its scores are added back."""
    q, k, terms = inputs.q, inputs.k, Terms()
    if recipe.smooth_keys:
        k, mean = _centred(k, inputs.live_keys, k.shape[-2])
        terms |= {} if is_softmax else {"shift": product(q, mean.mT)}
    if recipe.smooth_queries is not None:
        q, centres = _centred(q, inputs.live_queries, recipe.smooth_queries)
        terms |= {"centres": centres, "plain_k": k}
    return q, k, terms


def _keys(
    key: torch.Tensor | None, recipe: AttentionRecipe, dropout: float, k: torch.Tensor
) -> torch.Tensor | None:
    if key is not None:
        check_key(_NAME, key)
    if any(dot.needs_key for dot in recipe.dots):
        required_key(_NAME, key, "the recipe", k.device)
    if key is None and dropout:
        key = torch.randint(0, 2**32, (2,), dtype=torch.int64, device="cpu")
    if key is None:
        return None
    count = 2 + -(-k.shape[-2] // recipe.tile)
    return random.split(key, count * KEYS_PER_TILE).view(count, KEYS_PER_TILE, 2)


@traceable
def attention(
    query: torch.Tensor,
    k: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    recipe: AttentionRecipe = attention_recipes.mxfp8,
    key: torch.Tensor | None = None,
) -> torch.Tensor:
    """torch's `scaled_dot_product_attention`, with the products of both passes quantized by `recipe`.

    The second argument is called `k`, because `key` is the random key, for stochastic rounding and dropout.
    A mask and `is_causal` can go together. A query that sees no key gives zeros, and a key that no query sees
    has no effect. `softcap` bounds the scores with a tanh. `sinks` has one more score for each head, or as
    `[..., L, 1]` for each query, which takes part in the softmax and has no value.
    """
    for name, x in (("query", query), ("k", k), ("value", value)):
        check_float_tensor(_NAME, name, x)
    check_recipe(_NAME, "recipe", recipe)
    check_flag(_NAME, "is_causal", is_causal)
    check_flag(_NAME, "enable_gqa", enable_gqa)
    dropout_p = as_number(_NAME, "dropout_p", dropout_p, 0, 1)
    scale = (
        max(query.shape[-1:].numel(), 1) ** -0.5
        if scale is None
        else as_number(_NAME, "scale", scale, -1e30, 1e30)
    )
    softcap = None if softcap is None else as_number(_NAME, "softcap", softcap, 1e-30, 1e30)
    batch, group = _batch(query, k, value, enable_gqa)
    check_same_device(_NAME, query=query, k=k, value=value)
    shape, terms = (*batch, query.shape[-2], value.shape[-1]), {}
    if attn_mask is not None:
        if not (
            isinstance(attn_mask, torch.Tensor)
            and (attn_mask.dtype == torch.bool or attn_mask.is_floating_point())
        ):
            raise TypeError(
                f"{_NAME}: attn_mask must be Boolean, with True where a key is seen, or floating-point, got "
                f"{describe(attn_mask)}. Convert it with .bool()."
            )
        check_same_device(_NAME, query=query, attn_mask=attn_mask)
        attn_mask = _grouped(_fitted("attn_mask", attn_mask, (*shape[:-1], k.shape[-2])), group)
        attn_mask = attn_mask.float() if attn_mask.dtype == torch.float64 else attn_mask
    if sinks is not None:
        check_float_tensor(_NAME, "sinks", sinks)
        check_same_device(_NAME, query=query, sinks=sinks)
        sinks = sinks if sinks.ndim == len(shape) else sinks[..., None, None]
        terms["sinks"] = _grouped(_fitted("sinks", sinks, (*shape[:-1], 1)).float(), group)
    if 0 in (*shape, k.shape[-2]):
        return query.new_zeros(shape) + torch.stack([x[..., :0].sum() for x in (query, k, value)]).sum()
    q = _grouped(query.expand(*batch, *query.shape[-2:]), group)
    inputs = masks.masked(q, _shared(k, batch, group), _shared(value, batch, group), attn_mask, is_causal)
    q, k, smoothing = _smoothed(inputs, recipe, softcap is None and sinks is None)
    terms |= smoothing | ({} if inputs.bias is None else {"bias": inputs.bias})
    keys = _keys(key, recipe, dropout_p, k)
    call = Call(recipe, scale, softcap, dropout_p, query.dtype, inputs.allowed, inputs.positions, keys)
    out: torch.Tensor = rule(q, k, inputs.v, terms, call)
    return out.reshape(shape)
