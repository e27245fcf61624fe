"""A model on the device is calibrated as it is on the CPU."""

import copy

import torch

import mxarray as mx


def test_calibrating():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 32)), torch.randn(300, 64)
    lows = [
        mx.nn.calibrate(copy.deepcopy(model).to(device), mx.recipes.nvfp4_w4a4_static, [x], progress=False)
        for device in ("cpu", "npu")
    ]
    wanted, found = lows[0](x), lows[1](x.to("npu")).cpu()
    assert lows[1][0].weight.device.type == "npu" and (found - wanted).norm() < 0.05 * wanted.norm()
