"""The trainer from Python."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from apmg_fast.models.base import VideoModel
from apmg_fast.training import loop
from apmg_fast.training.fine_tuning import settings_of
from apmg_fast.training.own import Loss, Merge, Own
from apmg_fast.training.run_folder import resolve_job
from apmg_fast.training.settings import read_config

Place = str | os.PathLike[str]


def train(
    data: Place | None = None,
    model: str | VideoModel | None = None,
    *,
    out: Place,
    recipe: str | None = None,
    config: Place | None = None,
    resume: bool = False,
    loss: Loss | None = None,
    merge: Merge | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Do what `apmg-fast train` does, and return the contents of metrics.json.

    Args:
        model: a name, or a model from `create_model`, which is trained in place and keeps its own settings.
        loss: in place of the model's, a function or module of the batch's features and its labels, which count the
            training identities from 0. A module's weights are trained too.
        merge: for a `model` with adapters or other extra tensors, a function that folds them into the copy that it is
            given and returns it. That is what is saved and scored.
        settings: the command's flags, with underscores. `--from` is `from_checkpoint`.
    """
    if not isinstance(model, str | VideoModel | None):
        raise ValueError(f"model must be a name or a model from create_model; got {type(model).__name__}")
    built = model if isinstance(model, VideoModel) else None
    settings = {**(read_config(Path(config)) if config else {}), **settings}
    if built is not None:
        for unused in {"from_checkpoint", "backbone_weights", "backend"}.intersection(settings):
            raise ValueError(f"{unused} has no effect on a model that is already built; leave it out")
        settings = settings_of(built.config, settings, "the model")
    name = model.name if isinstance(model, VideoModel) else model
    job = resolve_job(data, name, recipe, settings, resuming=Path(out) if resume else None)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        metrics = loop.train(dataclasses.replace(job, own=Own(built, loss, merge)), Path(out), resume)
    if built is not None:
        built.eval()
    return metrics
