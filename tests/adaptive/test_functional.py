"""mx.init, variables= and mx.advance."""

import ast
import inspect
import pickle

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import mxarray as mx
from mxarray.training import rule as built_in
from tests.adaptive.own import (
    E4M3,
    INT4,
    NONE,
    OPERANDS,
    Counter,
    Cubic,
    Gain,
    everywhere,
    only,
    problem,
    step,
)
from tests.transforms.helpers import jit

DELAYED = mx.Delayed(E4M3, history=3)
both_forms = pytest.mark.parametrize("grouped", [False, True])


def same(a, b):
    torch.testing.assert_close(tree_leaves(a), tree_leaves(b), rtol=0, atol=0, equal_nan=True)


def multipliers(quantizer, operand, maxima):
    recipe, x, w = only(operand, quantizer), torch.ones(4, 32), torch.ones(32, 32)
    variables, used = mx.init(recipe, x, w), []
    for amax in maxima:
        used.append(variables.state[operand]["multiplier"].item())
        variables = mx.advance(variables, step(recipe, variables, x * amax, w * amax, None, x * -amax)[3])
    return used


@pytest.mark.parametrize("operand", OPERANDS)
def test_delayed_scaling_gives_transformer_engines_sequence(operand):
    assert multipliers(DELAYED, operand, [2, 8, 1, 1, 1, 1, 4]) == [1, 224, 56, 56, 56, 448, 448]


def test_margin_target_and_maxima_that_say_nothing():
    nan, inf = float("nan"), float("inf")
    assert multipliers(mx.Delayed(E4M3, 1, margin=1), "forward_lhs", [0, 2, inf, nan, 4, 1]) == [
        1,
        1,
        112,
        112,
        112,
        56,
    ]
    hif8 = mx.Quantizer(mx.per_tensor(mx.hif8), target_max=15)
    assert multipliers(mx.Delayed(hif8), "forward_lhs", [3, 1]) == [1, 5]
    assert multipliers(mx.Delayed(mx.nvfp4), "wgrad_rhs", [2, 1]) == [1, 448 * 3]
    assert multipliers(DELAYED, "forward_lhs", [1e-44, 1])[1] == torch.finfo(torch.float32).max


def test_delayed_scaling_casts_with_the_old_scale_and_saturates():
    recipe, x, w = only("forward_lhs", DELAYED), torch.randn(9, 32), torch.eye(32)
    variables = mx.init(recipe, x, w)
    variables = mx.advance(variables, step(recipe, variables, x.clamp(-1.75, 1.75), w, None, x)[3])
    expected = (x * 256).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 256
    same(mx.project(x, w, recipe=recipe, variables=variables), expected)


@pytest.mark.parametrize("stored_nk", [False, True])
def test_each_expert_has_its_own_state_and_an_idle_one_keeps_it(stored_nk):
    recipe, (x, w, groups, dy) = everywhere(DELAYED), problem()
    w = w.mT.contiguous().mT if stored_nk else w
    x[40:] = dy[40:] = 1e9
    variables = mx.init(recipe, x, w, groups)
    for _ in range(2):
        *results, grads = step(recipe, variables, x, w, groups, dy)
        before, variables = variables, mx.advance(variables, grads)
    for expert, rows in ((0, slice(0, 33)), (2, slice(33, 40))):
        own = tree_map(lambda leaf, expert=expert: leaf[expert], before)
        *dense, grads = step(recipe, own, x[rows], w[expert], None, dy[rows])
        torch.testing.assert_close([results[0][rows], results[1][rows], results[2][expert]], dense)
        same(mx.advance(own, grads), tree_map(lambda leaf, expert=expert: leaf[expert], variables))
    same(*[tree_map(lambda leaf: leaf[1], v) for v in (variables, mx.init(recipe, x, w, groups))])


