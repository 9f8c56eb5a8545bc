import pytest
import torch

from bench.measure import DEVICE, Measure


def pytest_addoption(parser):
    parser.addoption("--smoke", action="store_true", help="tiny sizes and no compiler: checks the code, times nothing")


@pytest.fixture
def smoke(request):
    return request.config.getoption("--smoke")


@pytest.fixture(params=[8, 32] if DEVICE.type == "cuda" else [8], ids="{}clips".format)
def clips(request):
    return request.param


@pytest.fixture
def measure(benchmark, smoke):
    torch.manual_seed(0)
    torch.compiler.reset()
    return Measure(benchmark, smoke)
