"""The monitor leaves its sums on the device until they are read."""

import copy

import pytest
import torch

import mxarray as mx
from tests import cann


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "mxfp4_unbiased"])
def test_the_host_waits_only_for_the_rows_and_they_are_those_of_the_cpu(name):
    layer = mx.nn.GroupedLinear(3, 128, 128, dtype=torch.bfloat16, recipe=getattr(mx.recipes, name))
    x, dy, logs = torch.randn(256, 128).bfloat16(), torch.randn(256, 128).bfloat16(), []
    for device in ("cpu", "npu"):
        model, groups = copy.deepcopy(layer).to(device), mx.Groups.from_counts([100, 0, 140]).to(device)
        rows, gradient = x.detach().to(device).requires_grad_(), dy.to(device)
        model(rows, groups).backward(gradient)
        torch.manual_seed(0)
        with cann.record() as calls, mx.nn.monitor(model) as log:
            model(rows, groups).backward(gradient)
            log.step()
        assert not calls.reads
        logs.append(log.rows())
    assert len(logs[1]) == 6
    for expected, found in zip(*logs, strict=True):
        numbers = {
            name: pytest.approx(v, rel=1e-3, nan_ok=True) for name, v in expected.items() if type(v) is float
        }
        assert found == expected | numbers
