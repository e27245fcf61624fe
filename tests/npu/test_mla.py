"""The MLA prolog on the device. `mxarray verify` covers the values of all its modes."""

import subprocess
import sys

import pytest
import torch

import mxarray as mx
from mxarray.primitives.backends import selection
from mxarray.testing.conformance.mla import sample_weights
from tests.transforms.helpers import jit


def inputs(*shape):
    return [torch.randn(*shape, width).bfloat16() for width in (1024, 64, 64)]


def run(weights, cache, tensors, stage=lambda f: f, **options):
    x, sin, cos = (tensor.to(cache.device) for tensor in tensors)
    return stage(mx.mla_prolog)(x, weights, cache, sin=sin, cos=cos, **options)


def assert_near(found, expected):
    assert (found.cpu().float() - expected.float()).norm() < 0.01 * expected.float().norm()


@pytest.mark.parametrize("mode", ["bfloat16", "int8"])
def test_weights_are_cast_once_and_a_donated_step_touches_only_its_tokens(mode, calls):
    weights, cache = sample_weights().quantize(mode).to("npu"), mx.MLACache.paged(64, 16, device="npu")
    tensors, slots = [tensor.npu() for tensor in inputs(2)], torch.tensor([5, 9999]).npu()
    for casts in (3, 0):
        calls.clear()
        _, cache = run(weights, cache, tensors, slots=slots, donate=True)
        assert calls.kernels.names.count("NpuFormatCast") == casts and "MlaProlog" in calls.kernels[-1].name
    assert not calls.reads and max(call.numel for call in calls.aten) < 64 * 16 * 64
    assert cache.latent.cpu().any(-1).flatten().nonzero().tolist() == [[5]]


def test_a_weight_that_changes_is_cast_again():
    weights, tensors = sample_weights().to("npu"), inputs(2)
    first = run(weights, mx.MLACache.dense(2, device="npu"), tensors)[0].query
    weights.uq_qr.mul_(2)
    assert_near(run(weights, mx.MLACache.dense(2, device="npu"), tensors)[0].query, 2 * first.cpu())


@pytest.mark.parametrize("stage", [lambda f: f, jit], ids=["eager", "jit"])
@pytest.mark.parametrize("layout", ["dense", "blocks"])
def test_three_dimensional_input(layout, stage, calls):
    def results(device):
        cache = (
            mx.MLACache.dense(2, 3, device=device)
            if layout == "dense"
            else mx.MLACache.paged(3, 16, tiled=True, device=device)
        )
        options = {} if layout == "dense" else {"blocks": torch.tensor([[2], [0]])}
        out, updated = run(sample_weights().to(device), cache, tensors, stage, **options)
        assert not cache.latent.cpu().any()
        return out.query, out.query_rope, updated.latent, updated.rope

    tensors = inputs(2, 3)
    for found, expected in zip(results("npu"), results("cpu"), strict=True):
        assert_near(found, expected)
    assert any("MlaProlog" in name for name in calls.kernels.names)


def test_gradients_take_the_composed_form(monkeypatch):
    def gradient(device):
        x = tensors[0].to(device).requires_grad_()
        _, cache = run(sample_weights().to(device), mx.MLACache.dense(2, device=device), [x, *tensors[1:]])
        return torch.autograd.grad(cache.rope.sum(), x)[0]

    monkeypatch.setattr(selection, "_warned", set())
    tensors = inputs(2)
    with pytest.warns(mx.FallbackWarning, match="has no gradient"):
        assert_near(gradient("npu"), gradient("cpu"))


@pytest.mark.chip("950")
def test_other_modes_survive_a_hifloat8_call():
    """The vendor's flag lasts for the life of a process, so this one has its own."""
    command = [sys.executable, "-m", "tests.cann", "--chip", "950", "-m", "tests.npu.test_mla"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    tensors = inputs(2)
    run(sample_weights().quantize("hif8").to("npu"), mx.MLACache.dense(2, device="npu"), tensors)
    expected = run(sample_weights(), mx.MLACache.dense(2), tensors, query_norm=True)[0]
    with pytest.warns(mx.FallbackWarning, match="after a HiFloat8 call"):
        found = run(sample_weights().to("npu"), mx.MLACache.dense(2, device="npu"), tensors, query_norm=True)[
            0
        ]
    assert_near(found.query_norm, expected.query_norm)
    with mx.backend("npu"):
        assert_near(
            run(sample_weights().to("npu"), mx.MLACache.dense(2, device="npu"), tensors)[0].query,
            expected.query,
        )
