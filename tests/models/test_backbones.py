"""The presets: their recipes, their sizes, and how near their start is to the backbone's own."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from apmg_fast import create_model
from apmg_fast.models.config import MODELS, APMGConfig, Preset, model_config
from apmg_fast.models.factory import outline
from apmg_fast.training.recipes import RECIPES
from apmg_fast.training.settings import make_job


def test_recipes_follow_the_kind_of_model_and_not_its_name(monkeypatch):
    monkeypatch.setitem(MODELS, "mitwa_lookalike", Preset(APMGConfig, "test_vit"))
    assert make_job("data", "mitwa_lookalike", "demo").training == make_job("data", "apmg_tiny", "demo").training


@pytest.mark.parametrize("name", ["apmg_tiny", "apmg_base", "apmg_clip", "apmg_dinov2"])
def test_a_preset_brings_its_rate_to_the_recipes_that_fine_tune(name):
    for recipe in ("default", "quick"):
        training = make_job("data", name, recipe).training
        assert (training.optimizer, training.learning_rate) == ("adamw", MODELS[name].rate)
        assert training.learning_rate * training.new_rate_scale == pytest.approx(2e-3, rel=0.01)
    for recipe in ("paper", "demo"):
        assert make_job("data", name, recipe).training == make_job("data", "apmg_small", recipe).training
    assert make_job("data", name, learning_rate=7e-5).training.learning_rate == 7e-5


@pytest.mark.parametrize(("recipe", "rate"), [("default", 0.01), ("quick", 0.003), ("paper", 0.09)])
def test_sgd_brings_its_own_rates(recipe, rate):
    training = make_job("data", "apmg_base", recipe, optimizer="sgd").training
    assert (training.learning_rate, training.weight_decay) == (rate, 1e-4)
    assert training.new_rate_scale == training.embedding_rate_scale == 1


def test_a_rate_for_sgd_does_not_go_to_adamw_unasked():
    with pytest.raises(ValueError, match=r"learning_rate 0\.005 looks like SGD's.*add --optimizer sgd"):
        make_job("data", "apmg_base", learning_rate=0.005)
    assert make_job("data", "apmg_base", learning_rate=0.005, optimizer="adamw").training.learning_rate == 0.005
    assert make_job("data", "apmg_base", "paper", learning_rate=0.005).training.optimizer == "sgd"


@pytest.mark.parametrize("embedding", ["cap", "plain"])
@pytest.mark.parametrize("recipe", RECIPES["apmg"])
def test_patches_of_14_pixels_fit_every_recipe(recipe, embedding):
    config = make_job("data", "apmg_dinov2", recipe, embedding=embedding).config
    assert outline("apmg_dinov2", **config.values()).grid == (config.height // 16, config.width // 16)


def test_plain_patches_keep_their_size_where_it_fits():
    assert outline("apmg_dinov2", embedding="plain", height=224, width=112).grid == (16, 8)


@pytest.mark.parametrize("name", ["apmg_clip", "apmg_dinov2"])
def test_one_part_starts_as_the_backbone_with_its_own_normalisation(name, tmp_path, monkeypatch):
    create = timm.create_model
    small = {"embed_dim": 64, "num_heads": 2, "depth": 2}
    monkeypatch.setattr(timm, "create_model", lambda *names, **options: create(*names, **options | small))
    vit = timm.create_model(MODELS[name].backbone, num_classes=0, dynamic_img_size=True).eval()
    for parameter in vit.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    save_file(vit.state_dict(), tmp_path / "vit.safetensors")
    model = create_model(name, backbone_weights=tmp_path / "vit.safetensors", parts=1, height=64, width=32).eval()

    pixels, side = torch.randint(256, (3, 64, 32), dtype=torch.uint8), vit.patch_embed.patch_size[0]
    mean, std = (torch.tensor(vit.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    windows = F.unfold((pixels / 255 - mean) / std, 16, stride=16).T.reshape(8, 3, 16, 16)
    patches = F.interpolate(windows, (side, side), mode="bicubic", antialias=True)
    picture = F.fold(patches.flatten(1).T, (4 * side, 2 * side), side, stride=side)
    torch.testing.assert_close(model(pixels[None, None])[:, 0], vit(picture[None]), rtol=1e-3, atol=1e-3)


def test_a_setting_of_the_other_model_says_whose_it_is():
    with pytest.raises(ValueError, match="apmg_tiny has no setting 'margin'; it belongs to mitwa_resnet50"):
        model_config("apmg_tiny", {"margin": 0.5})
