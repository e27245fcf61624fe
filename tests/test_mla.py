"""mx.mla_prolog, with transformers' attention as the oracle."""

import copy

import pytest
import torch
from transformers import DeepseekV3Config, LongcatFlashConfig
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.longcat_flash.modeling_longcat_flash import LongcatFlashMLA

import mxarray as mx
from mxarray.mla.modes import WEIGHT_MODES
from mxarray.testing.conformance.mla import sample_scales, sample_weights
from tests.transforms.helpers import jit, same

MODES = [(name, format) for name, mode in WEIGHT_MODES.items() for format in mode.cache_formats]
SIZES = {
    "hidden_size": 96,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 48,
    "kv_lora_rank": 40,
}
SIZES |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 20, "attn_implementation": "eager"}
SLOTS = torch.tensor([[9, 2, 30, 31, 4, 17], [0, 1, 3, 8, 25, 24]])


def values(part):
    return mx.dequantize(part, torch.float32) if isinstance(part, mx.QuantizedTensor) else part.float()


def error(found, exact):
    return ((values(found) - values(exact)).norm() / values(exact).norm()).item()


def attend(module, x, sin, cos):
    """Prefill four tokens, then decode two through the cache."""
    weights, outputs = mx.MLAWeights.from_hf(module), []
    cache = mx.MLACache.paged(4, 8, widths=(40, 16), dtype=x.dtype)
    for new in (slice(0, 4), slice(4, 5), slice(5, 6)):
        out, cache = mx.mla_prolog(
            x[:, new], weights, cache, sin=sin[:, new], cos=cos[:, new], slots=SLOTS[:, new]
        )
        latent, rope = (part.float() for part in cache.read(SLOTS[:, : new.stop]))
        logits = torch.einsum("btnc,buc->bntu", out.query.float(), latent) + torch.einsum(
            "btnr,bur->bntu", out.query_rope.float(), rope
        )
        logits = logits * module.scaling + torch.full((6, 6), -torch.inf).triu(1)[new, : new.stop]
        up = module.kv_b_proj.weight.float().view(3, 44, 40)[:, 24:]
        outputs.append(torch.einsum("bntu,buc,nvc->btnv", logits.softmax(-1), latent, up).flatten(2))
    return torch.cat(outputs, 1) @ module.o_proj.weight.float().T


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("model", ["interleaved", "halves", "longcat", "tiny inputs"])
def test_prefill_and_decode_match_transformers(model, dtype, bound):
    config = DeepseekV3Config(**SIZES, rope_interleave=model != "halves")
    module = (
        LongcatFlashMLA(LongcatFlashConfig(**SIZES), 0)
        if model == "longcat"
        else deepseek.DeepseekV3Attention(config, 0)
    )
    for norm in (module.q_a_layernorm, module.kv_a_layernorm):
        torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
    x = (torch.randn(2, 6, 96) * (1e-3 if model == "tiny inputs" else 1)).to(dtype).requires_grad_()
    cos, sin = deepseek.DeepseekV3RotaryEmbedding(config)(x, torch.arange(6).expand(2, 6))
    oracle, wide, dy = (
        copy.deepcopy(module.to(dtype)).float(),
        x.detach().float().requires_grad_(),
        torch.randn(2, 6, 96),
    )
    expected = oracle(wide, (cos.float(), sin.float()), torch.full((6, 6), -torch.inf).triu(1)[None, None])[0]
    found = attend(module, x, sin, cos)
    ours, theirs = (
        [y, *torch.autograd.grad(y, [v, *m.parameters()], dy)]
        for y, v, m in ((found, x, module), (expected, wide, oracle))
    )
    assert max(map(error, ours, theirs)) < bound


def small():
    return sample_weights(64, 96, 2, 32)


def run(weights, cache, x=None, shape=(5,), **options):
    generator = torch.Generator().manual_seed(1)
    drawn, angles = (
        torch.randn(*shape, 64, generator=generator).bfloat16(),
        torch.rand(*shape, 32, generator=generator),
    )
    angles = torch.cat([angles, angles], -1)
    return mx.mla_prolog(
        drawn if x is None else x, weights, cache, sin=angles.sin(), cos=angles.cos(), **options
    )


def paged(format=None, **options):
    return mx.MLACache.paged(4, 4, format=format, **sample_scales(format), **options)


def test_there_are_sixteen_modes():
    assert len(MODES) == 16


