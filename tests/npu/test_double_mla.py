"""The double's MLA prolog, through raw torch_npu calls.

Nothing here uses HiFloat8: one such call changes how torch_npu allocates outputs for the rest of the process.
"""

import functools

import pytest
import torch
import torch_npu

from tests import cann

BF16, INT8, E4M3, E8M0 = torch.bfloat16, torch.int8, torch.float8_e4m3fn, torch.float8_e8m0fnu
TOKENS, HEADS, NZ = 4, 2, 29
SLOTS = [17, 3, -1, 40]
SHAPES = {"dq": (1024, 1536), "uq_qr": (1536, HEADS * 192), "dkv_kr": (1024, 576)}
on_950 = pytest.mark.chip("950")


@pytest.fixture(autouse=True)
def internal_formats(chip):
    if chip != "950":
        torch.npu.config.allow_internal_format = True
    yield
    if chip != "950":
        torch.npu.config.allow_internal_format = False


def quantized(rows, columns, dtype, mx):
    """Codes, scales along the rows, and the values that they stand for."""
    codes = torch.randint(-7, 8, (rows, columns)).float()
    if dtype == BF16:
        return (codes / 16).to(BF16), None, codes / 16
    scale = 2.0 ** torch.randint(-5, -3, (rows, columns // 32 if mx else 1))
    values = codes * (scale.repeat_interleave(32, 1) if mx else scale)
    return codes.to(dtype), (scale.to(E8M0) if mx else scale).npu(), values


@functools.cache
def layer(mode):
    """The arguments that do not depend on the cache, and the results in float32."""
    torch.manual_seed(mode)
    outer, inner = [(BF16, BF16), (BF16, INT8), (INT8, INT8), (E4M3, E4M3), (E4M3, E4M3)][mode]
    codes, scale, x = quantized(TOKENS, 1024, outer, mode == 3)
    args, w = {"token_x": codes.npu(), "dequant_scale_x": scale}, {}
    for name, (rows, columns) in SHAPES.items():
        codes, scale, values = quantized(columns, rows, inner if name == "uq_qr" else outer, mode == 3)
        args[f"weight_{name}"] = torch_npu.npu_format_cast(codes.T.contiguous().npu(), NZ)
        args[f"dequant_scale_w_{name}"] = scale if scale is None or mode == 3 else scale.view(1, -1)
        w[name] = values.T
    angle, uk = torch.rand(TOKENS, 32) * 6, torch.randn(HEADS, 128, 512).to(BF16)
    gamma_q, gamma_k = torch.rand(1536) + 0.5, torch.rand(512) + 0.5
    plain = {"weight_uk": uk, "rmsnorm_gamma_cq": gamma_q, "rmsnorm_gamma_ckv": gamma_k}
    plain |= {"rope_sin": angle.sin().repeat(1, 2), "rope_cos": angle.cos().repeat(1, 2)}
    args |= {name: value.to(BF16).npu() for name, value in plain.items()}
    args |= {"rmsnorm_epsilon_cq": 4.0, "rmsnorm_epsilon_ckv": 9.0, "qc_qr_scale": 2.0, "kc_scale": 0.5}

    def rotated(values):
        turned = torch.complex(values[..., 0::2], values[..., 1::2]) * torch.exp(1j * angle)[:, None]
        return torch.cat([turned.real, turned.imag], -1)

    low = torch.rms_norm(x @ w["dq"], [1536], gamma_q, 4.0) * 2
    up, z = (low @ w["uq_qr"]).view(TOKENS, HEADS, 192), x @ w["dkv_kr"]
    query = torch.einsum("tnd,ndh->tnh", up[..., :128], uk.float())
    latent = torch.rms_norm(z[:, :512], [512], gamma_k, 9.0) / 2
    return args, (query, rotated(up[..., 128:]), low, latent, rotated(z[:, None, 512:])[:, 0])


def arguments(mode, kv, rows=(3, 16)):
    args = layer(mode)[0] | {"weight_quant_mode": mode, "kv_cache_quant_mode": kv}
    dtype = args["weight_uq_qr"].dtype if kv else BF16
    args["kv_cache"] = torch.zeros(*rows, 1, 656 if kv == 3 else 512).to(dtype).npu()
    args["kr_cache"] = torch.zeros(0 if kv == 3 else (*rows, 1, 64), dtype=INT8 if kv == 2 else BF16).npu()
    args["cache_index"] = torch.tensor(SLOTS).npu()
    if kv == 1:
        args |= {"query_quant_mode": 1, "quant_scale_ckv": torch.tensor([80.0]).npu()}
    if kv == 2:
        args["quant_scale_ckv"] = torch.full((1, 512), 80.0).npu()
        args["quant_scale_ckr"] = torch.full((1, 64), 8.0).npu()
    if kv == 3:
        args |= {"ckvkr_repo_mode": 1, "quant_scale_repo_mode": 1}
        args["k_nope_clip_alpha"] = torch.ones(1).npu() if mode < 3 else None
    return args


def assert_near(got, expected, tolerance=0.06):
    assert (got.cpu().float() - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("mode", "kv"),
    [(0, 0), (1, 0), (1, 2), (1, 3), (2, 0), (2, 1), (2, 3)]
    + [pytest.param(mode, kv, marks=on_950) for mode in (3, 4) for kv in (0, 1, 3)],
)
def test_modes(mode, kv):
    args, expected = arguments(mode, kv), layer(mode)[1]
    outputs = torch_npu.npu_mla_prolog_v3(**args, query_norm_flag=True)
    query, rope, scale, low, low_scale = (output.cpu().float() for output in outputs)
    if kv == 1:
        query, rope = query * scale, rope * scale / 80
    if mode:
        low = low * low_scale.repeat_interleave(1536 // low_scale.shape[1], 1)
    cache = args["kv_cache"].cpu().view(48, -1)
    assert cache.view(torch.uint8).any(1).nonzero().ravel().tolist() == [3, 17, 40]
    if kv == 3:
        latent = cache[:, :512].float() * cache[:, 640:].view(torch.float32).repeat_interleave(128, 1)
        rotary = cache[:, 512:640].view(BF16)
    else:
        latent = cache.float() / (80 if kv else 1)
        rotary = args["kr_cache"].cpu().view(48, 64) / (8 if kv == 2 else 1)
    tolerance = 0.06 if mode >= 3 else 0.02
    for got, wanted in zip((query, rope, low), expected, strict=False):
        assert_near(got, wanted, tolerance)
    for got, wanted in zip((latent, rotary), expected[3:], strict=True):
        assert_near(got[[17, 3, 40]], wanted[[0, 1, 3]], tolerance)


@pytest.mark.parametrize(
    ("cache_mode", "leading", "index", "slots"),
    [
        ("PA_NZ", (2, 2), [[17, 3], [0, 40]], [17, 3, 0, 40]),
        ("PA_BLK_BSND", (2, 2), [[2], [0]], [32, 33, 0, 1]),
        ("PA_BLK_NZ", (4,), [2, 1], [32, 16, 17, 18]),
        ("BSND", (2, 2), None, [0, 1, 2, 3]),
        ("TND", (4,), None, [0, 1, 2, 3]),
    ],
)
def test_cache_modes_in_the_functional_form(cache_mode, leading, index, slots):
    args = arguments(0, 0, (3, 16) if index else leading)
    args |= {name: args[name].view(*leading, -1) for name in ("token_x", "rope_sin", "rope_cos")}
    args["cache_index"] = index and torch.tensor(index).npu()
    if cache_mode == "PA_BLK_NZ":
        args["actual_seq_len"] = torch.tensor([1, 4], dtype=torch.int32).npu()
    caches = torch_npu.npu_mla_prolog_v3_functional(**args, cache_mode=cache_mode)[5:]
    assert not args["kv_cache"].cpu().any()
    for cache, wanted in zip(caches, layer(0)[1][3:], strict=True):
        rows = cache.cpu().view(3, -1, 16, 16).transpose(1, 2) if cache_mode.endswith("NZ") else cache.cpu()
        assert_near(rows.reshape(-1, wanted.shape[1])[slots], wanted, 0.01)


def test_smoothing_and_clipping():
    args, smooth = arguments(1, 3), torch.rand(1, 1536) + 0.5
    args |= {"smooth_scales_cq": smooth.npu(), "k_nope_clip_alpha": torch.tensor([0.5]).npu()}
    *_, low, scale = torch_npu.npu_mla_prolog_v3(**args, query_norm_flag=True)
    assert_near(low.cpu() * scale.cpu(), layer(1)[1][2] * smooth, 0.02)
    peaks = layer(1)[1][3][0].view(4, 128).abs().amax(1)
    assert_near(args["kv_cache"].cpu().view(48, -1)[17, 640:].view(torch.float32), peaks / 254, 0.01)


def resized(heads=HEADS, width=128, rank=1536):
    args = arguments(0, 0)
    shapes = {"weight_dq": (1024, rank), "weight_uq_qr": (rank, heads * (width + 64))}
    for name, shape in shapes.items():
        args[name] = torch_npu.npu_format_cast(torch.ones(shape, dtype=BF16).npu(), NZ)
    args["weight_uk"] = torch.ones(heads, width, 512, dtype=BF16).npu()
    return args | {"rmsnorm_gamma_cq": torch.ones(rank, dtype=BF16).npu()}


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"heads": 3}, "number of heads"), ({"width": 192}, "head size"), ({"rank": 2048}, "of weight_dq")],
)
def test_sizes_that_came_after_9_0(chip, sizes, message):
    args = resized(**sizes)
    if cann.release() < (9, 2) and (chip == "950" or "heads" in sizes):
        with pytest.raises(RuntimeError, match=message):
            torch_npu.npu_mla_prolog_v3(**args)
    else:
        assert torch_npu.npu_mla_prolog_v3(**args)[0].cpu().isfinite().all()


