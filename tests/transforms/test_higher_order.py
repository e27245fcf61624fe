"""Forward mode and higher derivatives of the built-in operations, against float64 formulas."""

import functools
import gc
import weakref

import pytest
import torch

import mxarray as mx
from mxarray.training import observing
from mxarray.training.plan import Plan, Signature, split_keys
from tests.transforms.helpers import (
    decoded,
    grouped_product,
    normal,
    same,
    saved_tensors,
    tracked,
    with_rules,
)

COUNTS = [2, 0, 3]
GROUPS = mx.Groups.from_counts(COUNTS)
KEY = mx.random.key(0)


def near(found, exact):
    for left, right in zip(found, exact, strict=True):
        assert right.abs().max() > 0
        torch.testing.assert_close(left.double(), right, rtol=0, atol=1e-4 * right.abs().max().item())


def rounded(x, quantizer=mx.mxfp8, axis=-1, groups=None, key=None):
    """Straight-through quantization in float64."""
    (q,) = mx.quantize_many(x.detach().float(), [(quantizer, axis, key)], groups=groups)
    y = x + (decoded(q) - x).detach()
    return y if groups is None else y * (torch.arange(len(x)) < groups.ends[-1])[:, None]


def along(function, vectors, mode):
    """The derivative of a scalar function along `vectors`, in reverse or forward mode or by create_graph."""

    def derivative(*xs):
        if mode == "f":
            return mx.jvp(function, xs, vectors)[1]
        if mode == "r":
            gradients = mx.grad(function, tuple(range(len(xs))))(*xs)
        else:  # the products die before the backward pass, as activations do
            gradients = torch.autograd.grad(function(*[x * 1 for x in xs]), xs, create_graph=True)
        return sum((g * v).sum() for g, v in zip(gradients, vectors, strict=True))

    return derivative


def derivative(function, xs, modes, dtype=torch.float32):
    vectors = tuple(normal(*x.shape, seed=5 + i).to(dtype) for i, x in enumerate(xs))
    xs = [x.to(dtype) for x in xs]
    scalar = functools.reduce(lambda f, m: along(f, vectors, m), modes, lambda *xs: function(*xs).sin().sum())
    return scalar(*(tracked(*xs) if "c" in modes else xs)).detach()


def q8(x, axis=-1, groups=None):
    return mx.quantize(x, mx.mxfp8, axis, groups=groups)


TURN = mx.Hadamard(32, [1, -1, -1, 1] * 8)
EXPERTS = torch.tensor([[0, 2], [1, -1], [2, 1], [0, 1], [2, 0], [1, 2]])


def routed(x, w):
    rows, routing = mx.dispatch(x, EXPERTS, 3)
    return mx.combine(rows * rows, routing, w[0, :6, :2])


def relaid(x, w):
    q = mx.to_scale_layout(mx.to_layout(q8(x), mx.NZ), "paired").to("cpu")
    return mx.dequantize(q[1:4].mT) * mx.dequantize(mx.reblock(q8(w, -2), 16)[1, :, :3])


OPERATIONS = {
    "matmul": (
        lambda x, w: mx.matmul(q8(x), q8(w, -2), w[0, 0]),
        lambda x, w: rounded(x) @ rounded(w, axis=-2) + w[0, 0],
    ),
    "grouped rows": (
        lambda x, w: mx.grouped_matmul(q8(x, -1, GROUPS), q8(w, -2), GROUPS),
        lambda x, w: grouped_product(rounded(x), rounded(w, axis=-2), COUNTS),
    ),
    "grouped tokens": (
        lambda x, w: mx.grouped_matmul(q8(x, -2, GROUPS).mT, w[0, :6], GROUPS),
        lambda x, w: grouped_product(rounded(x, axis=-2, groups=GROUPS).mT, w[0, :6], COUNTS),
    ),
    "rotation": (lambda x, w: TURN(x) @ w, lambda x, w: x @ TURN(torch.eye(32)).double() @ w),
    "layouts": (relaid, lambda x, w: rounded(x)[1:4].mT * rounded(w, axis=-2)[1, :, :3]),
    "routing": (routed, lambda x, w: x * x * (w[0, :6, :2] * (EXPERTS >= 0)).sum(1, keepdim=True)),
}


