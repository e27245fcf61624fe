"""The choice of backend holds wherever and whenever a call's work is done."""

import concurrent.futures
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mxarray as mx
from mxarray.primitives.backends import reference, selection
from tests.transforms.helpers import jit, normal


@pytest.fixture
def used(monkeypatch):
    """The names of the backends that have quantized something."""
    names = set()

    class Spy(reference.Reference):
        def __init__(self, name):
            self.name = name

        def quantize(self, *args):
            names.add(self.name)
            return super().quantize(*args)

    monkeypatch.setattr(selection, "load", Spy)
    return names


def on_another_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def loss(x):
    return mx.project(x, torch.ones(32, 4)).sum()


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jit, mx.vmap, lambda f: lambda x: checkpoint(f, x, use_reentrant=False)],
    ids=["eager", "jit", "vmap", "checkpoint"],
)
def test_backward_keeps_the_choice_of_the_forward_pass(used, wrap):
    run = wrap(loss)
    for name, expected in (("reference", "reference"), (None, "cpu"), ("reference", "reference")):
        with mx.backend(name):
            y = run(normal(2, 32, grad=True)).sum()
        assert used == {expected}
        used.clear()
        on_another_thread(y.backward)
        assert used == {expected}
        used.clear()


def test_a_choice_made_inside_compiled_code(used):
    def run(x):
        with mx.backend("reference"):
            return loss(x)

    jit(run)(normal(2, 32, grad=True)).backward()
    assert used == {"reference"}
    loss(normal(2, 32))
    assert used == {"reference", "cpu"}


def test_a_choice_belongs_to_its_thread_and_ends_with_its_block(used):
    with pytest.raises(KeyError), mx.backend("reference"):
        on_another_thread(lambda: loss(normal(2, 32)))
        raise KeyError
    loss(normal(2, 32))
    assert used == {"cpu"}


def test_threads_may_share_one_context(used):
    shared, entered, left = mx.backend("cpu"), threading.Event(), threading.Event()

    def overlap():
        with shared:
            entered.set()
            left.wait()

    with concurrent.futures.ThreadPoolExecutor(1) as pool, mx.backend("reference"):
        with shared:
            pool.submit(overlap)
            entered.wait()
        left.set()
        loss(normal(2, 32))
    assert used == {"reference"}


def test_a_refused_call_warns_once_or_raises_when_forced(used, monkeypatch):
    monkeypatch.setattr(selection, "_warned", set())
    monkeypatch.setattr(selection.load, "refusal", lambda *_, **__: "no such kernel")
    with pytest.warns(mx.FallbackWarning, match="no such kernel") as caught:
        for _ in range(2):
            mx.quantize(normal(32), mx.mxfp8)
    assert (len(caught), used) == (1, {"reference"})
    with mx.backend("cpu"), pytest.raises(mx.CapabilityError, match="no such kernel"):
        mx.quantize(normal(32), mx.mxfp8)


def test_bad_choices_are_refused():
    with pytest.raises(ValueError, match="'reference', 'cpu'"):
        mx.backend("fast")
    with pytest.raises(TypeError, match="True or False"):
        mx.backend(check=1)
