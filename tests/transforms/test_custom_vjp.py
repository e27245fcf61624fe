"""The contract of custom_vjp. Every rule differs from the true derivative, so a dropped rule shows."""

import collections
import functools

import pytest
import torch

import mxarray as mx
from tests.transforms.helpers import jit, normal, same, saved_tensors, with_rules

Pair = collections.namedtuple("Pair", "first second")


def full(value, like):
    return torch.full(like.shape, float(value), dtype=like.dtype)


def test_the_forward_rule_runs_only_when_a_gradient_is_wanted():
    f = mx.custom_vjp(lambda x: x + 1)
    f.defvjp(lambda x: (x + 2, None), lambda _, g: (7 * g,))
    x = torch.zeros(1, requires_grad=True)
    assert f(x).item() == 2
    assert f(x.detach()).item() == 1
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert f(x).item() == 1


def test_it_keeps_the_name_and_docstring():
    @mx.custom_vjp
    def clip(x):
        """Clips."""

    assert (clip.__name__, clip.__doc__) == ("clip", "Clips.")


def test_pytree_arguments_outputs_and_residuals():
    def function(tree, scale):
        return {"sum": tree["a"] + tree["rest"][0].first, "scaled": [tree["a"] * scale, 3]}

    def forward(tree, scale):
        return function(tree, scale), {"a": tree["a"], "plain": ("text", None, scale)}

    def backward(saved, g):
        assert saved["plain"] == ("text", None, 2.0)
        assert g["scaled"][1] is None
        return {"rest": [Pair(5 * g["sum"], None)], "a": saved["a"] * g["scaled"][0]}, None

    f = mx.custom_vjp(function)
    f.defvjp(forward, backward)
    a, b, c = (normal(3, seed=seed, grad=True) for seed in range(3))
    out = f({"a": a, "rest": [Pair(b, c)]}, 2.0)
    assert out["scaled"][1] == 3
    (out["sum"] + 3 * out["scaled"][0]).sum().backward()
    same((a.grad, b.grad), (3 * a.detach(), full(5, b)))
    assert c.grad is None


def test_keywords_and_defaults_reach_the_rules_by_position():
    f = mx.custom_vjp(lambda x, gain=3.0, shift=0.0: x + shift, nondiff_argnums=(1, 2))
    f.defvjp(lambda x, gain, shift: (x + shift, None), lambda gain, shift, _, g: (gain * g + shift,))
    x = normal(2)
    for call, slope in ((f, 3), (lambda x: f(x, shift=1.0), 4), (lambda x: f(gain=5.0, x=x), 5)):
        same(mx.grad(lambda x, call=call: call(x).sum())(x), full(slope, x))


def test_a_keyword_only_argument_is_refused():
    f = with_rules(lambda x, *, gain=2.0: gain * x, lambda _, g: (7 * g,))
    assert f(torch.ones(())).item() == 2
    with pytest.raises(TypeError, match="gain can only be a keyword"):
        f(torch.ones(()), gain=3.0)


@pytest.mark.parametrize("function", [torch.round, functools.partial(torch.clamp, min=0), torch.nn.ReLU()])
def test_any_callable_can_be_wrapped(function):
    f, x = with_rules(function, lambda _, g: (7 * g,)), normal(3)
    same(mx.value_and_grad(lambda x: f(x).sum())(x), (function(x).sum(), full(7, x)))


def test_nondiff_arguments_may_be_functions_tensors_and_records():
    def backward(activation, gain, format, _, g):
        assert format == mx.mxfp4
        return (activation(gain) * g,)

    f = with_rules(lambda activation, x, gain, format: activation(x), backward, nondiff_argnums=(3, 0, 2))
    x, gain = normal(3, grad=True), normal(3, seed=1, grad=True)
    f(torch.exp, x, gain, mx.mxfp4).sum().backward()
    same(x.grad, gain.exp().detach())
    assert gain.grad is None


def test_integer_tensors_groups_and_records_need_no_cotangent():
    f = with_rules(lambda x, *_: (x + 1, x.argmax()), lambda _, g: (7 * g[0], g[1], None, None))
    x = normal(3, grad=True)
    y, position = f(x, torch.arange(3), mx.Groups.from_counts([3]), mx.recipes.mxfp8)
    y.sum().backward()
    same((x.grad, position), (full(7, x), x.argmax()))


