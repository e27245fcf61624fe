"""grad, vjp, vmap and stop_gradient on the library's own values."""

import functools

import pytest
import torch

import mxarray as mx
from tests.transforms.helpers import close, jit, normal, pull, same, with_rules

COUNTS = torch.tensor([[2, 0, 3], [0, 6, 0], [1, 1, 1]])


@pytest.fixture(params=["eager", "jit"])
def stage(request):
    return jit if request.param == "jit" else lambda function: function


def encode(x):
    return mx.quantize(x, mx.mxfp4)


def test_grad_takes_argnums_keywords_and_aux():
    def loss(a, b, gain):
        return gain * (a * b).sum(), {"q": encode(a)}

    a, b = normal(3), normal(3, seed=1)
    gradients, aux = mx.grad(loss, (1, 0), has_aux=True)(a, b, gain=2)
    same((*gradients, aux["q"].data), (2 * a, 2 * b, encode(a).data))
    same(mx.value_and_grad(torch.dot, -1)(a, b), (a @ b, a))


def test_a_quantized_argument_is_a_constant():
    q, w = encode(normal(2, 32)), normal(32, 3)
    close(mx.grad(lambda q, w: (q @ w).sum(), 1)(q, w), mx.dequantize(q).mT @ torch.ones(2, 3))


def test_a_quantized_variable_has_a_plain_gradient(stage):
    def loss(tree, w):
        return (mx.matmul(tree["q"], w) * tree["gain"]).square().sum()

    q, w, gain = encode(normal(2, 32)), normal(32, 3), normal(3)
    tree, plain = ({"q": x, "unused": x, "gain": gain} for x in (q, mx.dequantize(q)))
    # A quantized operand and a plain one go to different GEMMs, which add in different orders.
    agree = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
    agree(stage(mx.grad(loss))(tree, w), mx.grad(loss)(plain, w))
    agree(
        stage(lambda tree: mx.vjp(loss, tree, w)[1](torch.tensor(1.0)))(tree), mx.grad(loss, (0, 1))(plain, w)
    )
    agree(mx.jvp(loss, (tree, w), (plain, w)), mx.jvp(loss, (plain, w), (plain, w)))


def test_quantized_variables_under_vmap_and_a_second_derivative():
    def loss(q):
        return mx.dequantize(q).pow(3).sum()

    q = encode(normal(2, 3, 32))
    close(mx.vmap(mx.grad(loss))(q), 3 * mx.dequantize(q).square())
    close(mx.grad(lambda q: mx.grad(loss)(q).sum())(q), 6 * mx.dequantize(q))
    with pytest.raises(TypeError, match="grad: a prepared weight is frozen"):
        mx.grad(lambda w: mx.project(normal(2, 32), w).sum())(mx.prepare(normal(32, 3)))


def test_vjp_of_quantized_outputs(stage):
    def run(x, g):
        out, pullback, aux = mx.vjp(lambda x: ((encode(x).mT, 2 * x), x + 1), x, has_aux=True)
        return mx.dequantize(out[0]), aux, *pullback((g.mT, g))

    x, g = normal(2, 33), normal(2, 33, seed=1)
    same(stage(run)(x, g), (mx.dequantize(encode(x)).mT, x + 1, 3 * g))


def test_vjp_of_a_stopped_quantized_output_is_zero():
    x = normal(2, 32)
    same(mx.vjp(lambda x: mx.stop_gradient(encode(x)), x)[1](x), (torch.zeros(2, 32),))


def test_stop_gradient(stage):
    def run(x):
        tree = mx.stop_gradient({"q": encode(x), "x": x, "rest": (None, 2, mx.mxfp8)})
        return mx.dequantize(tree["q"]) + tree["x"] + tree["rest"][1] * mx.dequantize(encode(x))

    x, g = normal(2, 32), normal(2, 32, seed=1)
    same(pull(stage(run), g, x), (run(x), 2 * g))
    same(stage(mx.grad(lambda x: (run(x) * g).sum()))(x), 2 * g)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_vmap_over_any_axis_of_a_source(axis):
    x = normal(3, 4, 33)
    q = mx.vmap(encode, axis)(x)
    expected = encode(x.movedim(axis, 0))
    assert q.shape == expected.shape
    same((q.data, q.scales), (expected.data, expected.scales))


@pytest.mark.parametrize("axis", [0, 1])
def test_quantized_tensors_leave_and_enter_vmap_with_their_gradient(stage, axis):
    def run(x):
        return mx.vmap(mx.dequantize, axis, axis)(mx.vmap(encode, axis, axis)(x))

    x, g = normal(3, 4, 33), normal(3, 4, 33, seed=1)
    same(pull(stage(run), g, x), (mx.dequantize(encode(x)), g))


