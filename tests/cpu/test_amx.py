"""Products on Intel's matrix unit. Another CPU compiles those kernels, and multiplies with its own."""

import math

import pytest
import torch

import mxarray as mx
from mxarray.primitives.backends.cpu import gemm, packed_operands, products
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.kernels import amx_multiply, amx_strips
from mxarray.primitives.backends.cpu.packed_arithmetic import InAmx, Tiling
from tests.cpu.test_packed import (
    assert_every_form,
    assert_right,
    assert_same_in_other_tiles,
    operand,
    product,
)
from tests.helpers import assert_equal, decoded, dirty_allocator, varied

# With the positions that are summed before they are scaled.
PAIRS = [
    (mx.mxfp8, mx.mxfp4, 0),
    (mx.nvfp4, mx.nvfp4_2d, 0),
    (mx.mxint8, mx.mxfp6_e3m2, 0),
    (mx.per_axis(mx.e5m2), mx.per_tensor(mx.hif8), 0),
    (torch.bfloat16, torch.bfloat16, 0),
    (mx.per_block(mx.e4m3, 128), mx.per_block(mx.e4m3, (128, 128)), 128),
    (torch.bfloat16, mx.per_block(mx.int4, 96), 32),
]
_XEON = compiler.Target("x86_64-unknown-linux-gnu", "sapphirerapids", "")


def in_amx(a, b, groups=None, dtype=torch.float32):
    """None if the unit gave up."""
    return product(a, b, groups, dtype, InAmx) if gemm.has_amx() else general(a, b, groups, dtype)


def general(a, b, groups=None, dtype=torch.float32):
    dirty_allocator(4 * a.shape[-2] * b.shape[-1])
    return products.plan(a, b, groups, dtype)(a, b, groups)


def storages(left, right):
    a, b = operand(varied(128, 384), left, -1), operand(varied(384, 128), right, -2)
    return packed_operands.source(a, -1, None).storage, packed_operands.source(b, -2, None).storage


@pytest.mark.parametrize(("left", "right", "span"), PAIRS, ids=str)
def test_every_form_with_ragged_edges(left, right, span):
    assert_every_form(left, right, in_amx)


@pytest.mark.parametrize(("left", "right", "span"), PAIRS, ids=str)
def test_kernels_compile_for_a_xeon(left, right, span, monkeypatch):
    monkeypatch.setattr(gemm, "has_amx", lambda: True)
    a, b = storages(left, right)
    assert InAmx.choose(a, b, False) == InAmx(span)
    for text in (
        amx_strips.source(a, True),
        amx_strips.source(b, False),
        amx_multiply.source(span, torch.bfloat16),
    ):
        assert compiler.object_code(text, _XEON)[:4] == b"\x7fELF"


@pytest.mark.parametrize(
    "kind",
    [
        torch.float32,
        torch.float16,
        mx.per_block(mx.nf4, 64),
        mx.per_block(mx.e4m3, 16),
        mx.Quantizer(mx.per_block(mx.int4, 128), symmetric=False),
    ],
    ids=str,
)
def test_operands_that_bfloat16_cannot_hold_are_declined(kind, monkeypatch):
    monkeypatch.setattr(gemm, "has_amx", lambda: True)
    assert InAmx.choose(*storages(mx.mxfp8, kind), False) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_results_are_rounded_once(dtype):
    a, b = mx.quantize(varied(70, 600), mx.nvfp4), mx.quantize(varied(75, 600), mx.mxfp8).mT
    assert_right(a, b, dtype=dtype, product=in_amx)


@pytest.mark.parametrize("format", [mx.mxfp8, mx.mxint8, mx.mxfp6_e2m3, mx.per_tensor(mx.hif8)], ids=str)
def test_every_finite_code_keeps_its_value(format):
    q = mx.quantize(torch.ones(40, 64), format)
    q.data.copy_(torch.arange(q.data.numel()).view(q.data.shape))
    for row in (~decoded(q).isfinite()).nonzero():
        q.data[tuple(row)] = 0
    identity = torch.eye(64, dtype=torch.bfloat16)
    assert_equal(in_amx(q, identity).double(), decoded(q))
    assert_equal(in_amx(identity, q.mT).T.double(), decoded(q))


@pytest.mark.parametrize("kind", [pair[0] for pair in PAIRS[:6]], ids=str)
@pytest.mark.parametrize("size", [2.0**40, 2.0**100, math.nan])
def test_huge_values_go_to_other_arithmetic(kind, size):
    x, w = varied(70, 100), varied(50, 100)
    x *= size if kind == mx.nvfp4 else 1
    x[40] *= 1 if kind == mx.nvfp4 else size
    a, b = operand(x, kind, -1), mx.quantize(w, mx.mxfp8)
    if gemm.has_amx() and not math.isnan(size):
        assert in_amx(a, b.mT) is None and in_amx(b, a.mT) is None
    assert_right(a, b.mT, product=general)


@pytest.mark.parametrize("kind", [pair[0] for pair in PAIRS[:6]], ids=str)
@pytest.mark.parametrize("size", [0, 2.0**-100, 2.0**-130])
def test_tiny_values_are_not_flushed(kind, size):
    x, w = varied(70, 300), varied(50, 300)
    x[3], x[20, :128], w[7] = x[3] * size, x[20, :128] * size, w[7] * 2.0**-30
    for each in (x, varied(70, 300) * size):
        a, b = operand(each, kind, -1), mx.quantize(w, mx.mxfp4)
        assert_right(a, b.mT, product=in_amx)
        assert_right(b, a.mT, product=in_amx)
        assert_equal(in_amx(a, b.mT, dtype=torch.bfloat16), in_amx(a, b.mT).bfloat16())


def test_codes_that_are_not_finite():
    a, b = mx.quantize(varied(40, 70), mx.mxfp8_e5m2), mx.quantize(varied(20, 70), mx.mxfp8)
    a.data[3, 5], a.data[20, 69], a.data[21, 0], b.data[2, 5], b.data[17, 40] = 0x7C, 0xFC, 0x7F, 0, 0xFF
    assert_right(a, b.mT, product=in_amx)
    assert_right(b, a.mT, product=in_amx)


@pytest.mark.parametrize("kind", [torch.bfloat16, mx.mxfp8, mx.hif4, mx.per_block(mx.e4m3, 8)], ids=str)
def test_nan_stays_in_its_row(kind):
    x, w = varied(600, 1001, dtype=torch.bfloat16), varied(1001, 64, dtype=torch.bfloat16)
    x[1::2, 0] = math.nan
    assert mx.matmul(operand(x, kind, -1), w)[::2].isfinite().all()


def test_results_do_not_depend_on_threads_or_tiles(monkeypatch):
    assert_same_in_other_tiles(in_amx, InAmx, Tiling(64, 32, 32), monkeypatch)
