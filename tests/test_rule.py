"""The gradient rule as a user meets it: a file to copy, and a plan."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mxarray as mx
from mxarray.training import planned_rule
from tests.helpers import assert_equal, varied

ROOT = Path(__file__).parents[1]
SOURCE = (ROOT / "mxarray" / "training" / "rule.py").read_text("utf-8")
GROUPS, KEY = mx.Groups.from_counts([70, 0, 50]), mx.random.key(1)


def copy_of_the_rule(tmp_path, source):
    (tmp_path / "mine.py").write_text(source, "utf-8")
    return runpy.run_path(str(tmp_path / "mine.py"))["rule"]


def step(recipe, **options):
    torch.manual_seed(0)
    x, w, dy = varied(128, 64), varied(3, 64, 64), varied(128, 64)
    y, pullback = mx.vjp(lambda x, w: mx.project(x, w, GROUPS, recipe, KEY, **options), x, w)
    return y, *pullback(dy)


def test_the_rule_uses_only_names_of_the_api_reference():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert "from mxarray" not in SOURCE and "._" not in SOURCE
    for name in set(re.findall(r"\bmx\.(\w+)", SOURCE)):
        assert name in mx.__all__ and f"mx.{name}" in reference


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "hif4"])
def test_a_copy_with_one_line_changed(tmp_path, name):
    """The copy leaves the gradient of the output unquantized in the product for dx."""
    recipe, line = getattr(mx.recipes, name), "plan.dgrad(dy_n, w_n.mT, groups)"
    assert SOURCE.count(line) == 1
    assert_equal(step(recipe, rule=copy_of_the_rule(tmp_path, SOURCE)), step(recipe))
    changed = copy_of_the_rule(tmp_path, SOURCE.replace(line, line.replace("dy_n", "dy")))
    found, expected = step(recipe, rule=changed), step(recipe.replace(dgrad=recipe.dgrad.replace(lhs=None)))
    assert_equal(found, expected)
    assert not torch.equal(found[1], step(recipe)[1])


def test_options_of_the_built_in_rule_do_not_go_with_another(tmp_path):
    with pytest.raises(ValueError, match="requantize and clip_mask"):
        step(mx.recipes.quartet, rule=copy_of_the_rule(tmp_path, SOURCE))


def test_equal_calls_share_their_requests():
    plans, x = [], torch.ones(4, 4)
    for _ in range(2):
        mx.project(x, x, None, mx.recipes.w4a8, rule=lambda x, w, groups, plan: plans.append(plan) or x)
    assert plans[0].forward is plans[1].forward
    assert plans[0].forward.rhs.quantizer.format == mx.mxfp4 and not plans[0].wgrad.wanted


PLANNED = ["mxfp8", "nvfp4", "mxfp4_unbiased", "hif4", "fp8_blockwise"]


@pytest.mark.parametrize("name", PLANNED)
@pytest.mark.parametrize("counts", [None, [20, 0, 17]], ids=str)
@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 1)], ids=str)
def test_the_planned_rule_is_the_general_one_to_second_order(name, counts, wanted):
    groups, stack = (None, ()) if counts is None else (mx.Groups.from_counts(counts), (3,))
    inputs = [torch.randn(40, 64), torch.randn(*stack, 96, 64), torch.randn(40, 96, requires_grad=True)]
    sources = [inputs[i].requires_grad_() for i in wanted]

    def derivatives(rule):
        x, w, dy = inputs
        y = mx.project(x * 2, (w * 2).mT, groups, getattr(mx.recipes, name), mx.random.key(0), rule=rule)
        plain = torch.autograd.grad(y, sources, dy, retain_graph=True)
        first = torch.autograd.grad(y, sources, dy, create_graph=True)
        loss = sum(g.square().sum() for g in first)
        return (y, plain, first), torch.autograd.grad(loss, [*sources, dy], materialize_grads=True)

    planned, general = derivatives(None), derivatives(planned_rule.general().rule)
    assert "_Node" in planned[0][0].grad_fn.name() and "_Node" not in general[0][0].grad_fn.name()
    torch.testing.assert_close(planned[0], general[0], rtol=0, atol=0)
    for found, expected in zip(planned[1], general[1], strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("name", PLANNED)
def test_a_checkpoint_may_take_the_other_way_when_it_recomputes(name):
    x, w = torch.randn(40, 64, requires_grad=True), torch.randn(2, 64, 96, requires_grad=True)
    arguments = x, w, mx.Groups.from_counts([9, 30]), getattr(mx.recipes, name), mx.random.key(0)
    rules = iter([None, planned_rule.general().rule])
    y = checkpoint(lambda: mx.project(*arguments, rule=next(rules)), use_reentrant=False)
    found, expected = (torch.autograd.grad(out.sum(), (x, w)) for out in (y, mx.project(*arguments)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_hook_may_change_the_strides_of_what_was_saved():
    x, w = torch.randn(64, 64, requires_grad=True), torch.randn(64, 64, requires_grad=True)
    expected = torch.autograd.grad(mx.project(x, w.mT).sum(), (x, w))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous().mT, lambda t: t):
        y = mx.project(x, w.mT)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), (x, w)), expected)
