"""A trained model in one file that needs nothing else, not even a network."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from apmg_fast import archive
from apmg_fast.data.site import Site
from apmg_fast.files import interpreting
from apmg_fast.models.base import VideoModel
from apmg_fast.models.config import ModelConfig, model_config
from apmg_fast.models.factory import outline
from apmg_fast.models.weights import require_sound, zeros

FILE_NAME, STATE_NAME = "model.safetensors", "resume.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """`settings` are the run's, among them how it sampled and scored test clips. `steps` are those that it had
    done and planned."""

    model: VideoModel
    site: Site = dataclasses.field(default_factory=Site)
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    steps: tuple[int, int] | None = None


def on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    model, tensors = checkpoint.model, on_host(checkpoint.model.state_dict())
    header = {
        "model": model.name,
        "config": model.config.values(),
        "mean": model.mean,
        "std": model.std,
        "site": checkpoint.site.header(),
        "settings": dict(checkpoint.settings),
        "steps": checkpoint.steps,
        "zeros": zeros(tensors),
    }
    archive.write(path, "checkpoint", tensors, header, save_file)


def checkpoint_file(path: Path) -> Path:
    """A run's folder stands for the checkpoint in it."""
    return path / FILE_NAME if path.is_dir() else path


def fingerprint(path: Path) -> str:
    with checkpoint_file(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _steps(header: Mapping[str, Any]) -> tuple[int, int] | None:
    if header.get("steps") is None:
        return None
    done, planned = map(int, header["steps"])
    return done, planned


def unfinished(path: Path) -> str | None:
    """A sentence, if the checkpoint was saved before the end of its run."""
    path = checkpoint_file(path)
    with archive.opened(path, "checkpoint", "np") as (_, header), interpreting(path):
        steps = _steps(header)
    if steps is None:  # only the run's folder can tell
        stopped = path.name == FILE_NAME and path.with_name(STATE_NAME).exists()
        return "This checkpoint's run is unfinished." if stopped else None
    return f"This checkpoint is unfinished: it is from step {steps[0]} of {steps[1]}." if steps[0] < steps[1] else None


def stored_config(path: Path) -> tuple[str, ModelConfig]:
    """The model's name and settings, without reading its weights."""
    with archive.opened(path, "checkpoint", "np") as (_, header), interpreting(path):
        return header["model"], model_config(header["model"], header["config"])


def load_checkpoint(path: Path, backend: str = "auto") -> Checkpoint:
    path = checkpoint_file(path)
    tensors, header = archive.read(path, "checkpoint")
    with interpreting(path):
        config = model_config(header["model"], header["config"])
        mean, std = (tuple(map(float, header[key])) for key in ("mean", "std"))
        if len(mean) != 3 or len(std) != 3 or not math.isfinite(sum(mean + std)) or min(std) <= 0:
            raise ValueError(f"mean {mean} and std {std} do not normalise RGB")
        site = Site.from_header(header["site"], header["format_version"])
        settings, steps = {**header["settings"]}, _steps(header)
        saved_as_zero = set(header["zeros"]) if header["format_version"] > 1 else None
    require_sound(path, tensors, saved_as_zero)
    model = outline(header["model"], backend, **config.values())
    with interpreting(path):
        model.load_state_dict({n: t.float() if t.is_floating_point() else t for n, t in tensors.items()}, assign=True)
    model.mean, model.std = mean, std
    return Checkpoint(model.eval(), site, settings, steps)