def test_learned_scales_agree_with_torchs_learnable_fake_quantization():
    x, w, _, dy = problem(grouped=False)
    recipe = mx.Recipe.forward_only(mx.Learned(INT4), mx.Learned(mx.per_axis(mx.int4)))
    variables = mx.init(recipe, x, w)
    starts = [variables.params[name]["scale"].flatten() for name in OPERANDS[:2]]
    torch.testing.assert_close(starts, [2 * x.abs().mean()[None] / 7**0.5, 2 * w.abs().mean(0) / 7**0.5])
    variables = variables.replace(
        params=tree_map(lambda scale: scale / 2, variables.params)
    )  # so that some clip
    leaves = a, b, s, t = [leaf.clone().requires_grad_() for leaf in (x, w, starts[0] / 2, starts[1] / 2)]
    a = torch._fake_quantize_learnable_per_tensor_affine(a, s, torch.zeros(1), -8, 7, (x.numel() * 7) ** -0.5)
    b = torch._fake_quantize_learnable_per_channel_affine(b, t, torch.zeros(32), 1, -8, 7, (64 * 7) ** -0.5)
    y, dx, dw, grads = step(recipe, variables, x, w, None, dy)
    assert (dx == 0).any() and (dw == 0).any()
    found = [y, dx, dw, *[grads.params[name]["scale"].flatten() for name in OPERANDS[:2]]]
    torch.testing.assert_close(found, [a @ b, *torch.autograd.grad(a @ b, leaves, dy)], rtol=1e-4, atol=1e-4)


FORMATS = [
    INT4,
    mx.per_axis(mx.int8),
    mx.per_block(mx.e4m3, (16, 16)),
    mx.mxfp4,
    mx.mxint8,
    mx.nvfp4,
    mx.hif4,
]


@pytest.mark.parametrize("format", [*FORMATS, mx.per_block(mx.nf4, 16), mx.mxfp4_dual], ids=repr)
@both_forms
def test_learned_serves_every_operand_in_every_format(format, grouped):
    recipe, (x, w, groups, dy) = everywhere(mx.Learned(format)), problem(grouped)
    variables = mx.init(recipe, x, w, groups)
    *results, grads = step(recipe, variables, x, w.mT.contiguous().mT, groups, dy)
    torch.testing.assert_close(
        [*results, *tree_leaves(grads)], tree_leaves(step(recipe, variables, x, w, groups, dy))
    )
    exact = step(everywhere(None), mx.init(everywhere(None), x, w, groups), x, w, groups, dy)
    for found, wanted in zip(results, exact, strict=False):
        assert 0 < (found - wanted).norm() / wanted.norm() < 0.45
    assert all(own["scale"].isfinite().all() and own["scale"].any() for own in grads.params.values())
    unit = mx.advance(variables, grads).state["dgrad_lhs"]["unit"]
    assert (
        not variables.state["dgrad_lhs"]["unit"].any() and unit[0].all() and not (grouped and unit[1].any())
    )


@both_forms
def test_the_forward_operands_are_differentiated_through_apply(grouped):
    x, w, groups, dy = problem(grouped)
    rotation = mx.Hadamard(16)
    for follows in (False, True):
        recipe = mx.Recipe(mx.Dot(Gain(), Gain(), rotation), NONE, NONE, requantize=follows)
        y, dx, dw, grads = step(recipe, mx.init(recipe, x, w, groups), x, w, groups, dy)
        plain = step(everywhere(None), mx.init(everywhere(None), x, w, groups), x, w, groups, dy)
        other = 2 if follows else 1  # the backward products see the other operand's gain only then
        torch.testing.assert_close(
            [y, dx, dw], [4 * plain[0], *[2 * other * g for g in plain[1:3]]], rtol=1e-4, atol=1e-3
        )
        gain = other * (plain[2] * w).sum((-2, -1))
        torch.testing.assert_close(
            [own["gain"] for own in grads.params.values()], [gain] * 2, rtol=1e-4, atol=1e-2
        )


def test_a_derivative_alone_needs_no_variables():
    x, w, _, dy = problem(grouped=False)
    recipe = mx.Recipe.forward_only(None, Cubic())
    dw = mx.vjp(lambda w: mx.project(x, w, recipe=recipe), w)[1](dy)[0]
    torch.testing.assert_close(dw, 3 * w**2 * (x.mT @ dy))
    same(mx.quantize_many(x, [(Cubic(), -1)])[0], x**3)


@pytest.mark.parametrize("operand", OPERANDS[2:])
def test_the_parameters_of_backward_operands_lower_their_own_error(operand):
    recipe, (x, w, groups, dy) = only(operand, Gain()), problem()
    grads = step(recipe, mx.init(recipe, x, w, groups), x, w, groups, dy)[3]
    torch.testing.assert_close(grads.params[operand]["gain"][::2], torch.ones(2))  # of (gain - 1)**2 / 2


def test_only_the_parameters_need_want_a_gradient():
    x, w, groups, dy = problem()
    recipe = mx.Recipe.forward_only(Gain(), Gain())
    variables = mx.init(recipe, x, w, groups)
    alone = mx.grad(lambda v: (mx.project(x, w, groups, recipe, variables=v) * dy).sum())(variables)
    same(alone, step(recipe, variables, x, w, groups, dy)[3])


