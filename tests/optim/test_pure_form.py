"""`mx.optim.adamw`, and weights without a master copy."""

import copy

import pytest
import torch

import mxarray as mx
from tests.optim.runs import SHAPES, advance, assert_same


def gradients(params):
    return {name: torch.randn(param.shape) for name, param in params.items()}


def mixed():
    torch.manual_seed(0)
    w = torch.randn(64, 96)
    return {
        "plain": w,
        "half": w.bfloat16(),
        "bias": w[0].clone(),
        "packed": mx.quantize(w, mx.mxfp8, axis=-2),
    }


def test_unquantized_it_is_torch_with_a_schedule_and_a_mask():
    params = {str(shape): torch.randn(shape) for shape in SHAPES}
    theirs = {name: torch.nn.Parameter(param.clone()) for name, param in params.items()}
    groups = [{"params": [p], "weight_decay": 0.2 * (p.ndim > 1)} for p in theirs.values()]
    oracle = torch.optim.AdamW(groups, lr=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(oracle, lambda count: 1 / (1 + count))
    optimizer = mx.optim.adamw(
        lambda count: 0.1 / (1 + count),
        weight_decay=0.2,
        mask=lambda params: {name: p.ndim > 1 for name, p in reversed(params.items())},
        moments=None,
    )
    state = optimizer.init(params)
    for _ in range(5):
        grads = gradients(params)
        for name, param in theirs.items():
            param.grad = grads[name]
        oracle.step()
        scheduler.step()
        params, state = advance(optimizer, params, state, grads)
    torch.testing.assert_close(params, theirs)


def test_both_forms_give_the_same_bits():
    params = {name: param for name, param in mixed().items() if name != "packed"}
    theirs = [torch.nn.Parameter(param.clone()) for param in params.values()]
    optimizer, stateful = mx.optim.adamw(1e-3, weight_decay=0.01), mx.optim.AdamW(theirs)
    state = optimizer.init(params)
    for _ in range(3):
        grads = {name: torch.randn_like(param) for name, param in params.items()}
        for param, grad in zip(theirs, grads.values(), strict=True):
            param.grad = grad
        stateful.step()
        params, state = advance(optimizer, params, state, grads)
    assert_same(params, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"moments": "4bit", "eco": True}])
def test_it_is_pure_compiles_once_and_resumes_from_a_file(options, tmp_path):
    optimizer, graphs = mx.optim.adamw(lambda count: 0.01 * count.clamp(max=2), **options), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = mx.jit(lambda *args: advance(optimizer, *args), backend=counting)
    params = {name: mixed()[name] for name in (["packed"] if options else ["plain", "half"])}
    pair = params, optimizer.init(params)
    for _ in range(3):
        grads, before = gradients(params), copy.deepcopy(pair)
        mx.save(tmp_path / "run.safetensors", pair)
        expected = advance(optimizer, *mx.load(tmp_path / "run.safetensors"), grads)
        assert_same(advance(optimizer, *pair, grads), expected)
        assert_same(pair, before)
        pair = compiled(*pair, grads)
        assert_same(pair, expected)
    assert len(graphs) == 1 and pair[1]["count"] == 3


def test_vmap_steps_an_ensemble():
    optimizer, params, grads = mx.optim.adamw(0.1), torch.randn(2, 64, 64), torch.randn(2, 64, 64)

    def once(w, g):
        return advance(optimizer, w, optimizer.init(w), g)[0]

    assert_same(list(mx.vmap(once)(params, grads)), list(map(once, params, grads)))


def test_eco_with_the_previous_error_reproduces_master_weights():
    """Injecting `previous / rate - error / (b1 * rate)` is exact. ECO takes `error` for `previous`.

    A huge eps and step count make Adam SGD with momentum, whose master weights torch provides.
    """
    torch.manual_seed(0)
    rate, b1, eps, targets = 0.01, 0.9, 2.0**40, 1.5 + torch.randn(256) / 10
    optimizer = mx.optim.adamw(
        rate * eps, b1, eps=eps, weight_decay=0, moments=None, rounding="nearest", eco=True
    )
    master = torch.ones(256, dtype=torch.float64, requires_grad=True)
    oracle = torch.optim.SGD([master], lr=rate * (1 - b1), momentum=b1)
    # The block's last value stays at 3, which fixes the grid at 1/8.
    format, moves = mx.Format(mx.int6, 256), (torch.arange(256) < 255).float()
    master.data[-1] = 3
    weight = mx.quantize(master.detach().float(), format)
    state, previous = optimizer.init(weight) | {"count": torch.tensor(10**6)}, 0
    for _ in range(200):
        before = mx.dequantize(weight)
        grad = (before - targets) * moves
        unrounded = before - rate * (b1 * state["mu"] + (1 - b1) * grad)
        weight, state = advance(optimizer, weight, state, grad)
        error = unrounded - mx.dequantize(weight)
        state["mu"], previous = state["mu"] + (previous - error) / rate, error
        master.grad = grad.double()
        oracle.step()
        torch.testing.assert_close(unrounded, master.detach().float(), rtol=0, atol=1e-4)
    assert (mx.dequantize(weight) * 8 % 1 == 0).all() and (master[:-1] > 1.1).all()


