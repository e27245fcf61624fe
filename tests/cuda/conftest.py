import pytest
import torch

from tests.cuda import interpreter

HAS_CARD = torch.cuda.is_available()


def pytest_report_header():
    return (
        f"cuda kernels: {torch.cuda.get_device_name() if HAS_CARD else 'no card, so interpreted on the CPU'}"
    )


@pytest.fixture
def device(monkeypatch):
    """Where the kernels run: on the card if there is one, and otherwise in Triton's interpreter."""
    if HAS_CARD:
        return torch.device("cuda", torch.cuda.current_device())
    interpreter.switch_on(monkeypatch)
    return torch.device("cpu")
