import collections
import gc
import sys
import zlib

import hypothesis
import pytest
import torch

import mxarray as mx
from mxarray.primitives import plans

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


QUICK_CASES = 2
# What `--quick` leaves out besides the tests marked `slow`, as prefixes of test ids. A whole file that is
# listed here is not even imported.
SLOW = (
    "tests/cuda/",
    "tests/distributed/",
    "tests/primitives/test_scaled_formats.py::test_the_scale_is_a_float32_quotient",
    "tests/primitives/test_stochastic_and_two_level.py::test_a_keyed_recipe_repeats",
    "tests/test_cli.py::test_default_run",
    "tests/test_cli.py::test_exit_status_reaches",
    "tests/test_compare_model.py",
    "tests/test_notebooks.py",
    "tests/test_packaging.py",
    "tests/test_verify.py",
)


def pytest_addoption(parser):
    text = f"run a cross-section: no slow tests, and {QUICK_CASES} cases of each other test"
    parser.addoption("--quick", action="store_true", help=text)
    parser.addoption("--with-slow", action="store_true", help="with --quick, take cases of slow tests too")


def pytest_ignore_collect(collection_path, config):
    skips_slow = config.getoption("quick") and not config.getoption("with_slow")
    if skips_slow and collection_path.is_relative_to(config.rootpath):
        return collection_path.relative_to(config.rootpath).as_posix().startswith(SLOW) or None
    return None


def pytest_collection_modifyitems(config, items):
    """The cases are picked by a hash of their ids, so that different tests take different formats."""
    if not config.getoption("quick"):
        return
    cases = collections.defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        if config.getoption("with_slow") or not (
            item.get_closest_marker("slow") or item.nodeid.startswith(SLOW)
        ):
            cases[item.nodeid.partition("[")[0]].append(item)
    kept = {item for group in cases.values() for item in group[:QUICK_CASES]}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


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


@pytest.fixture
def monkeypatch(monkeypatch):
    """A plan must not outlive what it was made under, or a test would miss the path that it patches in."""
    patch = monkeypatch.setattr
    monkeypatch.setattr = lambda *args, **kwargs: (plans.clear(), patch(*args, **kwargs))
    yield monkeypatch
    plans.clear()


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    """Run the test once with each backend forced. The value is the backend's name."""
    with mx.backend(request.param):
        yield request.param
