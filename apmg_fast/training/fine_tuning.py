"""Start a run from a checkpoint: its weights and settings, with new classifiers and cameras."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from apmg_fast.data.site import Site
from apmg_fast.models.base import VideoModel
from apmg_fast.models.checkpoint import Checkpoint, checkpoint_file, stored_config
from apmg_fast.models.config import ModelConfig
from apmg_fast.training.settings import FROM_DATA

_FREE = ("drop_path", "score_grad", "temperature", "triplet", "margin")  # they shape only the training


def settings_of(
    config: ModelConfig, settings: Mapping[str, Any], owner: str, free: Container[str] = ()
) -> dict[str, Any]:
    """`settings` with those of a model that exists, which they must not contradict."""
    own = {key: value for key, value in config.values().items() if key not in FROM_DATA}
    asked = type(config).pick({**own, **settings}).values()
    for key, value in own.items():
        if asked[key] != value and key not in free:
            raise ValueError(f"{owner} has {key} = {value}, which training cannot change to {asked[key]}")
    return {**own, **settings}


def inherited_settings(model: str | None, settings: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The model's name, and `settings` with those of the checkpoint that they name as `from_checkpoint`."""
    path = checkpoint_file(Path(settings["from_checkpoint"])).absolute()
    name, config = stored_config(path)
    if settings.get("backbone_weights"):
        raise ValueError("--from brings all the weights; leave out --backbone-weights")
    if model not in (None, name):
        raise ValueError(f"{path} has model = {name}, which training cannot change to {model}")
    return name, settings_of(config, settings, str(path), _FREE) | {"from_checkpoint": str(path)}


def take_weights(model: VideoModel, source: Checkpoint) -> None:
    """All but the camera embeddings, which stay neutral."""
    kept = {name: tensor for name, tensor in source.model.state_dict().items() if not name.startswith("cameras.")}
    model.load_state_dict(model.state_dict() | kept)


def with_inherited_frames(site: Site, source: Site) -> Site:
    """The new model has learned from the source's frames too, though it no longer knows their cameras."""
    earlier = b"".join([site.trained.get("", b""), *source.trained.values()])
    return dataclasses.replace(site, trained=site.trained | {"": earlier})