MIXED = mx.Recipe(mx.Dot(mx.Learned(INT4), DELAYED), mx.Dot(DELAYED, E4M3), mx.Dot(DELAYED, mx.Learned(E4M3)))


def loss(variables, x, w, groups):
    return mx.project(x, w, groups, MIXED, variables=variables).square().mean()


def train(variables, x, w, groups):
    grads, dx, dw = mx.grad(loss, (0, 1, 2))(variables, x, w, groups)
    return mx.advance(variables, grads), grads.params, dx, dw


def test_a_compiled_step_is_the_eager_one_and_compiles_once():
    x, w, groups, _ = problem()
    variables = eager = mx.init(MIXED, x, w, groups)
    compiled = jit(train)
    for number, counts in enumerate([[33, 0, 7], [0, 20, 22], [5, 5, 5]]):
        groups = mx.Groups.from_counts(counts)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            variables, *found = compiled(variables, x * (number + 1), w, groups)
        eager, *expected = train(eager, x * (number + 1), w, groups)
        torch.testing.assert_close(tree_leaves([variables, found]), tree_leaves([eager, expected]))


def test_vmap_gives_each_example_its_state_and_advance_combines_them():
    x, w, groups, _ = problem()
    variables, batch = mx.init(MIXED, x, w, groups), torch.stack([x, 3 * x, x / 2])
    each = [mx.grad(loss, (0, 1, 2))(variables, example, w, groups)[0] for example in batch]
    grads = mx.vmap(mx.grad(loss, (0, 1, 2)), (None, 0, None, None))(variables, batch, w, groups)[0]
    torch.testing.assert_close(tree_leaves(grads), tree_leaves(tree_map(lambda *g: torch.stack(g), *each)))
    same(mx.advance(variables, grads).state["wgrad_lhs"], mx.advance(variables, each[1]).state["wgrad_lhs"])
    torch.testing.assert_close(mx.advance(variables, *each).state, mx.advance(variables, grads).state)
    stacked = tree_map(lambda leaf: torch.stack([leaf] * 3), variables)
    ensemble = mx.vmap(train, (0, 0, None, None))(stacked, batch, w, groups)[0]
    torch.testing.assert_close(
        tree_map(lambda leaf: leaf[2], ensemble).state, mx.advance(variables, each[2]).state
    )


@both_forms
def test_a_state_that_is_used_twice_is_never_summed(grouped):
    x, w, groups, _ = problem(grouped)
    variables = mx.init(MIXED, x, w, groups)

    def twice(v):
        return loss(v, x, w, groups) + loss(v, 2 * x, w, groups)

    def batched(v, w):
        return mx.vmap(lambda x: loss(v, x, w, groups))(torch.stack([x, x])).sum()

    for grads in (mx.grad(twice)(variables), mx.grad(batched, (0, 1))(variables, w)[0]):
        with pytest.raises(ValueError, match="summed or scaled"):
            mx.advance(variables, grads)
    with pytest.raises(RuntimeError, match="summed or scaled"):
        jit(mx.advance)(variables, grads)
    spoiled = mx.vmap(lambda _: mx.advance(variables, grads))(torch.ones(1))
    assert spoiled.state["wgrad_lhs"]["multiplier"].flatten()[0].isnan()


def test_without_a_rule_for_combining_only_weights_can_be_used_twice():
    x, w, groups, dy = problem()
    for operand in OPERANDS[:2]:
        recipe = only(operand, Counter())
        variables = mx.init(recipe, x, w, groups)
        grads = step(recipe, variables, x, w, groups, dy)[3]
        if operand == "forward_rhs":
            assert mx.advance(variables, grads, grads).state[operand]["steps"].tolist() == [1, 0, 1]
        else:
            with pytest.raises(NotImplementedError, match=r"Counter: .*Define combine"):
                mx.advance(variables, grads, grads)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_advances_the_state_once(reentrant):
    x, w, groups, _ = problem()
    first = mx.init(MIXED, x, w, groups)
    expected = train(first, x, w, groups)
    variables, x, w = tree_map(lambda leaf: leaf.clone().requires_grad_(), (first, x, w))
    checkpoint(lambda x: loss(variables, x, w, groups), x, use_reentrant=reentrant).backward()
    grads = tree_map(lambda leaf: leaf.grad, variables)
    same((mx.advance(first, grads), grads.params, x.grad, w.grad), expected)


