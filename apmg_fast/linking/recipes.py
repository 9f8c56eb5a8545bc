"""What `link` lays over the trainer's `quick` recipe."""

from __future__ import annotations

from typing import Any

from apmg_fast.models.config import MODELS, APMGConfig, config_class

MODEL, RECIPE = "apmg_tiny", "quick"

_TRAINING: dict[str, Any] = {
    "epochs": 30,
    "warmup_epochs": 2,
    "identities_per_batch": 32,
    "clips_per_identity": 1,
    "frames": 1,
    "optimizer": "adamw",
    "learning_rate": 2e-4,
    "weight_decay": 0.05,
    "new_rate_scale": 1.0,
    "embedding_rate_scale": 0.0,
    "erasing": "random",
    "score_test": False,
}
# Before any training, the means of an early layer's rows match people far better than the last layer's class token.
_APMG: dict[str, Any] = {
    "embedding": "plain",
    "layers": 4,
    "branch_layers": 0,
    "stripes": (8,),
    "pooling": "mean",
    "drop_path": 0.0,
}
# Settings of the trainer that need labels or camera embeddings.
UNUSED = ("validation", "validate_every", "score_test", "camera_dropout", "exclude", "rerank", "split")


def link_values(model: str) -> dict[str, Any]:
    rate = MODELS[model].rate
    return _TRAINING | (_APMG if config_class(model) is APMGConfig else {}) | ({"learning_rate": rate} if rate else {})