def test_a_cache_with_no_blocks():
    assert_near(torch_npu.npu_mla_prolog_v3(**arguments(0, 0, (0, 16)))[0], layer(0)[1][0], 0.02)


@on_950
def test_the_rank_of_an_empty_kr_cache():
    args = arguments(1, 3) | {"kr_cache": torch.zeros(0, 64, dtype=BF16).npu()}
    with pytest.raises(RuntimeError, match="rank of kr_cache"):
        torch_npu.npu_mla_prolog_v3(**args)


def test_no_tokens():
    args = arguments(0, 0)
    args |= {name: args[name][:0] for name in ("token_x", "rope_sin", "rope_cos", "cache_index")}
    assert torch_npu.npu_mla_prolog_v3(**args)[0].shape == (0, HEADS, 512)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("cache_index", torch.tensor([0, 1, 2, 48]), "past the end"),
        ("cache_index", torch.tensor([0, 1, 2, 1]), "same slot"),
        ("cache_index", torch.arange(4, dtype=torch.int32), "dtype of cache_index"),
        ("weight_dkv_kr", torch.zeros(1024, 576, dtype=BF16), "format of weight_dkv_kr"),
        ("kv_cache", torch.zeros(3, 8, 1, 512, dtype=BF16), "block size"),
        ("smooth_scales_cq", torch.ones(1, 1536), "smooth_scales_cq must not be given"),
        ("kv_cache_quant_mode", 2, "kv_cache_quant_mode with"),
        ("query_quant_mode", 1, "query_quant_mode with"),
    ],
)
def test_refusals(name, value, message):
    args = arguments(0, 0) | {name: value.npu() if torch.is_tensor(value) else value}
    with pytest.raises(RuntimeError, match=message):
        torch_npu.npu_mla_prolog_v3(**args)
