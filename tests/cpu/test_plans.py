"""The plans that are kept for each signature."""

import gc
import weakref

import pytest
import torch

import mxarray as mx
from mxarray.primitives import plans
from mxarray.primitives.backends import reference, selection
from mxarray.primitives.backends.cpu import quantize
from tests.helpers import assert_same_bytes, varied

FORMATS = [mx.mxfp8, mx.mxfp6_e2m3, mx.mxint8, mx.nvfp4, mx.nvfp4_2d, mx.Format(mx.e2m1, (32, 32))]
FORMATS += [mx.per_axis(mx.int4), mx.per_tensor(mx.hif8), mx.per_block(mx.e4m3, (16, 24))]


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize(("axis", "dtype"), [(-1, torch.bfloat16), (-2, torch.float32)], ids=str)
@pytest.mark.parametrize("shape", [(37, 45), (2, 4100)], ids=str)
def test_a_small_tensor_is_planned_once(monkeypatch, format, axis, dtype, shape):
    x = varied(7, *shape) * torch.tensor([1, 0, 2.0**-133, 2.0**-149, 2.0**120, 1, 1])[:, None, None]
    x[5, 1, 3], x[6, 0, 40], x[0, 1] = torch.nan, -torch.inf, 0
    x = x.to(dtype)
    with mx.backend("reference"):
        expected = mx.quantize(x, format, axis)
    first = mx.quantize(x.flip(0), format, axis)
    monkeypatch.delattr(quantize, "Passes")
    assert_same_bytes(mx.quantize(x, format, axis), expected)
    assert_same_bytes(first[6], expected[0])


def test_a_kept_plan_skips_no_check_and_no_gradient():
    x = varied(4, 32)
    mx.quantize(x, mx.mxfp8, 1)
    with pytest.raises(TypeError, match="must be an integer"):
        mx.quantize(x, mx.mxfp8, 1.0)
    mx.dequantize(mx.quantize(x.requires_grad_(), mx.mxfp8, 1)).sum().backward()
    assert (x.grad == 1).all()


def test_a_quantizers_options_reach_its_plan():
    x = varied(8, 64)
    for options in ({}, {"rounding": "floor"}, {"target_max": 4}, {"scale_max": 256}):
        quantizer = mx.Quantizer(mx.nvfp4, **options)
        found = quantizer(x)
        with mx.backend("reference"):
            assert_same_bytes(found, quantizer(x))


def layer_results(recipe, x, w, groups, dy):
    x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
    y = mx.project(x, w.mT, groups, recipe, mx.random.key(len(x)))
    with torch.no_grad():
        served = mx.project(x, mx.prepare(w.mT, recipe, mx.random.key(0)), groups)
    return y.detach(), *torch.autograd.grad(y, (x, w), dy), served


@pytest.mark.parametrize("name", ["mxfp8", "w4a8", "nvfp4", "fp8", "int8", "quartet2", "w4a16"])
def test_plans_follow_tokens_routing_and_threads(name):
    recipe, w, threads = getattr(mx.recipes, name), torch.randn(3, 256, 128), torch.get_num_threads()
    routings = [(40, [0, 40, 0]), (40, [7, 1, 20]), (1100, [600, 0, 499]), (1100, [1, 1, 1]), (40, [0, 0, 0])]
    cases = [
        (torch.randn(tokens, 128), w, mx.Groups.from_counts(counts), torch.randn(tokens, 256))
        for tokens, counts in routings
    ]
    with mx.backend("reference"):
        expected = [layer_results(recipe, *case) for case in cases]
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            for case, wanted in zip(cases, expected, strict=True):
                torch.testing.assert_close(layer_results(recipe, *case), wanted, rtol=1e-4, atol=2e-3)
    finally:
        torch.set_num_threads(threads)


def test_a_second_call_checks_and_chooses_nothing(monkeypatch):
    layer, x = mx.nn.Linear(32, 32), torch.randn(2, 4, 32, requires_grad=True)
    frozen = mx.nn.convert(torch.nn.Sequential(torch.nn.Linear(32, 32)), mx.recipes.w4a8, frozen=True)

    def work():
        layer(x).backward(x.detach())
        return frozen(x.detach()), layer(x)

    first = work()
    monkeypatch.delattr(selection, "select")
    monkeypatch.delattr(plans, "_keep")
    torch.testing.assert_close(work(), first, rtol=0, atol=0)


