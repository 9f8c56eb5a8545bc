"""The embeddings and losses that users put into their own models."""

import math
import runpy
from pathlib import Path

import pytest
import torch

from apmg_fast import nn
from apmg_fast.nn.loss import batch_hard_triplet
from tests.harness.alterations import results
from tests.harness.oracle import DEVICE


@pytest.mark.parametrize("kind", [nn.CAPEmbed, nn.UnsortedEmbed])
def test_the_raster_start_is_the_pretrained_projection_of_each_half_window(kind):
    projection, module = torch.nn.Conv2d(3, 64, 16, 16), kind(64)
    module.start_from(projection)
    video = torch.randn(1, 1, 3, 16, 16)
    stretched = projection(video[0].repeat_interleave(2, dim=2))
    torch.testing.assert_close(module(video)[0, 0], stretched[0, :, :, 0].T, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("parts", [1, 2])
def test_a_kernel_of_14_pixels_sees_each_part_stretched_to_its_size(parts):
    projection, module = torch.nn.Conv2d(3, 64, 14, 14), nn.CAPEmbed(64, parts=parts)
    module.start_from(projection)
    video = torch.randn(1, 1, 3, 16, 16)
    strips = video.view(3, parts, -1, 16).transpose(0, 1)
    stretched = projection(torch.nn.functional.interpolate(strips, (14, 14), mode="bicubic", antialias=True))
    torch.testing.assert_close(module(video)[0, 0], stretched.flatten(1), rtol=1e-4, atol=1e-5)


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


NORMALISATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def pixels_and_floats():
    pixels = torch.randint(256, (2, 3, 32, 16, 3), dtype=torch.uint8, device=DEVICE).movedim(-1, 2)
    mean, std = torch.tensor(NORMALISATION, dtype=torch.float64, device=DEVICE)[..., None, None]
    return pixels, (pixels.double() / 255 - mean) / std


@pytest.mark.parametrize("kind", [nn.CAPEmbed, nn.UnsortedEmbed])
@pytest.mark.parametrize("name", ["torch", "reference"])
def test_uint8_frames_equal_normalised_ones_also_when_frozen(kind, name):
    module, (pixels, floats) = kind(64, backend=name).double().to(DEVICE), pixels_and_floats()
    module.patch_bias.data.normal_()
    wanted = module(floats)
    for each in (module, module.freeze(), module.freeze(NORMALISATION), module.freeze(((0.0,) * 3, (1.0,) * 3))):
        torch.testing.assert_close(each(pixels, NORMALISATION), wanted)
        torch.testing.assert_close(each(pixels.contiguous(), NORMALISATION), wanted)
        torch.testing.assert_close(each(floats), wanted)


@pytest.mark.parametrize("kind", [nn.CAPEmbed, nn.UnsortedEmbed])
def test_a_frozen_embedding_is_folded_and_loads_like_any_other(kind, monkeypatch):
    first, second, (pixels, _) = kind(64).to(DEVICE), kind(64).to(DEVICE), pixels_and_floats()
    frozen, wanted = first.freeze(NORMALISATION), second(pixels, NORMALISATION)
    kind(64).load_state_dict(frozen.state_dict())
    frozen.load_state_dict(second.state_dict())
    monkeypatch.setattr("apmg_fast.ops.folding.fold_stem", None)
    torch.testing.assert_close(frozen(pixels, NORMALISATION), wanted)
    with pytest.raises(ValueError, match="backend must be one of"):
        kind(64, backend="fast")


def test_the_example_model_exports_with_a_dynamic_batch():
    model = runpy.run_path(Path(__file__).parents[2] / "examples" / "own_model.py")["MyVideoModel"](64, 32).eval()
    program = torch.export.export(
        model, (torch.randn(2, 3, 3, 64, 32),), dynamic_shapes=[{0: torch.export.Dim("batch")}]
    )
    video = torch.randn(5, 3, 3, 64, 32)
    torch.testing.assert_close(program.module()(video), model(video))
