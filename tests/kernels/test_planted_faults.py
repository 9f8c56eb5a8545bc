"""The checks without a GPU can fail: each fault planted here must be caught."""

import importlib.util
import shutil
from pathlib import Path

import pytest
import torch

from apmg_fast.ops import backends
from tests.harness.oracle import DEVICE, cap, check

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
