"""What nvcc makes of the CUDA kernels, and the kernels under the thread sanitizer."""

import os
import re
import shutil
import subprocess

import pytest
import torch

from apmg_fast.ops import backends
from tests.harness.emulation import CSRC
from tests.harness.oracle import DEVICE, attention, cap, check, pooling

needs_extension = pytest.mark.skipif(not backends.is_built("cuda"), reason="the CUDA extension is not built")


@pytest.mark.skipif(not os.environ.get("APMG_EXPECT_CUDA"), reason="APMG_EXPECT_CUDA is not set")
def test_the_extension_was_built():
    assert backends.is_built("cuda"), backends.device_refusal("cuda", torch.device("cpu"))


@needs_extension
@pytest.mark.skipif(DEVICE == "cuda", reason="this machine has a driver")
def test_without_a_driver_the_backend_says_so():
    assert re.search("driver|GPU", backends.device_refusal("cuda", torch.device("cuda", 0)))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", [80, 86, 89, 90])
def test_no_spills_and_the_intended_instructions(architecture, tmp_path):
    command = ["nvcc", "-std=c++17", f"-arch=sm_{architecture}", "-Xptxas=-v", "-cubin", "--keep", CSRC / "backend.cu"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert len(usage) == 36 and set(usage) == {("0", "0")}, log
    for body in (tmp_path / "backend.ptx").read_text().split(".entry ")[1:]:
        name = body.partition("(")[0]
        half = "__half" in name or "bfloat16" in name
        assert ("wmma.mma" in body) == (half and not re.search("stripe_softmax|cosine_pool", name)), name
        if re.search("partition|token_|cosine_pool", name):
            assert re.search(r"ld\.global(\.nc)?\.v4\.[ubf]32", body), name
            assert re.search(r"st\.global\.v4\.[ubf]32", body), name


@needs_extension
@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU, compute-sanitizer does this")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_no_races(emulators, monkeypatch, dtype):
    emulators.patch(monkeypatch, "thread")
    for case in (cap(1, 5, hidden=32), attention(1, 68, 128), pooling(1, 5, 1, 600)):
        check(case, "cuda", dtype)
