"""The FP4 recipes against their authors' figures, and against float64 statements of their algorithms.

The figures are the saved outputs of notebooks/unbiasedness.ipynb in IST-DASLab/Quartet-II.
"""

import itertools

import pytest
import torch

import mxarray as mx
from tests.helpers import magnitudes, round_to, spans

PLAIN = mx.Dot(None, None)
NVIDIA_SIGNS = [-1 if 0xD7E8 >> bit & 1 else 1 for bit in range(16)]
STOCHASTIC = mx.Quantizer(mx.nvfp4, rounding="stochastic")
HEADROOM = STOCHASTIC.replace(target_max=6 * 16 / 17)
EDEN_TARGET = 6 * 16 / 17 / 0.93
EDEN = mx.recipes.quartet2.dgrad.lhs


def measure(quantizer, rotated):
    """Relative squared error x 1e3, and the share of the input that is lost, each averaged over rows."""
    x = torch.randn(8192, 128)
    if rotated:
        x = mx.Hadamard(128)(x * torch.logspace(0, 8, len(x), base=2)[:, None])
    difference = x - mx.dequantize(quantizer(x, axis=-1, groups=None, key=mx.random.key(0)))
    error, lost = (((difference * other).sum(1) / x.square().sum(1)).mean() for other in (difference, x))
    return 1e3 * float(error), float(lost)


FIGURES = {
    "nearest": (mx.Quantizer(mx.nvfp4), False, 9.0),
    "four_over_six": (mx.Quantizer(mx.nvfp4, "four_over_six"), False, 7.6),
    "tiles": (mx.Quantizer(mx.nvfp4_2d), False, 12.4),
    "tiles_four_over_six": (mx.Quantizer(mx.nvfp4_2d, "four_over_six"), False, 12.4),
    "headroom": (HEADROOM, True, 23.5),
    "no_headroom": (STOCHASTIC, True, 18.8),  # not in the notebook
    "eden": (EDEN, True, 9.8),
}


@pytest.mark.parametrize("name", FIGURES)
def test_gaussian_error(name):
    quantizer, rotated, expected = FIGURES[name]
    error, lost = measure(quantizer, rotated)
    print(f"{name}: error {error:.2f}e-3, lost {lost:.5f}")
    assert error == pytest.approx(expected, rel=0.02)


def test_stochastic_rounding_shrinks_values_unless_it_has_headroom():
    assert abs(measure(HEADROOM, True)[1]) < 5e-4
    assert measure(STOCHASTIC, True)[1] > 2e-3


def backward_only(quantizer):
    dot = mx.Dot(quantizer, quantizer)
    return mx.Recipe(PLAIN, dot, dot)


AVERAGED = {
    "mxfp4_unbiased": (mx.recipes.mxfp4_unbiased, "unquantized", 1024, False),
    "quartet": (mx.recipes.quartet, "quantized", 1024, False),
    "quartet2": (mx.recipes.quartet2, "quantized", 1024, False),
    "headroom": (backward_only(HEADROOM), "unquantized", 256, False),
    "no_headroom": (backward_only(STOCHASTIC), "unquantized", 256, True),
    "four_over_six": (backward_only(HEADROOM.replace(scale_rule="four_over_six")), "unquantized", 256, True),
    "no_prescale": (backward_only(mx.Quantizer(mx.mxfp4, rounding="stochastic")), "unquantized", 64, True),
}


@pytest.mark.parametrize("name", AVERAGED)
@pytest.mark.slow
def test_four_times_the_keys_halve_the_error_unless_biased(name):
    recipe, against, keys, biased = AVERAGED[name]
    check = mx.check_vjp(recipe, torch.randn(128, 64), torch.randn(64, 128), against=against, keys=keys)
    print(name, check)
    for gradient, errors in check.errors.items():
        ratios = [before / after for before, after in itertools.pairwise(errors)]
        print(gradient, "ratios", *[f"{ratio:.2f}" for ratio in ratios])
        assert all(1.85 < ratio < 2.15 for ratio in ratios) != biased
        assert check.biased[gradient] == biased


@pytest.mark.parametrize("name", ["quartet", "quartet2"])
def test_short_last_runs_bring_no_bias(name):
    x, w, groups = torch.randn(128, 70), torch.randn(3, 70, 45), mx.Groups.from_counts([70, 0, 21])
    check = mx.check_vjp(getattr(mx.recipes, name), x, w, groups=groups, against="quantized")
    assert check.biased == {"x": False, "w": False}


