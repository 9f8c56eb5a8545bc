"""Build models by name."""

from __future__ import annotations

import difflib
import math
import os
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import VisionTransformer

from apmg_fast.models.apmg import APMG
from apmg_fast.models.base import VideoModel
from apmg_fast.models.config import CLIP, APMGConfig, MITWAConfig, model_config
from apmg_fast.models.mitwa import MITWA
from apmg_fast.models.weights import load_backbone
from apmg_fast.ops.arguments import require_choice
from apmg_fast.ops.backends import BACKENDS

# What to change in timm's record of a backbone's weights. CLIP's default file is a pickle.
_OVERLAYS = {CLIP: {"hf_hub_filename": "open_clip_model.safetensors"}}


def _backbone(name: str, pretrained: bool, weights: str | os.PathLike[str] | None, **options: Any) -> Any:
    if not timm.is_model(name):
        near = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), n=1)
        raise ValueError(
            f"backbone {name!r} is not a model that timm knows" + (f"; did you mean {near[0]!r}?" if near else "")
        )
    download = pretrained and not weights
    try:
        backbone = timm.create_model(
            name, pretrained=download, pretrained_cfg_overlay=_OVERLAYS.get(name), num_classes=0, **options
        )
    except Exception as error:  # timm, the hub, safetensors and torch each raise their own kinds
        if not download:
            raise ValueError(f"backbone {name!r} cannot be used: {error}") from error
        advice = "without a network, give a local file as --backbone-weights"
        raise OSError(f"cannot load the pretrained weights of {name} ({advice}): {error}") from error
    if weights:
        load_backbone(backbone, name, Path(weights))
    return backbone


def _fit_patches(vit: VisionTransformer, config: APMGConfig) -> None:
    """Plain patches that do not tile the frame, such as DINOv2's of 14 pixels, take the size of CAP's windows."""
    size, side = (config.height, config.width), config.patch * config.window
    if math.gcd(*size) % vit.patch_embed.patch_size[0] and not math.gcd(*size) % side:
        vit.set_input_size(size, (side, side))


def create_model(
    name: str,
    pretrained: bool = True,
    backend: str = "auto",
    *,
    backbone_weights: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> VideoModel:
    """An untrained re-identification model. `name` is one of `config.MODELS`, such as apmg_base or mitwa_resnet50.

    `pretrained` downloads the backbone's weights, unless `backbone_weights` names a local file.
    `settings` are the fields of `APMGConfig` or `MITWAConfig`. One `state_dict` serves every backend.
    """
    require_choice("backend", backend, BACKENDS)
    config = model_config(name, settings)
    if pretrained or backbone_weights:
        outline(name, backend, **settings)  # a mistake should not wait for a download
    if isinstance(config, MITWAConfig):
        return MITWA(name, config, _backbone(config.backbone, pretrained, backbone_weights), backend)
    assert isinstance(config, APMGConfig)
    vit = _backbone(config.backbone, pretrained, backbone_weights, drop_path_rate=config.drop_path)
    if config.embedding == "plain" and isinstance(vit, VisionTransformer):
        _fit_patches(vit, config)
    model = APMG(name, config, vit, backend)
    if not model.positions.is_meta:
        model.start_from(vit)
    return model


def outline(name: str, backend: str = "auto", **settings: Any) -> VideoModel:
    """The model with no values in its tensors. It takes no memory, and raises whatever `create_model` would."""
    with torch.device("meta"):
        return create_model(name, False, backend, backbone_weights=None, **settings)
