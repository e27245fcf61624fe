import gc
import sys

import hypothesis
import pytest
import torch

import mxarray as mx

hypothesis.settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    deadline=None,  # the first use of a format compiles its kernels
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow, hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.register_profile("thorough", hypothesis.settings.get_profile("quick"), max_examples=2000)
hypothesis.settings.load_profile("quick")  # --hypothesis-profile=thorough overrides this


def pytest_collection_finish():
    """Spare the garbage collector the imported modules, which it would walk again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    """Run the test once with each backend forced. The value is the backend's name."""
    with mx.backend(request.param):
        yield request.param
