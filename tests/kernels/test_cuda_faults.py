"""The emulator can fail: each fault planted in the CUDA sources must be caught."""

import shutil
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from apmg_fast.ops import backends
from tests.harness.emulation import CSRC, EmulatorError, Emulators
from tests.harness.oracle import DEVICE

pytestmark = [
    pytest.mark.skipif(DEVICE == "cuda", reason="the emulator stands in for a GPU"),
    pytest.mark.skipif(not backends.is_built("cuda"), reason="the CUDA extension is not built"),
]


def whole_numbers(*shape, dtype=torch.float32):
    """Small enough that their sums of products are exact in any order."""
    return torch.randint(-2, 3, shape).to(dtype)


def assert_exact(got, wanted):
    assert torch.equal(got.float(), wanted), "a wrong result"


def partition(cuda):
    rows, order, scores = torch.empty(1, 1, 1, 1, 1, 16, 48), torch.empty(1, 1, 1, 16).long(), torch.empty(1, 1, 1, 16)
    scoring = torch.randn(16, 48), torch.randn(16), torch.rand(1, 1, 16)
    cuda.partition(torch.randn(1, 1, 3, 16, 16), *scoring, rows, order, scores, 4, 4, 4, 4)
    assert torch.equal(order, scores.argsort(dim=-1, descending=True, stable=True))


def score_gradient(cuda):
    rows, weight, grad_scores = whole_numbers(16, 16), whole_numbers(16, 16), whole_numbers(16)
    grad_summary = torch.empty(1, 1, 16)
    inputs = rows.view(1, 1, 1, 1, 1, 16, 16), grad_scores, weight, torch.zeros(16), torch.ones(1, 1, 16)
    cuda.score_gradient(*inputs, torch.empty(1, 16, 16), torch.empty(1, 16), grad_summary)
    assert_exact(grad_summary.flatten(), (weight @ rows.T).relu() @ grad_scores)


def token_sums(cuda):
    tokens, weights = whole_numbers(1, 31, 64, dtype=torch.float16), whole_numbers(1, 20, 32, dtype=torch.float16)
    weights[..., 31] = 0
    sums = torch.empty(1, 20, 64, dtype=torch.float16)
    cuda.token_sums(tokens, weights, sums)
    assert_exact(sums, weights[..., :31].float() @ tokens.float())


def score_tokens(cuda):
    tokens, queries = torch.randn(1, 23, 64), torch.randn(1, 4, 64)
    normalised, scores = torch.zeros_like(tokens), torch.empty(1, 4, 24)
    cuda.score_tokens(tokens, queries, normalised, torch.empty(1, 24), scores, 1e-6)
    torch.testing.assert_close(scores[..., :23], queries @ normalised.mT)


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    call: Callable
    symptom: str
    sanitizer: str = "address"


NO_BARRIER = "token_dots.cuh", "__syncthreads();  // the stages are free", "// the stages are free", score_tokens

# No call reaches another's fault, so that one build serves them all.
FAULTS = {
    "write-out-of-bounds": Fault(
        "partition.cuh", "kPatches + rank] = patch", "kPatches + rank + 1] = patch", partition, "heap-buffer-overflow"
    ),
    "missing-wait": Fault(
        "score_gradient.cuh", "wait_for_copies<kGradientStages - 1>();", "", score_gradient, "order of the threads"
    ),
    "untransposed-fragment": Fault(
        "token_sums.cuh", "operand<kRight, kDown>", "operand<kRight, kAlong>", token_sums, "a wrong result"
    ),
    "missing-barrier": Fault(*NO_BARRIER, "order of the threads"),
    "race": Fault(*NO_BARRIER, "data race", "thread"),
}


@pytest.fixture(scope="module")
def faulty_emulators(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    sources = shutil.copytree(CSRC, folder / "csrc")
    for file, right, wrong in {(fault.file, fault.right, fault.wrong) for fault in FAULTS.values()}:
        source = (sources / file).read_text()
        assert source.count(right) == 1
        (sources / file).write_text(source.replace(right, wrong))
    with Emulators(folder, sources) as emulators:
        yield emulators


def test_each_call_passes_without_its_fault_and_fails_with_it(emulators, faulty_emulators, monkeypatch):
    """One test, since each process that took a share of it would build the faulty sources again."""
    cuda = backends.kernels("cuda")
    for name, fault in FAULTS.items():
        emulators.patch(monkeypatch, fault.sanitizer)
        fault.call(cuda)
        faulty_emulators.patch(monkeypatch, fault.sanitizer)
        with pytest.raises((AssertionError, EmulatorError), match=fault.symptom):
            fault.call(cuda)
            pytest.fail(f"{name} was not caught")
