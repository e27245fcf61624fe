"""`npu_mla_prolog_v3` and its functional form, which runs the same kernel on clones of the caches.

The checks follow attention/mla_prolog/op_host/mla_prolog_tiling_check.cpp in ops-transformer, and name its
functions. A card also has these, which the double refuses: operands that are not contiguous, which it copies,
and after CANN 9.0 a form with no rotary part.
"""

import math
import types

import numpy as np

from tests.cann import checks, elements, loader
from tests.cann.checks import require
from tests.cann.elements import E4M3, E8M0, HIF8
from tests.cann.entry import EntryPoint
from tests.cann.kernels import mla_cache, operands
from tests.cann.kernels.mla_cache import operand

LATENT, ROTARY, TILE, RECORD = 512, 64, 128, 656
HIDDEN_SIZES = [1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192]
MX = 3
PLAIN, PER_TENSOR, PER_CHANNEL, PER_TILE = range(4)
# weight_quant_mode: (the dtype of token_x and its two weights, that of weight_uq_qr, kv_cache_quant_modes)
MODES = {
    0: ("BF16", "BF16", [PLAIN]),
    1: ("BF16", "INT8", [PLAIN, PER_CHANNEL, PER_TILE]),
    2: ("INT8", "INT8", [PLAIN, PER_TENSOR, PER_TILE]),
    MX: (E4M3, E4M3, [PLAIN, PER_TENSOR, PER_TILE]),
    4: (E4M3, E4M3, [PLAIN, PER_TENSOR, PER_TILE]),
    5: (HIF8, HIF8, [PLAIN, PER_TENSOR, PER_TILE]),
}
LARGEST = {"INT8": 127.0, **elements.LARGEST}
f32 = np.float32


def mla_prolog(**arguments):
    call = types.SimpleNamespace(**arguments)
    _check_modes(call)
    _check_operands(call)
    _check_scales(call)
    _check_outputs(call)
    slots = _check_caches(call)
    if not len(slots):
        return
    x = call.token_x.values().reshape(len(slots), -1)
    x_scale = call.dequant_scale_x and call.dequant_scale_x.floats()
    _queries(call, x, x_scale)
    if 0 not in call.kv_cache.shape:
        _keys(call, x, x_scale, slots)


def _check_modes(call):
    """CheckAttrsRange, CheckScenarParam, CheckCacheMode, and the tiling's GetQuantizationMode."""
    weights, kv = call.weight_quant_mode, call.kv_cache_quant_mode
    checks.one_of("weight_quant_mode", weights, MODES)
    if weights >= MX:
        checks.only_on_950(f"weight_quant_mode {weights}")
    checks.one_of(f"kv_cache_quant_mode with weight_quant_mode {weights}", kv, MODES[weights][2])
    implied = {"query_quant_mode": PER_TENSOR, "ckvkr_repo_mode": PER_TILE, "quant_scale_repo_mode": PER_TILE}
    for name, mode in implied.items():
        checks.one_of(f"{name} with kv_cache_quant_mode {kv}", getattr(call, name), [int(kv == mode)])
    checks.one_of("tile_size", call.tile_size, [TILE])
    checks.one_of("cache_mode", call.cache_mode, mla_cache.MODES)
    if kv == PER_TILE:
        checks.one_of("cache_mode with a per-tile cache", call.cache_mode, ["PA_BSND", "BSND", "TND"])