def test_plans_follow_the_grad_mode_and_the_backend(monkeypatch):
    x, w = torch.randn(4, 32, requires_grad=True), torch.randn(32, 32)
    seen, multiply = [], reference.BACKEND.matmul
    monkeypatch.setattr(reference.BACKEND, "matmul", lambda *args: seen.append(1) or multiply(*args))
    for weight in (w, mx.prepare(w)):
        for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode, torch.enable_grad):
            with mode():
                assert mx.project(x, weight).requires_grad == (mode is torch.enable_grad)
                assert not mx.project(x.detach(), weight).requires_grad
                assert not seen
                with mx.backend("reference"):
                    mx.project(x, weight)
            assert seen.pop() and not seen


def test_plans_tell_strides_and_lazy_values_apart():
    x, w = torch.randn(32, 32), mx.quantize(torch.randn(32, 32), mx.mxfp4, -2)
    negated = torch.randn(32, 32, dtype=torch.complex64).conj().imag
    for view in (x, x.T, x[:1].expand(32, 32), torch.randn(32, 64)[:, ::2], negated):
        copy = view.clone(memory_format=torch.contiguous_format)
        assert_same_bytes(mx.quantize(view, mx.mxfp8), mx.quantize(copy, mx.mxfp8))
        torch.testing.assert_close(mx.matmul(view, w), copy @ w.dequantize())


def test_a_plan_still_checks_values():
    x, w = torch.randn(8, 32), torch.randn(2, 32, 32)
    for weight in (w, mx.prepare(w)):
        mx.project(x, weight, mx.Groups.from_counts([4, 4]))
        with pytest.raises(ValueError, match="must fit in the 8 rows"):
            mx.project(x, weight, mx.Groups.from_counts([4, 5]))
    even, uneven = mx.Groups.from_counts([4, 4]), mx.Groups.from_counts([3, 5])
    q = mx.quantize(x, mx.mxfp8, groups=even)
    mx.grouped_matmul(q, w, even)
    with pytest.raises(ValueError, match="was quantized with"):
        mx.grouped_matmul(q, w, uneven)


def test_the_cache_is_bounded_and_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setattr(plans, "_MOST", 8)
    made = []

    def make(name):
        made.append(name)

    for tokens in range(100):
        plans.find(make, "hot", "hot")
        plans.find(make, tokens, tokens)
        assert len(plans._new) + len(plans._old) <= 16
    assert made.count("hot") == 1


@pytest.mark.parametrize("name", ["w4a8", "nvfp4", "fp8", "quartet"])
def test_plans_keep_no_operand_alive(name):
    plans.clear()
    x, w = torch.randn(8, 64, requires_grad=True), torch.randn(2, 64, 64, requires_grad=True)
    groups, recipe, key = mx.Groups.from_counts([3, 5]), getattr(mx.recipes, name), mx.random.key(0)
    prepared = mx.prepare(w, recipe, key)
    mx.project(x, w, groups, recipe, key).sum().backward()
    mx.project(x.detach(), prepared, groups)
    storages = [weakref.ref(t.untyped_storage()) for t in (x, w, w.grad, groups.ends, prepared.forward.data)]
    del x, w, groups, prepared
    gc.collect()
    assert [storage() for storage in storages] == [None] * 5


def test_plans_keep_no_function_alive():
    def rule(blocks):
        return blocks.amax(-1)

    x, alive = torch.randn(8, 32), weakref.ref(rule)
    mx.project(x, x.T, recipe=mx.Recipe.forward_only(mx.Quantizer(mx.mxfp8, rule), None))
    del rule
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("format", [mx.mxfp8, mx.nvfp4], ids=str)
@pytest.mark.parametrize("rows", [32 * 130, 32 * 130 + 1])
def test_a_long_table_of_bands_is_written_on_each_run(format, rows):
    x = varied(rows, 8)
    with mx.backend("reference"):
        expected = mx.quantize(x, format, -2)
    assert_same_bytes(mx.quantize(x, format, -2), expected)


def test_decoding_is_planned_once(monkeypatch):
    asymmetric = mx.Quantizer(mx.per_axis(mx.int8), symmetric=False)
    values = [
        [view for q in (mx.quantize(x, mx.nvfp4), asymmetric(x)) for view in (q, q.mT)]
        for x in (varied(2, 5, 48), varied(2, 5, 48).flip(1))
    ]
    with mx.backend("reference"):
        expected = [mx.dequantize(q, torch.bfloat16) for q in values[1]]
    for q in values[0]:
        mx.dequantize(q, torch.bfloat16)
    monkeypatch.delattr(selection, "select")
    torch.testing.assert_close(
        [mx.dequantize(q, torch.bfloat16) for q in values[1]], expected, rtol=0, atol=0
    )
