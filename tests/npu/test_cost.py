"""What a warm training step asks of the device."""

import pytest
import torch

import mxarray as mx
from tests import cann

on_950 = pytest.mark.chip("950")
current = pytest.mark.cann((9, 2))
T, G, K, N = 512, 3, 256, 384
KEY = mx.random.key(0)
FULL_SIZE = T * K // 2


def warm_step(recipe, change=lambda w: w, dtype=torch.bfloat16, backend="npu", copies=1):
    """The calls of a second step. The weights are stored [G, N, K]."""
    x, w, dy = (torch.randn(shape).to(dtype).npu() for shape in ((T, K), (G * copies, N, K), (T, N)))
    weight = change(w.requires_grad_().mT)
    for counts in ([100, 0, 412], [7, 300, 190]):
        counts = (torch.tensor(counts * copies) // copies).npu()
        with cann.record() as calls, mx.backend(backend):
            y = mx.project(x.requires_grad_(), weight, mx.Groups.from_counts(counts), recipe, KEY)
            torch.autograd.grad(y, [x, w] if isinstance(weight, torch.Tensor) else [x], dy)
    assert not calls.reads
    return calls


def passes(calls):
    return [call.name for call in calls.aten if call.numel >= FULL_SIZE]


@on_950
@current
def test_an_mxfp8_step_is_five_quantizers_three_products_and_two_masks():
    calls = warm_step(mx.recipes.mxfp8)
    assert calls.kernels.names == [
        *("DynamicMxQuant", "GroupedDynamicMxQuant", "DynamicMxQuantWithDualAxis", "GroupedMatmul"),
        *("DynamicMxQuant", "GroupedDynamicMxQuant", "GroupedMatmul", "GroupedMatmul"),
    ]
    assert passes(calls) == ["masked_fill_"] * 2


@on_950
@current
def test_float32_moves_the_rows_of_the_two_grouped_operands():
    calls = warm_step(mx.recipes.mxfp8, dtype=torch.float32)
    assert sum("Quant" in name for name in calls.kernels.names) == 6
    assert sorted(passes(calls)) == sorted(["zero_", "index_copy_", "index_select", "masked_fill_"] * 2)


@on_950
@current
def test_a_w4a8_step_casts_each_weight_copy_once():
    names = warm_step(mx.recipes.w4a8).kernels.names
    assert [names.count(name) for name in ("NpuFormatCast", "GroupedMatmulWeightNz", "GroupedMatmul")] == [
        2,
        2,
        1,
    ]


@pytest.mark.parametrize("name", ["mxfp8", "w4a8", "w4a8_block128", "mxfp4"])
@pytest.mark.parametrize("home", ["npu", "cpu"])
@on_950
@current
def test_a_prepared_weight_is_used_as_it_is(name, home):
    recipe = getattr(mx.recipes, name)
    calls = warm_step(recipe, lambda w: mx.prepare(w.to(home), recipe).to("npu"))
    product = "GroupedMatmulWeightNz" if name.startswith("w4a8") else "GroupedMatmul"
    assert calls.kernels.names == ["DynamicMxQuant", product] * 2
    assert passes(calls) == ["masked_fill_"] * 2


@pytest.mark.parametrize(
    ("activations", "weights", "c0"),
    [(mx.mxfp8, mx.mxfp8, 32), (mx.mxfp8, mx.mxfp4, 32), (mx.mxfp4, mx.mxfp4, 64)],
)
@on_950
@current
def test_an_nz_weight_needs_no_further_cast(activations, weights, c0, calls):
    x, groups = mx.quantize(torch.randn(T, K).bfloat16().npu(), activations), mx.Groups.from_counts([5, 0, 7])
    w = mx.to_layout(mx.quantize(torch.randn(G, N, K).bfloat16().npu(), weights), mx.NZ.replace(c0=c0))
    calls.clear()
    mx.grouped_matmul(x, mx.to_layout(w, w.layout).mT, groups)
    assert calls.kernels.names == ["GroupedMatmulWeightNz"] and passes(calls) == ["masked_fill_"]


@pytest.mark.parametrize("name", mx.recipes.__all__)
def test_every_recipe_takes_three_products_and_never_leaves_the_vector_cores(name):
    """The double raises on a host fallback, and `warm_step` on a host read."""
    calls = warm_step(getattr(mx.recipes, name), backend=None)
    products = [call.name for call in calls if "matmul" in call.name.lower() or call.name in ("mm", "bmm")]
    assert [name.removesuffix("WeightNz") for name in products] == ["GroupedMatmul"] * 3
    assert max(call.numel for call in calls.aicpu) < 2 * T  # indices of rows, never their values
    assert calls.names.count("_cummax_helper") == 1


@current
def test_the_ordinary_operators_of_an_mxfp8_step_are_few_for_any_number_of_experts(chip):
    counts = {len(warm_step(mx.recipes.mxfp8, backend=None, copies=copies).aten) for copies in (1, 16)}
    assert len(counts) == 1 and counts.pop() <= (20 if chip == "950" else 200)
