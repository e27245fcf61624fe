"""What crosses the boundary of compiled code, and what makes it compile again."""

import functools
import traceback

import pytest
import torch

import mxarray as mx
from tests.transforms.helpers import counting_jit, jit, normal, pull, same, with_rules


def scaled(x, axis, groups, key, gain=2.0):
    return mx.quantize(gain * x, mx.mxfp4, axis, groups=groups)


def recipe_of(quantizer):
    dot = mx.Dot(quantizer, mx.mxfp8)
    return mx.Recipe(dot, dot, dot)


QUANTIZERS = {
    "format": lambda: mx.Format(mx.e2m3, 16),
    "quantizer": lambda: mx.Quantizer(mx.mxfp4, "even").replace(rounding="away"),
    "none": lambda: None,
    "function": lambda: scaled,
    "lambda": lambda: lambda x, axis, groups, key: scaled(x, axis, groups, key, 3.0),
    "partial": lambda: functools.partial(scaled, gain=5.0),
}


@pytest.fixture
def data():
    return normal(6, 32), normal(3, 32, 4, seed=1), normal(6, 4, seed=2), mx.Groups.from_counts([2, 0, 3])


@pytest.mark.parametrize("origin", ["passed in", "built inside"])
@pytest.mark.parametrize("kind", QUANTIZERS)
def test_recipes(data, kind, origin):
    x, w, g, groups = data
    make = QUANTIZERS[kind]
    recipe = recipe_of(make())
    expected = pull(lambda x, w: mx.project(x, w, groups, recipe), g, x, w)
    if origin == "passed in":
        run = functools.partial(jit(mx.project), groups=groups, recipe=recipe)
    else:
        run = jit(lambda x, w: mx.project(x, w, groups, recipe_of(make())))
    same(pull(run, g, x, w), expected)


@pytest.mark.slow
def test_another_recipe_is_never_mistaken_for_the_last(data):
    x, w, _, groups = data
    run = jit(mx.project)
    quantizers = [mx.mxfp4, mx.Format(mx.e2m1, 8), mx.Format(mx.e2m1, 16)]
    quantizers += [functools.partial(scaled, gain=gain) for gain in (2.0, 3.0)]
    quantizers += [lambda x, gain=gain, **_: gain * x for gain in (2.0, 3.0)]
    for quantizer in quantizers:
        same(run(x, w, groups, recipe_of(quantizer)), mx.project(x, w, groups, recipe_of(quantizer)))


def test_quantized_values_go_in_and_come_out(data):
    x, w, g, groups = data

    def encode(x):
        return mx.quantize(x, mx.mxfp6_e2m3, groups=groups)

    def multiply(q, w):
        return mx.grouped_matmul(q, w, groups)

    expected = pull(lambda x, w: multiply(encode(x), w), g, x, w)
    same(pull(lambda x, w: jit(multiply)(jit(encode)(x), w), g, x, w), expected)
    q = jit(encode)(x)
    assert (q.format, q.shape, q.axis) == (mx.mxfp6_e2m3, x.shape, -1)
    same((q.data, q.scales, q.groups.ends), (encode(x).data, encode(x).scales, groups.ends))


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.slow
def test_another_quantized_value_is_never_mistaken_for_the_last(dynamic):
    encode, decode = jit(mx.quantize, dynamic=dynamic), jit(mx.dequantize, dynamic=dynamic)
    for columns, block, axis in ((33, 32, -1), (34, 16, -2), (37, 16, -2)):
        args = normal(5, columns), mx.Format(mx.e2m3, block), axis
        same(decode(encode(*args)), mx.dequantize(mx.quantize(*args)))


@pytest.mark.slow
def test_another_prepared_weight_is_never_mistaken_for_the_last():
    run, x = jit(mx.project), normal(2, 32)
    for block in (32, 16):
        dot = mx.Dot(None, mx.Format(mx.e2m1, block))
        w = mx.prepare(normal(32, 4), mx.Recipe(dot, dot, dot))
        same(run(x, w), mx.project(x, w))


def test_the_matmul_operator_runs_outside_the_graph():
    def run(x):
        return x @ mx.quantize(x, mx.mxfp4).mT

    x, g = normal(3, 32), normal(3, 3, seed=1)
    same(pull(jit(run, fullgraph=False), g, x), pull(run, g, x))


@pytest.mark.slow
def test_methods_and_constructors_work_inside():
    def run(x):
        q = mx.quantize(x, mx.Format(mx.e2m1))
        wrapped = mx.QuantizedTensor.from_parts(q.data, q.scales, q.format, shape=q.shape)
        return mx.matmul(q[1:, ...], wrapped.mT) + mx.matmul(x, q.mT)[[0, 2]]

    x, g = normal(3, 33), normal(2, 3, seed=1)
    torch.testing.assert_close(pull(jit(run), g, x), pull(run, g, x))


@pytest.mark.parametrize("origin", ["passed in", "built inside"])
@pytest.mark.slow
def test_prepared_weights(data, origin):
    x, w, g, groups = data
    recipe = mx.recipes.mxfp8.replace(dgrad=mx.Dot(scaled, scaled))
    prepared = mx.prepare(w, recipe)
    if origin == "passed in":
        run = functools.partial(jit(mx.project), w=prepared, groups=groups)
    else:
        run = jit(lambda x: mx.project(x, mx.prepare(w, recipe), groups))
    same(pull(run, g, x), pull(lambda x: mx.project(x, prepared, groups), g, x))


