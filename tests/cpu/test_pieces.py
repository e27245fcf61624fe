"""Formats that run as torch code on pieces of a tensor."""

import sys

import pytest
import torch

import mxarray as mx
from benchmarks.hierarchies import IF4, MX6
from mxarray.primitives.backends.cpu import pieces
from tests.cpu.agreement import assert_agrees, hard
from tests.helpers import assert_equal, assert_product, decoded, run_python, spans, varied


class Squares(mx.Element):
    """Three bits, no zero, and a rounding of its own."""

    bits = 3

    def value(self, code):
        return (code - 3.5) * abs(code - 3.5)

    def encode(self, values, rounding="nearest", draws=None):
        return super().encode(values * 1.0625, rounding, draws)


SQUARES = Squares()
QUANTIZERS = {
    "mx6": MX6,
    "mx6, awkward block": MX6.replace(block=6),
    "mx6, outer length": MX6.replace(outer=48),
    "mx6, searched": mx.Quantizer(MX6, "mse", "stochastic"),
    "if4": mx.Quantizer(IF4, rounding="stochastic"),
    "if4, outer axis": IF4.replace(outer="axis"),
    "mx": mx.Quantizer(mx.Format(SQUARES), rounding="floor", prescale=0.75),
    "two levels": mx.Quantizer(mx.Format(SQUARES, 16, mx.e4m3), "four_over_six"),
    "tiles": mx.Format(SQUARES, (3, 20), mx.e4m3),
    "per axis": mx.per_axis(SQUARES),
    "per axis, under a global scale": mx.Format(SQUARES, "axis", torch.float16, outer="tensor"),
    "per tensor": mx.per_tensor(SQUARES),
    "per axis, searched": mx.Quantizer(mx.Format(SQUARES, "axis"), "mse"),
    "per tensor, searched": mx.Quantizer(mx.Format(SQUARES, "tensor"), "mse"),
    "zero points": mx.Quantizer(mx.per_tensor(mx.int3), symmetric=False),
}
GROUPS = mx.Groups.from_counts([0, 37, 0, 1, 18])
both_axes = pytest.mark.parametrize("axis", [-1, -2])


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "ELEMENTS", 2048)


@both_axes
@pytest.mark.parametrize("name", QUANTIZERS)
def test_pieces_equal_the_whole(name, axis):
    quantizer = QUANTIZERS[name]
    key = {"key": mx.random.key(3)} if getattr(quantizer, "needs_key", False) else {}
    assert_agrees(hard(2, 35, 139, dtype=torch.bfloat16), quantizer, axis, [torch.float16], **key)
    assert_agrees(hard(60, 139, dtype=torch.float32, finite=True), quantizer, axis, groups=GROUPS, **key)


@both_axes
def test_small_matrices_share_a_piece(axis):
    x = hard(3, 4, 21, 9, dtype=torch.float16).mT
    assert_agrees(x, mx.Quantizer(IF4, rounding="stochastic"), axis, key=mx.random.key(0))


@both_axes
def test_rows_that_are_longer_than_a_piece(axis):
    x = hard(7, 2300, dtype=torch.bfloat16, finite=True)
    assert_agrees(x, mx.Quantizer(IF4, rounding="stochastic"), axis, key=mx.random.key(0))


@both_axes
@pytest.mark.parametrize("format", [IF4, mx.Format(SQUARES, 16, mx.e4m3)], ids=["scaling", "element"])
def test_given_scales_rotation_and_smoothing(format, axis):
    x = varied(60, 139, dtype=torch.bfloat16)
    scale = torch.rand(mx.quantize(x, format, axis, groups=GROUPS).scales.shape)
    for options in (
        {"scale": scale},
        {"global_scale": torch.rand(5) + 0.1},
        {"scale": scale, "global_scale": 2.0},
        {"rotation": mx.Hadamard(32)},
        {"rotation": mx.Hadamard(32), "smooth": torch.rand(5, 139)},
    ):
        assert_agrees(x, format, axis, groups=GROUPS, **options)


def test_a_search_under_a_global_scale():
    assert_agrees(varied(20, 139), mx.Quantizer(IF4, "mse"), -1)


@pytest.mark.parametrize("format", [MX6, IF4, mx.hif4, mx.mxfp4_dual], ids=["mx6", "if4", "hif4", "dual"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_products(format, dtype):
    x, w, dy = varied(60, 96), varied(5, 40, 96), varied(60, 40)
    a, b = mx.quantize(x, format), mx.quantize(w, format).mT
    for left, right in ((a, b), (x.to(dtype), b), (a, mx.quantize(w, mx.mxfp8).mT)):
        first, second = decoded(left), decoded(right)
        assert_product(
            mx.matmul(left, right, out_dtype=dtype), first @ second, first.abs() @ second.abs(), 96
        )
    a, b = mx.quantize(x, format, -2, groups=GROUPS).mT, mx.quantize(dy, format, -2, groups=GROUPS)
    for found, rows in zip(
        mx.grouped_matmul(a, b, GROUPS, dtype), spans(GROUPS.counts.tolist()), strict=True
    ):
        first, second = decoded(a)[:, rows], decoded(b)[rows]
        assert_product(found, first @ second, first.abs() @ second.abs(), 37)


def test_integer_sums_stay_exact():
    q = mx.quantize(varied(20, 300), mx.per_axis(mx.int3))
    with mx.backend("reference"):
        expected = mx.matmul(q, q.mT, out_dtype=torch.int32)
    assert_equal(mx.matmul(q, q.mT, out_dtype=torch.int32), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_under_twice_the_input():
    code = """
import re, torch, mxarray as mx
from benchmarks.hierarchies import IF4
def status(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
x = torch.empty(4096, 4096, dtype=torch.bfloat16).uniform_(-1, 1)
mx.quantize(x[:64], IF4)
before = status("VmRSS")
mx.quantize(x, IF4, -2)
print((status("VmHWM") - before) / x.nbytes)
"""
    assert float(run_python(code, OMP_NUM_THREADS="1")) < 2
