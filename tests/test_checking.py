"""`check_vjp` on rules whose error and bias are known."""

import math

import attrs
import pytest
import torch

import mxarray as mx

PLAIN = mx.Dot(None, None)
UNQUANTIZED = mx.Recipe(PLAIN, PLAIN, PLAIN)


def noisy_identity(bias, noise):
    """The identity, whose gradient has this relative bias and this relative noise."""

    def backward(key, _, g):
        draw = torch.randn(g.shape, generator=torch.Generator().manual_seed(int(key[0])))
        return (g * (1 + bias + noise * draw),)

    rule = mx.custom_vjp(lambda x, key: x * 1, nondiff_argnums=(1,))
    rule.defvjp(lambda x, key: (x * 1, None), backward)
    return rule


@pytest.mark.parametrize(("bias", "biased"), [(0, False), (0.002, False), (0.03, True), (0.5, True)])
def test_known_bias_and_noise_are_recovered(bias, biased):
    check = mx.check_vjp(noisy_identity(bias, 0.2), torch.randn(20_000))
    assert check.keys == (1, 4, 16, 64)
    expected = [math.sqrt(bias**2 + 0.2**2 / count) for count in check.keys]
    assert check.errors["x"] == pytest.approx(expected, rel=0.04)
    assert check.bias["x"] == pytest.approx(bias, abs=0.005)
    assert check.biased == {"x": biased}


def test_chance_in_a_tiny_gradient_is_not_called_bias():
    rule, x = noisy_identity(0, 0.2), torch.randn(3)
    assert not any(mx.check_vjp(rule, x, keys=32, key=mx.random.key(seed)).biased["x"] for seed in range(20))


@pytest.mark.parametrize("counts", [None, [20, 0, 23]])
def test_a_deterministic_recipe_has_the_same_error_at_every_count(counts):
    groups = counts and mx.Groups.from_counts(counts)
    x, w, dy = torch.randn(48, 64), torch.randn(*([3] if counts else []), 64, 32), torch.randn(48, 32)
    found, exact = (
        mx.vjp(lambda x, w, recipe=recipe: mx.project(x, w, groups, recipe), x, w)[1](dy)
        for recipe in (mx.recipes.mxfp4, UNQUANTIZED)
    )
    check = mx.check_vjp(mx.recipes.mxfp4, x, w, groups=groups, cotangent=dy, keys=6)
    assert check.keys == (1, 4, 6)
    for name, a, b in zip("xw", found, exact, strict=True):
        error = float((a - b).norm() / b.norm())
        assert (*check.errors[name], check.bias[name]) == pytest.approx([error] * 4, rel=1e-4)
        assert check.biased[name]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_to_the_dtype_is_not_called_bias(dtype):
    x, w = torch.randn(2, 8, 32, dtype=dtype), torch.randn(32, 16, dtype=dtype)
    assert mx.check_vjp(UNQUANTIZED, x, w, keys=4).biased == {"x": False, "w": False}


def test_the_quantized_baseline_follows_a_stochastic_forward():
    fp4 = mx.Quantizer(mx.mxfp4, rounding="stochastic")
    recipe = mx.Recipe(mx.Dot(fp4, fp4, mx.Hadamard(32, "keyed")), PLAIN, PLAIN, requantize=True)
    x, w = torch.randn(32, 64), torch.randn(64, 32)
    assert max(mx.check_vjp(recipe, x, w, against="quantized", keys=4).errors["w"]) < 1e-6
    assert mx.check_vjp(recipe, x, w, keys=4).errors["w"][0] > 0.1


def test_pytrees_are_named_by_path_and_quantized_outputs_are_decoded():
    def layer(params, x, count):
        return {"y": mx.quantize(x @ params["w"] + params["b"][0], mx.mxfp8), "count": count}

    def reference(params, x, count):
        return x @ params["w"] + 2 * params["b"][0]

    params = {"w": torch.randn(8, 32), "b": [torch.randn(32)]}
    check = mx.check_vjp(layer, params, torch.randn(4, 8), torch.tensor(3), reference=reference, keys=4)
    assert check.biased == {"params['w']": False, "params['b'][0]": True, "x": False}
    assert check.bias["params['b'][0]"] == pytest.approx(0.5)


