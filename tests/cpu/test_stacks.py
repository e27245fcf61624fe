"""Products of stacks of small matrices, against the reference backend."""

import random

import pytest
import torch

import mxarray as mx


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_stride_and_broadcast(seed):
    choose = random.Random(seed).choice
    height, depth, width = choose([1, 5, 97, 200]), choose([1, 40, 129, 300]), choose([7, 16, 48, 96, 128])
    left, right = choose([((2, 3), (2, 3)), ((2, 1), (3,)), ((), (4,)), ((2, 3), (2, 1))])
    a, b = torch.randn(*left, depth, height), torch.randn(*right, width, depth)
    a = choose([a.mT, a.mT.bfloat16(), mx.quantize(a, mx.mxfp8, -2).mT, mx.quantize(a.mT, mx.nvfp4)])
    b = choose([b.mT, mx.quantize(b, mx.mxfp4).mT, mx.quantize(b.mT, mx.mxfp8, -2)])
    bias = choose([None, torch.randn(width)])
    with mx.backend("reference"):
        expected = mx.matmul(a, b, bias, torch.float32)
    torch.testing.assert_close(mx.matmul(a, b, bias, torch.float32), expected, rtol=1e-4, atol=1e-4)
