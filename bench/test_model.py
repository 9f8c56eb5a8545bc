"""Whole models, from uint8 frames: forward + backward, the trainer's own step, and the embedder.

`reference` is the paper's architecture on timm's blocks. `samelayers` is that with this package's shared layers,
`sameint8` with its int8, and `unfused` with attention as two products. `default` is this package's default model,
which also has the raster path and the softsort gradient.
"""

import pytest
import torch

from apmg_fast import create_model, nn, ops
from apmg_fast.devices import autocast
from apmg_fast.graphs import Replayed
from apmg_fast.models.checkpoint import Checkpoint
from apmg_fast.retrieval.embedder import Embedder
from apmg_fast.retrieval.settings import Machine
from apmg_fast.training.learner import Learner, choose_attention
from apmg_fast.training.settings import make_job
from bench.measure import CLIPS, DEVICE, DTYPE, ON_GPU, PRECISION, tensor_memory

# In fp32 the shared layers are timm's on both sides.
VARIANTS = ["reference", "reference-compiled", *["samelayers-compiled"] * (torch.float32 != DTYPE), "default"]
VARIANTS += ["default-compiled"] if ON_GPU else []
REPEATS = 5 if ON_GPU else 1


def variants(measure, clips):
    """Compiling takes most of the time, so other batches get only the main baseline."""
    return measure.chosen(VARIANTS if clips == CLIPS else ["reference-compiled", "default"])


def build(variant, smoke, name="apmg_base"):
    ours = variant.startswith("default")
    settings = {"pretrained": False, "precision": PRECISION, "backend": "auto" if ours else "reference"}
    if name == "apmg_base":
        settings |= {"frames": 8, "optimizer": "sgd"}  # the paper's step
        settings |= {} if ours else {"raster_path": False, "score_grad": "none"}
        settings |= {"backbone": "test_vit", "layers": 2} if smoke else {}
    job = make_job("unused", name, **settings | ({"height": 64, "width": 16} if smoke else {}))
    with DEVICE:
        model = create_model(name, False, job.execution.backend, **job.config.values())
    if variant.startswith("samelayers"):
        model.blocks.backend = "auto"
    return job, model


def frames_for(job, clips):
    shape = (clips, job.training.frames, job.config.height, job.config.width, 3)
    return torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)


