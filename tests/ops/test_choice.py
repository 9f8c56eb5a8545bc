"""`auto` measures: planted wrong, racy, slow and crashing kernels must lose, and verdicts must last."""

import itertools
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from apmg_fast import ops
from apmg_fast.ops import backends, choice, diagnosis, pooling, verdicts
from apmg_fast.ops.record import OPS
from apmg_fast.ops.trial import Trial
from tests.harness.oracle import DEVICE

kernel_backends = pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)


def pause(milliseconds):
    torch.cuda._sleep(2_000_000 * milliseconds) if DEVICE == "cuda" else time.sleep(milliseconds / 1000)


class Planted:
    """A backend with pooling alone, which is right and beats `torch` until a test changes that."""

    def __init__(self):
        self.SHAPE_REFUSALS, self.seen = {"temporal_cosine_pool": lambda sizes: None}, []

    def device_refusal(self, device):
        return None

    def cosine_pool(self, x, out, logits, min_norm):
        self.seen.append((x.dtype, *x.shape[2:]))
        out.copy_(ops.temporal_cosine_pool(x, backend="reference"))

    def cosine_pool_gradient(self, x, logits, grad_out, grad_x, min_norm):
        def gradient():
            torch.autograd.set_multithreading_enabled(False)
            leaf = x.detach().requires_grad_()
            return torch.autograd.grad(ops.temporal_cosine_pool(leaf, backend="reference"), leaf, grad_out)[0]

        with ThreadPoolExecutor(1) as thread:  # autograd is off inside an operator
            grad_x.copy_(thread.submit(gradient).result())
        self.afterwards(grad_x)

    def afterwards(self, grad_x):
        pass


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """An empty cache; calling it forgets all that is not on disk."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(choice, "used", {})
    return choice.used.clear


@pytest.fixture
def planted(monkeypatch, new_process):
    modules, frame_weights = {"triton": Planted(), "cuda": Planted()}, pooling.frame_weights
    verdicts.folder(torch.empty(0, device=DEVICE).device)  # from the real sources
    monkeypatch.setattr(backends, "_load", modules.get)
    monkeypatch.setattr(choice, "CANDIDATES", {DEVICE: ("triton",)})
    monkeypatch.setattr(pooling, "frame_weights", lambda x: (pause(30), frame_weights(x))[1])
    return types.SimpleNamespace(**modules)


def clip(width=8, dtype=torch.float32):
    return torch.randn(1, 2, 1, width, device=DEVICE, dtype=dtype, requires_grad=True)


def chosen():
    return [verdict.choice for verdict in choice.used.values()]


def test_a_right_and_fast_kernel_wins_at_each_signature_and_is_measured_once(planted):
    inputs, state = [clip(), clip(24), clip(8, torch.bfloat16)], torch.get_rng_state()
    for x in inputs:
        planted.triton.seen.clear()
        ops.temporal_cosine_pool(x)
        assert len(planted.triton.seen) > 2 and set(planted.triton.seen) == {(x.dtype, *x.shape[2:])}
        planted.triton.seen.clear()
        ops.temporal_cosine_pool(x.repeat(3, 2, 1, 1))
        assert len(planted.triton.seen) == 1
    assert chosen() == ["triton"] * 3 and torch.equal(state, torch.get_rng_state())
    assert [verdict["choice"] for verdict in diagnosis.verdicts_used()] == chosen()


def crash(grad_x):
    raise RuntimeError("out of resources")


def race(grad_x, runs=itertools.count()):  # noqa: B008
    grad_x.view(-1)[0] *= 1 + 1e-6 * (next(runs) % 2)


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (lambda grad_x: grad_x.mul_(1.05), "result 1 differs"),
        (lambda grad_x: grad_x.view(-1)[-1].fill_(torch.nan), "result 1 differs"),
        (race, "two runs"),
        (crash, "out of resources"),
    ],
    ids=["wrong", "unwritten", "racy", "crashing"],
)
def test_a_faulty_kernel_is_passed_over_with_a_warning(planted, fault, symptom):
    planted.triton.afterwards, choice.CANDIDATES[DEVICE] = fault, ("triton", "cuda")
    with pytest.warns(RuntimeWarning, match=f"passes over triton .*{symptom}"):
        ops.temporal_cosine_pool(clip())
    assert chosen() == ["cuda"]


def test_a_slow_kernel_loses_to_pytorch_but_only_where_it_is_slow(planted):
    planted.triton.afterwards = lambda grad_x: pause(90)
    ops.temporal_cosine_pool(clip())
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        ops.temporal_cosine_pool(clip())
    assert chosen() == ["torch", "triton"]


def test_a_kernel_that_takes_the_gpu_down_is_left_out_by_the_next_process(planted, monkeypatch, new_process):
    planted.triton.afterwards = crash
    with monkeypatch.context() as patch, pytest.raises(ops.BackendError, match="crashed the GPU"):
        patch.setattr(choice, "_is_alive", lambda device: False)
        ops.temporal_cosine_pool(clip())
    new_process()
    planted.triton.seen.clear()
    with pytest.warns(RuntimeWarning, match="out of resources"):
        ops.temporal_cosine_pool(clip())
    assert chosen() == ["torch"] and not planted.triton.seen


def test_later_processes_read_the_verdict_and_mend_a_damaged_one(planted, new_process, tmp_path):
    ops.temporal_cosine_pool(clip())
    (file,) = tmp_path.rglob("*.json")
    for damaged in (False, True, False):
        if damaged:
            file.write_text('{"call": ')
        new_process()
        planted.triton.seen.clear()
        ops.temporal_cosine_pool(clip())
        assert (len(planted.triton.seen) > 1) == damaged


def test_of_two_processes_that_measure_at_once_the_first_decides(planted):
    call = OPS["temporal_cosine_pool"].example_call(clip().device, torch.float32)
    first, second = (verdicts.Verdict(str(call), name, {}, {}) for name in ("torch", "triton"))
    assert verdicts.write(call, first) == verdicts.write(call, second) == first


def test_other_kernel_source_has_other_verdicts(monkeypatch, tmp_path):
    source = tmp_path / "kernel.py"
    monkeypatch.setattr(verdicts, "_sources", lambda: [source])
    settings = {source.write_text(text) and verdicts._setting.__wrapped__(clip().device) for text in ("a", "b", "a")}
    assert len(settings) == 2


def test_a_cache_that_cannot_be_written_and_a_full_card_cost_only_time(planted, monkeypatch, tmp_path):
    def exhaust(grad_x):
        raise torch.OutOfMemoryError

    planted.triton.afterwards = exhaust
    with pytest.warns(RuntimeWarning, match="memory"):
        ops.temporal_cosine_pool(clip(16))
    assert not list(tmp_path.rglob("*.json"))
    del planted.triton.afterwards
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    ops.temporal_cosine_pool(clip())
    assert chosen() == ["torch", "triton"]


@pytest.mark.parametrize("inside", ["compile", "checkpoint"])
def test_first_use_inside_another_mechanism(planted, inside):
    torch.compiler.reset()
    if inside == "compile":
        torch.compile(ops.temporal_cosine_pool, fullgraph=True, backend="aot_eager")(clip())
    else:
        checkpoint(ops.temporal_cosine_pool, clip(), use_reentrant=False).sum().backward()
    assert chosen() == ["triton"]


def test_doctor_shows_the_verdicts_and_fails_on_a_fault(planted, cli):
    assert "trying the kernels" in cli("doctor")
    assert "* " in cli("doctor") and "temporal_cosine_pool(" in cli("doctor")
    planted.triton.afterwards = crash
    with pytest.warns(RuntimeWarning):
        ops.temporal_cosine_pool(clip())
    assert "out of resources" in cli("doctor", status=1)


def test_an_unknown_op_raises():
    with pytest.raises(KeyError, match="sorting"):
        choice._resolve("auto", "sorting", ())


@kernel_backends
def test_a_named_backend_says_why_it_cannot_run_and_auto_moves_on(backend, monkeypatch, new_process):
    monkeypatch.setattr(choice, "CANDIDATES", {DEVICE: (backend,)})
    for x, reason in [(clip(8200), "wide"), (clip(8, torch.float64), "float64")]:
        with pytest.raises(ops.BackendError, match=reason):
            ops.temporal_cosine_pool(x, backend=backend)
        assert ops.temporal_cosine_pool(x).shape == (1, 1, x.shape[-1])
    assert not choice.used


SMALLER = {
    "partition": {"height": 16, "width": 96, "hidden": 32},
    "grouped_attention": {"length": 65, "width": 64, "heads": 2},
    "temporal_cosine_pool": {"groups": 2, "width": 64},
    "add_norm": {"width": 24},
    "packed_attention": {"length": 65, "heads": 1},
    "mlp": {"width": 32, "hidden": 72},
    "int8_linear": {"width": 48, "outputs": 72},
}


@kernel_backends
@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name in OPS for dtype in OPS[name].kernel_dtypes], ids=str
)
def test_every_variant_of_the_real_kernels_passes_its_trial(backend, name, dtype):
    call = OPS[name].example_call(clip().device, dtype)
    call = call._replace(sizes=call.sizes._replace(**SMALLER[name]))
    if backend == "cuda" and name in ("add_norm", "packed_attention", "mlp", "int8_linear"):
        assert "no kernels" in backends.refusal(backend, call)
        return
    trial = Trial(call)
    for variant in backends.variants(backend, dtype):
        assert trial.fault(variant, trial.results("torch")) is None, variant
