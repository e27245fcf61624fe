"""The kernel for a few tokens per expert."""

import pytest
import torch

import mxarray as mx
from mxarray.primitives.backends.cpu import few_methods, few_tokens, products
from tests.helpers import assert_product, decoded, varied
from tests.transforms.helpers import grouped_product

COUNTS = [1, 0, 2, 3, 4, 9]
GROUPS = mx.Groups.from_counts(COUNTS)
FORMATS = [mx.mxfp8, mx.mxfp8_e5m2, mx.mxfp4, mx.mxint8, mx.nvfp4, mx.nvfp4_2d, mx.per_axis(mx.int4)]
FORMATS += [mx.per_tensor(mx.e4m3), mx.per_block(mx.e4m3, (128, 128)), mx.Format(mx.e1m2, 128)]


@pytest.fixture(autouse=True)
def without_pairs(monkeypatch):
    monkeypatch.setattr(few_methods, "most_bfloat16_tokens", lambda: 0)
    monkeypatch.setattr(few_methods, "_suits_amx", lambda problem: False)


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("transposed", [False, True], ids=["stored KN", "stored NK"])
def test_a_few_tokens_need_no_panel(monkeypatch, format, transposed):
    monkeypatch.delattr(products, "Panels")
    monkeypatch.setattr(products.packed, "plan", lambda *_: [])
    k, n = (320, 75) if transposed else (75, 1088)
    x, w = varied(20, k), varied(6, k, n)
    x[-1] = torch.nan
    b = mx.quantize(w.mT, format).mT if transposed else mx.quantize(w, format, -2)
    for a in (x, mx.quantize(x.T, mx.mxfp8, -2).mT, mx.quantize(x, mx.mxfp8_e5m2)):
        left, right = decoded(a).nan_to_num(0), decoded(b)
        exact, size = grouped_product(left, right, COUNTS), grouped_product(left.abs(), right.abs(), COUNTS)
        assert_product(mx.grouped_matmul(a, b, GROUPS), exact, size, k)
    x, bias = x[:6].view(2, 3, k).bfloat16(), varied(n)
    assert_product(
        mx.matmul(x, b[2], bias),
        x.double() @ right[2] + bias,
        x.double().abs() @ right[2].abs() + bias.abs(),
        k,
    )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("case", ["NaN code", "NaN scale", "huge tokens", "tiny weights"])
def test_extreme_values_give_the_references_result(case, transposed):
    x, w = (
        varied(3, 128) * (2.0**120 if case == "huge tokens" else 1),
        varied(128, 128) * 2.0 ** (-20 if case == "huge tokens" else 0),
    )
    q = mx.quantize(w * (2.0**-122 if case == "tiny weights" else 1), mx.mxfp8, -1 if transposed else -2)
    if case.startswith("NaN"):
        (q.data if case == "NaN code" else q.scales)[2, 3] = 255
    b = q.mT if transposed else q
    assert_product(mx.matmul(x, b), x.double() @ decoded(b), x.double().abs() @ decoded(b).abs(), 128)


@pytest.mark.parametrize("transposed", [False, True], ids=["stored KN", "stored NK"])
def test_the_routing_decides_whether_the_tokens_are_few(transposed):
    x, w, format = varied(24, 128), varied(6, 128, 128), mx.nvfp4.replace(outer="axis")
    b = mx.quantize(w.mT, format).mT if transposed else mx.quantize(w, format, -2)
    attempt, left, right = few_tokens.plan(x, b, torch.float32), x.double(), decoded(b)
    exact, size = grouped_product(left, right, COUNTS), grouped_product(left.abs(), right.abs(), COUNTS)
    assert_product(attempt(x, b, GROUPS), exact, size, 128)
    assert attempt(x, b, mx.Groups.from_counts([0, 24, 0, 0, 0, 0])) is None
    assert few_tokens.plan(x, b[0], torch.float32) is None