@pytest.mark.parametrize(("mode", "format"), MODES, ids=str)
def test_each_mode_is_within_its_formats_noise(mode, format):
    """INT8 has a relative noise of about 0.8% on Gaussian data, and FP8 of 2.7%. The largest HiFloat8 codes,
    which a scale aims at, have one mantissa bit: 11%. At most five such roundings add up in quadrature."""
    bound = {"bfloat16": 0.001, "mxfp8": 0.03, "fp8": 0.027, "hif8": 0.11}.get(mode, 0.009) * 5**0.5 * 1.1

    def everything(mode, format, smooth=None):
        x, dq = (
            torch.randn(5, 64, generator=torch.Generator().manual_seed(2)).bfloat16().requires_grad_(),
            small().dq.clone().requires_grad_(),
        )
        out, cache = run(
            small().replace(dq=dq).quantize(mode, smooth), paged(format), x, slots=range(5), query_norm=True
        )
        parts = [out.query, out.query_rope, *cache.read(range(5))]
        loss = sum((values(part) * torch.arange(part.shape[-1]).cos()).sum() for part in parts)
        return out, [*parts, *torch.autograd.grad(loss, [x, dq])]

    out, found = everything(
        mode, format, None if mode in ("bfloat16", "mxfp8") else torch.linspace(0.8, 1.25, 96)
    )
    assert max(map(error, found, everything("bfloat16", None)[1])) < bound
    assert isinstance(out.query, mx.QuantizedTensor) == (format is not None and format.block == "tensor")
    assert isinstance(out.query_norm, mx.QuantizedTensor) == (
        mode != "bfloat16"
    ) and out.query_norm.shape == (5, 96)


@pytest.mark.parametrize(("mode", "format"), MODES[:5], ids=str)
def test_all_six_layouts_hold_the_same_rows(mode, format):
    weights, slots = small().quantize(mode), torch.tensor([[8, 9, 10, 11, 0], [12, 13, 14, 15, 4]])
    out, cache = run(weights, paged(format), shape=(2, 5), slots=slots)
    expected = [part.flatten(0, 1) for part in (out.query_rope, *cache.read(slots))]
    cases = [
        (mx.MLACache.dense(*shape, format=format, **sample_scales(format)), shape, {})
        for shape in ((2, 5), (10,))
    ]
    for tiled in {False, format is None or not format.run}:
        cases += [
            (paged(format, tiled=tiled), (10,), {"slots": slots.flatten()}),
            (paged(format, tiled=tiled), (2, 5), {"blocks": [[2, 0], [3, 1]]}),
            (
                paged(format, tiled=tiled),
                (10,),
                {"blocks": [2, 0, 3, 1], "sequences": mx.Groups.from_counts([5, 0, 5])},
            ),
        ]
    for cache, shape, options in cases:
        out, cache = run(weights, cache, shape=shape, **options)
        found = out.query_rope, *cache.read(slots.view(shape) if options else None)
        same([part.flatten(0, len(shape) - 1) for part in found], expected)


def test_tiled_blocks_and_per_tile_records_have_the_vendors_bytes():
    rows, tiled = (run(small(), paged(tiled=flag), slots=[0, 5, 6, 3, 15])[1] for flag in (False, True))
    same(tiled.latent.view(4, 32, 4, 16).transpose(1, 2).reshape(4, 4, 1, 512), rows.latent)

    weights = small().quantize("int8")
    plain, cache = (
        run(weights, cache, slots=range(5))[1]
        for cache in (paged(), paged(mx.per_block(mx.int8, 128), clip=0.5))
    )
    record, tiles = cache.latent[0, 1, 0], plain.latent[0, 1, 0].float().view(4, 128)
    assert record.shape == (656,) and cache.rope.numel() == 0
    same(record[512:640].view(torch.bfloat16), plain.rope[0, 1, 0])
    scales = record[640:].view(torch.float32)[:, None]
    torch.testing.assert_close(scales * 127, tiles.abs().amax(-1, keepdim=True) / 2, rtol=2**-8, atol=0)
    assert ((tiles / scales).clamp(-127, 127) - record[:512].view(torch.int8).view(4, 128)).abs().max() <= 1


@pytest.mark.parametrize("slots", [[3, -1, 0, -7, 9], [-1] * 5])
def test_padding_is_skipped_and_the_callers_cache_is_kept(slots):
    x = torch.randn(5, 64).bfloat16().requires_grad_()
    _, before = run(small(), paged(), slots=range(5))
    kept, expected, rows = (
        before.latent.clone(),
        before.latent.clone(),
        run(small(), mx.MLACache.dense(5), x)[1].latent,
    )
    for slot, row in zip(slots, rows, strict=True):
        if slot >= 0:
            expected.view(16, 1, 512)[slot] = row
    _, after = run(small(), before, x, slots=slots)
    same((before.latent, after.latent), (kept, expected))
    (dx,) = torch.autograd.grad(after.latent.sum(), x)
    same(dx, torch.autograd.grad(rows[torch.tensor(slots) >= 0].sum(), x)[0])
    assert not after.read([-1])[0].any()


