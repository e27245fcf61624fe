"""`mx.mxfp4_dual` on the 950's dual-level operators."""

import copy
import itertools
import pickle

import pytest
import torch

import mxarray as mx
from tests.helpers import assert_equal, assert_same_bytes, varied
from tests.transforms.helpers import close, jit

pytestmark = pytest.mark.chip("950")
DUAL, BF16 = mx.mxfp4_dual, torch.bfloat16
RECIPE = mx.Recipe(*[mx.Dot(DUAL, DUAL)] * 3)
QUANTIZER, PRODUCT = "DynamicDualLevelMxQuant", "DualLevelQuantMatmulWeightNz"
GROUPS = mx.Groups.from_counts([2, 0, 3])
reference = mx.backend("reference")


def home(q):
    return mx.to_scale_layout(q.to("cpu"), "plain")


def on_host(x, *arguments, **options):
    with reference:
        return mx.quantize(x, DUAL, *arguments, **options)


@pytest.mark.parametrize("rounding", ["nearest", "away", "floor"])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_the_quantizer_gives_the_references_bytes(rounding, dtype, calls):
    for shape, groups in (((6, 1100), GROUPS), ((2, 1, 1, 1, 1, 1, 3, 545), None), ((7,), None)):
        x = varied(*shape, dtype=dtype, binades=10)
        x.view(-1)[:4] = torch.tensor([0, -0.0, torch.nan, -torch.inf])
        x[..., 512:544] = 0
        calls.clear()
        found = mx.quantize(x.npu(), DUAL, rounding=rounding, groups=groups)
        assert calls.kernels.names == [QUANTIZER]
        assert_same_bytes(home(found), on_host(x, rounding=rounding, groups=groups))


@pytest.mark.parametrize("shape", [(0, 64), (3, 0)])
def test_an_empty_input(shape):
    x = varied(*shape, dtype=BF16)
    assert_same_bytes(home(mx.quantize(x.npu(), DUAL)), on_host(x))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (BF16, {"axis": -2}),
        (BF16, {"scale_rule": "round_up"}),
        (BF16, {"scale_rule": "mse"}),
        (BF16, {"rounding": "stochastic", "key": mx.random.key(0)}),
        (BF16, {"global_scale": 0.3}),
        (BF16, {"scale": 0.5}),
    ],
)
def test_what_the_quantizer_cannot_take_is_emulated(dtype, options):
    x = varied(6, 70, dtype=dtype)
    assert_same_bytes(mx.quantize(x.npu(), DUAL, **options).to("cpu"), on_host(x, **options))
    with mx.backend("npu"), pytest.raises(mx.CapabilityError):
        mx.quantize(x.npu(), DUAL, **options)


def test_a_run_whose_global_scale_is_subnormal_becomes_nan():
    x = torch.tensor([[2.0**-124] * 32, [2.0**-123] * 32], dtype=BF16)
    values = mx.dequantize(mx.quantize(x.npu(), DUAL)).cpu()
    assert values[0].isnan().all() and torch.equal(values[1], x[1])
    with mx.backend("emulated"):
        assert_equal(mx.dequantize(mx.quantize(x.npu(), DUAL)).cpu(), x)


def operand(*shape, axis, flipped=False, groups=None):
    if flipped:
        return on_host(varied(*shape).mT.contiguous(), -3 - axis, groups=groups).mT
    return on_host(varied(*shape), axis, groups=groups)


def products(a, b, calls, bias=None, dtype=BF16):
    """How many native products it takes."""
    calls.clear()
    found = mx.matmul(a.to("npu"), b.to("npu"), None if bias is None else bias.npu(), dtype)
    with reference:
        close(found.cpu(), mx.matmul(a, b, bias, dtype))
    return calls.kernels.names.count(PRODUCT)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 4, 3), (5, 602, 24), (3, 1024, 17)])