@pytest.mark.parametrize("modes", ["f", "rr", "cc", "rf", "fr", "ff", "ccc", "rfr"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_are_straight_through_to_any_order(name, modes):
    xs, (function, formula) = (normal(6, 32) / 2, normal(3, 32, 4, seed=1) / 2), OPERATIONS[name]
    near([derivative(function, xs, modes)], [derivative(formula, xs, "c" * len(modes), torch.float64)])


def turned(x, request, groups):
    """A request's rotation as a float64 matrix, so that plain autograd can differentiate it."""
    if request.rotation is None:
        return x
    eye = torch.eye(x.shape[request.axis])
    if request.axis == -1:
        return x @ request.rotation(eye, -1, None, request.rotation_key).double()
    return request.rotation(eye, -2, groups, request.rotation_key).double() @ x


def project_gradients(x, w, g, groups, recipe):
    """The backward pass of `project` in float64, with every rounding straight-through."""
    plan = Plan(Signature(recipe, x.dtype, w.dtype, False, True, True), split_keys(KEY))

    def operand(x, request, groups=None):
        (q,) = mx.quantize_many(x.detach().float(), [request], groups=groups)
        y = turned(x, request, groups)
        return y + (decoded(q) - y).detach()

    def followed(x, request, groups=None):
        """What the backward pass starts from, and the way back from that."""
        if not recipe.follows_forward:
            return x, lambda g: g
        y = turned(x, request, groups)
        (q,) = mx.quantize_many(x.detach().float(), [request], groups=groups)
        mask = mx.clipped(y.detach().float(), q) if recipe.clip_mask else torch.tensor(False)
        return operand(x, request, groups), lambda g: torch.autograd.grad(y, x, g * ~mask, create_graph=True)[
            0
        ]

    (x, x_back), (w, w_back) = followed(x, plan.forward.lhs, groups), followed(w, plan.forward.rhs)
    product = torch.matmul if groups is None else lambda a, b: grouped_product(a, b, groups.counts.tolist())
    dx = product(operand(g, plan.dgrad.lhs, groups), operand(w, plan.dgrad.rhs).mT)
    dw = product(operand(x, plan.wgrad.lhs, groups).mT, operand(g, plan.wgrad.rhs, groups))
    return x_back(dx), w_back(dw)


def fake_quantizer(x, axis, groups, key):
    return (4 * x).round() / 4


RECIPES = {name: getattr(mx.recipes, name) for name in mx.recipes.__all__}
RECIPES["function"] = mx.Recipe(*[mx.Dot(fake_quantizer, fake_quantizer)] * 3)


@pytest.mark.parametrize(
    ("name", "grouped"), [*[(name, False) for name in RECIPES], ("nvfp4", True), ("quartet", True)]
)
def test_project_in_every_mode(name, grouped):
    recipe, groups = RECIPES[name], mx.Groups.from_counts([40, 0, 20]) if grouped else None
    xs = normal(64, 128), normal(*[3] * grouped, 128, 32, seed=1), normal(64, 32, seed=2)
    vs = tuple(normal(*x.shape, seed=3 + i) for i, x in enumerate(xs))

    def layer(x, w):
        return mx.project(x, w, groups, recipe, KEY)

    def gradients(x, w, g):
        return mx.vjp(layer, x, w)[1](g)

    exact, wide = functools.partial(project_gradients, groups=groups, recipe=recipe), [v.double() for v in vs]
    point = tracked(*[x.double() for x in xs])
    pulled = torch.autograd.grad(exact(*point), point, wide[:2])
    near(mx.vjp(gradients, *xs)[1](vs[:2]), pulled)
    near(mx.jvp(layer, xs[:2], vs[:2])[1:], pulled[2:])
    near(mx.jvp(gradients, xs, vs)[1], torch.autograd.functional.jvp(exact, tuple(point), tuple(wide))[1])
    x, w, g = tracked(*xs)
    first = torch.autograd.grad(layer(x * 1, w * 1), (x, w), g, create_graph=True)
    near(torch.autograd.grad(first, (x, w, g), vs[:2]), pulled)


@pytest.mark.parametrize("modes", ["rr", "rf", "cc"])
@pytest.mark.parametrize("recipe", [mx.Recipe(*[mx.Dot(None, None)] * 3), mx.recipes.mxfp8, mx.recipes.nvfp4])
def test_a_converted_model_has_the_curvature_of_the_original(recipe, modes):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 32))
    x, (names, weights) = normal(64, 64), zip(*plain.state_dict().items(), strict=True)

    def curvature(model):
        def loss(*weights):
            return torch.func.functional_call(model, dict(zip(names, weights, strict=True)), x).square().sum()

        function = functools.reduce(lambda f, mode: along(f, weights, mode), modes, loss)
        return function(*(tracked(*weights) if modes == "cc" else weights)).item()

    tolerance = 1e-5 if recipe.forward.lhs is None else 0.05
    assert curvature(mx.nn.convert(plain, recipe)) == pytest.approx(curvature(plain), rel=tolerance)