class Training:
    def __init__(self, measure, variant, clips, name="apmg_base"):
        job, model = build(variant, measure.smoke, name)
        self.learner = Learner(model, model.criterion(625), job.training, job.execution, DEVICE)
        if variant.endswith("compiled"):
            self.learner.forward = measure.compile(self.learner.forward)
        self.frames, self.cameras, self.labels = (
            frames_for(job, clips),
            [0] * clips,
            [2 * i // clips for i in range(clips)],
        )
        self.on_device = torch.tensor([self.cameras, self.labels], device=DEVICE).unbind()
        self.replayed = self.learner.update
        self.erased = torch.zeros(self.frames.shape[:4], dtype=torch.bool, device=DEVICE)

    def forward_and_backward(self):
        with autocast(DEVICE, DTYPE):
            loss, _ = self.learner.forward(
                self.frames.movedim(-1, 2), self.on_device[0], self.erased, self.on_device[1]
            )
        loss.backward()
        self.learner.optimizer.zero_grad()

    def eager_step(self):
        self.learner.update = lambda *inputs: self.replayed.function(*(x.to(DEVICE, non_blocking=True) for x in inputs))
        self.learner.step(self.frames, self.cameras, self.labels, 0.01)
        self.learner.optimizer.zero_grad()  # so that the next step's peak counts its gradients

    def graphed_step(self):
        self.learner.update = self.replayed
        self.learner.step(self.frames, self.cameras, self.labels, 0.01)

    def capture(self):
        for _ in range(self.replayed.patience + 1):
            self.graphed_step()
        assert self.replayed.graph is not None
        self.learner.optimizer.zero_grad()


def test_training(measure, clips):
    """A CPU's optimiser takes no time beside the model, so only a GPU times forward + backward apart."""
    passes, steps, graphed, facts = {}, {}, {}, {}
    for variant in variants(measure, clips):
        training = Training(measure, variant, clips)
        if ON_GPU or variant.endswith("compiled"):
            training.eager_step()
        facts[variant] = {"peak_bytes": tensor_memory(training.eager_step)[0]}
        passes[variant], steps[variant] = training.forward_and_backward, training.eager_step
        if ON_GPU:
            training.forward_and_backward()
            training.capture()
            graphed[variant] = training.graphed_step
    cases = {"training step": steps} | (
        {"forward + backward": passes, "training step, graphed": graphed} if ON_GPU else {}
    )
    cases = {f"APMG {name}, {clips} clips": calls for name, calls in cases.items()}
    measure.alternating(cases, facts, repeats=REPEATS, rounds=5 if ON_GPU else 3)


def embedder_for(variant, smoke):
    job, model = build("default" if variant == "int8" else variant, smoke)
    precision = "int8" if "int8" in variant else "auto"
    embedder = Embedder(Checkpoint(model), job.sampling, Machine(precision=precision))
    if variant.startswith("unfused"):
        choose_attention(embedder.model, DEVICE, DTYPE)
    if variant == "sameint8":  # the paper's head runs its blocks in full, so they count too
        embedder.model.head.blocks = torch.nn.ModuleList(nn.FastBlocks(*own) for own in embedder.model.head.blocks)
        for branch in embedder.model.head.blocks:
            branch.use_int8()
    return job, embedder


@pytest.mark.parametrize("clips", [CLIPS, 1], ids="{}clips".format)
def test_embedding(measure, smoke, clips):
    """Both sides are frozen, with their linear layers cast beforehand."""
    eager, graphed, facts = {}, {}, {}
    more = [*["unfused-compiled"] * (not ON_GPU and torch.bfloat16 == DTYPE), "sameint8", "int8"]
    for variant in [*variants(measure, clips), *measure.chosen(more if clips == CLIPS else [])]:
        job, embedder = embedder_for(variant, smoke)
        frames = frames_for(job, clips)
        call = torch.no_grad()(measure.compile(embedder) if variant.endswith("compiled") else embedder)
        eager[variant] = lambda call=call, frames=frames: call(frames)
        if ON_GPU or variant.endswith(("compiled", "int8")):
            eager[variant]()
        facts[variant] = {"peak_bytes": tensor_memory(eager[variant])[0]}
        if ON_GPU:
            replayed = Replayed(call, embedder, DEVICE, patience=0)
            graphed[variant] = lambda replayed=replayed, frames=frames: replayed(frames)
            graphed[variant]()
            assert replayed.graph is not None
    cases = {}
    for suffix, calls in {"": eager, ", graphed": graphed}.items():
        cases[f"APMG embedding{suffix}, {clips} clips"] = {v: call for v, call in calls.items() if "int8" not in v}
        if "int8" in calls:
            others = {v: call for v, call in calls.items() if not v.startswith(("default", "samelayers", "unfused"))}
            cases[f"APMG embedding in int8{suffix}, {clips} clips"] = others
    measure.alternating(cases, facts, repeats=REPEATS)


def test_mitwa_step(measure, smoke):
    training = Training(measure, "default", 8, "mitwa_resnet18" if smoke else "mitwa_resnet50")
    training.eager_step()
    calls, facts = {"default": training.eager_step}, {"default": {"peak_bytes": tensor_memory(training.eager_step)[0]}}
    if ON_GPU:
        training.capture()
        calls["default-graphed"] = training.graphed_step
    measure.alternating({"MI-TWA training step, 8 clips of 4 frames": calls}, facts, repeats=REPEATS)


@pytest.mark.parametrize("variant", ["reference", "auto"])
def test_mitwa_weights(measure, variant):
    activations = torch.rand(8, 4, 16, 8, device=DEVICE)
    measure("MI-TWA weights, 8 clips of 4 frames", variant, lambda: ops.mitwa_weights(activations, backend=variant))
