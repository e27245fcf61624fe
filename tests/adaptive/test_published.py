"""The manual's four quantizers, and the warnings that lead a user to `mx.Adaptive`."""

import json
import re
import warnings
from pathlib import Path

import pytest
import torch

import mxarray as mx

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/learn-a-quantizer.md").read_text(encoding="utf-8")
CLASSES = {
    name: code for code, name in re.findall(r"```python\n(class (\w+)\(mx.Adaptive\).*?)\n```", PAGE, re.S)
}


@pytest.mark.parametrize("name", ["PACT", "DGE", "QEMA", "ErrorFeedback"])
def test_each_is_short_public_and_the_one_that_the_notebook_measured(name):
    cells = json.loads((ROOT / "notebooks/adaptive_quantizers.ipynb").read_bytes())["cells"]
    assert len(CLASSES[name].splitlines()) <= 15
    assert set(re.findall(r"\bmx\.(\w+)", CLASSES[name])) <= set(mx.__all__)
    assert CLASSES[name] in ["".join(cell["source"]) for cell in cells]


def test_dge_has_the_slopes_of_the_paper():
    names = {"mx": mx, "torch": torch, "FP4": mx.per_axis(mx.e2m1)}
    exec(CLASSES["DGE"], names)
    recipe, w = mx.Recipe.forward_only(None, names["DGE"]()), torch.tensor([[6, 0.3, 0.25, 2.25]]).mT
    slopes = mx.grad(lambda w: mx.project(torch.ones(1, 4), w, None, recipe).sum())(w)
    torch.testing.assert_close(slopes.flatten(), torch.tensor([0.2, 0.7248, 3, 0.3482]), atol=1e-4, rtol=0)


def step(recipe):
    layer = mx.nn.Linear(32, 32, recipe=recipe)
    layer(torch.nn.Parameter(torch.randn(32, 32))).sum().backward()
    return layer.weight.grad


def clamping(limit):
    return lambda x, **options: mx.Quantizer(mx.mxfp4)(x.clamp(-limit(), limit()), **options)


def test_a_parameter_in_a_quantizer_function_is_reported_once():
    alpha = torch.nn.Parameter(torch.tensor(2.0))
    recipe = mx.Recipe.forward_only(clamping(lambda: alpha), None)
    with pytest.warns(UserWarning, match=r"no gradient.*mx\.Adaptive"):
        first = step(recipe)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert step(recipe).shape == first.shape
        assert step(mx.Recipe.forward_only(clamping(alpha.detach), clamping(lambda: 2))).any()


def test_clip_mask_warns_of_a_function_that_hides_its_range():
    plain = mx.Dot(None, None)
    rounded = mx.Dot(None, lambda w, **_: w.round())
    with pytest.warns(UserWarning, match="clip_mask.*not masked"):
        step(mx.Recipe(rounded, plain, plain, clip_mask=True))
