"""The modules that users put into their own models."""

import math
import runpy
from pathlib import Path

import pytest
import torch
from timm.layers import RmsNorm
from timm.models.vision_transformer import Block, ResPostBlock

from apmg_fast import nn
from apmg_fast.reference.loss import batch_hard_triplet
from tests.harness.oracle import DEVICE, assert_accurate, dtypes


def blocks(count=3, depth=1, **options):
    branches = [torch.nn.Sequential(*(Block(64, 4, **options) for _ in range(depth))) for _ in range(count)]
    for branch in branches:
        for parameter in branch.parameters():  # so that no bias or scale can be forgotten unnoticed
            parameter.data += 0.1 * torch.randn_like(parameter)
    return [branch if depth > 1 else branch[0] for branch in branches]


def results(module, x):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    out = module(x)
    grad = torch.randn(out.shape).to(out)
    return [out, *torch.autograd.grad(out, [x, *module.parameters()], grad)]


@pytest.mark.parametrize(
    "options",
    [
        {"qkv_bias": True},
        {"qkv_bias": False, "proj_bias": False},
        {"qkv_bias": True, "init_values": 0.5, "drop_path": 0.4},
        {"qkv_bias": True, "scale_attn_norm": True},
        {"qkv_bias": True, "depth": 2},
    ],
    ids=str,
)
def test_head_is_exact(options):
    branches, tokens = blocks(**options), torch.randn(3, 17, 64, dtype=torch.float64)
    fast, literal = (nn.MultiGranularityHead(branches, 4, backend=name).double() for name in ("torch", "reference"))
    assert fast(tokens).shape == (3, 7, 64)
    torch.testing.assert_close(results(fast, tokens), results(literal, tokens), rtol=1e-9, atol=1e-10)


@dtypes
def test_head_on_each_backend(backend, dtype):
    branches, tokens = blocks(qkv_bias=True), torch.randn(4, 33, 64, device=DEVICE)
    fast, literal = (nn.MultiGranularityHead(branches, 4, backend=name).to(DEVICE) for name in (backend, "reference"))
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        got, plain = results(fast, tokens), results(literal, tokens)
    exact = results(literal.double(), tokens.double())
    for name, *tensors in zip(["output", "tokens", *dict(fast.named_parameters())], got, exact, plain, strict=True):
        assert_accurate(name, *tensors, dtype)


def test_head_takes_an_empty_batch():
    assert nn.MultiGranularityHead(blocks(), 4)(torch.zeros(0, 17, 64)).shape == (0, 7, 64)


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (lambda: Block(64, 4, qk_norm=True), "qk_norm"),
        (lambda: Block(64, 4, attn_drop=0.1), "attention dropout"),
        (lambda: Block(64, 4, norm_layer=RmsNorm), "not a LayerNorm"),
        (lambda: ResPostBlock(64, 4), "pre-norm"),
    ],
)
def test_head_refuses_blocks_that_it_cannot_compute_exactly(block, reason):
    with pytest.raises(ValueError, match=reason):
        nn.MultiGranularityHead([block()], 4, (1,))
    assert nn.MultiGranularityHead([block()], 4, (1,), "reference")(torch.randn(1, 5, 64)).shape == (1, 1, 64)


def test_head_refuses_stripes_that_cut_a_row():
    with pytest.raises(ValueError, match=r"cut a row.*\[1, 2, 3, 6\]"):
        nn.MultiGranularityHead(blocks(), rows=6)


@pytest.mark.parametrize("kind", [nn.CAPEmbed, nn.UnsortedEmbed])
def test_the_raster_start_is_the_pretrained_projection_of_each_half_window(kind):
    projection, module = torch.nn.Conv2d(3, 64, 16, 16), kind(64)
    module.start_from(projection)
    video = torch.randn(1, 1, 3, 16, 16)
    stretched = projection(video[0].repeat_interleave(2, dim=2))
    torch.testing.assert_close(module(video)[0, 0], stretched[0, :, :, 0].T, rtol=1e-4, atol=1e-5)


def test_the_papers_start_matches_the_projection_on_flat_colour():
    projection, module = torch.nn.Conv2d(3, 64, 16, 16), nn.CAPEmbed(64, raster_path=False)
    module.start_from(projection)
    video = torch.randn(1, 1, 3, 1, 1).expand(1, 1, 3, 16, 16)
    torch.testing.assert_close(
        module(video)[0, 0], projection(video[0]).view(1, 64).expand(2, 64), rtol=1e-4, atol=1e-5
    )


def test_unsorted_embedding_folds_exactly():
    fast, literal = nn.UnsortedEmbed(64).double(), nn.UnsortedEmbed(64, backend="reference").double()
    fast.patch_bias.data.normal_()
    literal.load_state_dict(fast.state_dict())
    video = torch.randn(2, 2, 3, 32, 16, dtype=torch.float64)
    torch.testing.assert_close(results(fast, video), results(literal, video))


def test_triplet_loss_takes_the_hardest_pairs():
    features, labels = torch.tensor([0.0, 1.0, 3.0, 7.0]).view(4, 1, 1), torch.tensor([0, 0, 1, 1])
    gaps = [1 - 3, 1 - 2, 4 - 2, 4 - 6]
    assert batch_hard_triplet(features, labels, 1.5).item() == pytest.approx((0.5 + 3.5) / 4)
    soft = sum(math.log1p(math.exp(gap)) for gap in gaps) / 4
    assert batch_hard_triplet(features, labels, None).item() == pytest.approx(soft)


def test_loss_weights_follow_equation_17_and_repeated_clips_are_safe():
    loss = nn.ReIDLoss(7, 4, identities=5)
    loss.classifiers.data.zero_()
    features = torch.ones(4, 7, 4, requires_grad=True)
    value = loss(features, torch.tensor([0, 0, 1, 1]))
    assert value.item() == pytest.approx((math.log(5) + math.log(2)) * (1 + 6 / 8))
    assert torch.autograd.grad(value, features)[0].isfinite().all()


def test_the_drop_in_example_learns():
    losses = runpy.run_path(Path(__file__).parents[2] / "examples" / "own_model.py")["main"]()
    assert losses[-1] < losses[0] / 2