def test_a_shared_quantized_tensor_sums_the_gradients_of_the_examples():
    x, w, g = normal(3, 2, 32), normal(4, 32, seed=1), normal(3, 2, 4, seed=2)
    found = pull(lambda w: mx.vmap(mx.matmul, (0, None))(x, encode(w).mT), g, w)[1]
    close(found, (g.mT @ x).sum(0))


def test_a_grouped_tensor_shares_its_split_among_as_many_examples_as_groups(stage):
    groups, x, w = mx.Groups.from_counts(COUNTS[0]), normal(3, 6, 32), normal(3, 32, 4, seed=1)
    q = mx.quantize(x, mx.mxfp8, groups=groups)
    found = stage(mx.vmap(lambda q: mx.grouped_matmul(q, w, groups)))(q)
    same(found, torch.stack([mx.grouped_matmul(q[i], w, groups) for i in range(3)]))


@pytest.mark.parametrize("axis", [-1, -2])
def test_grouped_tensors_leave_and_enter_vmap(axis):
    def quantize(x, counts):
        return mx.quantize(x, mx.mxfp8, axis, groups=mx.Groups.from_counts(counts))

    x = normal(3, 6, 32)
    rows = [pull(lambda x, c=c: mx.dequantize(quantize(x, c)), e, e) for e, c in zip(x, COUNTS, strict=True)]
    expected = [torch.stack(column) for column in zip(*rows, strict=True)]
    for decode in (mx.dequantize, mx.vmap(mx.dequantize)):
        same(pull(lambda x, decode=decode: decode(mx.vmap(quantize)(x, COUNTS)), x, x), expected)


def test_vmap_over_routings_and_keys(stage):
    def flip(x, axis, groups, key):
        return mx.quantize(x * (1 + key[0] % 7), mx.mxfp8, axis, groups=groups)

    recipe = mx.recipes.mxfp8.replace(wgrad=mx.Dot(flip, flip))
    x, w, keys = normal(6, 32), normal(3, 32, 4, seed=1), mx.random.split(mx.random.key(0), 3)

    def gradient(counts, key):
        groups = mx.Groups.from_counts(counts)
        return mx.grad(lambda w: mx.project(x, w, groups, recipe, key).sum())(w)

    expected = torch.stack([gradient(*example) for example in zip(COUNTS, keys, strict=True)])
    same(stage(mx.vmap(gradient))(COUNTS, keys), expected)


def test_vmap_over_routings_then_backward():
    def layer(x, w, counts):
        return mx.project(x, w, mx.Groups.from_counts(counts))

    x, w, g = normal(6, 32), normal(3, 32, 4, seed=1), normal(3, 6, 4, seed=2)
    found = pull(lambda x, w: mx.vmap(layer, (None, None, 0))(x, w, COUNTS), g, x, w)
    expected = pull(lambda x, w: torch.stack([layer(x, w, counts) for counts in COUNTS]), g, x, w)
    for left, right in zip(found, expected, strict=True):
        close(left, right)


def test_vmap_passes_none_and_records_through():
    x, w = normal(2, 6, 32), normal(32, 4, seed=1)
    found = mx.vmap(lambda *args: mx.project(args[0], w, *args[1:]))(x, None, mx.recipes.mxfp8)
    close(found, mx.project(x, w))


def test_vmap_over_no_examples():
    groups, w = mx.Groups.from_counts(COUNTS[0]), normal(3, 32, 4)
    y = mx.vmap(lambda x: mx.project(x, w, groups))(torch.zeros(0, 6, 32))
    assert y.shape == (0, 6, 4)


def test_vmap_refuses_axes_that_would_split_a_quantized_tensor():
    q = mx.quantize(normal(32, 32), mx.mxfp8, 0)
    for axis in (0, 1):
        with pytest.raises(ValueError, match="Map over the float source"):
            mx.vmap(mx.dequantize, axis)(q)
        with pytest.raises(ValueError, match="Map over the float source"):
            mx.vmap(lambda tree: mx.dequantize(tree["q"]), ({"q": axis},))({"q": q})
    with pytest.raises(ValueError, match="out_axes"):
        mx.vmap(encode, 0, -1)(normal(32, 32))
    with pytest.raises(ValueError, match="axis 3"):
        mx.vmap(mx.dequantize, 3)(encode(normal(2, 2, 32)))
    with pytest.raises(ValueError, match="an entry for each of 1 arguments"):
        mx.vmap(encode, (0, 0))(normal(2, 32))


