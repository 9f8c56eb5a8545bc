"""Argument errors, the choice of backend and the check on first use."""

import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from apmg_fast import ops
from apmg_fast.ops import backends, self_check
from tests.harness.oracle import DEVICE, attention, cap, dtypes, partition, pooling

kernel_backends = pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (cap, {"video": torch.zeros(1, 2, 3, 20, 16)}, "video .* multiples of 16"),
        (cap, {"video": torch.zeros(2, 3, 16, 16)}, r"video must have shape \(B, T, 3, H, W\)"),
        (cap, {"video": torch.zeros(1, 2, 3, 16, 16, dtype=torch.uint8)}, "video must be a floating"),
        (cap, {"video": torch.zeros(1, 2, 3, 16, 16).half()}, "patch_weight is torch.float32 but video"),
        (cap, {"merge_weight": torch.zeros(32, 5, 32)}, "merge_weight has 5 slots.* 16 patches"),
        (cap, {"score_y": torch.zeros(8, 32)}, r"score_y must have shape \(16, 32\)"),
        (cap, {"compare_to": "median"}, "compare_to must be one of mean, all"),
        (cap, {"window": 1}, "window must be at least 2"),
        (partition, {"patches": torch.zeros(1, 0, 2, 4, 32)}, "patches needs T"),
        (attention, {"stripes": (1, 2, 3)}, "stripes must .* divide the 16 tokens"),
        (attention, {"stripes": (1, 2)}, r"queries must have shape \(2, 2, heads, 64\)"),
        (pooling, {"x": torch.zeros(2, 0, 1, 4)}, "at least one frame"),
        (pooling, {"backend": "fast"}, "backend must be one of"),
    ],
)
def test_errors_name_the_argument(make, changes, message):
    case = make()
    with pytest.raises(ValueError, match=message):
        getattr(ops, case.op)(**case.tensors | case.options | changes)


@pytest.fixture
def auto_tries(backend, monkeypatch):
    """Let `auto` try `backend` on this machine's device, and count its pooling launches."""
    monkeypatch.setattr(backends, "AUTO_ORDER", {DEVICE: (backend,)})
    monkeypatch.setattr(backends, "_verdicts", {})
    module, launches = backends.kernels(backend), []
    kernel = module.cosine_pool
    monkeypatch.setattr(module, "cosine_pool", lambda *arguments: (launches.append(1), kernel(*arguments)))
    return launches


@kernel_backends
def test_a_named_backend_says_why_it_cannot_run_and_auto_moves_on(backend, auto_tries):
    for x, reason in [(torch.randn(1, 2, 1, 8200), "wide"), (torch.randn(1, 2, 1, 8).double(), "float64")]:
        with pytest.raises(ops.BackendError, match=reason):
            ops.temporal_cosine_pool(x.to(DEVICE), backend=backend)
        assert ops.temporal_cosine_pool(x.to(DEVICE)).shape == (1, 1, x.shape[-1])
    assert not auto_tries


@kernel_backends
def test_first_use_is_checked_once_and_leaves_no_trace(backend, auto_tries):
    x = torch.randn(1, 2, 1, 8, device=DEVICE)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        ops.temporal_cosine_pool(x)
        ops.temporal_cosine_pool(x)
    assert len(auto_tries) == 3
    assert torch.equal(state, torch.get_rng_state())


@kernel_backends
@pytest.mark.parametrize("inside", ["compile", "checkpoint"])
def test_first_use_inside_another_mechanism(backend, auto_tries, inside):
    x = torch.randn(1, 2, 1, 8, device=DEVICE, requires_grad=True)
    torch.compiler.reset()
    if inside == "compile":
        torch.compile(ops.temporal_cosine_pool, fullgraph=True, backend="aot_eager")(x).sum().backward()
    else:
        checkpoint(ops.temporal_cosine_pool, x, use_reentrant=False).sum().backward()
    assert list(backends._verdicts.values()) == [True] and len(auto_tries) >= 2


@kernel_backends
@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_failing_kernel_is_passed_over_with_a_warning(backend, auto_tries, monkeypatch, fault):
    def broken(x, logits, grad_out, grad_x, min_norm):
        if fault == "raises":
            raise RuntimeError("out of resources")
        grad_x.fill_(1)

    monkeypatch.setattr(backends.kernels(backend), "cosine_pool_gradient", broken)
    case = pooling().to()
    with pytest.warns(RuntimeWarning, match="gradient 1 differs" if fault == "wrong" else "out of resources"):
        got = case.results("auto")
    torch.testing.assert_close(got, case.results("torch"))


@dtypes
@pytest.mark.parametrize("op", self_check.OPS)
def test_working_kernels_pass_the_check(backend, op, dtype):
    against = "reference" if backend == "torch" else "torch"
    assert self_check.failure(backend, op, torch.device(DEVICE), dtype, against) is None


def test_ops_load_neither_timm_nor_the_command_line():
    code = "import sys, apmg_fast.ops; sys.exit('timm' in sys.modules or 'apmg_fast.cli' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