def test_a_quantized_output_has_a_plain_tangent():
    x, t = normal(2, 32), normal(2, 32, seed=1)
    q, tangent, aux = mx.jvp(lambda x: (q8(x).mT, "text"), (x,), (t,), has_aux=True)
    same((q.data, tangent), (q8(x).data, t.mT))
    assert aux == "text"


def test_a_first_derivative_keeps_no_input_alive():
    x, w = normal(8, 32, grad=True) * 1, normal(32, 4, grad=True) * 1
    storages = [weakref.ref(t.untyped_storage()) for t in (x, w)]
    with saved_tensors() as saved:
        y = mx.project(x, w)
    del x, w
    gc.collect()
    assert y.requires_grad and [storage() for storage in storages] == [None, None]
    assert {t.dtype for t in saved} == {torch.uint8}


def test_an_observer_does_not_see_the_rules_run_again():
    seen = []
    token = observing.CURRENT.set(lambda: lambda name, *_: seen.append(name))
    try:
        mx.jvp(mx.project, (normal(8, 32), normal(32, 4)), (normal(8, 32), normal(32, 4)))
    finally:
        observing.CURRENT.reset(token)
    assert sorted(seen) == ["dgrad rhs", "forward lhs", "forward rhs", "wgrad lhs"]


def saving(residual):
    rule = mx.custom_vjp(torch.sin)
    rule.defvjp(lambda x: (x.sin(), residual(x)), lambda r, g: (r * g,))
    return rule


@pytest.mark.parametrize("residual", [torch.cos, lambda x: x * (x > 0), lambda x: x * x.max().item()])
@pytest.mark.parametrize("fate", ["freed", "overwritten"])
def test_create_graph_raises_if_a_residual_needs_an_argument_that_is_gone(residual, fate):
    x = normal(3, grad=True)
    argument = x * 1
    y = saving(residual)(argument)
    argument = argument.zero_() if fate == "overwritten" else None
    (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    same(dx, residual(x))
    with pytest.raises(RuntimeError, match=r"sin: .* among its residuals"):
        dx.sum().backward()


def test_rules_that_draw_from_torch_s_generator_are_not_run_again_in_silence():
    first = mx.grad(lambda x: saving(lambda x: x * torch.rand_like(x))(x).sum())
    with pytest.raises(RuntimeError, match="draw from torch's generator"):
        mx.grad(lambda x: first(x).sum())(normal(3))


NONLINEAR = [
    torch.round,
    torch.square,
    torch.sign,
    lambda t: t * (t > 0),
    lambda t: t.clamp(-1, 1),
    torch.detach,
]


@pytest.mark.parametrize("function", NONLINEAR)
def test_a_rule_that_is_not_linear_cannot_be_transposed(function):
    x = normal(3)
    with pytest.raises(TypeError, match="sin: forward mode transposes the backward rule"):
        mx.jvp(with_rules(torch.sin, lambda _, g: (function(g),)), (x,), (x,))
    rule = mx.custom_jvp(torch.sin)
    rule.defjvp(lambda p, t: (rule(*p), function(t[0])))
    same(mx.jvp(rule, (x,), (x,))[1], function(x))
    with pytest.raises(TypeError, match="sin: reverse mode needs a rule that is linear"):
        rule(x.requires_grad_()).sum().backward()


def test_state_in_a_cotangent_does_not_stop_higher_derivatives():
    rule = with_rules(lambda x, state: x, lambda _, g: (2 * g, g.abs().max()))
    x, state = normal(3), torch.zeros(())
    both = mx.grad(lambda x, state: rule(x, state).square().sum(), (0, 1))
    (_, observed), (curvature, _) = mx.jvp(lambda x: both(x, state), (x,), (x,))
    same((observed, curvature), (2 * x.abs().max(), 8 * x))
