"""The portable path against `reference`, which rounds by table lookup and loops over the groups.

With a CUDA card, these tests run on it.
"""

import itertools
import math

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import mxarray as mx
from mxarray.core import noise
from mxarray.formats.request import Request
from mxarray.primitives.backends import selection
from mxarray.primitives.backends.reference import codes as table
from tests.helpers import (
    ML_DTYPES,
    assert_equal,
    assert_product,
    assert_same_bytes,
    decoded,
    every_bfloat16,
    spans,
    varied,
)
from tests.transforms.helpers import jit, pull

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ELEMENTS = [
    *ML_DTYPES,
    mx.e1m2,
    mx.hif8,
    mx.int4,
    mx.int8,
    mx.mxint8.grid,
    mx.Minifloat(3, 0),
    mx.Minifloat(7, 0),
]
QUANTIZERS = [
    mx.Quantizer(mx.mxfp8, "round_up"),
    mx.Quantizer(mx.mxfp8_e5m2, "even", "floor"),
    mx.Quantizer(mx.mxfp6_e2m3, rounding="away"),
    mx.Quantizer(mx.mxfp4, rounding="stochastic", prescale=0.75),
    mx.Quantizer(mx.mxint8, "round_up"),
    mx.Quantizer(mx.nvfp4),
    mx.Quantizer(mx.nvfp4_2d, "four_over_six", "stochastic"),
    mx.Quantizer(mx.per_tensor(mx.hif8), target_max=15),
    mx.Quantizer(mx.per_axis(mx.int8), symmetric=False),
    mx.Quantizer(mx.per_block(mx.e4m3, (8, 128))),
]
COUNTS = st.lists(st.sampled_from([0, 1, 5, 32, 70]), min_size=1, max_size=7)


