"""Build models by name."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import timm

from apmg_fast.models.apmg import APMG
from apmg_fast.models.base import VideoModel
from apmg_fast.models.config import APMGConfig, MITWAConfig, model_config
from apmg_fast.models.mitwa import MITWA
from apmg_fast.ops.arguments import require_choice
from apmg_fast.ops.backends import BACKENDS


def _backbone(name: str, pretrained: bool, weights: str | os.PathLike[str] | None, **options: Any) -> Any:
    if not timm.is_model(name):
        raise ValueError(f"backbone {name!r} is not a model that timm knows")
    if weights:
        if not Path(weights).is_file():
            raise FileNotFoundError(f"backbone weights {weights} do not exist")
        options["pretrained_cfg_overlay"] = {"file": str(weights), "custom_load": Path(weights).suffix == ".npz"}
    elif not pretrained:
        return timm.create_model(name, num_classes=0, **options)
    try:
        return timm.create_model(name, pretrained=True, num_classes=0, **options)
    except Exception as error:  # the hub, safetensors and torch each raise their own kinds
        advice = f"from {weights}" if weights else "(without a network, give a local file as --backbone-weights)"
        raise OSError(f"cannot load the pretrained weights of {name} {advice}: {error}") from error


def create_model(
    name: str,
    pretrained: bool = True,
    backend: str = "auto",
    *,
    backbone_weights: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> VideoModel:
    """An untrained re-identification model: apmg_base, apmg_small, apmg_tiny, mitwa_resnet50 or mitwa_resnet18.

    `pretrained` downloads the backbone's ImageNet weights, unless `backbone_weights` names a local file.
    `settings` are the fields of `APMGConfig` or `MITWAConfig`. One `state_dict` serves every backend.
    """
    require_choice("backend", backend, BACKENDS)
    config = model_config(name, settings)
    if isinstance(config, MITWAConfig):
        return MITWA(name, config, _backbone(config.backbone, pretrained, backbone_weights), backend)
    assert isinstance(config, APMGConfig)
    vit = _backbone(config.backbone, pretrained, backbone_weights, drop_path_rate=config.drop_path)
    model = APMG(name, config, vit, backend)
    if not model.positions.is_meta:
        model.start_from(vit)
    return model
