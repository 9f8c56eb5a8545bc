"""Whole models in bf16: the trainer's own step, inference, and one clip's latency."""

import pytest
import torch
from timm.layers import Attention

from apmg_fast import create_model, ops
from apmg_fast.training.learner import Learner
from apmg_fast.training.settings import make_job
from bench.measure import DEVICE, ON_GPU

# "stock" is the reference with timm's blocks and PyTorch's SGD as they come. The others share layers and optimiser.
VARIANTS = ["reference", "reference-compiled", "auto", "auto-compiled", "default"]
STOCK = ["stock", "stock-compiled"] if ON_GPU else ["stock"]


def build(variant, smoke, name="apmg_base"):
    kind = variant.partition("-")[0]
    settings = {
        "pretrained": False,
        "precision": "bf16",
        "backend": "reference" if kind in ("reference", "stock") else "auto",
    }
    if name == "apmg_base":
        settings |= {} if kind == "default" else {"raster_path": False, "score_grad": "none"}
        settings |= {"backbone": "test_vit", "layers": 2} if smoke else {}
    job = make_job("unused", name, **settings | ({"height": 64, "width": 16} if smoke else {}))
    return job, create_model(name, False, job.execution.backend, **job.config.values())


def training_step(measure, job, model, clips, variant):
    learner = Learner(model, 625, job.training, job.execution, DEVICE)
    if variant.startswith("stock"):
        groups = [{"params": group["params"], "peak": group["peak"]} for group in learner.optimizer.param_groups]
        learner.optimizer = torch.optim.SGD(groups, momentum=0.9, weight_decay=job.training.weight_decay)
        for module in model.modules():
            if isinstance(module, Attention):
                module.fused_attn = True
    if variant.endswith("compiled"):
        learner.forward = measure.compile(learner.forward)
    shape = (clips, job.training.frames, job.config.height, job.config.width, 3)
    frames = torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)

    def step():
        learner.step(frames, [0] * clips, [clip // 4 for clip in range(clips)], 0.01)
        learner.optimizer.zero_grad()  # so that the next step's peak counts its gradients

    return step


def inference(model, job, clips):
    video = torch.randn(clips, 8, 3, job.config.height, job.config.width, device=DEVICE)

    def call():
        with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16):
            return model(video)

    return call


@pytest.mark.parametrize("variant", VARIANTS + STOCK)
def test_training_step(measure, smoke, variant, clips):
    step = training_step(measure, *build(variant, smoke), clips, variant)
    measure(f"APMG training step, {clips} clips", variant, step, warm=ON_GPU or variant.endswith("compiled"))


@pytest.mark.parametrize("variant", ["reference", "auto", "default"])
def test_forward_and_backward(measure, smoke, variant):
    """The model as `create_model` returns it, with SDPA and without a trainer."""
    job, model = build(variant, smoke)
    weights = [weight for weight in model.to(DEVICE).parameters() if weight.requires_grad]
    video = torch.randn(8, 8, 3, job.config.height, job.config.width, device=DEVICE)

    def call():
        with torch.autocast(DEVICE.type, torch.bfloat16):
            features = model(video)
        torch.autograd.grad(features, weights, torch.randn_like(features))

    measure("APMG forward + backward, 8 clips", variant, call, warm=ON_GPU)


@pytest.mark.parametrize("variant", [*VARIANTS, "auto-frozen"])
def test_inference(measure, smoke, variant, clips):
    job, model = build(variant, smoke)
    model = (model.freeze(torch.bfloat16) if variant.endswith("frozen") else model.eval()).to(DEVICE)
    model = measure.compile(model) if variant.endswith("compiled") else model
    measure(
        f"APMG inference, {clips} clips", variant, inference(model, job, clips), warm=ON_GPU or "compiled" in variant
    )


@pytest.mark.parametrize("variant", ["reference", "auto", "auto-frozen"])
def test_latency(measure, smoke, variant):
    job, model = build(variant, smoke)
    model = (model.freeze(torch.bfloat16) if variant.endswith("frozen") else model.eval()).to(DEVICE)
    measure("APMG inference, 1 clip", variant, inference(model, job, 1))


def test_mitwa_step(measure, smoke):
    step = training_step(measure, *build("auto", smoke, "mitwa_resnet18" if smoke else "mitwa_resnet50"), 8, "auto")
    measure("MI-TWA training step, 8 clips of 4 frames", "auto", step)


@pytest.mark.parametrize("variant", ["reference", "auto"])
def test_mitwa_weights(measure, variant):
    activations = torch.rand(8, 4, 16, 8, device=DEVICE)
    measure("MI-TWA weights, 8 clips of 4 frames", variant, lambda: ops.mitwa_weights(activations, backend=variant))
