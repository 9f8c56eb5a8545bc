"""The package as pip builds it, used from outside the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.packaging
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
# Every pairing takes minutes; by default each source is tried once, and each kind of build once.
thorough = pytest.mark.skipif(not os.environ.get("APMG_TEST_ALL_INSTALLS"), reason="APMG_TEST_ALL_INSTALLS is not set")


def run(*command, cwd, status=0, **variables):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == status, (result.stdout + result.stderr)[-3000:]
    return result.stderr + result.stdout if status else result.stdout


@pytest.fixture
def checkout(tmp_path):
    """The working tree, without build products, as a repository of its own."""
    ignored = shutil.ignore_patterns(".*", "build", "runs", "*.so", "*.egg-info", "__pycache__")
    copy = shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "."],
    ):
        run("git", *command, cwd=copy)
    return copy


def path_without_nvcc(folder):
    """PATH, with each folder that holds nvcc replaced by links to its other programs."""
    folders = []
    for entry in map(Path, os.environ["PATH"].split(os.pathsep)):
        if (entry / "nvcc").exists():
            (links := folder / f"bin{len(folders)}").mkdir()
            for program in entry.iterdir():
                if program.name != "nvcc":
                    (links / program.name).symlink_to(program)
            entry = links
        folders.append(str(entry))
    return {"PATH": os.pathsep.join(folders), "CUDA_HOME": ""}


@pytest.mark.parametrize(
    ("source", "with_nvcc"),
    [
        pytest.param("sdist", True, marks=needs_nvcc),
        ("git", False),
        pytest.param("sdist", False, marks=thorough),
        pytest.param("git", True, marks=[needs_nvcc, thorough]),
    ],
)
def test_an_install_runs_the_demo(checkout, tmp_path, source, with_nvcc):
    variables = {"TORCH_CUDA_ARCH_LIST": "7.0;8.0+PTX"} if with_nvcc else path_without_nvcc(tmp_path)
    requirement = f"git+{checkout.as_uri()}"
    if source == "sdist":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=checkout, **variables)  # a wheel from the sdist
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(home := tmp_path / "home", symlinks=True)
    python = home / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, cwd=tmp_path, **variables)
    # The dependencies are borrowed; this path comes after the new install's, and its editable hooks do not run.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree(checkout)

    def command(*arguments):
        return run(home / "bin" / "apmg-fast", *arguments, cwd=tmp_path)

    states = json.loads(command("doctor", "--json"))["backends"]
    assert states["triton"]["built"] and states["cuda"]["built"] == with_nvcc
    assert with_nvcc or "was not built" in states["cuda"]["reason"]
    command("data", "synthesize", "--out", "data")
    epochs = [] if os.environ.get("APMG_TEST_ALL_INSTALLS") else ["--epochs", 1]
    assert "mAP" in command(
        "train", "--data", "data", "--model", "apmg_tiny", "--recipe", "demo", "--out", "run", *epochs
    )
    assert len(list(home.glob("lib/*/site-packages/apmg_fast/*/report.html"))) == 2


@needs_nvcc
def test_a_compile_error_fails_the_install_and_says_how_to_go_without(checkout):
    (checkout / "csrc" / "call.h").write_text("#error planted\n")
    message = run(
        sys.executable, "-m", "pip", "wheel", "--no-deps", ".", cwd=checkout, status=1, TORCH_CUDA_ARCH_LIST="8.0"
    )
    assert "planted" in message and "APMG_FAST_NO_CUDA=1 pip install ." in message
