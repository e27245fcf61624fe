"""The kernels of HiF4 and dual-level MXFP4."""

import pytest
import torch

import mxarray as mx
from mxarray.formats.hif4 import HiF4
from mxarray.formats.request import Encoding
from mxarray.primitives.backends.cpu import hierarchies, pieces
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.kernels import hierarchies as kernels
from tests.cpu.agreement import assert_agrees, hard
from tests.helpers import DTYPES, assert_same_bytes, every_bfloat16

pytestmark = pytest.mark.parametrize("format", [mx.hif4, mx.mxfp4_dual], ids=str)
both_axes = pytest.mark.parametrize("axis", [-1, -2])


@pytest.fixture
def _no_pieces(monkeypatch):
    monkeypatch.delattr(pieces, "elements")


@both_axes
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.usefixtures("_no_pieces")
def test_ragged_batches_and_groups(format, axis, dtype):
    wide, tall = hard(7, 4201, dtype=dtype), hard(2, 650, 37, dtype=dtype)
    assert_agrees(wide if axis == -1 else wide[:, :1070], format, axis, [dtype])
    assert_agrees(tall, format, axis, [dtype])
    assert_agrees(tall[1], format, axis, [dtype], groups=mx.Groups.from_counts([0, 67, 0, 1, 545, 2]))


@both_axes
def test_maxima_in_every_binade(format, axis):
    x = every_bfloat16()[::11, None] * torch.tensor([1, 0.3, -0.6, 0.1, 0.27, 0, 0, 0, 0.55]).bfloat16()
    assert_agrees(x if axis == -1 else x.mT, format, axis, DTYPES)


@both_axes
@pytest.mark.parametrize("rounding", ["stochastic", "floor"])
@pytest.mark.usefixtures("_no_pieces")
def test_options(format, axis, rounding):
    rule = "round_up" if format == mx.mxfp4_dual and rounding == "stochastic" else None
    x, groups = hard(150, 170, dtype=torch.float32), mx.Groups.from_counts([70, 77])
    options = {"groups": groups, "key": mx.random.key(1)} if rounding == "stochastic" else {}
    assert_agrees(x, mx.Quantizer(format, rule, rounding), axis, **options)
    options |= {"smooth": torch.rand(1, 170), "rotation": mx.Hadamard(16)}
    assert_agrees(hard(150, 170, dtype=torch.bfloat16), mx.Quantizer(format, rule, rounding), axis, **options)


def test_requests_of_several_routes_keep_their_order(format):
    x = hard(130, 70, dtype=torch.bfloat16)
    requests = [(format, -1), (mx.mxfp4, -1), (mx.Quantizer(format, "mse"), -1), (format, -2)]
    with mx.backend("reference"):
        expected = mx.quantize_many(x, requests)
    for pair in zip(mx.quantize_many(x, requests), expected, strict=True):
        assert_same_bytes(*pair)


def test_other_types_and_options_do_not_reach_the_kernels(format):
    class Doubled(type(format.scale)):
        def choose(self, blocks, element):
            return 2 * HiF4.choose(self, blocks, element)

    x = hard(20, 200, dtype=torch.bfloat16)
    for other in (format.replace(scale=Doubled()), format.replace(outer="tensor")):
        assert not hierarchies.takes(Encoding(other, -1, other.scale_rules[0], "nearest"))
        assert_agrees(x, other, -1)
    assert_agrees(x, format, -1, scale=0.5)
    assert_agrees(x, format, -1, global_scale=0.3)
    assert_agrees(x[:0], format, -1)


@both_axes
def test_kernels_compile_for_arm(format, axis, monkeypatch):
    target = compiler.Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    monkeypatch.setattr(compiler, "host", lambda: target)
    encoding = Encoding(format, axis, format.scale_rules[0], "away")
    assert compiler.object_code(kernels.quantize_source(encoding, torch.bfloat16), target)