X = torch.ones(3)
MISTAKES = {
    "argnums is text": (lambda: mx.grad(torch.sum, "0"), "grad: argnums must be an integer, got '0'"),
    "argnums is a bool": (lambda: mx.value_and_grad(torch.sum, True), "value_and_grad: argnums must be an"),
    "argnums holds a float": (lambda: mx.grad(torch.sum, (0, 1.0)), "grad: each of argnums must be an"),
    "argnums is too large": (lambda: mx.grad(torch.sum, 1)(X), "grad: argnums must name some of the 1"),
    "only keywords": (lambda: mx.grad(torch.sum)(input=X), "grad: .* by position"),
    "argnums is empty": (lambda: mx.grad(torch.sum, ())(X), "grad: argnums must name at least one"),
    "argnums repeats": (lambda: mx.grad(torch.dot, (1, -1))(X, X), "grad: .* each once"),
    "has_aux is text": (lambda: mx.grad(torch.sum, has_aux="no"), "grad: has_aux must be True or False"),
    "no aux": (lambda: mx.grad(torch.sum, has_aux=True)(X), r"grad: .* must return \(output, aux\)"),
    "no aux in vjp": (lambda: mx.vjp(torch.sin, X[:2], has_aux=True), r"vjp: .* return \(output, aux\)"),
    "no scalar": (lambda: mx.grad(torch.sin)(X), r"grad: .* scalar tensor, got .* shape \(3,\)"),
    "a number": (lambda: mx.grad(torch.sin)(1.0), "grad: .* floating-point tensors, got 1.0"),
    "integers": (lambda: mx.vjp(torch.sin, X.long()), "vjp: .* floating-point tensors, got a int64"),
    "an array": (lambda: mx.grad(torch.sum)(X.numpy()), "grad: .* ndarray. Convert"),
    "a mapped array": (lambda: mx.vmap(torch.sin)(X.numpy()), "vmap: can map only over tensors"),
    "in_axes is text": (lambda: mx.vmap(torch.sin, "0"), "vmap: in_axes must be an integer"),
    "out_axes holds a float": (lambda: mx.vmap(torch.sin, 0, (0.0,)), "vmap: out_axes must be an integer"),
    "needs_grad is text": (lambda: mx.custom_vjp(abs).defvjp(abs, abs, "no"), "defvjp: needs_grad must be"),
    "a missing argument": (lambda: with_rules(encode, abs)(), "encode: missing a required argument"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused_by_name(name):
    call, message = MISTAKES[name]
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        call()


@pytest.mark.parametrize("name", ["grad", "value_and_grad", "vjp", "vmap", "jit"])
def test_a_transform_needs_a_function(name):
    with pytest.raises(TypeError, match=f"^{name}: needs a function"):
        getattr(mx, name)(X)


@pytest.mark.parametrize("stage", [lambda f: f, mx.vmap, jit], ids=["eager", "vmap", "jit"])
def test_aux_may_hold_anything(stage):
    def loss(x):
        return x.sum(), {"count": 3, "name": "text", "nothing": None, "twice": 2 * x}

    x = normal(2, 3)
    for run in (
        lambda x: mx.grad(loss, has_aux=True)(x)[1],
        lambda x: mx.value_and_grad(loss, has_aux=True)(x)[0][1],
        lambda x: mx.vjp(loss, x, has_aux=True)[2],
        lambda x: mx.jvp(loss, (x,), (x,), has_aux=True)[2],
    ):
        aux = stage(run)(x)
        same(aux.pop("twice"), 2 * x)
        assert aux == {"count": 3, "name": "text", "nothing": None}


@pytest.mark.parametrize("transform", [mx.grad, mx.vmap, functools.partial, lambda f: lambda x: f(x)])
def test_unrelated_functions_do_not_share_a_compile_budget(transform):
    x = torch.tensor([0.3, 0.6])
    for name in ("sin", "cos", "tan", "exp", "log", "sqrt", "tanh", "sinh", "cosh", "atan"):
        function = transform(lambda x, operation=getattr(torch, name): operation(x).sum())  # noqa: B008
        close(mx.jit(function, backend="eager")(x), function(x))


def test_a_function_that_is_transformed_again_is_not_compiled_again():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for x in normal(3, 2):
        same(mx.jit(mx.grad(lambda w, x=x: w @ x), backend=backend)(torch.ones(2)), x)
    assert len(graphs) == 1


def test_per_example_gradients_of_a_module_that_draws_keys():
    layer = mx.nn.convert(torch.nn.Sequential(torch.nn.Linear(64, 32, bias=False)), mx.recipes.nvfp4)
    weights, x, g = dict(layer.state_dict()), normal(32, 64), normal(32, 32, seed=1)
    gradient = mx.grad(lambda weights, x: (torch.func.functional_call(layer, weights, x) * g).sum())
    found = mx.vmap(gradient, (None, 0))(weights, torch.stack([x, x, -x]))["0.weight"]
    assert not torch.equal(found[0], found[1])
    for example, exact in zip(found, (g.mT @ x, g.mT @ x, -g.mT @ x), strict=True):
        assert (example - exact).norm() < 0.25 * exact.norm()
