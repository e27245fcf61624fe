"""The kernels of `dispatch` and `combine`, against the torch operators that other backends run."""

import pytest
import torch

import mxarray as mx
from mxarray.primitives.backends.cpu import routing as kernels

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def routed(x, ids, count, weights):
    rows, routing = mx.dispatch(x, ids, count)
    rows = torch.where(torch.arange(len(rows))[:, None] < routing.groups.ends[-1], rows, torch.nan)
    return rows, routing.groups.ends, routing._choices, routing._places, mx.combine(rows, routing, weights)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("weight_dtype", [None, *DTYPES], ids=str)
@pytest.mark.parametrize(("tokens", "slots", "width"), [(0, 2, 8), (1, 8, 64), (37, 3, 45), (700, 2, 100)])
def test_they_agree_with_torch(dtype, weight_dtype, tokens, slots, width):
    # Few significant bits make each product exact, so it does not matter whether a CPU fuses the sum.
    x = torch.randn(width, tokens).bfloat16().to(dtype).T
    x[:1, :3] = torch.tensor([-0.0, torch.inf, torch.nan])
    ids = torch.randint(-2, 6, (slots, tokens)).T
    weights = weight_dtype and torch.rand(slots, tokens).bfloat16().to(weight_dtype).T
    with mx.backend("reference"):
        expected = routed(x, ids, 5, weights)
    for found, wanted in zip(routed(x, ids, 5, weights), expected, strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(found.signbit()[found == 0], wanted.signbit()[found == 0])


def test_they_are_what_runs(monkeypatch):
    made, program = [], kernels.Program
    monkeypatch.setattr(kernels, "Program", lambda jobs: made.append(jobs) or program(jobs))
    for _ in range(3):
        mx.combine(*mx.dispatch(torch.randn(4, 8), torch.randint(3, (4, 2)), 3))
    assert len(made) == 2
