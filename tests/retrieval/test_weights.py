"""Weights load whole and sound, or are refused with the cause."""

import json
import re

import pytest
import timm
import torch
from safetensors.torch import save_file

from apmg_fast import archive, create_model, load
from apmg_fast.models.checkpoint import load_checkpoint, save_checkpoint
from tests.harness.jobs import SMALL_MODELS, small_flags

FIRST_LAYER = {"apmg_tiny": ("blocks.0.attn.qkv.weight",) * 2, "mitwa_resnet18": ("conv1.0.weight", "stem.0.0.weight")}


def backbone(name, **options):
    return timm.create_model(SMALL_MODELS[name]["backbone"], **options).state_dict()


@pytest.mark.parametrize("name", SMALL_MODELS)
@pytest.mark.parametrize("prefix", ["", "base.", "module.backbone."])
def test_backbone_weights_load_whole_under_any_prefix(tmp_path, name, prefix):
    weights = {key: tensor + 1 for key, tensor in backbone(name).items() if "num_batches" not in key}
    wrapped = {prefix + key: tensor for key, tensor in weights.items()} | {"classifier.weight": torch.ones(3, 3)}
    torch.save({"state_dict": wrapped}, tmp_path / "w.pth")
    model = create_model(name, backbone_weights=tmp_path / "w.pth", **SMALL_MODELS[name])
    theirs, ours = FIRST_LAYER[name]
    assert torch.equal(model.state_dict()[ours], weights[theirs])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (lambda: backbone("mitwa_resnet18"), "78 of the backbone's 78 tensors are missing"),
        (lambda: {k: v for k, v in backbone("apmg_tiny").items() if "blocks.5" not in k}, "12 of the backbone's 78"),
        (lambda: backbone("apmg_tiny", embed_dim=32), "tensors are missing or have another shape"),
        (lambda: backbone("apmg_tiny", depth=7), "larger model.*12 more tensors"),
        (lambda: backbone("apmg_tiny") | {"norm.bias": torch.full((64,), torch.nan)}, "NaN.*norm.bias"),
        (lambda: {k: torch.zeros_like(v) for k, v in backbone("apmg_tiny").items()}, "zeroed"),
        (lambda: {p + k: v.clone() for p in ("a.", "b.") for k, v in backbone("apmg_tiny").items()}, "save just one"),
    ],
)
def test_backbone_weights_that_do_not_fit_are_refused(tmp_path, weights, message):
    save_file(weights(), tmp_path / "w.safetensors")
    with pytest.raises(ValueError, match=message):
        create_model("apmg_tiny", backbone_weights=tmp_path / "w.safetensors", **SMALL_MODELS["apmg_tiny"])


def test_one_of_our_checkpoints_is_no_backbone(model, figures, tmp_path, cli):
    flags = [*small_flags(tmp_path, figures), "--backbone-weights", model, "--out", tmp_path / "run"]
    assert "--from" in cli("train", *flags, status=1) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vit_tiny_patch16_22", "did you mean 'vit_tiny_patch16_224'"),
        ("vit_tiny_patch16_224.misspelt", "cannot be used"),
        ("resnet152", "not a plain ViT"),
        ("vgg11", "cannot be used"),
    ],
)
def test_an_unusable_backbone_is_refused_before_any_download(monkeypatch, name, message):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("a download began"))
    with pytest.raises(ValueError, match=message):
        create_model("apmg_tiny", backbone=name)


def rewritten(source, path, change):
    tensors, header = archive.read(source, "checkpoint")
    change(tensors, header)
    save_file(tensors, path, {"apmg_fast": json.dumps(header)})
    return path


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, _: tensors["positions"].view(-1)[5:6].fill_(torch.nan), "NaN or infinity, such as positions"),
        (lambda tensors, _: [tensor.zero_() for tensor in tensors.values()], "zeroed"),
        (lambda tensors, _: tensors["norm.weight"].zero_(), "zeroed"),
        (lambda tensors, _: tensors.pop("norm.weight"), "malformed.*norm.weight"),
        (lambda _, header: header.pop("config"), "'config' is missing"),
        (lambda _, header: header.update(site=[], settings=7), "malformed"),
        (lambda _, header: header.update(std=[0, 0, 0]), "do not normalise"),
        (lambda _, header: header["config"].update(stripes=[1] * 200_000), "stripes may have 32 entries"),
        (lambda _, header: header["config"].update(stripes=[200_000]), "stripes must be at most"),
        (lambda _, header: header["config"].update(backbone="resnet50"), "not a plain ViT"),
    ],
)
def test_a_broken_checkpoint_gets_one_line(model, data, tmp_path, cli, version, change, message):
    path = rewritten(model.with_name(f"{version}-apmg.safetensors"), tmp_path / "broken", change)
    for command in (["embed", "--out", tmp_path / "e"], ["evaluate"]):
        (line,) = cli(*command, path, "--data", data, status=1).splitlines()
        assert re.search(message, line) and not (tmp_path / "e").exists()


def test_one_zeroed_layer_is_noticed_though_some_start_at_zero(model, tmp_path):
    saved = load_checkpoint(model)
    saved.model.cameras.weight.data.zero_()
    save_checkpoint(tmp_path / "sound", saved)
    load(tmp_path / "sound")
    with pytest.raises(ValueError, match="1 of its tensors have been zeroed, such as positions"):
        load(rewritten(tmp_path / "sound", tmp_path / "broken", lambda tensors, _: tensors["positions"].zero_()))


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_a_clip_of_no_frames_is_refused(name):
    with pytest.raises(ValueError, match="at least one frame"):
        create_model(name, False, **SMALL_MODELS[name]).eval()(torch.zeros(1, 0, 3, 64, 32))
