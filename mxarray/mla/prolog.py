"""`mx.mla_prolog`: its checks, and the choice between the Ascend's operator and the composed form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mxarray.core.errors import check_float_tensor, describe
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor, evolve
from mxarray.core.torch_internals import tree_leaves
from mxarray.core.validation import check_operand, check_same_device
from mxarray.mla import cache as caches
from mxarray.mla import composed
from mxarray.mla.cache import MLACache
from mxarray.mla.modes import WEIGHT_MODES
from mxarray.mla.weights import MLAWeights, check
from mxarray.primitives import layouts, mla
from mxarray.primitives.axes import reshape_rows
from mxarray.primitives.groups import groups_for
from mxarray.primitives.slots import checked_slots, may_hold_padding, slots_of_blocks
from mxarray.transforms.autograd import is_value, is_wanted
from mxarray.transforms.rules.quantize import quantize
from mxarray.transforms.tracing import traceable

_NAME = "mla_prolog"
Indices = torch.Tensor | Sequence[Any] | None


class MLAOutput(NamedTuple):
    query: Operand
    """`[..., N, C]`. With a per-tensor cache it is quantized, with a scale for each token and head."""
    query_rope: torch.Tensor
    """`[..., N, R]`"""
    query_norm: Operand | None
    """`[..., Q]` if asked for: the input of `uq_qr`, so quantized like it, and smoothed."""


def _check(x: Any, w: MLAWeights, cache: MLACache, sin: torch.Tensor, cos: torch.Tensor) -> None:
    for name, value, kind in (("weights", w, MLAWeights), ("cache", cache, MLACache)):
        if not isinstance(value, kind):
            raise TypeError(f"{_NAME}: {name} must be an mx.{kind.__name__}, got {describe(value)}.")
    check(w)
    check_operand(_NAME, "x", x)
    mode, latent = WEIGHT_MODES[w.mode], w.uk.shape[-1]
    if x.ndim not in (2, 3) or x.shape[-1] != w.dq.shape[0]:
        raise ValueError(
            f"{_NAME}: x must be [T, {w.dq.shape[0]}] or [B, S, {w.dq.shape[0]}], got {tuple(x.shape)}."
        )
    if isinstance(x, QuantizedTensor) and (
        (x.format, x.axis, x.groups) != (mode.down, -1, None)
        or x.zero_point is not None
        or x.global_scale is not None
    ):
        raise ValueError(f"{_NAME}: in mode {w.mode!r}, x must be plain, or bare {mode.down}, got {x}.")
    if cache.format not in mode.cache_formats:
        raise ValueError(
            f"{_NAME}: weights in mode {w.mode!r} need a cache in one of {list(mode.cache_formats)}, "
            f"got {cache.format}."
        )
    widths = latent, w.dkv_kr.shape[-1] - latent
    dtypes = {part.dtype for part in (x, w.dq, w.uq_qr, w.uk, w.dkv_kr) if isinstance(part, torch.Tensor)}
    if cache._kind.widths != widths or dtypes != {cache._kind.dtype}:
        raise ValueError(
            f"{_NAME}: needs one dtype for x, the projections and the cache, and cache widths {widths}, got "
            f"{sorted(map(str, dtypes))}, and {cache._kind.dtype} with {cache._kind.widths} in the cache."
        )
    for name, table in (("sin", sin), ("cos", cos)):
        check_float_tensor(_NAME, name, table)
        if table.shape != (*x.shape[:-1], widths[1]):
            raise ValueError(
                f"{_NAME}: {name} needs shape {(*x.shape[:-1], widths[1])}, got {tuple(table.shape)}."
            )
    check_same_device(_NAME, x=x, weights=w.uk, cache=cache.latent, sin=sin, cos=cos)


def _slots(
    tokens: torch.Size, cache: MLACache, slots: Indices, blocks: Indices, sequences: Groups | None
) -> torch.Tensor:
    given = [
        name
        for name, value in (("slots", slots), ("blocks", blocks), ("sequences", sequences))
        if value is not None
    ]
    if not cache._kind.paged:
        if given or cache.shape != tokens:
            raise ValueError(
                f"{_NAME}: a dense cache needs no indices and the shape of the tokens, {tuple(tokens)}, "
                f"got {given} and {tuple(cache.shape)}."
            )
        return torch.arange(tokens.numel(), device=cache.device)
    by_block = ["blocks"] if len(tokens) == 2 else ["blocks", "sequences"]
    if given not in (["slots"], by_block):
        raise ValueError(
            f"{_NAME}: a paged cache needs either slots or {' and '.join(by_block)} for this x, got {given}."
        )
    if blocks is not None:
        groups = None if sequences is None else groups_for(_NAME, sequences, tokens[0], cache.device)
        return slots_of_blocks(
            _NAME,
            checked_slots(_NAME, "blocks", blocks, cache.shape[0], cache.device),
            groups,
            tokens,
            cache.shape[1],
        )
    checked = checked_slots(_NAME, "slots", slots, cache.shape.numel(), cache.device)
    if checked.shape != tokens:
        raise ValueError(
            f"{_NAME}: needs a slot for each token, {tuple(tokens)}, got shape {tuple(checked.shape)}."
        )
    return checked.flatten()


@traceable
def _prolog(
    x: Any, w: MLAWeights, cache: MLACache, sin: Any, cos: Any, indices: Any, query_norm: bool, donate: bool
) -> Any:
    _check(x, w, cache, sin, cos)
    tokens, kind, parts, mode = x.shape[:-1], cache._kind, cache._parts, WEIGHT_MODES[w.mode]
    slots, cache_mode = _slots(tokens, cache, *indices), mode.cache_formats[cache.format]
    x = layouts.plain(layouts.repacked(x, False)) if isinstance(x, QuantizedTensor) else x
    x, sin, cos = (reshape_rows(part, (tokens.numel(),), len(tokens)) for part in (x, sin, cos))
    x = quantize(x, mode.down) if mode.down is not None and isinstance(x, torch.Tensor) else x
    operands = mla.Operands(
        x,
        w.dq,
        w.uq_qr,
        w.uk,
        w.dkv_kr,
        w.gamma_cq,
        w.gamma_ckv,
        w.smooth,
        sin,
        cos,
        slots,
        cache.latent,
        cache.rope,
        parts.get("scale"),
        parts.get("rope_scale"),
    )
    settings = mla.Settings(
        mode.number,
        cache_mode,
        kind.paged,
        kind.tiled,
        query_norm,
        kind.clip,
        w.eps_cq,
        w.eps_ckv,
        w.qc_qr_scale,
        w.kc_scale,
    )
    wanted = x.device.type == "npu" and any(map(is_wanted, tree_leaves((operands, parts), is_leaf=is_value)))
    if native := mla.native(operands, settings, wanted, donate):
        query, query_rope, norm, latent, rope = native
        cache = MLACache(kind, parts | {"latent": latent, "rope": rope})
    else:
        query, query_rope, norm, latent, rope = composed.project(x, w, sin, cos, cache_mode == 1)
        cache = caches.written(cache, slots, may_hold_padding(slots), latent, rope, donate)
    results = [reshape_rows(part, tokens, 1) for part in (query, query_rope, norm)[: 2 + query_norm]]
    return [
        evolve(part, dtype=kind.dtype) if isinstance(part, QuantizedTensor) else part for part in results
    ], cache


def mla_prolog(
    x: Operand,
    weights: MLAWeights,
    cache: MLACache,
    *,
    sin: torch.Tensor,
    cos: torch.Tensor,
    slots: Indices = None,
    blocks: Indices = None,
    sequences: Groups | None = None,
    query_norm: bool = False,
    donate: bool = False,
) -> tuple[MLAOutput, MLACache]:
    """The queries of `[T, H]` or `[B, S, H]` tokens, and the cache with their keys in it.

    `sin` and `cos` have a row of the rotary width for each token. A paged cache needs one of:

    - `slots`, one for each token. A negative slot marks padding, which is not stored.
    - `blocks`, the ids of the blocks that each sequence fills from their first row: `[B, ⌈S / size⌉]`, or for
      2-D `x` all in one list, with `sequences` giving the lengths.

    With `donate=True` the cache is updated in place, and the value passed in must not be used again.
    """
    results, updated = _prolog(
        x, weights, cache, sin, cos, (slots, blocks, sequences), bool(query_norm), bool(donate)
    )
    if donate:
        cache._holder.clear()
    return MLAOutput(results[0], results[1], results[2] if query_norm else None), updated
