"""The AdamW kernel against the composed step, and tables of powers against a search."""

from unittest import mock

import pytest
import torch

import mxarray as mx
from mxarray.formats import Request
from mxarray.formats.powers import Powers
from mxarray.optim import moments, rule
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.kernels import adamw as kernel
from tests.optim.runs import SHAPES, assert_same, gaussian_gradients, run

CASES = [
    ("8bit", torch.float32, "stochastic"),
    ("8bit", torch.bfloat16, "stochastic"),
    ("4bit", torch.bfloat16, "nearest"),
    ((mx.mxfp6_e2m3, mx.Format(mx.ue5m3, 16, torch.bfloat16)), torch.float16, "nearest"),
    ((mx.per_block(mx.nf4, 512), None), torch.float32, "nearest"),
]


@pytest.mark.parametrize(("formats", "dtype", "rounding"), CASES, ids=range(len(CASES)))
def test_the_kernel_equals_the_composed_step(formats, dtype, rounding):
    results = []
    for backend in ("cpu", "reference"):
        torch.manual_seed(0)
        params = [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in SHAPES if 0 not in shape]
        optimizer = mx.optim.AdamW(params, lr=0.01, moments=formats, rounding=rounding, min_size=2)
        with mx.backend(backend), mock.patch.object(rule, "_composed", wraps=rule._composed) as composed:
            for _ in range(3):
                for param in params:
                    param.grad = (torch.randn(param.shape) * (2 * torch.randn(param.shape)).exp()).to(dtype)
                special = params[-3].grad
                special[0, 3], special[1, 700], special[1, :512] = torch.nan, torch.inf, 0
                params[-4].grad[:8] *= torch.logspace(-40, 18, 8)[:, None]
                optimizer.step()
        assert composed.called == (backend == "reference")
        results.append((params, optimizer.state_dict()))
    assert_same(results[0][1], results[1][1])
    # The last place of torch's square root is not always right.
    torch.testing.assert_close(results[0][0], results[1][0], rtol=3e-7, atol=1e-8, equal_nan=True)


ELEMENTS = [format.element for pair in moments.PRESETS.values() for format in pair]
ELEMENTS.append(Powers(6, 4, True))


@pytest.mark.parametrize("element", ELEMENTS, ids=range(len(ELEMENTS)))
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_table_of_powers_rounds_as_a_search_does(element, backend):
    table = torch.tensor([element.value(code) for code in range(element.length)])
    searched = mx.Codebook(table)
    points = torch.cat([table, (table[1:] + table[:-1]) / 2, torch.tensor([0, 1e-40, 3e38]), torch.rand(999)])
    points = torch.cat([points, points.nextafter(points + 1), points.nextafter(points - 1)])
    points = torch.cat([points, -points])
    with mx.backend(backend):
        found = mx.dequantize(mx.quantize(points, mx.per_tensor(element), scale=1.0))
    assert torch.equal(found, searched.decode(searched.encode(points)))


def test_the_kernel_compiles_for_aarch64_whose_exact_roots_give_the_same_codes():
    target = compiler.Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    encodings = tuple(Request(quantizer, -1).encoding for quantizer in moments.as_quantizers("", "8bit"))
    with mock.patch.object(compiler, "host", return_value=target):
        text = kernel.source(encodings, torch.float32, torch.float32, True, False)
    assert compiler.object_code(text, target)[18] == 183  # e_machine
    grads = gaussian_gradients(3)
    expected = run(mx.optim.AdamW, grads)[1].state_dict()
    with mock.patch.object(kernel, "source", lambda *_: text):
        assert_same(run(mx.optim.AdamW, grads)[1].state_dict(), expected)
