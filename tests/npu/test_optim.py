"""The optimizer never makes the host wait."""

import pytest
import torch

import mxarray as mx
from tests import cann
from tests.optim.runs import advance, error


@pytest.mark.parametrize(
    ("moments", "dtype"), [("8bit", torch.bfloat16), ("4bit", torch.float32), (mx.mxfp8, torch.float16)]
)
def test_the_torch_form_steps_without_a_host_read_and_agrees_with_the_cpu(moments, dtype):
    starts, grads, results = [torch.randn(64, 130), torch.randn(9)], {}, []
    for device in ("cpu", "npu"):
        params = [torch.nn.Parameter(w.to(device, dtype, copy=True)) for w in starts]
        optimizer = mx.optim.AdamW(params, lr=0.05, moments=moments)
        for step in range(3):
            for i, param in enumerate(params):
                param.grad = grads.setdefault((step, i), torch.randn(param.shape)).to(device, dtype)
            optimizer.load_state_dict(optimizer.state_dict())
            with cann.record() as calls:
                optimizer.step()
        results.append(params[0].detach().cpu().float() - starts[0])
    assert not calls.reads
    assert error(*results) < 1e-3


@pytest.mark.parametrize("format", [mx.mxfp8, mx.nvfp4], ids=repr)
def test_quantized_weights_step_without_a_host_read(format):
    optimizer = mx.optim.adamw(lambda count: 0.1 / (1 + count), eco=True)
    start, grad, results = torch.randn(64, 128), torch.randn(64, 128), []
    for device in ("cpu", "npu"):
        weight, on_device = mx.quantize(start, format).to(device), grad.to(device)
        state = optimizer.init(weight)
        for _ in range(2):
            with cann.record() as calls:
                weight, state = advance(optimizer, weight, state, on_device)
        results.append(mx.dequantize(weight).cpu())
    assert not calls.reads
    assert error(*results) < 1e-3
