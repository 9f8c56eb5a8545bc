"""The checks without a GPU can fail: each fault planted here must be caught."""

import importlib.util
import shutil
from pathlib import Path

import pytest
import torch

from apmg_fast.ops import backends
from tests.harness.emulation import CSRC, EmulatorError, Emulators
from tests.harness.oracle import DEVICE, attention, cap, check

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="these checks stand in for a GPU")


def plant(path, right, wrong):
    source = path.read_text()
    assert source.count(right) == 1
    path.write_text(source.replace(right, wrong))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(
    ("right", "wrong", "symptom"),
    [
        ("frame // length * (WINDOWS * HIDDEN)", "frame % length * (WINDOWS * HIDDEN)", "scores: error"),
        ("patch.to(tl.int64), mask=live)", "patch.to(tl.int64))", "out-of-bounds"),
    ],
    ids=["wrong-index", "dropped-mask"],
)
def test_triton(backend, tmp_path, monkeypatch, right, wrong, symptom):
    package = backends.kernels("triton")
    copy = Path(shutil.copy(Path(package.__file__).with_name("partition.py"), tmp_path / "faulty.py"))
    plant(copy, right, wrong)
    spec = importlib.util.spec_from_file_location("faulty", copy)
    faulty = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(faulty)
    monkeypatch.setattr(package, "partition", faulty.partition)
    with pytest.raises(Exception, match=symptom):
        check(cap(), backend, torch.float32)


@pytest.mark.skipif(not backends.is_built("cuda"), reason="the CUDA extension is not built")
def test_cuda(tmp_path, monkeypatch):
    sources = shutil.copytree(CSRC, tmp_path / "csrc")
    plant(sources / "partition.cuh", "order[window * kTile + rank]", "order[window * kTile + rank + 1]")
    after_staging = "first_row, rows, channel, shape.width);\n"
    plant(sources / "attention.cuh", after_staging + "    __syncthreads();", after_staging)
    with Emulators(tmp_path, sources) as emulators:
        emulators.patch(monkeypatch)
        with pytest.raises(EmulatorError, match="heap-buffer-overflow"):
            check(cap(), "cuda", torch.float32)
        with pytest.raises(EmulatorError, match="order of the threads"):
            check(attention(), "cuda", torch.float32)
        emulators.patch(monkeypatch, "thread")
        with pytest.raises(EmulatorError, match="data race"):
            check(attention(), "cuda", torch.float32)