# The statements below work on float64 matrices, along the last axis.


def fp4(x):
    return torch.from_numpy(round_to(mx.e2m1, x.numpy()))


def stochastic_fp4(x):
    grid = torch.from_numpy(magnitudes(mx.e2m1))
    size = x.abs().clamp(max=6)
    upper = torch.searchsorted(grid, size).clamp(min=1)
    below, above = grid[upper - 1], grid[upper]
    return x.sign() * torch.where(torch.rand_like(x) * (above - below) < size - below, above, below)


def e4m3(x):
    return torch.from_numpy(round_to(mx.e4m3, x.numpy()))


def hadamard(x, size, signs=None):
    signs = signs or [1] * size
    matrix = [[signs[i] * (-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return (x.unflatten(1, (-1, size)) @ torch.tensor(matrix).double()).flatten(1) / size**0.5


def nvfp4(x, height=1, targets=(6,), rounding=fp4):
    """Each block's largest value is aimed at whichever target leaves the least squared error."""
    blocks = x.reshape(-1, height, x.shape[1] // 16, 16)
    unit = x.abs().max() / (6 * (448 if len(targets) == 1 else 256))
    scales = torch.stack([e4m3(blocks.abs().amax((1, 3), True) / (t * unit)) * unit for t in targets])
    candidates = rounding(blocks / scales) * scales
    best = (candidates - blocks).square().sum((2, 4), True).argmin(0, True)
    return candidates.take_along_dim(best, 0).reshape(x.shape)


def quest(x):
    """Quartet's forward operand in the rotated basis, and where it was not clipped."""
    blocks = hadamard(x, 32).unflatten(1, (-1, 32))
    scales = (blocks.std(2, correction=0, keepdim=True) * 2.92247856 / 6 + 1e-8).log2().floor().exp2()
    return (fp4(blocks / scales) * scales).flatten(1), ((blocks / scales).abs() < 6).flatten(1)


def nvidia_step(x, w, dy, targets=(6,)):
    """With `dy` unquantized."""
    weight = nvfp4(w, 16, targets)
    x_t, dy_t = (hadamard(operand.T, 16, NVIDIA_SIGNS) for operand in (x, dy))
    return nvfp4(x, 1, targets) @ weight, dy @ weight.T, nvfp4(x_t, 1, targets) @ dy_t.T


def quartet_step(x, w, dy):
    (qx, keep_x), (qw, keep_w) = quest(x), quest(w.T)
    return qx @ qw.T, hadamard(dy @ qw * keep_x, 32), hadamard(dy.T @ qx * keep_w, 32).T


def quartet2_step(x, w, dy):
    qx, qw = nvfp4(x, 1, (6, 4)), nvfp4(w.T, 1, (6, 4))
    return qx @ qw.T, dy @ qw, qx.T @ dy


STEPS = {
    "nvfp4": nvidia_step,
    "nvfp4_four_over_six": lambda x, w, dy: nvidia_step(x, w, dy, (6, 4)),
    "mxfp4_unbiased": lambda x, w, dy: (x @ w, dy @ w.T, x.T @ dy),
    "quartet": quartet_step,
    "quartet2": quartet2_step,
}


def without_noise(dot):
    """The product with its random quantizers taken out. Its rotation stays, and must cancel."""
    random = [isinstance(q, mx.Eden) or q.rounding == "stochastic" for q in (dot.lhs, dot.rhs)]
    return dot.replace(lhs=None if random[0] else dot.lhs, rhs=None if random[1] else dot.rhs)


@pytest.mark.parametrize("counts", [None, [48, 0, 80]], ids=["dense", "grouped"])
@pytest.mark.parametrize("name", STEPS)
def test_the_deterministic_part_of_a_step_is_the_authors(name, counts):
    recipe = getattr(mx.recipes, name)
    recipe = recipe.replace(dgrad=without_noise(recipe.dgrad), wgrad=without_noise(recipe.wgrad))
    groups = counts and mx.Groups.from_counts(counts)
    x, w, dy = torch.randn(128, 64), torch.randn(3 if counts else 1, 64, 32), torch.randn(128, 32)
    y, pullback = mx.vjp(
        lambda x, w: mx.project(x, w if counts else w[0], groups, recipe, mx.random.key(0)), x, w
    )
    dx, dw = pullback(dy)
    for index, rows in enumerate(spans(counts or [128])):
        if rows.start == rows.stop:
            assert not dw[index].any()
            continue
        expected = STEPS[name](x[rows].double(), w[index].double(), dy[rows].double())
        for found, exact in zip((y[rows], dx[rows], dw[index]), expected, strict=True):
            torch.testing.assert_close(found.double(), exact, rtol=1e-5, atol=1e-4)


def test_eden_rounds_the_corrected_scales_to_a_neighbour_without_bias():
    x = torch.randn(16, 256)
    blocks = x.double().unflatten(1, (2, 8, 16))
    unit = blocks.abs().max() / (256 * EDEN_TARGET)
    scales = e4m3(blocks.abs().amax(3, True) / (EDEN_TARGET * unit)) * unit
    nearest = fp4(blocks / scales) * scales
    # The authors take both sums in units of each block's scale, which leaves a slight shrinkage.
    correction = blocks.square().sum((2, 3), True) / (blocks * nearest).sum((2, 3), True)
    expected = (nearest * correction).flatten(1)
    keys = mx.random.split(mx.random.key(0), 256)
    draws = torch.stack([mx.dequantize(EDEN(x, axis=-1, groups=None, key=key)) for key in keys]).double()
    assert ((draws - expected).abs() <= expected.abs() / 8).all()
    assert (draws.mean(0) - expected).norm() / expected.norm() < 0.003


def unclipped_mxfp4(x):
    """Algorithm 2 of Training LLMs with MXFP4, which Quartet's backward pass uses too."""
    blocks = x.unflatten(1, (-1, 32))
    scales = (blocks.abs().amax(2, True).log2().floor() - 2).exp2()
    return (stochastic_fp4(0.75 * blocks / scales) * scales / 0.75).flatten(1)


def squared_error(found, exact):
    return float((found - exact).square().sum() / exact.square().sum())


def noise_of(quantize):
    x = torch.randn(1024, 256).double()
    return squared_error(quantize(x), x)


# The noise of each random operand adds to that of their product.
NOISE = {
    "nvfp4": lambda: noise_of(lambda x: nvfp4(x, rounding=stochastic_fp4)),
    "nvfp4_four_over_six": lambda: noise_of(lambda x: nvfp4(x, 1, (6, 4), stochastic_fp4)),
    "mxfp4_unbiased": lambda: 2 * noise_of(unclipped_mxfp4),
    "quartet": lambda: 2 * noise_of(unclipped_mxfp4),
    "quartet2": lambda: 2 * FIGURES["eden"][2] / 1e3,
}


def gradients(name, x, w, dy, seed=0):
    recipe, key = getattr(mx.recipes, name), mx.random.key(seed)
    return mx.vjp(lambda x, w: mx.project(x, w, None, recipe, key), x, w)[1](dy)


@pytest.mark.parametrize("name", NOISE)
def test_the_gradients_are_as_noisy_as_the_authors(name):
    x, w, dy = torch.randn(3, 256, 256)
    exact, noise = STEPS[name](x.double(), w.double(), dy.double())[1:], NOISE[name]()
    for first, second, expected in zip(
        *[gradients(name, x, w, dy, seed) for seed in (0, 1)], exact, strict=True
    ):
        assert squared_error(first, expected) == pytest.approx(noise, rel=0.05)
        assert squared_error(first, second) > noise  # another key gives other noise


@pytest.mark.parametrize(("name", "size"), [("mxfp4_unbiased", 64), ("quartet", 32), ("quartet2", 128)])
def test_noise_spreads_as_far_as_the_authors_rotation(name, size):
    """Only the first 16 summed positions have a cotangent. Others add noise if a rotation mixes them in."""
    dy = torch.nn.functional.pad(torch.randn(16, 16), (0, 240, 0, 240))
    # Each 32 features meet one run of 16 summed positions.
    w = torch.block_diag(*torch.randn(16, 32, 16))
    dx, dw = gradients(name, w.T, w, dy)
    for by_feature in (dx.T, dw):
        assert by_feature.reshape(16, -1).any(1).tolist() == [start < size for start in range(0, 256, 16)]
