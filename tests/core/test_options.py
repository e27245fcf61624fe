"""Options whose mistaken values would otherwise be read as something else."""

import math

import numpy as np
import pytest
import torch

import mxarray as mx

X = torch.ones(32, 32)
INTEGERS, NVFP4 = mx.quantize(X, mx.per_tensor(mx.int8)), mx.quantize(X, mx.nvfp4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mx.nn.convert(torch.nn.Linear(4, 4), mx.recipes.mxfp8, frozen="no"), "convert: frozen"),
        (lambda: mx.MLACache.paged(2, 16, tiled="no"), "MLACache: tiled"),
        (lambda: mx.matmul(INTEGERS, INTEGERS, out_dtype=torch.int8, out_scale=0), "matmul: out_scale"),
        (lambda: mx.quantize(X, mx.nvfp4, global_scale=math.nan), "quantize: global_scale"),
        (
            lambda: mx.QuantizedTensor.from_parts(NVFP4.data, NVFP4.scales, mx.nvfp4, global_scale=math.nan),
            "from_parts: global_scale",
        ),
        (lambda: mx.nn.Linear(4, 4)(np.ones((2, 4), np.float32)), "Linear.*ndarray"),
    ],
)
def test_the_error_names_the_call_and_the_option(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