@pytest.mark.parametrize("stage", [lambda f: f, jit], ids=["eager", "jit"])
def test_donation_reuses_the_memory_and_ends_the_old_value(stage):
    cache, x, table, slots = paged(), torch.randn(2, 64).bfloat16(), torch.rand(2, 64), torch.tensor([3, 7])
    address, expected = (
        cache.latent.data_ptr(),
        mx.mla_prolog(x, small(), cache, sin=table, cos=table, slots=slots)[1],
    )
    step = stage(
        lambda w, cache, slots: mx.mla_prolog(x, w, cache, sin=table, cos=table, slots=slots, donate=True)
    )
    with pytest.raises(ValueError, match="got 3 twice"):
        step(small(), cache, torch.tensor([3, 3]))
    assert not cache.latent.any()
    _, updated = step(small(), cache, slots)
    same(updated.latent, expected.latent)
    assert updated.latent.data_ptr() == address
    for use in (cache.read, lambda: cache.latent, lambda: run(small(), cache, slots=range(5))):
        with pytest.raises(RuntimeError, match="was donated"):
            use()


def test_a_donated_step_allocates_nothing_of_the_caches_size():
    cache = mx.MLACache.paged(500, 16, tiled=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        run(small(), cache, slots=[7, -1, 2, 3, 4], donate=True)
    assert max(event.cpu_memory_usage for event in profile.events()) < 500 * 16 * 64


@pytest.mark.parametrize(("mode", "format"), [MODES[0], MODES[5], MODES[9]], ids=str)
def test_gradients_under_jit(mode, format):
    def loss(weights, x, cache, table, slots):
        out, cache = mx.mla_prolog(
            x, weights if mode == "bfloat16" else quantized, cache, sin=table, cos=table, slots=slots
        )
        return (values(out.query) * cache.read(slots)[0][:, None]).sum()

    quantized, arguments = (
        small().quantize(mode),
        (small(), torch.randn(2, 64).bfloat16(), paged(format), torch.rand(2, 64), torch.tensor([5, 1])),
    )
    (weights, dx), (expected, expected_dx) = (
        stage(mx.grad(loss, (0, 1)))(*arguments) for stage in (jit, lambda f: f)
    )
    torch.testing.assert_close((weights.dkv_kr, dx), (expected.dkv_kr, expected_dx))
    assert dx.any() and weights.dkv_kr.any() == (mode == "bfloat16")


def test_a_quantized_x_and_no_tokens():
    weights, x = small().quantize("mxfp8"), torch.randn(2, 3, 64).bfloat16()
    first, second = (
        run(weights, mx.MLACache.dense(2, 3), part, (2, 3))[0] for part in (x, mx.quantize(x, mx.mxfp8))
    )
    same(first.query, second.query)
    out, cache = run(weights, paged(), shape=(0,), slots=[])
    assert out.query.shape == (0, 2, 512) and not cache.latent.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run(small(), paged(), slots=[0, 1, 2, 3, 16]), "below 16"),
        (lambda: run(small(), paged(), slots=[0, 1]), "a slot for each token"),
        (lambda: run(small(), paged(), slots=torch.rand(5)), "integers"),
        (lambda: run(small(), paged()), "needs either slots or blocks and sequences"),
        (lambda: run(small(), paged(), blocks=[0], sequences=mx.Groups.from_counts([5])), "need 2 blocks"),
        (lambda: run(small(), paged(), shape=(2, 2), blocks=[[1], [1]]), "got 1 twice"),
        (lambda: run(small(), mx.MLACache.dense(4)), "shape of the tokens"),
        (lambda: run(small(), mx.MLACache.dense(5, dtype=torch.float32)), "one dtype"),
        (
            lambda: run(small().quantize("fp8"), paged(mx.per_tensor(mx.int8)), slots=range(5)),
            "need a cache in one of",
        ),
        (lambda: small().replace(dq=mx.quantize(small().dq, mx.mxfp8, -2)), "formats of one mode"),
        (lambda: small().replace(dq=small().dq.mT), r"pass its \.mT"),
        (lambda: small().quantize("mxfp8", torch.ones(96)), "scaled per token"),
        (lambda: mx.MLACache.paged(1, 1, format=mx.per_tensor(mx.int8)), "needs a scale"),
        (lambda: mx.MLACache.paged(1, 1, scale=1.0), "no use for scale"),
        (lambda: paged(mx.per_block(mx.e4m3, 128), clip=0.5), "clip needs"),
        (lambda: paged(mx.per_block(mx.e4m3, 128), tiled=True), "no per-tile scales"),
        (lambda: mx.MLAWeights.from_hf(torch.nn.Linear(1, 1)), "without q_a_proj"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
