"""A prepared weight stands in for the weight that it was made from."""

import copy
import pickle

import pytest
import torch

import mxarray as mx
from tests.transforms.helpers import close, normal, pull, same, saved_tensors

FP4_WEIGHTS = mx.recipes.mxfp8.replace(forward=mx.Dot(mx.mxfp8, mx.mxfp4), dgrad=mx.Dot(mx.mxfp8, None))


def step(w, groups=None, **options):
    x, dy = normal(9, 40, seed=1), normal(9, 35, seed=2)
    return pull(lambda x: mx.project(x, w, groups, **options), dy, x)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("recipe", [mx.recipes.mxfp8, FP4_WEIGHTS], ids=["mxfp8", "fp4 weights"])
@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_it_gives_the_bits_of_the_float_weight(recipe, flipped, grouped):
    groups, stack = (mx.Groups.from_counts([3, 0, 5]), [3]) if grouped else (None, [])
    w = normal(*stack, 35, 40).mT if flipped else normal(*stack, 40, 35)
    same(step(mx.prepare(w, recipe), groups), step(w, groups, recipe=recipe))


def test_it_draws_the_keys_that_project_draws():
    def noisy(w, axis, groups, key):
        return w + key[0] % 101

    recipe = mx.recipes.mxfp8.replace(forward=mx.Dot(None, noisy), dgrad=mx.Dot(None, noisy))
    w, key = normal(40, 35), mx.random.key(0)
    same(step(mx.prepare(w, recipe, key)), step(w, recipe=recipe, key=key))


def test_the_weight_is_quantized_once():
    calls = []

    def spy(w, axis, groups, key):
        calls.append(axis)
        return mx.quantize(w, mx.mxfp8, axis)

    w = mx.prepare(
        normal(40, 35), mx.recipes.mxfp8.replace(forward=mx.Dot(None, spy), dgrad=mx.Dot(None, spy))
    )
    same(step(w), step(w))
    assert calls == [-2, -1]


@pytest.mark.parametrize("recipe", [mx.recipes.mxfp8, FP4_WEIGHTS], ids=["mxfp8", "fp4 weights"])
def test_it_is_frozen(recipe):
    w = normal(40, 35, grad=True)
    prepared = mx.prepare(w, recipe)
    assert not mx.project(normal(2, 40), prepared).requires_grad
    before = step(prepared)
    w.detach().zero_()
    same(step(prepared), before)


def test_backward_saves_only_the_prepared_copy():
    prepared = mx.prepare(normal(40, 35))
    with saved_tensors() as saved:
        step(prepared)
    parts = prepared.dgrad.data, prepared.dgrad.scales
    assert [t.data_ptr() for t in saved if t.ndim] == [part.data_ptr() for part in parts]


def test_it_describes_moves_and_copies_like_a_value():
    prepared = mx.prepare(normal(2, 64, 32, dtype=torch.bfloat16))
    assert (prepared.shape, prepared.dtype, prepared.nbytes) == (
        (2, 64, 32),
        torch.bfloat16,
        2 * (4096 + 128),
    )
    assert prepared.to("meta").device.type == "meta"
    prepared = mx.prepare(normal(40, 35), FP4_WEIGHTS)
    for clone in (copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared)), prepared.to("cpu")):
        same(step(clone), step(prepared))


def test_it_leaves_and_enters_vmap():
    x, w = normal(9, 40, seed=1), normal(2, 40, 35)
    found = mx.vmap(mx.project, (None, 0))(x, mx.vmap(mx.prepare)(w))
    close(found, torch.stack([mx.project(x, example) for example in w]))


def test_a_recipe_may_change_only_the_other_operands():
    w, recipe = normal(40, 35), FP4_WEIGHTS.replace(forward=mx.Dot(None, mx.mxfp4))
    prepared = mx.prepare(w, FP4_WEIGHTS)
    same(step(prepared, recipe=recipe), step(w, recipe=recipe))
    with pytest.raises(ValueError, match="prepare the weight again"):
        step(prepared, recipe=mx.recipes.mxfp8)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"\[K, N\] or \[G, K, N\]"):
        mx.prepare(normal(32))
    with pytest.raises(TypeError, match="prepare: w must be float32"):
        mx.prepare(torch.ones(32, 32).long())
    with pytest.raises(TypeError, match="prepare: recipe"):
        mx.prepare(normal(32, 32), mx.mxfp8)
    with pytest.raises(TypeError, match="prepare: key"):
        mx.prepare(normal(32, 32), key=1)
