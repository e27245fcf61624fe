"""The transforms with each other, with torch's autograd and with the compiler."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import mxarray as mx
from tests.transforms.helpers import close, jit, normal, pull, same, tracked

GROUPS = mx.Groups.from_counts([2, 0, 3])

unusual = mx.custom_vjp(lambda x, w: x @ w[0])
unusual.defvjp(
    lambda x, w: (x @ w[0], (mx.quantize(x, mx.mxfp4), w)),
    lambda saved, g: (7 * g @ saved[1][1].mT, (mx.dequantize(saved[0]).mT @ g).expand(3, -1, -1)),
)


def primitives(x, w):
    rows, columns = mx.quantize_many(x, [(mx.mxfp8, -1), (mx.mxfp4, -2)], groups=GROUPS)
    weights = mx.quantize(w, mx.mxfp8, -2)
    return mx.grouped_matmul(rows, weights, GROUPS) + mx.matmul(mx.dequantize(columns), weights.to("cpu")[1])


LAYERS = {
    "custom": unusual,
    "primitives": primitives,
    "project": lambda x, w: mx.project(x, w, GROUPS),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    return LAYERS[request.param]


def inputs(*batch):
    return normal(*batch, 6, 32), normal(*batch, 3, 32, 4, seed=1), normal(*batch, 6, 4, seed=2)


def all_close(found, expected):
    for left, right in zip(found, expected, strict=True):
        close(left, right)


def loss_of(layer):
    return lambda x, w, g: (layer(x, w) * g).sum()


def by_grad(layer):
    return lambda x, w, g: (layer(x, w), *mx.grad(loss_of(layer), (0, 1))(x, w, g))


def by_value_and_grad(layer):
    def loss(tree, g):
        y = layer(tree["x"], tree["w"])
        return (y * g).sum(), y

    def run(x, w, g):
        (_, y), gradients = mx.value_and_grad(loss, has_aux=True)({"x": x, "w": w}, g)
        return y, gradients["x"], gradients["w"]

    return run


def by_vjp(layer):
    def run(x, w, g):
        y, pullback = mx.vjp(layer, x, w)
        return y, *pullback(g)

    return run


def by_jacrev(layer):
    def run(x, w, g):
        # Of two outputs only, since a primitive may compile one call for each.
        jacobians = torch.func.jacrev(lambda x, w: layer(x, w)[3, :2], (0, 1))(x, w)
        return layer(x, w), *[torch.tensordot(g[3, :2], jacobian, 1) for jacobian in jacobians]

    return run


def checkpointed(layer, reentrant):
    return lambda x, w: checkpoint(layer, x, w, use_reentrant=reentrant)


def test_the_custom_rule_is_the_one_used():
    x, w, g = inputs()
    _, dx, dw = pull(unusual, g, x, w)
    same((dx, dw[2]), (7 * g @ w[1].mT, mx.dequantize(mx.quantize(x, mx.mxfp4)).mT @ g))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("route", [by_grad, by_value_and_grad, by_vjp])
def test_functional_gradients_equal_backward(layer, route, compiled):
    x, w, g = inputs()
    run = jit(route(layer)) if compiled else route(layer)
    all_close(run(x, w, g), pull(layer, g, x, w))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
def test_jacrev(layer, compiled):
    x, w, _ = inputs()
    g = torch.zeros(6, 4)
    g[3, 1] = 1
    run = jit(by_jacrev(layer)) if compiled else by_jacrev(layer)
    all_close(run(x, w, g), pull(layer, g, x, w))


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda layer: layer, id="plain"),
        pytest.param(functools.partial(checkpointed, reentrant=False), id="checkpoint"),
        pytest.param(functools.partial(checkpointed, reentrant=True), id="reentrant checkpoint"),
        pytest.param(jit, id="jit"),
        pytest.param(lambda layer: jit(checkpointed(layer, False)), id="jit of checkpoint"),
        pytest.param(lambda layer: checkpointed(jit(layer), False), id="checkpoint of jit"),
    ],
)
def test_backward_twice_through_a_retained_graph(layer, wrap):
    x, w, g = inputs()
    out, dx, dw = pull(layer, g, x, w)
    x, w = tracked(x, w)
    y = wrap(layer)(x, w)
    y.backward(g, retain_graph=True)
    y.backward(g)
    all_close((y, x.grad, w.grad), (out, 2 * dx, 2 * dw))


def test_a_freed_graph_raises(layer):
    x, w, g = inputs()
    y = layer(*tracked(x, w))
    y.backward(g)
    with pytest.raises(RuntimeError, match="second time"):
        y.backward(g)


def one_by_one(layer, x, w, g, axes):
    """The stacked outputs and gradients of a loop over the examples."""
    rows = [
        pull(layer, g[i], x[i if axes[0] == 0 else 0], w[i if axes[1] == 0 else 0]) for i in range(len(g))
    ]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize(
    ("axes", "compiled"), [((0, 0), False), ((0, None), False), ((None, 0), False), ((0, None), True)]
)
@pytest.mark.parametrize("route", ["vmap of grad", "grad of vmap", "vmap then backward"])
def test_vmap_with_as_many_examples_as_groups(layer, axes, route, compiled):
    x, w, g = inputs(3)
    y, *gradients = one_by_one(layer, x, w, g, axes)
    x, w = (value if axis == 0 else value[0] for value, axis in zip((x, w), axes, strict=True))
    wrap = jit if compiled else lambda function: function
    if route == "vmap of grad":
        found = wrap(mx.vmap(by_grad(layer), (*axes, 0)))(x, w, g)
    else:
        gradients = [d if axis == 0 else d.sum(0) for d, axis in zip(gradients, axes, strict=True)]
        mapped = mx.vmap(layer, axes)
        found = wrap(by_grad(mapped))(x, w, g) if route == "grad of vmap" else pull(wrap(mapped), g, x, w)
    all_close(found, (y, *gradients))


def test_nested_vmap(layer):
    (x, _, _), (_, w, _), (_, _, g) = inputs(2), inputs(3), inputs(2, 3)
    rows = [one_by_one(layer, x[i : i + 1], w, g[i], (None, 0)) for i in range(2)]
    y, dx, dw = (torch.stack(column) for column in zip(*rows, strict=True))
    all_close(mx.vmap(mx.vmap(by_grad(layer), (None, 0, 0)), (0, None, 0))(x, w, g), (y, dx, dw))
    mapped = mx.vmap(mx.vmap(layer, (None, 0)), (0, None))
    all_close(pull(mapped, g, x, w), (y, dx.sum(1), dw.sum(0)))


def test_vmap_over_the_cotangent_alone(layer):
    x, w, g = inputs(3)
    found = mx.vmap(by_grad(layer), (None, None, 0))(x[0], w[0], g)
    all_close(found, one_by_one(layer, x, w, g, (None, None)))


def test_inference_mode(layer):
    x, w, _ = inputs()
    expected, (x, w) = layer(x, w), tracked(x, w)
    with torch.inference_mode():
        same(layer(x * 1, w), expected)
        close(jit(layer)(x * 1, w), expected)
        close(mx.vmap(layer, (0, None))(x[None], w)[0], expected)


def first_derivatives(layer, g):
    return mx.grad(lambda x, w: (layer(x, w).sin() * g).sum(), (0, 1))


def hvp_by_create_graph(layer, x, w, g, v):
    x, w = tracked(x, w)
    gradients = torch.autograd.grad((layer(x * 1, w * 1).sin() * g).sum(), (x, w), create_graph=True)
    return torch.autograd.grad(gradients, (x, w), v)


def hvp_by_grad(layer, x, w, g, v):
    def along(x, w):
        dx, dw = first_derivatives(layer, g)(x, w)
        return (dx * v[0]).sum() + (dw * v[1]).sum()

    return mx.grad(along, (0, 1))(x, w)


def hvp_by_jvp(layer, x, w, g, v):
    return mx.jvp(first_derivatives(layer, g), (x, w), v)[1]


@pytest.mark.parametrize("reentrant", [None, False], ids=["plain", "checkpoint"])
def test_create_graph_equals_grad_of_grad(layer, reentrant):
    (x, w, g), v = inputs(), (normal(6, 32, seed=3), normal(3, 32, 4, seed=4))
    wrapped = layer if reentrant is None else checkpointed(layer, reentrant)
    all_close(hvp_by_create_graph(wrapped, x, w, g, v), hvp_by_grad(layer, x, w, g, v))


@pytest.mark.parametrize("hvp", [hvp_by_grad, hvp_by_jvp])
def test_second_derivatives_with_vmap_outside_and_inside(layer, hvp):
    (x, w, g), v = inputs(2), (normal(2, 6, 32, seed=3), normal(2, 3, 32, 4, seed=4))
    rows = [hvp(layer, x[i], w[i], g[i], (v[0][i], v[1][i])) for i in range(2)]
    expected = [torch.stack(column) for column in zip(*rows, strict=True)]
    all_close(mx.vmap(functools.partial(hvp, layer))(x, w, g, v), expected)
    all_close(hvp(mx.vmap(layer), x, w, g, v), expected)


@pytest.mark.slow
@pytest.mark.parametrize("hvp", [hvp_by_grad, hvp_by_jvp])
def test_second_derivatives_under_jit(hvp):
    (x, w, g), v = inputs(), (normal(6, 32, seed=3), normal(3, 32, 4, seed=4))
    run = functools.partial(hvp, LAYERS["project"])
    all_close(jit(run)(x, w, g, v), run(x, w, g, v))


def test_create_graph_through_vmap_raises(layer):
    x, w, _ = inputs(2)
    (dx,) = torch.autograd.grad(mx.vmap(layer)(x.requires_grad_(), w).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="Take both derivatives with mx"):
        (dx.sum() + x.sum()).backward()


def test_a_stopped_gradient_may_be_used_in_a_loss(layer):
    x, w, g = inputs()
    first = mx.grad(loss_of(layer))
    same(mx.grad(lambda x: (x * mx.stop_gradient(first(x, w, g))).sum())(x), first(x, w, g))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_is_the_transpose_of_reverse_mode(layer, mode):
    (x, w, _), t = inputs(), normal(6, 32, seed=3)
    pullback = mx.vjp(lambda x: layer(x, w), x)[1]
    (expected,) = mx.vjp(lambda g: pullback(g)[0], normal(6, 4))[1](t)
    with mode():
        all_close(mx.jvp(lambda x: layer(x, w), (x,), (t,)), (layer(x, w), expected))
    with mode(), forward_ad.dual_level():
        close(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, t), w)).tangent, expected)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
def test_autocast_does_not_change_the_library_s_products(compiled):
    x, w, g = inputs()
    for layer in (LAYERS["project"], lambda x, w: mx.matmul(mx.quantize(x, mx.mxfp8), w[0])):
        expected = pull(layer, g, x, w)
        with torch.autocast("cpu", torch.bfloat16):
            same(pull(jit(layer) if compiled else layer, g, x, w), expected)


@pytest.mark.slow
def test_vmap_of_grad_under_inductor():
    x, w, g = inputs(2)
    run = mx.vmap(by_vjp(LAYERS["project"]))
    same(mx.jit(run)(x, w, g), run(x, w, g))
