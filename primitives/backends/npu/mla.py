"""`npu_mla_prolog_v3`."""

from typing import Any

import torch

from mxarray import formats
from mxarray.core.derived import kept
from mxarray.core.errors import CapabilityError
from mxarray.core.layouts import NZ
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.primitives import layouts
from mxarray.primitives.backends.npu import dtypes, tiles
from mxarray.primitives.backends.npu.chips import ALL, Capabilities, vendor
from mxarray.primitives.mla import Operands, Settings

_HIDDEN_SIZES = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)
_HIFLOAT8, _MXFP8 = 5, 3

# After one HiFloat8 call, torch_npu allocates these two outputs as HiFloat8 for the rest of the process.
_hifloat8_was_used = False


def _sticky(s: Settings) -> str | None:
    if _hifloat8_was_used and s.weight_mode != _HIFLOAT8 and (s.query_norm or s.cache_mode == 1):
        return "after a HiFloat8 call, torch_npu gives other modes' queries the wrong dtype"
    return None


def refusal(capabilities: Capabilities, o: Operands, s: Settings, needs_gradient: bool) -> str | None:
    (hidden, rank), (heads, plain, latent), size = (
        o.dq.shape,
        o.uk.shape,
        o.latent.shape[1] if s.paged else 16,
    )
    if reason := capabilities.lacks(
        "this MLA mode", "MLA prolog", chips=ALL if s.weight_mode < 3 else ("950",)
    ):
        return reason
    if s.weight_mode == _HIFLOAT8 and (reason := capabilities.lacks("HiFloat8 in NZ", since=(9, 1))):
        return reason
    if needs_gradient:
        return "npu_mla_prolog_v3 has no gradient"
    if {o.uk.dtype, o.gamma_cq.dtype, o.gamma_ckv.dtype} != {torch.bfloat16}:
        return "npu_mla_prolog_v3 needs bfloat16"
    widths_fit = (
        hidden in _HIDDEN_SIZES
        and rank in (1536, 2048)
        and plain in (128, 192)
        and (latent, o.sin.shape[-1]) == (512, 64)
    )
    if (
        not widths_fit
        or heads not in (1, 2, 4, 8, 16, 32, 64, 128)
        or size % 16
        or size > 1024
        or len(o.slots) > 2**20
    ):
        return (
            f"npu_mla_prolog_v3 needs H in {_HIDDEN_SIZES}, Q 1536 or 2048, D 128 or 192, C 512, "
            "R 64, a power "
            "of two up to 128 as N, blocks of a multiple of 16 up to 1024, and at most 2**20 tokens"
        )
    if capabilities.chip == "950" and (rank, plain) != (1536, 128) and capabilities.cann < (9, 2):
        return capabilities.lacks("an MLA prolog with Q 2048 or D 192", since=(9, 2))
    return _sticky(s)


def _weight(w: Operand) -> torch.Tensor:
    if isinstance(w, torch.Tensor):
        tiled: torch.Tensor = kept(w, None, lambda: tiles.cast_plain(w.detach()))
        return tiled
    if w._device_tiles and not w.transposed:
        return dtypes.codes(w)
    codes: torch.Tensor = kept(
        w.data,
        (w.transposed, w.format),
        lambda: dtypes.codes(layouts.with_layout(layouts.repacked(w, False), NZ)),
    )
    return codes


def _scale(q: Operand, is_weight: bool) -> torch.Tensor | None:
    """MX scales go unpaired, with the blocks last and in torch's own E8M0 dtype."""
    if not isinstance(q, QuantizedTensor):
        return None
    if not q.format.is_mx:
        return dtypes.dense(q.scales)
    scales = layouts.with_scale_layout(q, "plain").scales
    return dtypes.dense(scales.mT if is_weight else scales).view(torch.float8_e8m0fnu)


