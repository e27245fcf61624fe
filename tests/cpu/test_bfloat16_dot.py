"""The bfloat16 kernel for small groups. A CPU without AVX-512 BF16 runs it with portable stand-ins."""

import pytest
import torch

import mxarray as mx
from mxarray.primitives.backends.cpu import few_methods, products
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.vector import F32, Value
from mxarray.primitives.backends.cpu.kernels import bfloat16_dot as kernel
from mxarray.primitives.backends.cpu.kernels.shares import Weight
from mxarray.primitives.backends.cpu.kernels.tiles import Spans
from tests.helpers import assert_product, decoded, dirty_allocator, varied
from tests.transforms.helpers import grouped_product

COUNTS = [1, 0, 2, 3, 4, 11, 101]
GROUPS = mx.Groups.from_counts(COUNTS)
FORMATS = [mx.mxfp8, mx.mxfp8_e5m2, mx.mxfp4, mx.nvfp4, mx.Format(mx.e1m2, 64)]
storages = pytest.mark.parametrize("transposed", [False, True], ids=["stored KN", "stored NK"])


def plus_pair_products(total, a, b):
    def flushed(values):
        return (values.abs() < 2.0**-126).where(0, values)

    for half in (lambda v: v & -0x10000, lambda v: v << 16):
        total = flushed(total + flushed(half(a).view(F32)) * flushed(half(b).view(F32)))
    return total


def permuted(table, indices):
    result = table.take([0] * 32)
    for place in range(1, 32):
        result = (indices & 31).equals(place).where(table.take([place] * 32), result)
    return result


@pytest.fixture
def runnable(monkeypatch):
    monkeypatch.setattr(few_methods, "most_bfloat16_tokens", lambda: 128)
    monkeypatch.setattr(few_methods, "_integers", lambda problem: None)
    if not compiler.host().has("avx512bf16"):
        monkeypatch.setattr(Value, "plus_pair_products", plus_pair_products)
        monkeypatch.setattr(Value, "permuted", permuted)
        monkeypatch.setattr(Value, "opaque", lambda value: value)


@pytest.fixture
def alone(runnable, monkeypatch):
    monkeypatch.delattr(products, "Panels")
    monkeypatch.setattr(products.packed, "plan", lambda *_: [])
    monkeypatch.setattr(few_methods, "_float32", lambda problem: None)


def weight(w, format, transposed):
    return mx.quantize(w.mT, format).mT if transposed else mx.quantize(w, format, -2)


@pytest.mark.parametrize("format", FORMATS, ids=str)
@storages
def test_uneven_groups(alone, format, transposed):
    x, b = varied(125, 192, dtype=torch.bfloat16), weight(varied(7, 192, 576), format, transposed)
    right = decoded(b)
    for a in (x, mx.quantize(x.T, mx.mxfp8, -2).mT, mx.quantize(x, mx.per_axis(mx.e4m3))):
        left = decoded(a)
        exact, size = grouped_product(left, right, COUNTS), grouped_product(left.abs(), right.abs(), COUNTS)
        dirty_allocator(125 * 576 * 4)
        assert_product(mx.grouped_matmul(a, b, GROUPS, out_dtype=torch.float32), exact, size, 192)


def test_a_dense_product_with_bias(alone):
    x, b, bias = varied(2, 3, 64, dtype=torch.bfloat16), weight(varied(64, 128), mx.mxfp4, True), varied(128)
    exact, size = x.double() @ decoded(b), x.double().abs() @ decoded(b).abs()
    assert_product(mx.matmul(x, b), exact, size, 64)
    assert_product(mx.matmul(x, b, bias), exact + bias, size + bias.abs(), 64)


@pytest.mark.parametrize("format", [mx.mxfp8, mx.mxfp8_e5m2], ids=str)
@storages
def test_every_finite_code(alone, format, transposed):
    codes = torch.arange(64 * 64).view(64, 64).to(torch.uint8)
    codes[codes & 0x7F > format.element.max_code] = 0
    scales = torch.full((64, 2) if transposed else (2, 64), 120, dtype=torch.uint8)
    q = mx.QuantizedTensor.from_parts(codes, scales, format, axis=-1 if transposed else -2)
    b = q.mT if transposed else q
    assert torch.equal(mx.matmul(torch.eye(64).bfloat16(), b, out_dtype=torch.float32).double(), decoded(b))


@storages
@pytest.mark.parametrize("case", ["NaN code", "NaN scale", "NaN token", "tiny tokens", "tiny weights"])
def test_extreme_values_give_the_references_result(runnable, case, transposed):
    token_size, weight_size = {"tiny tokens": (2.0**-130, 2.0**40), "tiny weights": (2.0**20, 2.0**-130)}.get(
        case, (1, 1)
    )
    x = (varied(3, 64) * token_size).bfloat16()
    q = mx.quantize(varied(64, 64) * weight_size, mx.mxfp8, -1 if transposed else -2)
    if case.startswith("NaN"):
        part = {"NaN code": q.data, "NaN scale": q.scales, "NaN token": x.view(torch.uint8)}[case]
        part[1, :2] = 255
    b = q.mT if transposed else q
    exact, size = x.double() @ decoded(b), x.double().abs() @ decoded(b).abs()
    assert_product(mx.matmul(x, b, out_dtype=torch.float32), exact, size, 64)


@storages
def test_the_kernel_compiles_with_its_own_instructions(transposed):
    text = kernel.source(
        Weight(mx.mxfp4, Spans(*(32, 1)[:: -1 if transposed else 1]), transposed, False, False),
        torch.bfloat16,
    )
    assert "dpbf16ps" in text
    assert (
        compiler.object_code(text, compiler.Target("x86_64-unknown-linux-gnu", "znver4", ""))[:4]
        == b"\x7fELF"
    )
