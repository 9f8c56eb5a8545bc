"""Start a run from a checkpoint: its weights and settings, with new classifiers and cameras."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from apmg_fast.data.site import Site
from apmg_fast.models.base import VideoModel
from apmg_fast.models.checkpoint import Checkpoint, checkpoint_file, load_checkpoint
from apmg_fast.training.settings import FROM_DATA

_FREE = ("drop_path", "score_grad", "temperature", "triplet", "margin")  # they shape only the training


def inherited_settings(model: str | None, settings: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The model's name, and `settings` with those of the checkpoint that they name as `from_checkpoint`."""
    path = checkpoint_file(Path(settings["from_checkpoint"])).absolute()
    source = load_checkpoint(path).model
    if settings.get("backbone_weights"):
        raise ValueError("--from brings all the weights; leave out --backbone-weights")
    own = {name: value for name, value in source.config.values().items() if name not in FROM_DATA}
    asked = type(source.config).pick({**own, **settings}).values() | {"model": model or source.name}
    for name, value in (own | {"model": source.name}).items():
        if asked[name] != value and name not in _FREE:
            raise ValueError(f"{path} has {name} = {value}, which --from cannot change to {asked[name]}")
    return source.name, {**own, **settings, "from_checkpoint": str(path)}


def take_weights(model: VideoModel, source: Checkpoint) -> None:
    """All but the camera embeddings, which stay neutral."""
    kept = {name: tensor for name, tensor in source.model.state_dict().items() if not name.startswith("cameras.")}
    model.load_state_dict(model.state_dict() | kept)


def with_inherited_frames(site: Site, source: Site) -> Site:
    """The new model has learned from the source's frames too, though it no longer knows their cameras."""
    earlier = b"".join([site.trained.get("", b""), *source.trained.values()])
    return dataclasses.replace(site, trained=site.trained | {"": earlier})
