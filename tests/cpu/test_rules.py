"""The kernels that rotate, apply a scale rule and encode on sheets, against the definitions."""

from unittest import mock

import pytest
import torch

import mxarray as mx
from mxarray.core import noise
from mxarray.formats import Request
from mxarray.primitives import given, plans
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.kernels import rules
from mxarray.primitives.fusion import fuses
from mxarray.training import clipping, eden
from tests.cpu.agreement import assert_agrees, hard
from tests.cpu.test_kernels import fenced

KEYS = {"key": mx.random.key(3), "rotation_key": mx.random.key(4)}
QUEST, EDEN = mx.recipes.quartet.forward.lhs, mx.recipes.quartet2.dgrad.lhs
NOISY = mx.Quantizer(mx.nvfp4, rounding="stochastic")
BEST = mx.Quantizer(mx.nvfp4, "four_over_six")

# Each kernel takes a while to compile, so a case has one dtype.
CASES = {
    "nvfp4": (NOISY, mx.recipes.nvfp4.wgrad.rotation, torch.float32),
    "unbiased": (mx.recipes.mxfp4_unbiased.dgrad.lhs, mx.Hadamard(64, "keyed"), torch.bfloat16),
    "mxfp6": (mx.Quantizer(mx.mxfp6_e3m2, "even"), mx.Hadamard(256), torch.float16),
    "four_over_six": (BEST, None, torch.float32),
    "tiles": (mx.Quantizer(mx.nvfp4_2d, "four_over_six_abs", "stochastic"), None, torch.bfloat16),
    "deviation": (QUEST, mx.Hadamard(32), torch.float32),
    "eden": (EDEN, mx.Hadamard(128, "keyed"), torch.bfloat16),
    "per_token": (mx.Eden(BEST.replace(format=mx.nvfp4.replace(outer="axis"))), None, torch.float16),
    "short_eden": (mx.Eden(BEST.replace(format=mx.nvfp4.replace(block=8)), 16), None, torch.float32),
}
SHAPES = [
    ((2, 203, 301), None),
    ((401, 45), mx.Groups.from_counts([0, 33, 1, 287, 0, 64])),
]


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("name", CASES)
def test_bytes_are_those_of_the_definition(name, axis):
    quantizer, rotation, dtype = CASES[name]
    assert rules.takes(Request(quantizer, axis, rotation=rotation).encoding)
    for shape, groups in SHAPES:
        for x in (hard(*shape, dtype=dtype), hard(*shape, dtype=dtype, finite=True), torch.randn(shape)):
            assert_agrees(x.to(dtype), quantizer, axis, groups=groups, rotation=rotation, **KEYS)


@pytest.mark.parametrize("name", ["four_over_six", "tiles"])
def test_a_given_global_scale_leaves_only_the_spoiled_blocks_nan(name):
    quantizer, _, dtype = CASES[name]
    for shape, groups in SHAPES:
        assert_agrees(
            hard(*shape, dtype=dtype), quantizer, -1, groups=groups, key=KEYS["key"], global_scale=0.01
        )


@pytest.mark.parametrize("axis", [-1, -2])
def test_a_deviation_next_to_a_power_of_two_falls_on_the_same_side(axis):
    blocks = torch.randn(4096, 32) + torch.randn(4096, 1) * 30
    blocks /= QUEST.scale_rule(blocks)[:, None]
    wanted = QUEST.scale_rule(blocks)
    assert 0.2 < (wanted < 1).float().mean() < 0.8 and (wanted - 1).abs().max() < 1e-4
    assert_agrees(blocks if axis == -1 else blocks.mT, QUEST, axis)


def test_only_what_has_a_kernel_is_fused():
    class Own(mx.Eden):
        pass

    x, in_runs = torch.zeros(4, 64), mx.nvfp4.replace(outer=32)
    assert fuses(x, Request(EDEN)) and fuses(x, Request(QUEST))
    others = [Own(mx.nvfp4), mx.Eden(mx.nvfp4, 48), mx.Eden(in_runs), QUEST.replace(format=mx.nvfp4), BEST]
    others.append(mx.Eden(mx.Quantizer(mx.nvfp4, QUEST.scale_rule)))
    assert not any(fuses(x, Request(quantizer)) for quantizer in others)
    with mx.backend("reference"):
        assert not fuses(x, Request(EDEN))


