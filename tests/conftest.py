import os
from pathlib import Path

# So that `auto` means fp32 on every CPU, and embeddings can be compared closely. PyTorch reads it once.
os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are defined
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=8, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Verdicts that were timed beside other tests must not reach the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("APMG_TEST_DATA"):
        pytest.skip("APMG_TEST_DATA does not name the folder of third-party test data")
    return Path(os.environ["APMG_TEST_DATA"]).absolute()


@pytest.fixture(scope="session")
def emulators(tmp_path_factory):
    from tests.harness.emulation import Emulators

    root = tmp_path_factory.getbasetemp()
    with Emulators(root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) as pool:
        yield pool


@pytest.fixture(params=["torch", "triton", "cuda"])
def backend(request, monkeypatch):
    """Each fast backend: on the GPU if there is one, else interpreted or emulated under checks."""
    from apmg_fast.ops import backends

    if not backends.is_built(request.param):
        pytest.skip(backends.device_refusal(request.param, torch.device("cpu")))
    if request.param == "triton" and not HAS_GPU:
        from tests.harness import interpreter

        interpreter.patch(monkeypatch)
    if request.param == "cuda" and not HAS_GPU:
        request.getfixturevalue("emulators").patch(monkeypatch)
    return request.param


@pytest.fixture(scope="session")
def figures(tmp_path_factory):
    """A small synthetic data set: 6 training and 4 test identities, each in 3 cameras."""
    from apmg_fast.data.synthetic import write_synthetic

    root = tmp_path_factory.mktemp("figures") / "data"
    write_synthetic(root, train=6, test=4, frames=5)
    return root


@pytest.fixture(scope="session", params=["apmg_tiny", "mitwa_resnet18"])
def trained(request, figures, tmp_path_factory):
    """The folder of a finished run of each model on `figures`."""
    from apmg_fast.training.loop import train
    from tests.harness.jobs import small_job

    folder = tmp_path_factory.mktemp("trained") / "run"
    train(small_job(figures, request.param, epochs=6), folder)
    return folder


@pytest.fixture
def cli(capsys):
    """Run a command in this process; returns what it printed, or its message if `status` is not 0."""
    from apmg_fast.cli.main import main

    def run(*arguments, status=0):
        capsys.readouterr()
        got = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert got == status, err
        return err if "apmg-fast: " in err else out

    return run