@pytest.mark.parametrize("element", ELEMENTS, ids=str)
def test_arithmetic_rounds_as_the_table_does(element):
    x = every_bfloat16().float()
    x = torch.cat([x, x.nextafter(x * 2).nan_to_num(), x.nextafter(x / 2)])
    draws = torch.randint(2**noise.BITS, x.shape, dtype=torch.int32)
    for rounding in ("nearest", "away", "floor", "stochastic"):
        noisy = draws if rounding == "stochastic" else None
        found = element.encode(x.to(DEVICE), rounding, None if noisy is None else noisy.to(DEVICE))
        assert_equal(found.cpu(), table.encode(element, x, rounding, noisy))


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=lambda quantizer: str(quantizer.format))
@hypothesis.settings(max_examples=8)
@hypothesis.given(COUNTS, st.booleans(), st.sampled_from([(), (2,)]), st.sampled_from([-140, 0, 120]))
def test_codes_and_values_equal_those_of_the_cpu_kernels(quantizer, counts, grouped, batch, exponent):
    """Those kernels share no code for maxima, MX scales or random bits with the portable path."""
    x = (varied(*batch, sum(counts) + 3, 72).double() * 2.0**exponent).float()
    x[..., -1, 5], x[..., 0, :40] = math.nan, -0.0
    groups, key = mx.Groups.from_counts(counts) if grouped else None, mx.random.key(3)
    requests = [
        (quantizer, axis, key, turn, key) for axis in (-1, -2) for turn in (None, mx.Hadamard(16, "keyed"))
    ]
    with mx.backend("emulated"):
        found = mx.quantize_many(x.to(DEVICE), requests, groups=groups)
        values = [mx.dequantize(q, torch.bfloat16) for q in found]
    for q, value, wanted in zip(found, values, mx.quantize_many(x, requests, groups=groups), strict=True):
        assert_same_bytes(q.to("cpu"), wanted)
        assert_equal(value.cpu(), mx.dequantize(wanted, torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@hypothesis.given(COUNTS, st.sampled_from([1, 20, 64]), st.sampled_from([0, 3]), st.booleans())
def test_grouped_products(dtype, counts, k, past, flipped):
    rows, groups = sum(counts) + past, mx.Groups.from_counts(counts)
    x, dy, w = varied(rows, k), varied(rows, 12), varied(len(counts), 12, k)
    x[rows - past :] = dy[rows - past :] = math.nan
    w = mx.quantize(w, mx.mxfp4).mT if flipped else mx.quantize(w.mT, mx.mxfp4, -2)
    a, g = mx.quantize(x, mx.mxfp8), dy.bfloat16()
    columns = mx.quantize(x, mx.mxfp8, -2, groups=groups).mT
    with mx.backend("emulated"):
        y, dw = (
            mx.grouped_matmul(p.to(DEVICE), q.to(DEVICE), groups, dtype).cpu()
            for p, q in ((a, w), (columns, g))
        )
    assert not y[rows - past :].any()
    for group, span in enumerate(spans(counts)):
        for found, left, right in (
            (y[span], decoded(a)[span], decoded(w)[group]),
            (dw[group], decoded(columns)[:, span], decoded(g)[span]),
        ):
            assert_product(found, left @ right, left.abs() @ right.abs(), left.shape[-1])


def test_long_integer_sums_are_exact():
    groups, ones = mx.Groups.from_counts([1501, 0, 1300]), torch.ones(2801, 3)
    q, w = (
        mx.quantize(ones, mx.per_axis(mx.int8), -2, groups=groups),
        mx.quantize(ones, mx.per_axis(mx.int8), -2),
    )
    with mx.backend("emulated"):
        by_group = mx.grouped_matmul(q.mT.to(DEVICE), q.to(DEVICE), groups, torch.int32)
        dense = mx.matmul(w.mT.to(DEVICE), w.to(DEVICE), None, torch.int32)
    assert by_group[:, 0, 0].tolist() == [1501 * 127**2, 0, 1300 * 127**2]
    assert (dense == 2801 * 127**2).all()


@pytest.mark.parametrize("name", mx.recipes.__all__)
def test_a_step_compiles_into_one_graph(name):
    recipe, key, graphs = getattr(mx.recipes, name), mx.random.key(0), []
    x, w, dy = (varied(*shape).bfloat16() for shape in ((70, 64), (3, 64, 32), (70, 32)))

    def step(x, w, groups):
        return mx.project(x, w, groups, recipe, key)

    def record(graph, _):
        graphs.append(graph)
        return graph

    compiled = jit(step) if name == "mxfp8" else mx.jit(step, backend=record)
    x, w, dy = (tensor.to(DEVICE) for tensor in (x, w, dy))
    with mx.backend("emulated"):
        for counts in ([30, 0, 37], [1, 60, 9]):
            groups = mx.Groups.from_counts(counts).to(DEVICE)
            results = [pull(lambda x, w, f=f, g=groups: f(x, w, g), dy, x, w) for f in (step, compiled)]
            for eager, graph in zip(*results, strict=True):
                torch.testing.assert_close(graph, eager)
    assert len(graphs) == (name != "mxfp8")


@pytest.mark.parametrize(
    ("quantizer", "axis"),
    list(itertools.product(QUANTIZERS, (-1, -2))),
    ids=lambda v: str(getattr(v, "format", v)),
)
def test_the_backend_needs_shapes_alone(quantizer, axis):
    """Meta tensors have no values, so any read on the host raises."""
    backend, x = selection.load("emulated"), torch.empty(70, 70, device="meta")
    groups = mx.Groups.from_counts(torch.empty(3, dtype=torch.int64, device="meta"))
    key = torch.empty(2, dtype=torch.int64, device="meta") if quantizer.needs_key else None
    (q,) = backend.quantize(x, groups, [Request(quantizer, axis, key)])
    a, b = (q, x.expand(3, 70, 70)) if axis == -1 else (q.mT, q)
    assert backend.grouped_matmul(a, b, groups, torch.bfloat16).shape == (*[3] * (axis == -2), 70, 70)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA card")
@pytest.mark.parametrize("name", mx.recipes.__all__)
def test_a_cuda_graph_replays_a_step_with_new_groups(name):
    x, w, dy = (varied(*shape).bfloat16().cuda() for shape in ((200, 128), (3, 128, 256), (200, 256)))
    groups, key = mx.Groups.from_counts([100, 50, 50]).to("cuda"), mx.random.key(0).cuda()

    def step():
        return pull(lambda x, w: mx.project(x, w, groups, getattr(mx.recipes, name), key), dy, x, w)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    groups.ends.copy_(torch.tensor([7, 7, 190]))
    graph.replay()
    for found, wanted in zip(replayed, step(), strict=True):
        torch.testing.assert_close(found, wanted)