@pytest.mark.parametrize("name", ["quartet", "quartet2"])
def test_a_step_of_the_quartets_needs_none_of_their_definitions(name, monkeypatch):
    for module, function in [(eden, "_correct"), (given, "from_rule"), (clipping, "limits")]:
        monkeypatch.delattr(module, function)
    x, w, groups = torch.randn(70, 64), torch.randn(2, 40, 64).mT, mx.Groups.from_counts([37, 33])
    y, pullback = mx.vjp(lambda x, w: mx.project(x, w, groups, getattr(mx.recipes, name), KEYS["key"]), x, w)
    assert all(gradient.any() and gradient.isfinite().all() for gradient in pullback(y))


def test_four_over_six_without_a_sheet_kernel_still_agrees():
    quantizer = BEST.replace(rounding="floor")
    assert not rules.takes(Request(quantizer).encoding)
    for (shape, groups), axis in zip(SHAPES, (-1, -2), strict=True):
        assert_agrees(hard(*shape, dtype=torch.float32, finite=True), quantizer, axis, groups=groups)


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("quantizer", [EDEN, QUEST], ids=["eden", "deviation"])
@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (2, 0, 40)])
def test_empty_tensors(quantizer, shape):
    assert_agrees(torch.zeros(shape), quantizer, -1, rotation=None, key=KEYS["key"])


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("name", ["unbiased", "tiles", "eden"])
def test_kernels_stay_inside_their_buffers(name, at_end, monkeypatch):
    monkeypatch.setattr(memory, "allocator", lambda shape, dtype: lambda: fenced(shape, dtype, at_end))
    monkeypatch.setattr(plans, "find", lambda make, _, *arguments: make(*arguments))
    quantizer, rotation, dtype = CASES[name]
    for rows, columns in [(1, 1), (35, 3), (131, 129)]:
        x = fenced((rows, columns), dtype, at_end).normal_()
        for axis, groups in [(-1, None), (-2, mx.Groups.from_counts([rows - 1, 0]))]:
            assert_agrees(x, quantizer, axis, groups=groups, rotation=rotation, **KEYS)


TARGETS = [
    compiler.Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
    compiler.Target("x86_64-unknown-linux-gnu", "znver4", "+sse2,+avx2,+avx512f,+avx512bw"),
    compiler.Target("x86_64-unknown-linux-gnu", "ivybridge", "+sse2,+avx,+f16c"),
]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
@pytest.mark.parametrize(("name", "axis"), [("eden", -1), ("deviation", -2), ("tiles", -1)])
def test_kernels_compile_for_other_cpus(name, axis, target):
    quantizer, rotation, dtype = CASES[name]
    with mock.patch.object(compiler, "host", return_value=target):
        text = rules.source(Request(quantizer, axis, rotation=rotation).encoding, dtype)
    assert compiler.object_code(text, target)[:4] == b"\x7fELF"


@pytest.mark.parametrize(
    ("quantizer", "rotation", "axis"),
    [(EDEN, mx.Hadamard(128), -1), (NOISY, mx.Hadamard(16), -2), (mx.nvfp4, None, -1), (mx.mxint8, None, -2)],
    ids=["eden", "rotated", "nvfp4", "mxint8"],
)
def test_the_code_for_wide_registers_gives_the_same_bytes(quantizer, rotation, axis, monkeypatch):
    """It is generated as for AVX-512, but in plain LLVM, so that any CPU can run it."""
    wide = compiler.Target("x86_64-unknown-linux-gnu", "generic", "+avx512bw")

    def kernel(source, *parameters):
        with mock.patch.object(compiler, "host", return_value=wide):
            text = source(*parameters)
        return compiler.load(text)

    monkeypatch.setattr(compiler, "kernel", kernel)
    monkeypatch.setattr(plans, "find", lambda make, _, *arguments: make(*arguments))
    x = hard(203, 301, dtype=torch.bfloat16, finite=True)
    assert_agrees(x, quantizer, axis, dtypes=(), rotation=rotation, **KEYS)


def test_keyed_signs_on_the_host_are_the_draws_of_any_device():
    place = torch.arange(256)
    for key in [*mx.random.split(mx.random.key(0), 8), torch.tensor([-5, 2**40])]:
        drawn = noise.draw(key, torch.tensor([-1]), place)
        signs = mx.Hadamard(256, "keyed").sign_vector(key, key.device)
        assert torch.equal(signs, torch.where(drawn < 1 << noise.BITS - 1, 1.0, -1.0))
