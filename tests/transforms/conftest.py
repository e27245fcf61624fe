import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Tests share function bodies, and Dynamo limits the compilations of each body."""
    yield
    torch.compiler.reset()
