from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mxarray as mx
from mxarray.primitives.backends import selection
from mxarray.primitives.backends.reference import Reference
from tests.helpers import assert_same_bytes


class Refusing(Reference):
    name = device_type = "cpu"

    def refusal(self, primitive, *operands, **params):
        return "the stand-in has no kernels"


@pytest.fixture
def refusing(monkeypatch):
    """Put a backend that refuses every call in the place of `cpu`."""
    monkeypatch.setattr(selection, "load", {"cpu": Refusing(), "reference": Reference()}.__getitem__)
    monkeypatch.setattr(selection, "_warned", set())


def test_contexts_nest_and_unwind_after_an_error():
    with mx.backend("cpu"):
        with pytest.raises(KeyError), mx.backend("reference", check=True):
            assert selection.choice.value == ("reference", True)
            raise KeyError
        assert selection.choice.value == ("cpu", False)
    assert selection.choice.value == (None, False)


def test_the_choice_belongs_to_one_thread():
    with mx.backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: selection.choice.value).result() == (None, False)


def test_a_fallback_warns_once_with_its_reason(refusing):
    x = torch.randn(2, 32)
    with pytest.warns(mx.FallbackWarning, match="the stand-in has no kernels") as caught:
        results = [mx.quantize(x, mx.mxfp8) for _ in range(3)]
    assert len(caught) == 1
    with mx.backend("reference"):
        assert_same_bytes(results[0], mx.quantize(x, mx.mxfp8))


def test_a_forced_backend_raises_instead_of_falling_back(refusing):
    with mx.backend("cpu"):
        with pytest.raises(mx.CapabilityError, match="the stand-in has no kernels"):
            mx.quantize(torch.ones(32), mx.mxfp8)
        with pytest.raises(mx.CapabilityError, match="needs cpu tensors"):
            mx.quantize(torch.ones(32, device="meta"), mx.mxfp8)


def test_other_accelerators_are_emulated_without_a_warning_until_kernels_are_asked_for():
    card, x = torch.device("cuda"), torch.ones(2, 32, device="meta")
    for device in (card, torch.device("mps"), torch.device("xpu")):
        assert selection.select("rotate", device, x).name == "emulated"
    with mx.backend("cuda"):
        assert selection.select("rotate", card, x).name == "cuda"
        with pytest.raises(mx.CapabilityError, match="needs cuda tensors"):
            mx.quantize(torch.ones(32), mx.mxfp8)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="'reference', 'cpu'"):
        mx.backend("gpu")
    with pytest.raises(TypeError, match="check must be True or False"):
        mx.backend("cpu", check="yes")
