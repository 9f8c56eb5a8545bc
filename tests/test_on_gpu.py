"""What only a real GPU shows: races, CUDA graphs, and whole runs."""

import copy

import numpy as np
import pytest
import torch

from apmg_fast import create_model, load
from apmg_fast.graphs import Replayed
from apmg_fast.ops import backends, trial
from apmg_fast.ops.record import OPS
from apmg_fast.training.learner import Learner
from apmg_fast.training.loop import train
from tests.harness.jobs import SMALL_MODELS, small_job

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)
def test_256_frames_repeat_bit_for_bit(backend, name, monkeypatch):
    monkeypatch.setitem(trial.FRAMES, "cuda", 256)
    call = OPS[name].example_call(GPU, torch.bfloat16)
    if name in ("add_norm", "packed_attention", "mlp", "int8_linear") and (reason := backends.refusal(backend, call)):
        pytest.skip(reason)
    full = trial.Trial(call)
    for variant in backends.variants(backend, call.dtype):
        assert full.fault(variant, full.results("torch")) is None, variant
        first = full.results(variant)
        for _ in range(10):
            torch.testing.assert_close(full.results(variant), first, rtol=0, atol=0)


def stepped(name, model, graphed, **settings):
    job = small_job("unused", name, **settings)
    torch.manual_seed(0)
    learner = Learner(copy.deepcopy(model), model.criterion(2), job.training, job.execution, GPU)
    learner.update.may_capture, readings = graphed, []
    for step in range(6):
        torch.manual_seed(step)
        frames = torch.randint(256, (4, 3, 64, 32, 3), dtype=torch.uint8).to(GPU)
        readings.append(learner.step(frames, [0, 1, 0, step % 2], [0, 0, 1, 1], 1 / (1 + step)))
    assert (learner.update.graph is not None) == graphed
    return torch.stack(readings), learner.state()[0]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("apmg_tiny", {"precision": "bf16", "layers": 3, "optimizer": "sgd"}),
        (
            "apmg_tiny",
            {
                "precision": "fp16",
                "optimizer": "adamw",
                "learning_rate": 1e-4,
                "averaging": 0.5,
                "grad_checkpointing": True,
            },
        ),
        ("mitwa_resnet18", {"precision": "bf16"}),
    ],
    ids=["sgd", "adamw-fp16", "mitwa"],
)
def test_replayed_steps_equal_eager_ones_bit_for_bit(name, settings):
    config = small_job("unused", name, **settings).config.values()
    model = create_model(name, False, **config | ({"cameras": 2} if "apmg" in name else {}))
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        eager, replayed = (stepped(name, model, graphed, **settings) for graphed in (False, True))
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0)


@pytest.mark.parametrize("fault", ["waits", "hides an input", "has a hook"])
def test_what_cannot_be_replayed_carries_on_eagerly(fault):
    total, steps, module = torch.zeros(3, device=GPU), [], torch.nn.Identity()
    if fault == "has a hook":
        module.register_forward_hook(lambda *arguments: None)

    def step(x):
        steps.append(x.sum().item() if fault == "waits" else 0)
        total.add_(x)
        return total * (len(steps) if fault == "hides an input" else 1) + 0 * torch.rand_like(x)

    replayed = Replayed(step, module, GPU, 1, lambda: [total])
    with pytest.warns(RuntimeWarning, match="without a CUDA graph"):
        for _ in range(4):
            replayed(torch.ones(3))
    assert replayed.graph is None and total.tolist() == [4, 4, 4]


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_a_run_and_its_embeddings(name, figures, tmp_path):
    metrics = train(small_job(figures, name, device="cuda", precision="auto", epochs=6, workers=1), tmp_path / "run")
    embedder, exact = (
        load(tmp_path / "run", batch_frames=6, workers=0),
        load(tmp_path / "run", device="cpu", precision="fp32"),
    )
    tracklets = list(np.random.default_rng(0).integers(256, size=(25, 3, 64, 32, 3), dtype=np.uint8))
    got, wanted = embedder.embed(tracklets), exact.embed(tracklets)
    one_by_one = np.concatenate([embedder.embed(tracklets[start : start + 2]) for start in range(0, 25, 2)])
    assert metrics["mAP"] > 0 and (got * wanted).sum(1).min() > 0.995 and np.array_equal(got, one_by_one)
    assert embedder.model(torch.randn(1, 3, 3, 64, 32, device=GPU)).isfinite().all()
