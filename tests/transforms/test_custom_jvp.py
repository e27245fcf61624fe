"""The contract of custom_jvp and jvp. Every rule differs from the true derivative."""

import pytest
import torch

import mxarray as mx
from tests.transforms.helpers import close, jit, normal, pull, same


@mx.custom_jvp
def sine(x, gain=7.0):
    return x.sin()


@sine.defjvp
def sine_jvp(primals, tangents):
    assert tangents[1] is None
    return sine(*primals), primals[1] * primals[0] * tangents[0]


@pytest.mark.parametrize("stage", [lambda f: f, mx.vmap, jit], ids=["eager", "vmap", "jit"])
def test_one_rule_serves_both_modes(stage):
    x, v = normal(2, 3), normal(2, 3, seed=1)
    for out, derivative in (
        stage(lambda x, v: mx.jvp(sine, (x,), (v,)))(x, v),
        stage(lambda x, v: (sine(x), mx.grad(lambda x: (sine(x) * v).sum())(x)))(x, v),
        pull(stage(lambda x: sine(x)), v, x),
    ):
        close(out, x.sin())
        close(derivative, 7 * x * v)


def test_trees_integers_and_quantized_tensors():
    def function(tree, index):
        return {"q": mx.quantize(mx.dequantize(tree["q"]) + tree["shift"], mx.mxfp4), "index": index}

    rule = mx.custom_jvp(function)
    rule.defjvp(lambda p, t: (rule(*p), {"q": 3 * t[0]["q"] + 5 * t[0]["shift"], "index": t[1]}))
    x, v = normal(2, 32), normal(2, 32, seed=1)

    def layer(x):
        return mx.dequantize(rule({"q": mx.quantize(x, mx.mxfp8), "shift": v}, torch.arange(2))["q"])

    same((mx.jvp(layer, (x,), (v,))[1], pull(layer, v, x)[1]), (3 * v, 3 * v))


def test_a_tangent_of_none_is_zero():
    rule, x = mx.custom_jvp(torch.sin), normal(3)
    rule.defjvp(lambda p, t: (rule(*p), None))
    same((mx.jvp(rule, (x,), (x,))[1], pull(rule, x, x)[1]), (0 * x, 0 * x))


def test_writing_to_an_output_leaves_the_tangent_of_the_input():
    rule, x = mx.custom_jvp(lambda x: x), normal(3)
    rule.defjvp(lambda p, t: (p[0], t[0]))
    same(mx.jvp(lambda x: rule(x).mul_(2) + x, (x,), (torch.ones(3),))[1], torch.full((3,), 3.0))


@pytest.mark.parametrize(
    ("jvp", "message"),
    [
        (lambda p, t: t[0], r"must return \(output, tangent\)"),
        (lambda p, t: (p[0], t), "the tangent of the output must be None or have its structure"),
        (lambda p, t: (p[0], t[0][:2]), r"'Tensor\[3\]', got 'Tensor\[2\]'"),
        (lambda p, t: (p[0][:2], t[0][:2]), r"the function's output, .* \[\(3,\)\], got \[\(2,\)\]"),
    ],
)
@pytest.mark.parametrize("run", [lambda f, x: mx.jvp(f, (x,), (x,)), lambda f, x: pull(f, x, x)])
def test_malformed_rules_are_refused(jvp, message, run):
    rule = mx.custom_jvp(torch.sin)
    rule.defjvp(jvp)
    with pytest.raises(TypeError, match=message):
        run(rule, normal(3))


def test_malformed_calls_are_refused():
    x = normal(32)
    with pytest.raises(RuntimeError, match=r"sin: this custom_jvp has no rules yet. Call .defjvp"):
        mx.custom_jvp(torch.sin)(x)
    with pytest.raises(TypeError, match="defjvp: needs a function"):
        mx.custom_jvp(torch.sin).defjvp(None)
    for primals, tangents, message in [
        (x, x, "must be tuples"),
        ((x,), (x, x), "structure of primals"),
        ((x,), (x[:2],), "shape and dtype of its primal"),
        ((x,), (x.double(),), "shape and dtype of its primal"),
        ((mx.quantize(x, mx.mxfp8),), (x[:2],), "shape and dtype of its primal"),
    ]:
        with pytest.raises(TypeError, match=f"jvp: .*{message}"):
            mx.jvp(torch.sin, primals, tangents)
