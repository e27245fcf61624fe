"""These tests need torch_npu on the CANN double: python -m tests.cann --chip 950 -m pytest tests/npu"""

import pytest

from tests import cann

if cann.chip() is None:
    collect_ignore_glob = ["*"]


def pytest_configure(config):
    config.addinivalue_line("markers", "chip(*names): run the test only as one of these Ascend chips")
    config.addinivalue_line("markers", "cann(*releases): run the test only as one of these, such as (9, 0)")


def _applies(item):
    imitated = {"chip": cann.chip(), "cann": cann.release()}
    return all(value in mark.args for name, value in imitated.items() for mark in item.iter_markers(name))


def pytest_collection_modifyitems(config, items):
    others = [item for item in items if not _applies(item)]
    if others:
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]


@pytest.fixture
def chip():
    """The chip that this process imitates: "950", "A2" or "A3"."""
    return cann.chip()


@pytest.fixture
def calls():
    """What the test has asked of the device so far. Clear it after setting up."""
    with cann.record() as calls:
        yield calls
