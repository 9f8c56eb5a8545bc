"""Training's settings, and how a recipe, a config file and flags combine."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from apmg_fast.models.config import ModelConfig, config_class, model_config, require_settings
from apmg_fast.retrieval.settings import Machine, Sampling, Scoring
from apmg_fast.settings import Settings, setting
from apmg_fast.training.recipes import recipe_values

if TYPE_CHECKING:
    from apmg_fast.training.own import Own


@dataclass(frozen=True)
class Training(Settings):
    seed: int = setting(0, "of initialisation, sampling and augmentation", low=0, high=2**31)
    pretrained: bool = setting(True, "start from the backbone's pretrained weights")
    epochs: int = setting(120, "an epoch sees each identity once; for `link`, each tracklet", low=0)
    identities_per_batch: int = setting(2, "P, over all ranks", low=2)
    clips_per_identity: int = setting(4, "K", low=1)
    frames: int = setting(8, "T: frames in a training clip", low=1, high=256)
    optimizer: str = setting(
        "sgd", "SGD has momentum 0.9; most of APMG's recipes use AdamW", choices=("sgd", "adam", "adamw")
    )
    learning_rate: float = setting(0.01, "the peak rate of the pretrained weights", low=0)
    new_rate_scale: float = setting(1.0, "times that, for necks, classifiers and other new layers", low=0)
    embedding_rate_scale: float = setting(1.0, "times that, for APMG's patch embedding, CAP included", low=0)
    weight_decay: float = setting(1e-4, "on all weights", low=0)
    warmup_epochs: int = setting(5, "of linear warm-up", low=0)
    schedule: str = setting("cosine", "steps: a tenth after step_epochs, and again", choices=("cosine", "steps"))
    step_epochs: int = setting(20, "epochs between the steps", low=1)
    clip_gradients: float = setting(5.0, "the largest gradient norm; 0 for no limit", low=0)
    averaging: float = setting(
        0.0, "keep a moving average of the weights, with this decay per step", low=0, high=0.99999
    )
    flip_probability: float = setting(0.5, "of mirroring a clip", low=0, high=1)
    padding: int = setting(10, "pixels by which a clip may shift", low=0)
    erasing: str = setting("random", "random erasing, or FSE", choices=("random", "fse", "none"))
    erase_probability: float = setting(0.5, "for each frame", low=0, high=1)
    erase_height: float = setting(1 / 3, "FSE's share of the frame's height", low=0, high=1)
    erase_width: tuple[float, ...] = setting((0.5, 1.0), "the range of FSE's share of the width", low=0, high=1)
    erase_fill: str = setting("mean", "what replaces erased pixels", choices=("mean", "noise"))
    camera_dropout: float = setting(0.2, "the share of clips shown with the neutral camera embedding", low=0, high=1)
    validation: float = setting(
        0.0, "the share of training identities held out to choose the best epoch", low=0, high=0.9
    )
    validate_every: int = setting(10, "epochs between validations", low=1)
    score_test: bool = setting(True, "score the test split at the end; turn it off while tuning")


@dataclass(frozen=True)
class Execution(Machine):
    precision: str = setting("auto", "of the matrix products", choices=("auto", "bf16", "fp16", "fp32"))
    backbone_weights: str = setting("", "a local file with the backbone's pretrained weights")
    from_checkpoint: str = setting("", "what `train --from` names")
    compile: bool = setting(False, "run the model through torch.compile")
    grad_checkpointing: bool = setting(False, "recompute activations to save memory")
    save_seconds: float = setting(60.0, "save after the first epoch that ends this long after the last save", low=0)


GROUPS: tuple[type[Settings], ...] = (Training, Sampling, Scoring, Execution)
FROM_DATA = ("cameras",)


@dataclass(frozen=True)
class Job:
    """Everything that defines a run."""

    data: Path
    model: str
    recipe: str
    config: ModelConfig
    training: Training
    sampling: Sampling
    scoring: Scoring
    execution: Execution
    objective: str = "identities"  # what it learns to tell apart
    own: Own | None = None

    def values(self) -> dict[str, Any]:
        groups = (self.config, self.training, self.sampling, self.scoring, self.execution)
        return {name: value for group in groups for name, value in group.values().items() if name not in FROM_DATA}


def _plain(value: Any) -> Any:
    """A path as text, and NumPy's numbers, as a sweep makes them, as Python's."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist() if hasattr(value, "tolist") else value


def make_job(data: str | os.PathLike[str], model: str, recipe: str = "default", **settings: Any) -> Job:
    """`settings` override the recipe's, which override the defaults."""
    own = [name for name in config_class(model).names() if name not in FROM_DATA]
    require_settings(model, settings, own + [name for group in GROUPS for name in group.names()])
    asked = {name: _plain(value) for name, value in settings.items()}
    values = recipe_values(model, recipe, asked) | asked
    return Job(
        Path(data).absolute(),
        model,
        recipe,
        model_config(model, {name: values[name] for name in own if name in values}),
        Training.pick(values),
        Sampling.pick(values),
        Scoring.pick(values),
        Execution.pick(values),
    )


def read_config(path: Path) -> Mapping[str, Any]:
    """A TOML file of `setting = value` lines; names may be spelt as flags are, with hyphens."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from error
    return {name.replace("-", "_"): value for name, value in values.items()}