def _check_operands(call):
    """CheckDims, FillCommonParamInfo and FillScenarioParamInfo."""
    in_9_0 = loader.release() < (9, 2)
    narrow = in_9_0 and loader.chip() == "950"
    outer, inner, _ = MODES[call.weight_quant_mode]
    checks.one_of("the rank of token_x", len(call.token_x.shape), [2, 3])
    *leading, hidden = call.token_x.shape
    operand("token_x", call.token_x, outer, call.token_x.shape)
    checks.one_of("the hidden size", hidden, HIDDEN_SIZES)
    require(len(leading) == 1 or leading[0] <= 65536, f"the batch must be at most 65536, got {leading[0]}")
    checks.dense("weight_uk", call.weight_uk, ["BF16"], ranks=[3])
    heads, width, latent = call.weight_uk.shape
    require(heads <= 128, f"the number of heads must be at most 128, got {heads}")
    if in_9_0:
        checks.one_of("the number of heads in CANN 9.0", heads, [2**i for i in range(8)])
    checks.one_of("the head size", width, [128] if narrow else [128, 192])
    checks.one_of("the last dimension of weight_uk", latent, [LATENT])
    rank = call.weight_dq.shape[-1]
    checks.one_of("the last dimension of weight_dq", rank, [1536] if narrow else [1536, 2048])
    for name, dtype, shape in [
        ("weight_dq", outer, (hidden, rank)),
        ("weight_uq_qr", inner, (rank, heads * (width + ROTARY))),
        ("weight_dkv_kr", outer, (hidden, LATENT + ROTARY)),
    ]:
        weight = getattr(call, name)
        checks.one_of(f"the format of {name}", weight.format, ["FRACTAL_NZ"])
        checks.dense(name, weight, [dtype], shape, c0=256 // elements.bits(dtype))
    operand("rmsnorm_gamma_cq", call.gamma_cq, "BF16", (rank,))
    operand("rmsnorm_gamma_ckv", call.gamma_ckv, "BF16", (LATENT,))
    operand("rope_sin", call.rope_sin, "BF16", (*leading, ROTARY))
    operand("rope_cos", call.rope_cos, "BF16", (*leading, ROTARY))


def _exactly_when(wanted, call, name, dtype, shape):
    if wanted:
        operand(name, getattr(call, name), dtype, shape)
    else:
        checks.absent(**{name: getattr(call, name)})


def _row_scales(call, width):
    """The dtype and shape of the scales of an activation with `width` columns."""
    tokens = math.prod(call.token_x.shape[:-1])
    return (E8M0, (tokens, width // 32)) if call.weight_quant_mode == MX else ("FLOAT", (tokens, 1))


def _check_scales(call):
    """CheckParamByScenario, which also refuses a scale that the mode has no use for."""
    weights, kv = call.weight_quant_mode, call.kv_cache_quant_mode
    _exactly_when(weights >= 2, call, "dequant_scale_x", *_row_scales(call, call.token_x.shape[-1]))
    for name in "dq", "uq_qr", "dkv_kr":
        weight = getattr(call, f"weight_{name}")
        rows, columns = weight.shape
        form = (E8M0, (columns, rows // 32)) if weights == MX else ("FLOAT", (1, columns))
        _exactly_when(weight.dtype != "BF16", call, f"dequant_scale_w_{name}", *form)
    smoothed = call.smooth_scales_cq and weights not in (0, MX)
    _exactly_when(smoothed, call, "smooth_scales_cq", "FLOAT", (1, call.weight_dq.shape[1]))
    shape = (1,) if kv == PER_TENSOR else (1, LATENT)
    _exactly_when(kv in (PER_TENSOR, PER_CHANNEL), call, "quant_scale_ckv", "FLOAT", shape)
    _exactly_when(kv == PER_CHANNEL, call, "quant_scale_ckr", "FLOAT", (1, ROTARY))
    _exactly_when(kv == PER_TILE and weights < MX, call, "k_nope_clip_alpha", "FLOAT", (1,))


def _check_outputs(call):
    """FillOptionalOutputParamShapeWithDimsV3.

    After one HiFloat8 call, torch_npu allocates 8-bit queries and any query_norm as uint8 for good.
    """
    leading, heads, rank = call.token_x.shape[:-1], call.weight_uk.shape[0], call.weight_dq.shape[1]
    inner, quantized = call.weight_uq_qr.dtype, call.kv_cache_quant_mode == PER_TENSOR
    operand("query", call.query, inner if quantized else "BF16", (*leading, heads, LATENT))
    operand("query_rope", call.query_rope, "BF16", (*leading, heads, ROTARY))
    _exactly_when(quantized, call, "dequant_scale_q_nope", "FLOAT", (math.prod(leading), heads, 1))
    _exactly_when(call.query_norm, call, "query_norm", inner, (*leading, rank))
    scaled = call.query_norm and inner != "BF16"
    _exactly_when(scaled, call, "dequant_scale_q_norm", *_row_scales(call, rank))


def _check_caches(call):
    """Return the slot of each token. CheckCkvkrRepoMode, CheckKrCache and FillRequiredParamShapeWithDims."""
    kv, leading = call.kv_cache_quant_mode, call.token_x.shape[:-1]
    rows = mla_cache.rows_shape(call.cache_mode, leading, call.kv_cache)
    dtype = "BF16" if kv == PLAIN else call.weight_uq_qr.dtype
    operand("kv_cache", call.kv_cache, dtype, (*rows, 1, RECORD if kv == PER_TILE else LATENT))
    if kv == PER_TILE:
        shape = call.kr_cache.shape
        require(0 in shape, f"kr_cache must be empty with a per-tile cache, got shape {shape}")
        if loader.chip() == "950":
            checks.one_of("the rank of kr_cache", len(shape), [1, 3, 4])
    else:
        shape = (*rows, 1, ROTARY)
    operand("kr_cache", call.kr_cache, "INT8" if kv == PER_CHANNEL else "BF16", shape)
    return mla_cache.slots(call.cache_mode, leading, rows, call.cache_index, call.actual_seq_len)


def _queries(call, x, x_scale):
    dtype = call.weight_uq_qr.dtype
    low = _product(x, x_scale, call.weight_dq, call.dequant_scale_w_dq)
    low = _rms_norm(low, call.gamma_cq, call.epsilon_cq, call.qc_qr_scale)
    if call.smooth_scales_cq:
        low = low * call.smooth_scales_cq.floats()
    if dtype == "BF16":
        codes, scale = _bf16(low), None
    else:
        codes, scale = _mx(low) if call.weight_quant_mode == MX else _dynamic(low, dtype)
    _write(call.query_norm, codes)
    _write(call.dequant_scale_q_norm, scale)

    heads, width, _ = call.weight_uk.shape
    up = _product(codes.astype(np.float64), scale, call.weight_uq_qr, call.dequant_scale_w_uq_qr)
    up = up.reshape(len(x), heads, width + ROTARY)
    plain = _bf16(up[..., :width]).astype(np.float64)
    query = _bf16((plain.swapaxes(0, 1) @ call.weight_uk.values()).swapaxes(0, 1))
    rotary = _rope(call, up[..., width:])
    if call.kv_cache_quant_mode == PER_TENSOR:
        query, scale = _dynamic(query.astype(f32), dtype, through_half=loader.chip() != "950")
        _write(call.dequant_scale_q_nope, scale)
        # This puts the rotary part of a logit in the units of the product of the two sets of codes.
        rotary = _bf16(rotary.astype(f32) * (call.quant_scale_ckv.floats() / scale))
    _write(call.query, query)
    _write(call.query_rope, rotary)


def _keys(call, x, x_scale, slots):
    kv, dtype = call.kv_cache_quant_mode, call.kv_cache.dtype
    both = _product(x, x_scale, call.weight_dkv_kr, call.dequant_scale_w_dkv_kr)
    latent = _rms_norm(both[:, :LATENT], call.gamma_ckv, call.epsilon_ckv, call.kc_scale)
    rotary = _rope(call, both[:, None, LATENT:])[:, 0]
    if kv == PER_TILE:
        mla_cache.store(call.kv_cache, call.cache_mode, slots, _records(call, latent, rotary))
        return
    latent = _bf16(latent) if kv == PLAIN else _cast(latent * call.quant_scale_ckv.floats(), dtype)
    if kv == PER_CHANNEL:
        rotary = _cast(rotary.astype(f32) * call.quant_scale_ckr.floats(), dtype)
    mla_cache.store(call.kv_cache, call.cache_mode, slots, latent)
    mla_cache.store(call.kr_cache, call.cache_mode, slots, rotary)


def _records(call, latent, rotary):
    """The bytes of a per-tile cache: a token's codes, its rotary key, then a scale for each tile."""
    dtype, tiles = call.kv_cache.dtype, latent.reshape(len(latent), -1, TILE)
    peak, step = np.abs(tiles).max(-1, keepdims=True), f32(1 / LARGEST[dtype])
    if dtype == "INT8":
        limit = peak * call.k_nope_clip_alpha.floats()
        scale = limit * step
        codes = _cast(np.clip(tiles, -limit, limit) * (1 / scale), dtype)
    else:
        scale = np.maximum(peak, f32(1e-4)) * step
        codes = _cast(tiles / scale, dtype)
    fields = (np.ascontiguousarray(field).reshape(len(latent), -1) for field in (codes, rotary, scale))
    return np.hstack([field.view(np.uint8) for field in fields])


def _product(x, x_scale, weight, weight_scale):
    if weight.dtype == "BF16":
        return _bf16(x @ weight.values()).astype(f32)
    if weight_scale.dtype == E8M0:
        left = x * x_scale.astype(np.float64).repeat(32, axis=1)
        return operands.single(left @ (weight.values() * weight_scale.values().T.repeat(32, axis=0)))
    sums, columns = operands.single(x @ weight.values()), weight_scale.floats()
    return sums * columns * x_scale if loader.chip() == "950" else sums * x_scale * columns


def _rms_norm(values, gamma, epsilon, factor):
    mean = np.square(values).sum(-1, keepdims=True) * f32(1 / values.shape[-1])
    return values / np.sqrt(mean + f32(epsilon)) * gamma.floats() * f32(factor)


def _rope(call, values):
    """Rotate [tokens, heads, 64] values, which come as adjacent pairs and leave as two halves."""
    sin, cos = (table.floats().reshape(-1, 1, ROTARY) for table in (call.rope_sin, call.rope_cos))
    even, odd = values[..., 0::2], values[..., 1::2]
    return _bf16(np.concatenate([even, odd], -1) * cos + np.concatenate([-odd, even], -1) * sin)


def _dynamic(values, dtype, through_half=False):
    """Codes, and a scale for each row."""
    peak, largest = np.abs(values).max(-1, keepdims=True), f32(LARGEST[dtype])
    if loader.chip() == "950":
        scale = peak * (1 / largest)
        return _cast(values / scale, dtype), scale
    values = values * (largest / peak)
    if through_half:
        values = _ties_away(values, 10)
        values = np.trunc(values + np.copysign(f32(0.5), values))
    return _cast(values, dtype), peak / largest


def _mx(values):
    blocks = _ties_away(values, 7).reshape(len(values), -1, 32)
    exponent = (blocks.view(np.int32) >> 23 & 255).max(-1)
    scale = np.where(exponent == 255, 255, np.maximum(exponent - 8, 0)).astype(np.uint8)
    scale = scale.view(elements.NUMPY[E8M0])
    return _cast(blocks / scale.astype(np.float64)[..., None], E4M3).reshape(values.shape), scale


def _ties_away(values, mantissa_bits):
    unit = np.uint32(1 << 23 - mantissa_bits)
    rounded = ((values.view(np.uint32) + unit // 2) & ~(unit - 1)).view(f32)
    return np.where(np.isfinite(values), rounded, values)


def _cast(values, dtype):
    """Saturated codes. Those of a row of zeros, 0 / 0, are unspecified on the device and 0xFF here."""
    codes = elements.saturated(values.astype(f32), dtype).view(np.uint8)
    return np.where(np.isnan(values), np.uint8(255), codes).view(elements.NUMPY[dtype])


def _bf16(values):
    return operands.rounded(values, "BF16")


def _write(output, array):
    if output:
        output.write(array.reshape(output.shape))


ENTRY_POINTS = {
    "MlaPrologV3WeightNz": EntryPoint(
        mla_prolog,
        "token_x weight_dq weight_uq_qr weight_uk weight_dkv_kr gamma_cq gamma_ckv rope_sin rope_cos "
        "kv_cache kr_cache cache_index dequant_scale_x dequant_scale_w_dq dequant_scale_w_uq_qr "
        "dequant_scale_w_dkv_kr quant_scale_ckv quant_scale_ckr smooth_scales_cq actual_seq_len "
        "k_nope_clip_alpha epsilon_cq:double epsilon_ckv:double cache_mode:str weight_quant_mode:int "
        "kv_cache_quant_mode:int query_quant_mode:int ckvkr_repo_mode:int quant_scale_repo_mode:int "
        "tile_size:int qc_qr_scale:double kc_scale:double "
        "query query_rope dequant_scale_q_nope query_norm dequant_scale_q_norm",
    ),
}
