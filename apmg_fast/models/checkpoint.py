"""A trained model in one file that needs nothing else, not even a network."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from apmg_fast import archive
from apmg_fast.data.site import Site
from apmg_fast.models.base import VideoModel
from apmg_fast.models.factory import create_model

FILE_NAME = "model.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """`settings` are the run's, among them how it sampled and scored test clips."""

    model: VideoModel
    site: Site = dataclasses.field(default_factory=Site)
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    model = checkpoint.model
    header = {
        "model": model.name,
        "config": model.config.values(),
        "mean": model.mean,
        "std": model.std,
        "site": dataclasses.asdict(checkpoint.site),
        "settings": dict(checkpoint.settings),
    }
    archive.write(path, "checkpoint", on_host(model.state_dict()), header, save_file)


def checkpoint_file(path: Path) -> Path:
    """A run's folder stands for the checkpoint in it."""
    return path / FILE_NAME if path.is_dir() else path


def fingerprint(path: Path) -> str:
    with checkpoint_file(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load_checkpoint(path: Path, backend: str = "auto") -> Checkpoint:
    tensors, header = archive.read(checkpoint_file(path), "checkpoint")
    with torch.device("meta"):  # random initialisation would take longer than the reading
        model = create_model(header["model"], pretrained=False, backend=backend, **header["config"])
    model.load_state_dict(tensors, assign=True)
    model.mean, model.std = tuple(header["mean"]), tuple(header["std"])
    return Checkpoint(model.eval(), Site(**header["site"]), header["settings"])
