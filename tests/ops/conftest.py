import pytest
import torch


@pytest.fixture(autouse=True)
def poisoned_memory():
    """In deterministic mode new tensors hold NaN, so an element that no kernel wrote cannot pass."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
