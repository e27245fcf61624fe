"""mx.attention against torch's attention, and against an untiled statement of each preset."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mxarray as mx
from tests.attention import oracle
from tests.transforms.helpers import jit, same

PLAIN = mx.AttentionRecipe()
presets = pytest.mark.parametrize("name", mx.attention_recipes.__all__)


def results(function, *inputs, **options):
    """The output and the gradients, for a cotangent that depends only on the shape."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    out = function(*inputs, **options)
    do = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.dtype)
    return out, *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], do)


def error(found, wanted):
    return ((found - wanted).square().sum() / wanted.square().sum()).item()


@pytest.mark.parametrize("seed", range(40))
def test_unquantized_it_is_torchs_attention(seed):
    choose = random.Random(seed).choice
    queries, keys, group = choose([1, 7, 130, 300]), choose([1, 33, 129, 270]), choose([1, 1, 3])
    inputs = [
        torch.randn(2, 2 * group, queries, 24),
        torch.randn(2, 2, keys, 24),
        torch.randn(choose([1, 2]), 2, keys, 40),
    ]
    shape = choose([None, None, (queries, keys), (2, 1, 1, keys), (2 * group, queries, keys), (queries, 1)])
    if shape:
        mask = torch.rand(shape) < 0.7
        inputs.append(choose([mask, torch.randn(shape).masked_fill(~mask, -math.inf)]))
    is_causal, options = choose([False, True]), {"enable_gqa": group > 1, "scale": choose([None, -0.3])}
    recipe = PLAIN.replace(
        tile=choose([50, 128]), slack=choose([0, 4]), p_scale=choose([1, 7]), requantize=choose([False, True])
    )
    recipe = recipe.replace(smooth_keys=choose([False, True]), smooth_queries=choose([None, 48]))

    def expected(q, k, v, mask=None):
        causal = torch.ones(queries, keys).tril().bool() | (not is_causal)
        mask = (
            causal
            if mask is None
            else mask & causal
            if mask.dtype == torch.bool
            else mask + causal.float().log()
        )
        return F.scaled_dot_product_attention(q, k, v, mask, **options)

    found = results(mx.attention, *inputs, is_causal=is_causal, recipe=recipe, **options)
    torch.testing.assert_close(found, results(expected, *inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("recipe", [PLAIN, PLAIN.replace(smooth_keys=True, smooth_queries=64)])
def test_sinks_and_a_soft_cap(recipe):
    def expected(q, k, v, sinks):
        s = oracle.masked(2 * torch.tanh(q @ k.mT / 4 / 2), True)
        return torch.cat([s, sinks[:, None, None].expand(2, 3, 200, 1)], -1).softmax(-1)[..., :-1] @ v

    def found(q, k, v, sinks):
        return mx.attention(q, k, v, is_causal=True, softcap=2, sinks=sinks, recipe=recipe)

    inputs = *torch.randn(3, 2, 3, 200, 16) + 0.5, torch.randn(3)
    torch.testing.assert_close(results(found, *inputs), results(expected, *inputs), rtol=1e-4, atol=1e-4)


@presets
@pytest.mark.parametrize("is_causal", [False, True])
def test_each_preset_is_its_statement(name, is_causal):
    """Float32 scores round a few probabilities the other way. Quantizing itself gives errors above 1e-3."""
    q, k, v = torch.randn(3, 2, 300, 64) * torch.tensor([2.0, 1, 1])[:, None, None, None]
    found = results(mx.attention, q, k, v, is_causal=is_causal, recipe=getattr(mx.attention_recipes, name))
    do = torch.randn(q.shape, generator=torch.Generator().manual_seed(0))
    wanted = oracle.PRESETS[name](*(x.double() for x in (q, k, v, do)), is_causal)
    assert max(map(error, found, wanted)) < 3e-6


def test_the_published_errors():
    q, k, v, _ = torch.from_numpy(np.random.default_rng(0).standard_normal((4, 1024, 64), np.float32))
    assert error(mx.attention(q, k, v), F.scaled_dot_product_attention(q, k, v)) == pytest.approx(
        2.8e-3, rel=0.02
    )
    k = k + 8 * torch.from_numpy(np.random.default_rng(0).standard_normal(64, np.float32))
    exact, sage = F.scaled_dot_product_attention(q, k, v), mx.attention_recipes.sage3.replace(tile=1024)
    errors = [
        error(mx.attention(q, k, v, recipe=sage.replace(smooth_keys=on)), exact) for on in (False, True)
    ]
    assert errors == pytest.approx([0.79, 0.036], rel=0.03)


@presets
@pytest.mark.parametrize("side", ["left", "right", "middle"])
def test_padded_keys_change_nothing(name, side):
    (q, k, v), recipe = torch.randn(3, 2, 150, 32), getattr(mx.attention_recipes, name)
    at = {"left": 0, "middle": 70, "right": 150}[side]
    k_padded, v_padded = (
        torch.cat([x[:, :at], torch.full((2, 45, 32), math.nan), x[:, at:]], 1) for x in (k, v)
    )
    is_real = ~k_padded[0, :, 0].isnan()
    out, dq, dk, dv = results(mx.attention, q, k_padded, v_padded, is_real, recipe=recipe)
    wanted = results(mx.attention, q, k, v, recipe=recipe)
    assert max(map(error, (out, dq, dk[:, is_real], dv[:, is_real]), wanted)) < 1e-6
    assert not dk[:, ~is_real].any() and not dv[:, ~is_real].any()


@presets
@pytest.mark.parametrize("lowest", [None, -math.inf, torch.finfo().min])
def test_a_fully_masked_row_gives_zeros(name, lowest):
    (q, k, v), mask = torch.randn(3, 40, 32), torch.ones(40, 40, dtype=torch.bool)
    mask[3], q[3] = False, math.nan
    mask = mask if lowest is None else torch.where(mask, 0, lowest)
    found = results(mx.attention, q, k, v, mask, recipe=getattr(mx.attention_recipes, name))
    assert not found[0][3].any() and not found[1][3].any() and all(x.isfinite().all() for x in found)


@presets
def test_what_is_saved_is_small_and_linear(name):
    def saved(tokens):
        sizes = {}
        inputs = [torch.randn(2, tokens, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
        note = lambda t: sizes.update({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()}) or t  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
            out = mx.attention(*inputs, is_causal=True, recipe=getattr(mx.attention_recipes, name))
        assert out.dtype == torch.bfloat16
        return sum(sizes.values()) / out.numel()

    assert saved(1024) <= saved(256) < {"mxfp8": 7.5, "nvfp4_qat": 4, "sage3": 17}[name]


def test_any_operand_can_be_replaced():
    seen, (q, k, v) = [], torch.randn(3, 2, 200, 64)

    def own(x, axis, groups, key):
        seen.append((tuple(x.shape[-2:]), axis))
        return x

    for dot in (
        mx.Dot(own, None, mx.Hadamard(32, "keyed")),
        mx.Dot(mx.per_block(mx.int8, (96, 96)), mx.hif4),
    ):
        recipe = mx.AttentionRecipe(*[dot] * 6)
        found = results(mx.attention, q, k, v, is_causal=True, recipe=recipe, key=mx.random.key(0))
        wanted = results(F.scaled_dot_product_attention, q, k, v, is_causal=True)
        assert max(map(error, found, wanted)) < (1e-10 if dot.rotation else 0.05)
    assert seen[:3] == [((200, 64), -1), ((200, 128), -1), ((72, 72), -1)]


def test_dropout_drops_the_same_values_in_both_passes():
    q, k = torch.randn(2, 140, 16)
    options = {"dropout_p": 0.25, "is_causal": True, "recipe": PLAIN, "key": mx.random.key(1)}
    kept = mx.attention(q, k, torch.eye(140), **options) != 0
    assert float(kept.sum() / (140 * 141 / 2)) == pytest.approx(0.75, abs=0.02)
    expected = lambda q, k, v: oracle.masked(q @ k.mT / 4, True).softmax(-1) * kept / 0.75 @ v  # noqa: E731
    torch.testing.assert_close(results(mx.attention, q, k, k, **options), results(expected, q, k, k))
    assert not torch.equal(mx.attention(q, k, k, dropout_p=0.5), mx.attention(q, k, k, dropout_p=0.5))


@presets
def test_transforms_and_the_reference_backend(name):
    inputs, mask = torch.randn(3, 2, 2, 140, 32), torch.arange(140) > 4
    recipe = getattr(mx.attention_recipes, name)

    def function(q, k, v):
        return mx.attention(q, k, v, mask, is_causal=True, recipe=recipe)

    wanted = results(function, *inputs)
    same(results(jit(function), *inputs), wanted)
    assert max(map(error, results(mx.vmap(function), *inputs), wanted)) < 1e-6
    with mx.backend("reference"):
        assert max(map(error, results(function, *inputs), wanted)) < 1e-6
    with torch.autocast("cpu", torch.bfloat16):
        same(results(function, *inputs), wanted)


@pytest.mark.parametrize("seed", range(12))
def test_the_kernels_give_what_the_reference_backend_composes(seed):
    choose = random.Random(seed).choice
    queries, keys, width, group = (
        choose([1, 64, 200]),
        choose([1, 128, 300]),
        choose([24, 64, 80]),
        choose([1, 2]),
    )
    q, k, v = (
        torch.randn(2, 2 * group, queries, width),
        torch.randn(2, 2, keys, width),
        torch.randn(2, keys, choose([40, 128])),
    )
    inputs, options = (
        (q * choose([1, 8]), k, v * choose([1e-20, 1])),
        {"is_causal": choose([False, True]), "enable_gqa": True},
    )
    with mx.backend("reference"):
        wanted = results(mx.attention, *inputs, **options)
    found = results(mx.attention, *inputs, **options)
    assert all(
        ((a - b).double().norm() <= 2e-3 * b.double().norm()) for a, b in zip(found, wanted, strict=True)
    )


def test_the_kernels_under_transforms():
    def loss(q, k, v):
        return mx.attention(q, k, v, is_causal=True).square().sum()

    def second():
        return mx.grad(lambda v: mx.grad(loss)(q, k, v).square().sum())(v)

    q, k, v = torch.randn(3, 2, 140, 32)
    wanted = results(loss, q, k, v)
    same(results(jit(loss), q, k, v), wanted)
    same(mx.vmap(mx.grad(loss))(q, k, v), mx.grad(loss)(q, k, v))
    found = second()
    with mx.backend("reference"):
        assert error(found, second()) < 1e-4
    k[0, 5, 0] = math.nan
    assert mx.attention(q, k, v).isnan().all(-1).tolist() == [[True] * 140, [False] * 140]


def test_a_second_derivative():
    q, k, v = torch.randn(3, 20, 8)

    def second(attend):
        return mx.grad(lambda q: mx.grad(lambda q: attend(q).square().sum())(q).square().sum())(q)

    wanted = second(lambda q: (q @ k.mT / 8**0.5).softmax(-1) @ v)
    torch.testing.assert_close(second(lambda q: mx.attention(q, k, v, recipe=PLAIN.replace(tile=8))), wanted)


def test_no_queries_and_no_keys():
    x, none = torch.randn(2, 5, 8), torch.randn(2, 0, 8)
    assert results(mx.attention, none, x, x)[0].shape == (2, 0, 8)
    same(results(mx.attention, x, none, none)[:2], (torch.zeros_like(x),) * 2)


X = torch.ones(4, 5, 8)
NOISY = PLAIN.replace(dq=mx.Dot(mx.Quantizer(mx.mxfp8, rounding="stochastic"), None))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: mx.attention(X, X[:2], X[:2]), "pass enable_gqa=True"),
        (lambda: mx.attention(X, X[:3], X[:3], enable_gqa=True), "must divide"),
        (lambda: mx.attention(X, X, X[:, :2]), r"needs q \["),
        (lambda: mx.attention(X, X, X, torch.ones(5, 5).int()), "Boolean"),
        (lambda: mx.attention(X, X, X, torch.ones(5, 4)), r"broadcast to \(4, 5, 5\)"),
        (lambda: mx.attention(X, X, X, recipe=mx.recipes.mxfp8), "attention_recipes"),
        (lambda: mx.attention(X, X, X, recipe=NOISY), "needs a key"),
        (lambda: PLAIN.replace(tile=0), "at least 1"),
        (lambda: PLAIN.replace(scores=mx.Dot(mx.Learned(mx.mxfp4), None)), "adaptive"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
