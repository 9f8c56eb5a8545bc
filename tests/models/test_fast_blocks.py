"""The seam that computes a ViT's shared layers, against timm's own blocks."""

import copy

import pytest
import timm
import torch
from timm.layers.activations import QuickGELU
from timm.models.vision_transformer import Block
from torch._dynamo.testing import CompileCounterWithBackend

from apmg_fast import nn
from tests.harness.alterations import ALTERATIONS, perturbed, results
from tests.harness.oracle import DEVICE, assert_accurate, halves

layer_backends = pytest.mark.parametrize("backend", ["torch", "triton"], indirect=True)


def blocks(count=2, width=64, heads=2, **options):
    return [perturbed(Block(width, heads, qkv_bias=True, **options)).to(DEVICE) for _ in range(count)]


def assert_as_accurate_as_timm(fast, x, dtype):
    stock = torch.nn.Sequential(*fast)
    with torch.autocast(DEVICE, dtype):
        got, plain = results(fast, x), results(stock, x)
    exact = results(copy.deepcopy(stock).double(), x.double())
    for name, *tensors in zip(["output", "input", *dict(fast.named_parameters())], got, exact, plain, strict=True):
        assert_accurate(name, *tensors, dtype)


@layer_backends
@halves
@pytest.mark.parametrize("options", [{}, {"init_values": 0.5}, {"drop_path": 0.5}, {"act_layer": QuickGELU}], ids=str)
def test_outputs_and_gradients(backend, dtype, options):
    assert_as_accurate_as_timm(
        nn.FastBlocks(*blocks(**options), backend=backend), torch.randn(4, 17, 64, device=DEVICE), dtype
    )


@pytest.mark.sanitized
@layer_backends
@pytest.mark.parametrize(
    ("length", "width", "heads"), [(257, 128, 2), (197, 48, 3), (64, 128, 1), (1, 64, 2), (90, 192, 3)]
)
def test_other_sizes(backend, length, width, heads):
    fast = nn.FastBlocks(*blocks(1, width, heads), backend=backend)
    assert_as_accurate_as_timm(fast, torch.randn(1, length, width, device=DEVICE), torch.bfloat16)


@layer_backends
@halves
def test_outlier_channels(backend, dtype):
    x = torch.randn(2, 17, 64, device=DEVICE)
    x[:, ::2, [5, 40]] += torch.tensor([1000.0, -900.0], device=DEVICE)
    assert_as_accurate_as_timm(nn.FastBlocks(*blocks(), backend=backend), x, dtype)


def test_a_few_frames_at_a_time_and_dropped_frames_are_skipped(monkeypatch):
    from apmg_fast.nn import layers

    seen, mlp = [], layers.mlp
    monkeypatch.setattr(layers, "_CPU_VALUES", 2 * 17 * 64)
    monkeypatch.setattr(layers, "mlp", lambda x, *rest: (seen.append(len(x)), mlp(x, *rest))[1])
    fast, x = nn.FastBlocks(*blocks(drop_path=0.5)), torch.randn(9, 17, 64, device=DEVICE)
    assert_as_accurate_as_timm(fast, x, torch.bfloat16)
    assert seen == [9, 9] if DEVICE == "cuda" else set(seen) == {0, 1, 2} and sum(seen) < 14


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_altered_blocks_run_as_they_are(alteration):
    fast, x = nn.FastBlocks(*blocks(3)), torch.randn(2, 17, 64, device=DEVICE)
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        before = fast(x)
        ALTERATIONS[alteration](fast[1])
        got, wanted = fast(x), torch.nn.Sequential(*fast)(x)
    assert (got - wanted).norm() < 0.03 * wanted.norm() < 0.5 * (before - wanted).norm()


@pytest.mark.parametrize("activation", [torch.nn.GELU, QuickGELU])
def test_fp32_and_the_reference_backend_are_untouched(activation):
    stock, x = torch.nn.Sequential(*blocks(act_layer=activation)), torch.randn(2, 17, 64, device=DEVICE)
    assert torch.equal(nn.FastBlocks(*stock)(x), stock(x))
    with torch.no_grad():
        torch.testing.assert_close(nn.FastBlocks(*stock)(x), stock(x))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(nn.FastBlocks(*stock, backend="reference")(x), stock(x))
        assert not torch.equal(nn.FastBlocks(*stock)(x), stock(x))


@layer_backends
def test_checkpointing_and_repeats_change_no_bit(backend):
    fast, x = nn.FastBlocks(*blocks(drop_path=0.3), backend=backend), torch.randn(4, 17, 64, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(results(fast, x, checkpointing=True), results(fast, x), rtol=0, atol=0)


@layer_backends
def test_compiles_to_one_graph(backend):
    fast, x = nn.FastBlocks(*blocks(drop_path=0.5), backend=backend), torch.randn(4, 17, 64, device=DEVICE)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if DEVICE == "cuda" else "aot_eager")
    with torch.autocast(DEVICE, torch.bfloat16), torch._inductor.config.patch(fallback_random=True):
        wanted, got = results(fast, x), results(torch.compile(fast, fullgraph=True, backend=counter), x)
    assert "apmg_fast.mlp" in counter.graphs[0].code
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(got, wanted, strict=True))


@layer_backends
def test_an_empty_batch_frozen_weights_and_16_bit_weights(backend):
    fast = nn.FastBlocks(*blocks(), backend=backend).bfloat16()
    x = torch.randn(2, 17, 64, device=DEVICE).bfloat16().requires_grad_()
    assert fast(x[:0]).shape == (0, 17, 64)
    fast.requires_grad_(False)
    (got,), (wanted,) = (torch.autograd.grad(run(x).sum(), x) for run in (fast, torch.nn.Sequential(*fast)))
    assert (got - wanted).norm() < 0.03 * wanted.norm()


def test_a_users_own_vit():
    vit = timm.create_model("test_vit").to(DEVICE).eval()
    fast, images = nn.accelerate(copy.deepcopy(vit)), torch.randn(2, 3, 160, 160, device=DEVICE)
    assert list(fast.state_dict()) == list(vit.state_dict()) and not fast.blocks.training
    with torch.autocast(DEVICE, torch.bfloat16):
        got, wanted = fast(images).float(), vit(images).float()
    assert 0 < (got - wanted).norm() < 0.03 * wanted.norm()
    with pytest.raises(ValueError, match="blocks"):
        nn.accelerate(timm.create_model("test_resnet"))