@pytest.mark.parametrize("wanted", [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("route", ["backward", "grad", "grad of vmap"])
def test_needs_grad(wanted, route):
    seen = []

    def forward(needs, a, gain, b):
        seen.append(needs)
        return a + b, None

    def backward(needs, gain, _, g):
        seen.append(needs)
        return gain * g, gain * g

    f = mx.custom_vjp(lambda a, gain, b: a + b, nondiff_argnums=(1,))
    f.defvjp(forward, backward, needs_grad=True)

    def loss(a, b):
        run = mx.vmap(f, (0, None, 0)) if route == "grad of vmap" else f
        return run(a, 7.0, b).sum()

    args = [normal(3, grad=flag and route == "backward") for flag in wanted]
    chosen = tuple(i for i in (0, 1) if wanted[i])
    if route == "backward":
        gradients = torch.autograd.grad(loss(*args), [args[i] for i in chosen])
    else:
        gradients = mx.grad(loss, chosen)(*args)
    assert seen == [wanted, wanted]
    same(gradients, [full(7, args[i]) for i in chosen])


def test_an_unused_output_has_a_zero_cotangent():
    def backward(_, g):
        same(g[1], torch.zeros(2, dtype=torch.bfloat16))
        return (7 * g[0],)

    x = normal(3, grad=True)
    with_rules(lambda x: (x + 1, x[:2].bfloat16()), backward)(x)[0].sum().backward()
    same(x.grad, full(7, x))


def test_a_tensor_returned_twice_has_two_cotangents():
    x = normal(3, grad=True)
    first, second = with_rules(lambda x: (x + 1,) * 2, lambda _, g: (10 * g[0] + g[1],))(x)
    (first + 2 * second).sum().backward()
    same(x.grad, full(12, x))


def test_a_tensor_passed_twice_gets_both_cotangents():
    x = normal(3, grad=True)
    with_rules(torch.add, lambda _, g: (10 * g, g))(x, x).sum().backward()
    same(x.grad, full(11, x))


def test_a_captured_tensor_stays_out_of_the_graph_even_when_returned():
    x, constant = normal(3, grad=True), normal(3)
    with_rules(lambda x: constant, lambda _, g: (7 * g,))(x).sum().backward()
    same(x.grad, full(7, x))
    assert not constant.requires_grad


@pytest.fixture
def exponential():
    """Saves its output and its input."""

    def forward(x):
        y = x.exp()
        return y, (x, y)

    f = mx.custom_vjp(torch.exp)
    f.defvjp(forward, lambda saved, g: (g * (saved[0] + saved[1]),))
    return f


def test_a_residual_may_be_an_output(exponential):
    x = normal(3, grad=True)
    exponential(x).sum().backward()
    same(x.grad, (x + x.exp()).detach())


@pytest.mark.parametrize("changed", [0, 1], ids=["input", "output"])
def test_changing_a_residual_in_place_is_detected(exponential, changed):
    x = normal(3, grad=True) * 1
    y = exponential(x)
    (x, y)[changed].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("function", [lambda x: x + 1, lambda x: x, lambda x: (x + 1).view(3)])
def test_an_output_may_be_changed_in_place(function):
    x = normal(3, grad=True)
    with_rules(function, lambda _, g: (7 * g,))(x * 1).mul_(2).sum().backward()
    same(x.grad, full(14, x))


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[:], torch.detach], ids=["same", "view", "detached"]
)
@pytest.mark.parametrize("stage", [lambda f: f, mx.vmap, jit], ids=["eager", "vmap", "jit"])
def test_changing_an_output_never_changes_an_input(view, stage):
    clip_gradient = with_rules(view, lambda _, g: (g.clamp(-0.5, 0.5),))
    w = torch.tensor([[-1.0, 2.0]], requires_grad=True)
    stage(lambda w: clip_gradient(w).relu_())(w).sum().backward()
    assert (w.tolist(), w.grad.tolist()) == ([[-1, 2]], [[0, 0.5]])


def test_changing_an_output_changes_neither_another_nor_a_captured_parameter():
    x, captured = normal(3, grad=True), torch.ones(3, requires_grad=True)
    first, second, third = with_rules(lambda x: (*(x + 1,) * 2, captured[:]), lambda _, g: (g[0],))(x)
    first.zero_(), third.zero_()
    same((second, captured), (x + 1, torch.ones(3)))


def test_a_new_output_is_not_copied():
    made = []
    y = with_rules(lambda x: made.append(x + 1) or made[0], lambda _, g: (g,))(normal(3, grad=True))
    assert y.data_ptr() == made[0].data_ptr()


def test_tensor_hooks_see_and_change_cotangents(exponential):
    x, seen = torch.zeros(3, requires_grad=True), []
    y = exponential(x)
    y.register_hook(lambda g: 5 * g)
    x.register_hook(seen.append)
    y.sum().backward()
    same(seen, [full(5, x)])


