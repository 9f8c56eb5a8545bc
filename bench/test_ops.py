"""Each op at ViT-B's size, with fp32 weights under autocast, and the dtypes and gradients that the model uses."""

import pytest
import torch
from timm.models.vision_transformer import Block

from apmg_fast import nn, ops
from apmg_fast.devices import autocast
from apmg_fast.training.learner import choose_attention
from bench.baselines import ClassTokenHead
from bench.measure import CLIPS, DEVICE, DTYPE, KERNELS, ON_GPU, ROTATION, rotating, seconds, tensor_memory

PAPER = ["reference", "reference-compiled"]
OURS = ["torch", "torch-compiled", *KERNELS, *(["auto", "auto-compiled"] if ON_GPU else [])]
NORMALISATION = (0.5,) * 3, (0.5,) * 3

# The forward pass alone is timed at the paper's batch only.
LOADS = [(CLIPS, True), *([(32, True)] if ON_GPU else []), (CLIPS, False)]
loads = pytest.mark.parametrize(
    ("clips", "backward"), LOADS, ids=[f"{clips}clips-{'training' if both else 'forward'}" for clips, both in LOADS]
)


def backend_of(variant):
    return variant.partition("-")[0]


def one_pass(module, compiled, x, backward, extra):
    """A function that runs the forward pass, and one that also runs the backward pass if there is one."""
    weights = [p for p in module.parameters() if p.requires_grad]

    def forward(x):
        with torch.set_grad_enabled(backward), autocast(DEVICE, DTYPE):
            return compiled(x, *extra)

    grad = torch.randn_like(forward(x))

    def step(x):
        out = forward(x)
        if backward:
            torch.autograd.grad(out, [x, *weights] if x.requires_grad else weights, grad)
        return out.detach()

    return forward, step


def compare(measure, name, variants, build, x, clips, backward, *extra, **common):
    case = f"{name}, {'forward + backward' if backward else 'forward'}, {clips} clips"
    eager, graphed, facts = {}, {}, {}
    for variant in measure.chosen(variants):
        module = build(variant).to(DEVICE)
        compiled = measure.compile(module) if variant.endswith("compiled") else module
        forward, step = one_pass(module, compiled, x, backward, extra)
        step(x)
        facts[variant] = {"peak_bytes": tensor_memory(lambda step=step: step(x))[0], **common}
        if backward:
            facts[variant]["activation_bytes"] = tensor_memory(lambda forward=forward: forward(x))[1]
        if ON_GPU:
            eager[variant], graphed[variant] = rotating(step, x)
        else:
            eager[variant] = lambda step=step: step(x)
    if ON_GPU:
        measure.alternating({case: eager, f"{case}, graphed": graphed}, facts, share=ROTATION, rounds=7)
    else:
        first = seconds(next(iter(eager.values())))
        measure.alternating({case: eager}, facts, repeats=max(1, min(100, int(0.1 / first))))


@loads
@pytest.mark.parametrize("model", ["paper", "default"])
def test_cap(measure, smoke, model, clips, backward):
    options = {"raster_path": False, "score_grad": "none"} if model == "paper" else {}
    size = (16, 16) if smoke else (256, 128)
    video = torch.randint(256, (clips, 8, *size, 3), dtype=torch.uint8, device=DEVICE).movedim(-1, 2)

    def build(variant):
        return nn.CAPEmbed(64 if smoke else 768, backend=backend_of(variant), **options)

    compare(measure, f"CAP, {model} model", PAPER + OURS, build, video, clips, backward, NORMALISATION)


@loads
def test_head(measure, smoke, clips, backward):
    width, length = (64, 17) if smoke else (768, 257)

    def build(variant):
        blocks = [Block(width, width // 64, qkv_bias=True) for _ in range(3)]
        if variant.startswith("classtoken"):
            return ClassTokenHead(blocks)
        head = nn.MultiGranularityHead(blocks, 16, backend=backend_of(variant))
        if "unfused" in variant:
            choose_attention(head, DEVICE, DTYPE)
        return head

    # On a CPU in bf16 the reference is faster without SDPA, so it is given that chance too.
    unfused = [] if ON_GPU or torch.float32 == DTYPE else ["reference-unfused-compiled"]
    variants = [*PAPER, *unfused, "classtoken", "classtoken-compiled", *OURS]
    tokens = torch.randn(clips * 8, length, width, device=DEVICE, requires_grad=True)
    compare(measure, "MG head", variants, build, tokens, clips, backward)


class Attention(torch.nn.Module):
    def __init__(self, frames, width, backend):
        super().__init__()
        self.queries, self.backend = (
            torch.nn.Parameter(torch.randn(frames, 3, 12, width).to(DTYPE) / width**0.5),
            backend,
        )

    def forward(self, tokens):
        return ops.grouped_attention(tokens, self.queries, stripes=(1, 2, 4), eps=1e-6, backend=self.backend)


@loads
def test_attention(measure, smoke, clips, backward):
    frames, (length, width) = clips * 8, (17, 64) if smoke else (257, 768)
    tokens = torch.randn(frames, length, width, device=DEVICE, requires_grad=True)
    # Each input and output once per pass; the backward pass also writes two gradients.
    passes = 3 if backward else 1
    least = frames * width * (4 * length * passes + DTYPE.itemsize * (36 * passes + 84 * (1 + backward)))
    variants = [variant for variant in OURS if not variant.startswith("auto")]

    def build(variant):
        return Attention(frames, width, backend_of(variant))

    compare(measure, "Grouped attention", variants, build, tokens, clips, backward, least_bytes=least)


@loads
def test_pooling(measure, smoke, clips, backward):
    x = torch.randn(clips, 8, 7, 64 if smoke else 768, device=DEVICE, requires_grad=True)
    variants = [variant for variant in PAPER + OURS if variant != "auto-compiled"]
    compare(measure, "Temporal pooling", variants, lambda v: nn.TemporalCosinePool(backend_of(v)), x, clips, backward)


def test_copy_bandwidth(measure, smoke):
    source = torch.randn(1 << (10 if smoke else 28), device=DEVICE)
    target = torch.empty_like(source)
    measure("Copying 1 GiB", "torch", lambda: target.copy_(source), least_bytes=2 * source.nbytes)


def test_the_class_token_baseline_computes_the_head():
    blocks, tokens = [Block(64, 2, qkv_bias=True) for _ in range(3)], torch.randn(2, 17, 64)
    torch.testing.assert_close(
        ClassTokenHead(blocks)(tokens), nn.MultiGranularityHead(blocks, 4, backend="reference")(tokens)
    )
