"""Named sets of settings. Each lists only what differs from the settings' own defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from apmg_fast.models.config import MODELS, config_class

_QUICK: dict[str, Any] = {
    "height": 128,
    "width": 64,
    "padding": 5,
    "identities_per_batch": 8,
    "clips_per_identity": 2,
    "frames": 3,
    "epochs": 75,
}

_MITWA: dict[str, Any] = {
    "identities_per_batch": 8,
    "frames": 4,
    "test_frames": 4,
    "optimizer": "adam",
    "learning_rate": 3.5e-4,
    "weight_decay": 5e-4,
    "erasing": "fse",
}

RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    "apmg": {
        "default": {"identities_per_batch": 4, "frames": 4},
        "paper": {"learning_rate": 0.09, "raster_path": False},
        "quick": {
            **_QUICK,
            "clips_per_identity": 6,
            "frames": 1,
            "epochs": 60,
            "learning_rate": 0.003,
            "drop_path": 0.0,
            "camera_dropout": 0.0,
        },
        "demo": {
            **_QUICK,
            "height": 64,
            "width": 32,
            "padding": 2,
            "pretrained": False,
            "layers": 4,
            "epochs": 60,
            "optimizer": "adamw",
            "learning_rate": 5e-4,
        },
    },
    "mitwa": {
        "default": _MITWA,
        "paper": {**_MITWA, "learning_rate": 0.01, "schedule": "steps", "warmup_epochs": 0},
        "quick": {**_MITWA, **_QUICK, "test_frames": 8, "learning_rate": 1e-3, "test_flip": True},
    },
}
# A preset's rate is for fine-tuning its backbone. `paper` stays the paper's, and `demo` starts from scratch.
_WITH_OWN_OPTIMIZER = ("paper", "demo")
_NEW_LAYER_RATE = 2e-3
_LEAST_SGD_RATE = 1e-3  # and five times the highest of the presets' rates


def family(model: str) -> str:
    return config_class(model).family


def recipe_values(model: str, recipe: str, asked: Mapping[str, Any]) -> dict[str, Any]:
    """A preset's AdamW lies over the recipe, unless `asked` names another optimiser."""
    recipes, rate = RECIPES[family(model)], MODELS[model].rate
    if recipe not in recipes:
        raise ValueError(f"recipe for {model} must be one of {', '.join(recipes)}; got {recipe!r}")
    if rate is None or recipe in _WITH_OWN_OPTIMIZER or asked.get("optimizer", "adamw") != "adamw":
        return recipes[recipe]
    own_rate = asked.get("learning_rate")
    if "optimizer" not in asked and isinstance(own_rate, int | float) and own_rate >= _LEAST_SGD_RATE:
        raise ValueError(
            f"learning_rate {own_rate:g} looks like SGD's, but the {recipe} recipe trains {model} with AdamW at "
            f"{rate:g}; add --optimizer sgd, or --optimizer adamw if you mean it"
        )
    return recipes[recipe] | {
        "optimizer": "adamw",
        "learning_rate": rate,
        "weight_decay": 0.05,
        "new_rate_scale": round(_NEW_LAYER_RATE / rate, 1),
        "embedding_rate_scale": 0.1,
    }
