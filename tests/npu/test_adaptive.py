"""Learned and delayed scales never make the host wait."""

import copy

import pytest
import torch

import mxarray as mx
from tests import cann
from tests.adaptive.own import E4M3, everywhere

QUANTIZERS = [
    mx.Delayed(E4M3, history=4),
    mx.Delayed(mx.Quantizer(mx.per_tensor(mx.hif8), target_max=15)),
    mx.Delayed(mx.Quantizer(mx.nvfp4, rounding="stochastic")),
    mx.Learned(mx.per_axis(mx.int8)),
    mx.Learned(mx.mxfp4),
]


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=repr)
@pytest.mark.parametrize("grouped", [False, True])
def test_a_layer_steps_without_a_host_read_and_agrees_with_the_cpu(quantizer, grouped):
    layer = mx.nn.GroupedLinear(3, 128, 64) if grouped else torch.nn.Linear(128, 64)
    on_cpu = mx.nn.convert(layer.bfloat16(), everywhere(quantizer), key=mx.random.key(0))
    on_npu = copy.deepcopy(on_cpu).npu()
    for counts in ([100, 0, 28], [7, 60, 50]):
        x, dy, counts = (
            torch.randn(128, 128).bfloat16(),
            torch.randn(128, 64).bfloat16(),
            torch.tensor(counts),
        )
        for model, device in ((on_cpu, "cpu"), (on_npu, "npu")):
            rows, cotangent, sizes = (value.to(device, copy=True) for value in (x, dy, counts))
            with cann.record() as calls:
                y = model(rows.requires_grad_(), *[mx.Groups.from_counts(sizes)] * grouped)
                y.backward(cotangent)
    assert not calls.reads
    for found, expected in zip(on_npu.buffers(), on_cpu.buffers(), strict=True):
        torch.testing.assert_close(found.cpu(), expected)
    for found, expected in zip(on_npu.parameters(), on_cpu.parameters(), strict=True):
        assert (found.grad.cpu() - expected.grad).float().norm() < 0.05 * expected.grad.float().norm()
