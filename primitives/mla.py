"""The MLA prolog as one kernel, where a device has it."""

from typing import Any, NamedTuple

import torch

from mxarray.core.tensor import Operand, QuantizedTensor, assemble
from mxarray.core.torch_internals import is_concrete, tree_leaves
from mxarray.formats import per_axis
from mxarray.primitives.backends import selection
from mxarray.primitives.primitive import Context, Primitive, Tensors

_NAME = "mla_prolog"


class Operands(NamedTuple):
    """Checked, with the tokens on one axis. See `MLAWeights` and `MLACache`."""

    x: Operand
    dq: Operand
    uq_qr: Operand
    uk: torch.Tensor
    dkv_kr: Operand
    gamma_cq: torch.Tensor
    gamma_ckv: torch.Tensor
    smooth: torch.Tensor | None
    sin: torch.Tensor
    cos: torch.Tensor
    slots: torch.Tensor
    latent: torch.Tensor
    rope: torch.Tensor
    scale: torch.Tensor | None
    rope_scale: torch.Tensor | None


class Settings(NamedTuple):
    weight_mode: int
    cache_mode: int
    paged: bool
    tiled: bool
    query_norm: bool
    clip: float
    eps_cq: float
    eps_ckv: float
    qc_qr_scale: float
    kc_scale: float


def _run(context: Context, *operands: Any, settings: Settings, in_place: bool = False) -> Tensors:
    return context.backend.mla_prolog(Operands(*operands), settings, in_place)


def _shapes(_: Context, *operands: Any, settings: Settings) -> Tensors:
    """The query, its rotary part and its scales, the normalised query and its scales, and the caches."""
    o = Operands(*operands)
    (tokens, rotary), (heads, __, latent), rank, new = o.sin.shape, o.uk.shape, o.dq.shape[-1], o.uk.new_empty
    coded, rows = settings.cache_mode == 1, tokens if settings.query_norm else 0
    return [
        new(tokens, heads, latent, dtype=torch.uint8 if coded else None),
        new(tokens, heads, rotary),
        new(tokens if coded else 0, heads, 1, dtype=torch.float32),
        new(rows, rank, dtype=torch.uint8 if settings.weight_mode else None),
        new(rows, rank // 32, dtype=torch.uint8)
        if settings.weight_mode == 3
        else new(rows, 1, dtype=torch.float32),
        o.latent.new_empty(o.latent.shape),
        o.rope.new_empty(o.rope.shape),
    ]


_PROLOG = Primitive(_NAME, _run, _shapes)


def native(
    operands: Operands, settings: Settings, needs_gradient: bool, in_place: bool
) -> tuple[Any, ...] | None:
    """The query, its rotary part, the normalised query and both caches. None if it must be composed."""
    backend = selection.fused(_NAME, operands.uk.device, operands, settings, needs_gradient)
    if backend is None or len(operands.slots) == 0:
        return None
    context = Context(_NAME, backend, False)
    if in_place and is_concrete(*[leaf for leaf in tree_leaves(operands) if leaf is not None]):
        results = _run(context, *operands, settings=settings, in_place=True)
    else:
        results = _PROLOG.bind(context, *operands, settings=settings)
        if in_place:
            results[5:] = operands.latent.copy_(results[5]), operands.rope.copy_(results[6])
    query, query_rope, query_scales, norm, norm_scales, latent, rope = results
    if not isinstance(operands.uq_qr, QuantizedTensor):
        return query, query_rope, norm, latent, rope
    format = operands.uq_qr.format
    coded = (
        assemble(query, query_scales, per_axis(format.element), -1, query, None)
        if settings.cache_mode == 1
        else query
    )
    return coded, query_rope, assemble(norm, norm_scales, format, -1, norm, None), latent, rope
