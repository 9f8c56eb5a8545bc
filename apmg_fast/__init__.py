"""Fast video person re-identification: APMG and FSE + MI-TWA."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from apmg_fast import metrics, nn, ops
    from apmg_fast.linking.people import link
    from apmg_fast.models.factory import create_model
    from apmg_fast.retrieval.embedder import load
    from apmg_fast.training.api import train

__version__ = "0.1.0"
__all__ = ["create_model", "link", "load", "metrics", "nn", "ops", "train"]

_FUNCTIONS = {
    "create_model": "apmg_fast.models.factory",
    "link": "apmg_fast.linking.people",
    "load": "apmg_fast.retrieval.embedder",
    "train": "apmg_fast.training.api",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `apmg-fast --help` needs no torch and `apmg_fast.ops` no timm.
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(_FUNCTIONS[name]), name)
    if name in __all__:
        return importlib.import_module(f"apmg_fast.{name}")
    raise AttributeError(f"module 'apmg_fast' has no attribute {name!r}")