def test_products_in_any_orientation(m, k, n, calls):
    for left, right in itertools.product((False, True), repeat=2):
        a, b = operand(m, k, axis=-1, flipped=left), operand(k, n, axis=-2, flipped=right)
        assert products(a, b, calls) == products(a, b, calls, varied(n).half(), torch.float16) == 1


def test_batches_tiles_and_grouped_rows(calls):
    a, b = operand(2, 6, 576, axis=-1), operand(2, 576, 8, axis=-2, flipped=True)
    assert (products(a, b[1], calls), products(a, b, calls)) == (1, 2)
    assert products(operand(6, 576, axis=-1, groups=GROUPS), b[0], calls) == 1
    for c0 in (32, 64):
        assert products(*(mx.to_layout(q[0], mx.NZ.replace(c0=c0)) for q in (a, b)), calls) == 1


def test_what_the_product_cannot_take_is_emulated(calls):
    a, b = operand(6, 64, axis=-1), operand(64, 8, axis=-2)
    with reference:
        others = [mx.quantize(varied(6, 64), f) for f in (mx.mxfp4, DUAL.replace(outer=64))]
    assert products(a, b, calls, dtype=torch.float32) == products(a, b, calls, varied(6, 8)) == 0
    assert not any(products(other, b, calls) for other in [*others, varied(6, 64, dtype=BF16)])
    for k, n in ((33, 8), (2, 8), (64, 1)):
        assert products(operand(6, k, axis=-1), operand(k, n, axis=-2), calls) == 0


@pytest.mark.parametrize("device", ["npu", "cpu"])
@pytest.mark.parametrize("flipped", [False, True])
def test_a_prepared_weight_is_used_as_it_is(device, flipped, calls):
    x, w, dy = (varied(*shape, dtype=BF16) for shape in ((5, 640), (640, 576), (5, 576)))
    w, there = (t.mT.contiguous().mT if flipped else t for t in (w, w.to(device)))

    def step(x, weight, dy):
        y = mx.project(x.requires_grad_(), weight, None, RECIPE)
        return y.detach(), *torch.autograd.grad(y, x, dy)

    with reference:
        wanted = step(x.clone(), mx.prepare(w, RECIPE), dy)
    with mx.backend("reference" if device == "cpu" else None):
        prepared = mx.prepare(there, RECIPE)
    arguments = x.npu(), prepared.to("npu") if device == "cpu" else prepared, dy.npu()
    calls.clear()
    found = step(*arguments)
    assert calls.kernels.names == [QUANTIZER, PRODUCT] * 2 and not calls.reads
    assert all(call.numel == 1 for call in calls.aten)
    for ours, theirs in zip(found, wanted, strict=True):
        close(ours.cpu(), theirs)


def test_a_frozen_layer_casts_its_weight_once(calls):
    layer = mx.nn.convert(torch.nn.Sequential(torch.nn.Linear(576, 8).bfloat16().npu()), RECIPE, frozen=True)
    layer.load_state_dict(copy.deepcopy(layer.state_dict()))
    x = varied(5, 576, dtype=BF16).npu()
    calls.clear()
    layer(x)
    assert calls.kernels.names == [QUANTIZER, PRODUCT]


def test_a_tiled_weight_keeps_its_values_wherever_it_goes():
    w = varied(70, 600, dtype=BF16)
    q = mx.prepare(w.npu().mT, RECIPE).forward
    for twin in (q, copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert_same_bytes(mx.to_layout(home(twin), mx.ND), on_host(w).mT)


def test_transforms():
    x, w = varied(2, 5, 576, dtype=BF16).npu(), varied(8, 576, dtype=BF16).npu().mT
    prepared = mx.prepare(w, RECIPE)
    wanted = mx.project(x, prepared, None, RECIPE).cpu()
    for stage, weight in itertools.product((jit, mx.vmap), (w, prepared)):
        assert_equal(stage(lambda x, weight=weight: mx.project(x, weight, None, RECIPE))(x).cpu(), wanted)