def fit(format, steps=200, **options):
    """The relative error after descending to targets that are 3 times as large as the start."""
    torch.manual_seed(0)
    targets = torch.randn(32, 128)
    weight = mx.quantize(torch.randn(32, 128) / 3, format)
    optimizer = mx.optim.adamw(0.02, b2=0.9, weight_decay=0, **options)
    state = optimizer.init(weight)
    for _ in range(steps):
        weight, state = advance(optimizer, weight, state, mx.dequantize(weight) - targets)
    rounded = mx.dequantize(mx.quantize(targets, format))
    return float((mx.dequantize(weight) - targets).square().sum() / (rounded - targets).square().sum())


@pytest.mark.slow
@pytest.mark.parametrize("format", [mx.mxfp8, mx.nvfp4], ids=repr)
def test_quantized_weights_reach_their_targets_unless_rounded_to_nearest(format):
    assert fit(format, rounding="nearest") > 30
    assert fit(format) < 10
    assert fit(format, eco=True) < 16  # NVFP4 ends between 9 and 13, depending on the seed and the CPU


@pytest.mark.parametrize("format", [mx.mxfp4, mx.nvfp4, mx.Format(mx.int4, 32, torch.bfloat16)], ids=repr)
def test_the_largest_weight_of_a_block_grows_by_small_steps(format):
    values = torch.full((256, 256), 1.5)
    values[0, 0] = 6  # holds a global scale still
    weight, optimizer = mx.quantize(values, format), mx.optim.adamw(2e-3, weight_decay=0)
    grad = -(torch.arange(256) % 32 == 16).float().expand(256, 256)
    new, state = weight, optimizer.init(weight)
    for _ in range(40):
        new, state = advance(optimizer, new, state, grad)
    moved = (mx.dequantize(new) - mx.dequantize(weight))[1:, 16::32].mean()
    assert moved == pytest.approx(40 * 2e-3, rel=0.25)


WEIGHTS = [
    lambda w: mx.quantize(w.bfloat16(), mx.mxfp4, axis=-2).mT,
    lambda w: mx.to_scale_layout(mx.to_layout(mx.quantize(w, mx.mxfp8), mx.NZ), "paired"),
    lambda w: mx.quantize(w, mx.mxfp8, axis=-2, groups=mx.Groups.from_counts([20, 0, 50])),
    lambda w: mx.quantize(w, mx.per_axis(mx.int8), symmetric=False),
    lambda w: mx.quantize(w, mx.mxfp8, scale_rule="round_up")[:3],
    lambda w: mx.quantize(w, mx.nvfp4_2d),
    lambda w: mx.quantize(w, mx.per_block(mx.nf4, 64)),
    lambda w: mx.quantize(w[0], mx.per_tensor(mx.e4m3)),
]


@pytest.mark.parametrize("make", WEIGHTS, ids=range(len(WEIGHTS)))
def test_a_weight_keeps_its_form_and_stays_put_at_a_rate_of_zero(make):
    torch.manual_seed(0)
    weight, optimizer = make(torch.randn(70, 90)), mx.optim.adamw(0.0, eco=True, rounding="nearest")
    new, state = advance(optimizer, weight, optimizer.init(weight), torch.randn(weight.shape))
    assert repr(new) == repr(weight) and new.transposed == weight.transposed and new.nbytes == weight.nbytes
    torch.testing.assert_close(mx.dequantize(new), mx.dequantize(weight), rtol=1e-5, atol=1e-5)
    assert (state["mu"] if isinstance(state["mu"], torch.Tensor) else state["mu"].scales).isfinite().all()


def test_bad_calls_are_refused():
    optimizer, params = mx.optim.adamw(0.1), mixed()
    state, grads = optimizer.init(params), gradients(params)
    calls = {
        "The order is update": lambda: optimizer.update(grads, params, state),
        "grads must have the structure": lambda: optimizer.update([grads], state, params),
        "needs such a gradient": lambda: optimizer.update(grads | {"bias": torch.ones(1)}, state, params),
        "that made the state": lambda: mx.optim.adamw(0.1, moments="4bit").update(grads, state, params),
        "must return one number": lambda: mx.optim.adamw(lambda _: [1]).update(grads, state, params),
        "mask must hold": lambda: mx.optim.adamw(0.1, mask=grads).update(grads, state, params),
        "must be float32": lambda: optimizer.init([torch.arange(3)]),
        "needs a QuantizedTensor": lambda: mx.optim.apply_updates(params, grads),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