def _options(o: Operands, s: Settings) -> dict[str, Any]:
    by_tile, is_int8 = (
        int(s.cache_mode == 3),
        isinstance(o.uq_qr, QuantizedTensor) and o.uq_qr.format.element == formats.int8,
    )
    options = {
        "cache_index": o.slots if s.paged else None,
        "cache_mode": "PA_NZ" if s.tiled else "PA_BSND" if s.paged else "TND",
        "dequant_scale_x": _scale(o.x, False),
        **{f"dequant_scale_w_{name}": _scale(getattr(o, name), True) for name in ("dq", "uq_qr", "dkv_kr")},
        "quant_scale_ckv": None
        if o.scale is None
        else (1 / o.scale)[0 if s.cache_mode == 1 else slice(None)],
        "quant_scale_ckr": None if o.rope_scale is None else 1 / o.rope_scale,
        "smooth_scales_cq": None if o.smooth is None else dtypes.dense(o.smooth.float()[None]),
        "k_nope_clip_alpha": o.uk.new_full((1,), s.clip, dtype=torch.float32)
        if by_tile and is_int8
        else None,
        "rmsnorm_epsilon_cq": s.eps_cq,
        "rmsnorm_epsilon_ckv": s.eps_ckv,
        "query_norm_flag": s.query_norm,
        "weight_quant_mode": s.weight_mode,
        "kv_cache_quant_mode": s.cache_mode,
        "query_quant_mode": int(s.cache_mode == 1),
        "ckvkr_repo_mode": by_tile,
        "quant_scale_repo_mode": by_tile,
        "qc_qr_scale": s.qc_qr_scale,
        "kc_scale": s.kc_scale,
    }
    tagged = ["token_x", "weight_dq", "weight_uq_qr", "weight_dkv_kr", *["kv_cache"] * (s.cache_mode > 0)]
    return options | {
        f"{name}_dtype": dtypes.DTYPES[formats.hif8].code for name in tagged if s.weight_mode == _HIFLOAT8
    }


def _cache(part: torch.Tensor, o: Operands, s: Settings) -> torch.Tensor:
    """A dense cache of either rank is one run of tokens."""
    if part.numel() == 0:
        return part.new_empty(0)
    if part.dtype == torch.uint8 and isinstance(o.uq_qr, QuantizedTensor):
        part = part.view(dtypes.DTYPES[o.uq_qr.format.element].storage)
    return part if s.paged else part.view(-1, 1, part.shape[-1])


def prolog(o: Operands, s: Settings, in_place: bool) -> list[torch.Tensor]:
    global _hifloat8_was_used
    if reason := _sticky(s):  # code that was compiled before the HiFloat8 call
        raise CapabilityError(f"mla_prolog: {reason}. Compile again, after torch.compiler.reset().")
    _hifloat8_was_used |= s.weight_mode == _HIFLOAT8
    uk = o.uk if o.uk.is_contiguous() else kept(o.uk, "dense", lambda: o.uk.detach().contiguous())
    x = dtypes.codes(o.x) if isinstance(o.x, QuantizedTensor) else o.x.contiguous()
    vectors = [part.detach().bfloat16().contiguous() for part in (o.gamma_cq, o.gamma_ckv, o.sin, o.cos)]
    operator = vendor().npu_mla_prolog_v3 if in_place else vendor().npu_mla_prolog_v3_functional
    caches = _cache(o.latent, o, s), _cache(o.rope, o, s)
    results = operator(
        x, _weight(o.dq), _weight(o.uq_qr), uk, _weight(o.dkv_kr), *vectors, *caches, **_options(o, s)
    )
    (query, rope, scales, norm, norm_scales), (tokens, heads, _) = results[:5], results[0].shape
    if o.scale is not None and s.cache_mode == 1:  # the kernel leaves the rotary part in the codes' units
        query, rope = (
            query.view(torch.uint8),
            torch.where(scales == 0, 0, rope * (scales * o.scale)).to(rope.dtype),
        )
    else:
        scales = rope.new_empty(0, heads, 1, dtype=torch.float32)
    rows, rank = tokens if s.query_norm else 0, o.dq.shape[-1]
    shape, dtype = (
        ((rows, rank // 32), torch.uint8) if s.weight_mode == _MXFP8 else ((rows, 1), torch.float32)
    )
    # An unused output's shape depends on the CANN release.
    norm_scales = norm_scales.view(dtype) if rows and s.weight_mode else rope.new_empty(shape, dtype=dtype)
    dtype = torch.uint8 if s.weight_mode else rope.dtype
    norm = norm.view(dtype) if rows else rope.new_empty(0, rank, dtype=dtype)
    updated = [
        old if in_place else new.view(old.dtype).view(old.shape)
        for old, new in zip((o.latent, o.rope), results[-2:], strict=True)
    ]
    return [query, rope, scales, norm, norm_scales, *updated]
