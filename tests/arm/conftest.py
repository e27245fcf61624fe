import pytest

from tests.arm.plugin import OnArm


def _plugin(config):
    return next((plugin for plugin in config.pluginmanager.get_plugins() if isinstance(plugin, OnArm)), None)


def pytest_ignore_collect(config):
    """The tests here are about the emulator, so only `python -m tests.arm` runs them."""
    return _plugin(config) is None or None


@pytest.fixture
def emulator(request):
    return _plugin(request.config).emulator