def test_a_prepared_weight_comes_out(data):
    found, expected = jit(mx.prepare)(data[1]), mx.prepare(data[1])
    assert found.recipe == expected.recipe
    same((found.forward.data, found.dgrad.scales), (expected.forward.data, expected.dgrad.scales))


@pytest.mark.parametrize("origin", ["passed in", "built inside"])
def test_new_routing_never_recompiles(data, origin):
    x, w, g, _ = data
    inside = origin == "built inside"
    run, graphs = counting_jit(lambda x, w, r: mx.project(x, w, mx.Groups.from_counts(r) if inside else r))
    for counts in torch.tensor([[2, 0, 3], [0, 0, 6], [0, 0, 0], [1, 1, 1]]):
        groups = mx.Groups.from_counts(counts)
        expected = pull(functools.partial(mx.project, groups=groups), g, x, w)
        same(pull(functools.partial(run, r=counts if inside else groups), g, x, w), expected)
    assert len(graphs) == 1
    with pytest.raises(ValueError, match="must fit in the 6 rows"):
        run(x, w, torch.tensor([7, 0, 0]) if inside else mx.Groups.from_counts([7, 0, 0]))


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_changing_row_count_compiles_at_most_twice(grouped, dynamic):
    w = normal(3, 32, 4, seed=1) if grouped else normal(32, 4, seed=1)
    run, graphs = counting_jit(mx.project, dynamic=dynamic)
    for rows in (70, 75, 96, 133):
        x, g = normal(rows, 32), normal(rows, 4, seed=2)
        groups = mx.Groups.from_counts([2, 0, rows - 3]) if grouped else None
        expected = pull(functools.partial(mx.project, groups=groups), g, x, w)
        same(pull(functools.partial(run, groups=groups), g, x, w), expected)
    assert len(graphs) <= 2


def test_groups_and_keys_built_from_constants(data):
    x, w, _, _ = data

    def run(x):
        key = mx.random.fold_in(mx.random.key(3), 1)
        return key, mx.project(x, w, mx.Groups.from_counts([2, 0, 3]), key=key)

    same(jit(run)(x), run(x))


def test_new_keys_never_recompile():
    def derive(key, step):
        first, second = mx.random.split(key)
        return first, mx.random.fold_in(second, step)

    run, graphs = counting_jit(derive)
    for seed in range(3):
        args = mx.random.key(seed), torch.tensor(seed)
        same(run(*args), derive(*args))
    assert len(graphs) == 1


def test_nondiff_arguments_of_every_kind():
    def backward(activation, gain, name, shift, _, g):
        return (activation(g) * gain * len(name) + shift,)

    f = with_rules(lambda x, *_: x + 1, backward, nondiff_argnums=(1, 2, 3, 4))
    run, x, g = jit(lambda *args: f(*args)), normal(3), normal(3, seed=1)
    for rest in ((torch.exp, 2.0, "a", x), (torch.sin, 3.0, "ab", g), (torch.sin, 4.0, "ab", g)):
        same(pull(lambda x, rest=rest: run(x, *rest), g, x)[1], backward(*rest, None, g)[0])


def test_new_rules_recompile():
    f, x = mx.custom_vjp(torch.sin), normal(3)
    run = jit(mx.grad(lambda x: f(x).sum()))
    for gain in (7.0, 9.0):
        f.defvjp(lambda x: (x.sin(), None), lambda _, g, gain=gain: (gain * g,))
        same(run(x), torch.full((3,), gain))


def test_a_rule_defined_inside():
    def run(x):
        return with_rules(torch.sin, lambda _, g: (7 * g,))(x)

    x = normal(3)
    same(pull(jit(run), x, x)[1], 7 * x)


def test_a_rule_defined_inside_follows_what_it_captures():
    def run(x, activation, gain):
        return with_rules(torch.sin, lambda _, g: (gain * activation(g),))(x)

    compiled, x = jit(run), normal(3)
    for activation, gain in ((torch.exp, 2), (torch.cos, 2), (torch.cos, 3), (torch.cos, 4)):
        found = pull(functools.partial(compiled, activation=activation, gain=gain), x, x)[1]
        same(found, gain * activation(x))


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_rule_defined_inside_cannot_capture_a_tensor(fullgraph):
    def run(x):
        slope = 7 * x
        return with_rules(torch.sin, lambda _, g: (slope * g,))(x)

    with pytest.raises(RuntimeError, match="Pass tensors as arguments" if fullgraph else "FakeTensor"):
        jit(run, fullgraph=fullgraph)(normal(3, grad=True))


class Gain:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, _, g):
        return (self.gain * g,)


@pytest.mark.parametrize("pick", [lambda gain: gain, lambda gain: gain.__call__], ids=["object", "method"])
def test_another_callable_object_is_never_mistaken_for_the_last(pick):
    run, x = jit(lambda f, x: f(x)), normal(3)
    for gain in (7.0, 9.0):
        f = with_rules(torch.sin, pick(Gain(gain)))
        same(pull(functools.partial(run, f), x, x)[1], gain * x)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_the_traceback_of_an_error_keeps_its_message(data, fullgraph):
    with pytest.raises(RuntimeError if fullgraph else (RuntimeError, ValueError)) as caught:
        jit(mx.project, fullgraph=fullgraph)(data[0], normal(4, 32))
    assert "got shapes (6, 32) and (4, 32)" in "".join(traceback.format_exception(caught.value))