def test_a_users_rule_runs_adaptive_quantizers():
    x, w, groups, dy = problem()
    variables = mx.init(MIXED, x, w, groups)
    rule = mx.custom_vjp(built_in.project, nondiff_argnums=(2, 3))
    rule.defvjp(
        built_in.forward, lambda groups, plan, saved, dy: built_in.backward(groups, plan, saved, 2 * dy)
    )
    same(step(MIXED, variables, x, w, groups, dy, rule=rule), step(MIXED, variables, x, w, groups, 2 * dy))
    rule.defvjp(lambda x, *others: built_in.forward(x + 1, *others), built_in.backward)
    with pytest.raises(ValueError, match="forward_lhs is adaptive"):
        step(MIXED, variables, x, w, groups, dy, rule=rule)
    with pytest.raises(TypeError, match="custom_vjp"):
        step(MIXED, variables, x, w, groups, dy, rule=built_in.project)


@both_forms
def test_a_prepared_weight_keeps_its_learned_scales(grouped):
    recipe, (x, w, groups, dy) = everywhere(mx.Learned(mx.per_axis(mx.int4))), problem(grouped)
    variables = mx.init(recipe, x, w, groups)
    variables = variables.replace(params=tree_map(lambda scale: scale * 0.7, variables.params))
    prepared = mx.prepare(w, recipe, variables=variables)
    y, pullback = mx.vjp(lambda x: mx.project(x, prepared, groups, variables=variables), x)
    same([y, *pullback(dy)], step(recipe, variables, x, w, groups, dy)[:2])


def test_variables_and_recipes_can_be_saved(tmp_path):
    x, w, groups, _ = problem()
    recipe = MIXED.replace(dgrad=mx.Dot(Counter(), None))
    tree = recipe, mx.init(recipe, x, w, groups)
    mx.save(tmp_path / "run.safetensors", tree)
    for back in (mx.load(tmp_path / "run.safetensors"), pickle.loads(pickle.dumps(tree))):
        assert back[0] == recipe and back[1].quantizers == tree[1].quantizers
        same(back[1], tree[1])


class Shared(mx.Adaptive):
    def init(self, x, site):
        return {"alpha": torch.tensor(1.0)}, {}

    def apply(self, x, params, state, site):
        return x


def test_errors_name_the_fix():
    x, w, groups, _ = problem()
    variables, shared = mx.init(MIXED, x, w, groups), only("forward_lhs", Shared())
    for call, message in [
        (lambda: mx.project(x, w, groups, MIXED), r"needs variables .* mx\.init"),
        (lambda: mx.project(x, w, groups, only("wgrad_rhs", DELAYED)), "needs variables"),
        (lambda: mx.prepare(w, MIXED), "needs variables"),
        (lambda: mx.quantize_many(x, [(DELAYED, -1)]), "needs variables"),
        (lambda: mx.project(x, w, groups, everywhere(DELAYED), variables=variables), "were made for"),
        (lambda: mx.project(x, w, groups, variables=variables), "were made for"),
        (lambda: mx.project(x, w[0], None, MIXED, variables=variables), "experts"),
        (lambda: mx.project(x, w, groups, MIXED, variables=variables.params), r"come from mx\.init"),
        (lambda: mx.advance(variables, variables.params), "state included"),
        (lambda: mx.init(shared, x, w, groups), r"site\.batch, \(3,\)"),
        (lambda: mx.project(x, w[0], None, shared, variables=mx.init(shared, x, w[0])), "must return a pair"),
        (lambda: mx.Delayed(mx.mxfp8), "whole tensor"),
        (lambda: mx.Delayed(E4M3, history=0), "history"),
        (lambda: mx.Delayed(mx.Quantizer(E4M3, "mse")), "no options but"),
        (lambda: mx.Learned(mx.Quantizer(INT4, symmetric=False)), "only option"),
        (lambda: mx.Learned(mx.int4), "per_block"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("built", [mx.Learned, mx.Delayed])
def test_the_built_in_ones_use_only_public_names(built):
    nodes = list(ast.walk(ast.parse(inspect.getsource(inspect.getmodule(built)))))
    imported = {name.name for node in nodes if isinstance(node, ast.ImportFrom) for name in node.names}
    private = {node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr[0] == "_"}
    assert imported <= set(mx.__all__) and private <= set(vars(built))
