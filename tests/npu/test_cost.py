"""What a warm training step asks of the device."""

import pytest
import torch

import mxarray as mx
from tests import cann

pytestmark = pytest.mark.chip("950")
T, G, K, N = 512, 3, 256, 384
FULL_SIZE = T * K // 2


def warm_step(recipe, change=lambda w: w, dtype=torch.bfloat16):
    """The calls of a second step. The weights are stored [G, N, K]."""
    x, w, dy = (torch.randn(shape).to(dtype).npu() for shape in ((T, K), (G, N, K), (T, N)))
    weight = change(w.requires_grad_().mT)
    for counts in ([100, 0, 412], [7, 300, 190]):
        counts = torch.tensor(counts).npu()
        with cann.record() as calls, mx.backend("npu"):
            y = mx.project(x.requires_grad_(), weight, mx.Groups.from_counts(counts), recipe)
            torch.autograd.grad(y, [x, w] if isinstance(weight, torch.Tensor) else [x], dy)
    assert not calls.reads
    return calls


def passes(calls):
    return [call.name for call in calls.aten if call.numel >= FULL_SIZE]


def test_an_mxfp8_step_is_five_quantizers_three_products_and_two_masks():
    calls = warm_step(mx.recipes.mxfp8)
    assert calls.kernels.names == [
        *("DynamicMxQuantWithDualAxis", "DynamicMxQuant", "GroupedDynamicMxQuant", "GroupedMatmul"),
        *("DynamicMxQuant", "GroupedDynamicMxQuant", "GroupedMatmul", "GroupedMatmul"),
    ]
    assert passes(calls) == ["masked_fill_"] * 2


def test_float32_moves_the_rows_of_the_two_grouped_operands():
    calls = warm_step(mx.recipes.mxfp8, dtype=torch.float32)
    assert sum("Quant" in name for name in calls.kernels.names) == 6
    assert sorted(passes(calls)) == sorted(["zero_", "index_copy_", "index_select", "masked_fill_"] * 2)


def test_a_w4a8_step_casts_each_weight_copy_once():
    names = warm_step(mx.recipes.w4a8).kernels.names
    assert [names.count(name) for name in ("NpuFormatCast", "GroupedMatmulWeightNz", "GroupedMatmul")] == [
        2,
        2,
        1,
    ]


@pytest.mark.parametrize("name", ["mxfp8", "w4a8", "w4a8_block128", "mxfp4"])
@pytest.mark.parametrize("home", ["npu", "cpu"])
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
def test_an_nz_weight_needs_no_further_cast(activations, weights, c0, calls):
    x, groups = mx.quantize(torch.randn(T, K).bfloat16().npu(), activations), mx.Groups.from_counts([5, 0, 7])
    w = mx.to_layout(mx.quantize(torch.randn(G, N, K).bfloat16().npu(), weights), mx.NZ.replace(c0=c0))
    calls.clear()
    mx.grouped_matmul(x, mx.to_layout(w, w.layout).mT, groups)
    assert calls.kernels.names == ["GroupedMatmulWeightNz"] and passes(calls) == ["masked_fill_"]
