import pytest
import torch

from bench import report
from bench.measure import CLIPS, ON_GPU, Measure

ROWS = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--smoke", action="store_true", help="tiny sizes and no compiler: checks the code, times nothing")
    parser.addoption("--variants", nargs="+", help="of a case whose variants take turns, only these")


@pytest.fixture
def smoke(request):
    return request.config.getoption("--smoke")


@pytest.fixture(params=[CLIPS, 32] if ON_GPU else [CLIPS], ids="{}clips".format)
def clips(request):
    return request.param


@pytest.fixture
def measure(benchmark, smoke, request):
    torch.manual_seed(0)
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = 64  # the variants of a case share their code
    measure = Measure(benchmark, smoke, request.config.getoption("--variants"))
    yield measure
    request.config.stash.setdefault(ROWS, []).extend(measure.rows)


def pytest_terminal_summary(terminalreporter, config):
    for line in report.every_row(config.stash.get(ROWS, [])):
        terminalreporter.write_line(line)
