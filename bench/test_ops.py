"""CAP, the MG head and temporal pooling at ViT-B's size, with fp32 weights under bf16 autocast."""

import pytest
import torch
from timm.models.vision_transformer import Block

from apmg_fast import nn, ops
from apmg_fast.training.learner import choose_attention
from bench.baselines import ClassTokenHead
from bench.measure import DEVICE, KERNELS, ON_GPU, ROTATION, as_graph, require, tensor_memory

VARIANTS = ["reference", "reference-compiled", "torch", "torch-compiled"]
VARIANTS += [f"{kernel}{mode}" for kernel in KERNELS for mode in ("", "-compiled")]
passes = pytest.mark.parametrize("backward", [False, True], ids=["forward", "training"])


def backend_of(variant):
    backend = variant.partition("-")[0]
    require(backend)
    return backend


def run(measure, name, variant, module, x, clips, backward, **facts):
    module = module.to(DEVICE) if isinstance(module, torch.nn.Module) else module
    weights = [p for p in getattr(module, "parameters", list)() if p.requires_grad]
    compiled = measure.compile(module) if variant.endswith("compiled") else module

    def forward(x):
        with torch.set_grad_enabled(backward), torch.autocast(DEVICE.type, torch.bfloat16, cache_enabled=False):
            return compiled(x)

    grad = torch.randn_like(forward(x))

    def step(x):
        out = forward(x)
        if backward:
            torch.autograd.grad(out, [x, *weights] if x.requires_grad else weights, grad)
        return out.detach()

    step(x)
    facts["peak_bytes"] = tensor_memory(lambda: step(x))[0]
    if backward:
        facts["activation_bytes"] = tensor_memory(lambda: forward(x))[1]
    case = f"{name}, {'forward + backward' if backward else 'forward'}, {clips} clips"
    call, calls = (as_graph(step, x), ROTATION) if ON_GPU else (lambda: step(x), 1)
    measure(case, variant, call, calls=calls, memory=False, **facts)


@passes
@pytest.mark.parametrize("model", ["paper", "default"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_cap(measure, smoke, variant, model, clips, backward):
    options = {"raster_path": False, "score_grad": "none"} if model == "paper" else {}
    module = nn.CAPEmbed(64 if smoke else 768, backend=backend_of(variant), **options)
    video = torch.randn(clips, 8, 3, *((16, 16) if smoke else (256, 128)), device=DEVICE)
    run(measure, "CAP" if model == "paper" else "CAP of the default model", variant, module, video, clips, backward)


# On a CPU the reference trains faster without SDPA, so it is given that chance too.
UNFUSED = [] if ON_GPU else ["reference-unfused", "reference-unfused-compiled"]


@passes
@pytest.mark.parametrize("variant", [*VARIANTS, *UNFUSED, "classtoken", "classtoken-compiled"])
def test_head(measure, smoke, variant, clips, backward):
    width, length = (64, 17) if smoke else (768, 257)
    blocks = [Block(width, width // 64, qkv_bias=True) for _ in range(3)]
    if variant.startswith("classtoken"):
        module = ClassTokenHead(blocks)
    else:
        module = nn.MultiGranularityHead(blocks, 16, backend=backend_of(variant))
    if "unfused" in variant:
        choose_attention(module, DEVICE, torch.bfloat16)
    tokens = torch.randn(clips * 8, length, width, device=DEVICE, requires_grad=True)
    run(measure, "MG head", variant, module, tokens, clips, backward)


@passes
@pytest.mark.parametrize("variant", VARIANTS[2:])
def test_attention(measure, smoke, variant, clips, backward):
    frames, (length, width), backend = clips * 8, (17, 64) if smoke else (257, 768), backend_of(variant)
    tokens = torch.randn(frames, length, width, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    queries = (torch.randn(frames, 3, 12, width, device=DEVICE) * width**-0.5).bfloat16()

    def attend(tokens):
        return ops.grouped_attention(tokens, queries, stripes=(1, 2, 4), eps=1e-6, backend=backend)

    # Rows of each input and output, once per pass; the backward pass also writes two gradients.
    rows = (length + 36 + 84) + (2 * (length + 36) + 84 if backward else 0)
    moved = rows * frames * width * tokens.element_size()
    run(measure, "Grouped attention", variant, attend, tokens, clips, backward, moved_bytes=moved)


@passes
@pytest.mark.parametrize("variant", VARIANTS)
def test_pooling(measure, smoke, variant, clips, backward):
    x = torch.randn(clips, 8, 7, 64 if smoke else 768, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    run(measure, "Temporal pooling", variant, nn.TemporalCosinePool(backend_of(variant)), x, clips, backward)


def test_copy_bandwidth(measure, smoke):
    source = torch.randn(1 << (10 if smoke else 28), device=DEVICE)
    target = torch.empty_like(source)
    measure("Copying 1 GiB", "torch", lambda: target.copy_(source), moved_bytes=2 * source.nbytes)


def test_the_class_token_baseline_computes_the_head():
    blocks, tokens = [Block(64, 2, qkv_bias=True) for _ in range(3)], torch.randn(2, 17, 64)
    torch.testing.assert_close(
        ClassTokenHead(blocks)(tokens), nn.MultiGranularityHead(blocks, 4, backend="reference")(tokens)
    )