def test_a_quantized_residual_is_saved_as_codes_and_scales():
    f = mx.custom_vjp(torch.sin)
    f.defvjp(lambda x: (x.sin(), mx.quantize(x, mx.mxfp4)), lambda q, g: (g * mx.dequantize(q),))
    x = normal(2, 64, grad=True)
    with saved_tensors() as saved:
        y = f(x)
    assert [(t.dtype, t.shape) for t in saved if t.ndim] == [(torch.uint8, (2, 32)), (torch.uint8, (2, 2))]
    y.sum().backward()
    same(x.grad, mx.dequantize(mx.quantize(x.detach(), mx.mxfp4)))


def test_quantized_arguments_and_outputs_have_plain_cotangents():
    encode = with_rules(lambda x: mx.quantize(x, mx.mxfp4).mT, lambda _, g: (3 * g.mT,))
    keep = with_rules(lambda q: {"q": q}, lambda _, g: (5 * g["q"],))
    decode = with_rules(lambda q: mx.dequantize(q), lambda _, g: (7 * g,))
    x, g = normal(2, 33, grad=True), normal(33, 2, seed=1)
    decode(keep(encode(x))["q"]).backward(g)
    same(x.grad, 3 * (5 * (7 * g)).mT)


def test_rules_may_call_other_rules_and_vjp():
    inner = with_rules(torch.sin, lambda _, g: (7 * g,))
    outer = mx.custom_vjp(inner)
    outer.defvjp(lambda x: (inner(x), x), lambda x, g: mx.vjp(inner, x)[1](2 * g))
    x = normal(3, grad=True)
    outer(x).sum().backward()
    same((x.grad, mx.grad(lambda x: outer(x).sum())(x.detach())), (full(14, x),) * 2)


def test_a_cotangent_is_cast_to_its_argument():
    x = normal(3, dtype=torch.bfloat16, grad=True)
    with_rules(lambda x: x.float(), lambda _, g: (7 * g,))(x).sum().backward()
    same(x.grad, full(7, x))


def test_the_backward_rule_runs_under_the_autocast_of_the_forward_pass():
    f = mx.custom_vjp(torch.matmul)
    f.defvjp(lambda x, w: (x @ w, w), lambda w, g: (2 * g @ w.mT, None))
    x, w = normal(2, 4, grad=True), normal(4, 3, seed=1)
    with torch.autocast("cpu", torch.bfloat16):
        y = f(x, w)
    y.sum().backward()
    same(x.grad, (full(2, y) @ w.bfloat16().mT).float())
    y = f(x, w)
    with torch.autocast("cpu", torch.bfloat16):
        (dx,) = torch.autograd.grad(y.sum(), x)
    same(dx, full(2, y) @ w.mT)


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda g: g, r"tuple with one cotangent for each of its 2 .* got 'Tensor\[3\]'"),
        (lambda g: (g,), "each of its 2 differentiable arguments"),
        (lambda g: (g, None, None), "each of its 2 differentiable arguments"),
        (lambda g: (g[:2], None), r"argument 0 .* 'Tensor\[3\]', got 'Tensor\[2\]'"),
        (lambda g: (g.expand(2, 3), None), r"argument 0 .* got 'Tensor\[2, 3\]'"),
        (lambda g: (g.long(), None), "argument 0 .* in floating point"),
        (lambda g: (0.0, None), "argument 0 must be None or"),
        (lambda g: ((g,), None), "argument 0 must be None or"),
        (lambda g: (mx.quantize(g, mx.mxfp8), None), r"got 'QuantizedTensor\[3\]'"),
        (lambda g: (g, g), r"argument 1 .* \{'a': \['Tensor\[3\]'\]\}, got 'Tensor\[3\]'"),
        (lambda g: (g, {"b": [g]}), r"argument 1 .* got \{'b'"),
        (lambda g: (g, {"a": [g, g]}), "argument 1"),
    ],
)
def test_malformed_cotangents_are_refused(backward, message):
    x = normal(3, grad=True)
    y = with_rules(lambda x, tree: x + tree["a"][0], lambda _, g: backward(g))(x, {"a": [x]})
    with pytest.raises(TypeError, match=message):
        y.sum().backward()


def test_malformed_definitions_are_refused():
    x, f = normal(2, grad=True), mx.custom_vjp(torch.sin)
    with pytest.raises(RuntimeError, match="sin: this custom_vjp has no rules"):
        f(x)
    with pytest.raises(TypeError, match="needs two functions"):
        f.defvjp(torch.sin, None)
    f.defvjp(torch.sin, lambda _, g: (g,))
    with pytest.raises(TypeError, match=r"must return \(output, residuals\)"):
        f(x)
    with pytest.raises(TypeError, match="needs a function"):
        mx.custom_vjp(3)
    with pytest.raises(TypeError, match="nondiff_argnums must be a tuple"):
        mx.custom_vjp(torch.sin, 0)
    with pytest.raises(ValueError, match="nondiff_argnums must be from 0 to 0"):
        with_rules(torch.sin, lambda _, g: (g,), nondiff_argnums=(1,))(x)
