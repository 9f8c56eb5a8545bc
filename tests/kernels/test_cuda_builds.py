"""What nvcc makes of the CUDA kernels, their binding and grids, and the kernels under the thread sanitizer."""

import os
import re
import shutil
import subprocess
from collections import Counter

import pytest
import torch

from apmg_fast.ops import backends
from tests.harness.emulation import CSRC
from tests.harness.oracle import DEVICE, attention, cap, check, pooling

needs_extension = pytest.mark.skipif(not backends.is_built("cuda"), reason="the CUDA extension is not built")
emulated = pytest.mark.skipif(DEVICE == "cuda", reason="the emulator stands in for a GPU")

# Each kernel, and how many combinations of types it is built for.
PRODUCT_KERNELS = {
    "summarise": 8,
    "partition": 8,
    "softsort_gradient": 3,
    "score_gradient": 3,
    "score_tokens": 5,
    "token_dots": 3,
    "token_sums": 3,
    "token_gradient": 5,
}
OTHER_KERNELS = {"stripe_softmax": 3, "stripe_softmax_gradient": 3, "cosine_pool": 3, "cosine_pool_gradient": 3}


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
    built = Counter()
    for body in (tmp_path / "backend.ptx").read_text().split(".entry ")[1:]:
        name = body.partition("(")[0]
        kernel, product_type = re.search(r"\d([a-z_]+)_kernelI(f|6__half|13__nv_bfloat16)", name).groups()
        built[kernel] += 1
        multiplies = kernel in PRODUCT_KERNELS
        on_tensor_cores = multiplies and product_type != "f"
        assert ("mma." in body) == on_tensor_cores, name
        assert ("mma.sync.aligned.m16n8k16" in body and "ldmatrix.sync" in body) == on_tensor_cores, name
        assert ("cp.async.cg.shared.global" in body) == multiplies, name
        # No atomics, and no access that leaves the GPU to work out which memory is meant.
        assert not re.search(r"\b(atom|red|wmma)\.|\b(ld|st)(\.v\d)?\.[bfsu]\d", body), name
        if re.search("score_tokens|cosine_pool", kernel):
            assert re.search(r"ld\.global(\.nc)?\.v4\.[ubf]32", body), name
        if re.search("summarise|partition|token_dots|cosine_pool", kernel):
            assert re.search(r"st\.global\.v4\.[ubf]32", body), name
    assert built == PRODUCT_KERNELS | OTHER_KERNELS
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert usage == [("0", "0")] * built.total(), log


@needs_extension
def test_the_binding_checks_names_and_types_before_it_launches():
    from apmg_fast import _cuda

    tokens, weights = torch.empty(1, 5, 64, dtype=torch.bfloat16), torch.empty(1, 2, 8, dtype=torch.bfloat16)
    arguments = {"stream": (0, 0), "normalised": tokens, "weights": weights}
    with pytest.raises(ValueError, match="a dtype that this kernel does not take"):
        _cuda.token_sums(**arguments, sums=torch.empty(1, 2, 64, dtype=torch.float16))
    with pytest.raises(TypeError):
        _cuda.token_sums(**arguments, sums=torch.empty(1, 2, 64, dtype=torch.float64))
    with pytest.raises(TypeError):
        _cuda.token_sums(**arguments, dots=torch.empty(1, 2, 64, dtype=torch.bfloat16))


@needs_extension
@emulated
def test_the_ops_calls_get_through_the_binding_as_far_as_the_driver(emulators, monkeypatch):
    emulators.patch(monkeypatch)
    extension, reached = backends.kernels("cuda"), set()
    emulate = extension._launch

    def launch(launcher, *arguments):
        with pytest.raises(RuntimeError, match=r"^CUDA: "):
            launcher((0, 0), *arguments)
        reached.add(launcher.__name__)
        emulate(launcher, *arguments)

    monkeypatch.setattr(extension, "_launch", launch)
    for make in (cap, attention, pooling):
        make().to(torch.bfloat16).results("cuda")
    assert reached == set(PRODUCT_KERNELS | OTHER_KERNELS)


@needs_extension
@emulated
@pytest.mark.parametrize(("tokens", "blocks"), [(2, 1), (65, 1), (79, 1), (80, 2), (129, 2), (257, 4)])
def test_a_short_remainder_of_tokens_gets_no_block_of_its_own(emulators, monkeypatch, tokens, blocks):
    emulators.patch(monkeypatch)
    emulators.blocks.clear()
    check(attention(clips=3, length=tokens - 1, stripes=(1,)), "cuda", torch.bfloat16)
    assert emulators.blocks["score_tokens"] == emulators.blocks["token_dots"] == [3 * blocks]


# More than a block holds at once: of heads and queries, of output rows, of a token's channels, and of hidden units.
OVERSIZED = {
    "heads": lambda: attention(1, 36, heads=14, stripes=(1, 2, 1, 3)),
    "rows": lambda: attention(1, 40, heads=9, stripes=(1, 2, 4, 8)),
    "channels": lambda: attention(1, 8, width=1088),
    "units": lambda: cap(1, 13, hidden=272),
}
wide_and_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])


@needs_extension
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("size", OVERSIZED)
@wide_and_half
def test_sizes_that_take_several_passes(backend, size, dtype):
    check(OVERSIZED[size](), backend, dtype)


@needs_extension
@emulated
@wide_and_half
def test_no_races(emulators, monkeypatch, dtype):
    """Each pipeline has more steps than stages, so that every stage is filled again."""
    emulators.patch(monkeypatch, "thread")
    for case in (OVERSIZED["units"](), OVERSIZED["rows"](), attention(1, 132, 256), pooling(1, 5, 1, 600)):
        check(case, "cuda", dtype)