def test_nondiff_arguments_are_left_out():
    scale = mx.custom_vjp(lambda factor, x: factor * x, nondiff_argnums=(0,))
    scale.defvjp(lambda factor, x: (factor * x, None), lambda factor, _, g: (factor * g,))
    assert mx.check_vjp(scale, torch.tensor(2.0), torch.randn(8), keys=4).errors == {"x": (0, 0)}


def test_missing_empty_and_non_finite_gradients():
    x = torch.randn(8)
    assert mx.check_vjp(torch.detach, x, reference=torch.clone, keys=4).errors == {"args[0]": (1, 1)}
    assert mx.check_vjp(torch.clone, x, reference=torch.detach, keys=4).bias == {"args[0]": math.inf}
    assert mx.check_vjp(mx.recipes.mxfp8, torch.ones(0, 32), torch.ones(32, 8), keys=4).errors["w"] == (0, 0)
    check = mx.check_vjp(noisy_identity(math.nan, 0), x, keys=4)
    assert check.biased["x"] and "not finite" in repr(check)


def test_it_repeats_and_has_no_side_effects():
    rule, x = noisy_identity(0, 0.2), torch.randn(64, requires_grad=True)
    state = torch.get_rng_state()
    with torch.no_grad():
        first = mx.check_vjp(rule, x, keys=4)
    assert first == mx.check_vjp(rule, x, keys=4) != mx.check_vjp(rule, x, keys=4, key=mx.random.key(1))
    assert x.grad is None and torch.equal(state, torch.get_rng_state())


def test_the_result_is_a_frozen_table():
    check = mx.check_vjp(noisy_identity(0.25, 0), torch.randn(8), keys=4)
    assert repr(check).splitlines() == [
        "Relative error of the mean gradient",
        "keys      1      4   bias  verdict",
        "x     0.250  0.250  0.250  biased",
    ]
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        check.keys = ()
    with pytest.raises(TypeError, match="not a truth value"):
        bool(check)


def test_bad_calls_say_what_to_do():
    x, recipe = torch.randn(32, 32), mx.recipes.mxfp8
    rounded = mx.custom_vjp(torch.round)
    rounded.defvjp(lambda x: (x.round(), None), lambda _, g: (g,))
    for args, options, message in [
        ((mx.mxfp8, x, x), {}, "an mx.Recipe or a function"),
        ((recipe, x), {}, "x and w, got 1"),
        ((recipe, x, mx.prepare(x, recipe)), {}, "w must be a torch.Tensor"),
        ((recipe, x, x), {"against": "exact"}, "against must be one of"),
        ((recipe, x, x), {"reference": torch.matmul}, "reference is for functions"),
        ((recipe, x, x), {"keys": 1}, "4 or more, got 1"),
        ((recipe, x, x), {"key": 0}, "mx.random.key"),
        ((recipe, x, x), {"cotangent": x[0]}, r"shapes \[\(32, 32\)\]"),
        ((torch.sin, x), {}, "only an mx.custom_vjp has a default"),
        ((rounded, x), {"against": "quantized"}, "are for recipes"),
        ((rounded, x), {"groups": mx.Groups.from_counts([32])}, "are for recipes"),
        ((rounded, x), {}, "plain autograd gives zero"),
        ((rounded, x), {"reference": torch.sum}, "the function's shapes"),
        ((rounded, x.long()), {}, "a float tensor to differentiate"),
        ((torch.argmax, x), {"reference": torch.argmax}, "must return a float tensor"),
        ((noisy_identity(0, 0), x, mx.random.key(0)), {}, "already fill it"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"check_vjp: .*{message}"):
            mx.check_vjp(*args, **options)
