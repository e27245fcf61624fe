"""What the optimizer's tests share."""

import numpy as np
import torch

import mxarray as mx
from mxarray.core.torch_internals import tree_leaves

SHAPES = [(), (0,), (1,), (3, 0), (7, 5), (4099,), (33, 131), (2, 1100), (40, 13, 3, 3), (700, 8)]


def gaussian_gradients(steps=50):
    return torch.from_numpy(np.random.default_rng(0).standard_normal((steps, 64, 1024), dtype=np.float32))


def run(make, grads, **options):
    """The parameter after stepping from zero, and its optimizer."""
    weight = torch.nn.Parameter(torch.zeros_like(grads[0]))
    optimizer = make([weight], **{"lr": 1e-3, "weight_decay": 0, **options})
    for grad in grads:
        weight.grad = grad.clone()
        optimizer.step()
    return weight.detach(), optimizer


def error(found, exact):
    return float((found - exact).square().sum() / exact.square().sum())


def advance(optimizer, params, state, grads):
    updates, state = optimizer.update(grads, state, params)
    return mx.optim.apply_updates(params, updates), state


def assert_same(found, expected):
    for a, b in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        else:
            assert a == b
