"""The gradient rule as a user meets it: a file to copy, and a plan."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import mxarray as mx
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
