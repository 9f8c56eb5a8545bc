"""Score features or distances that any model saved."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apmg_fast.data import read_dataset
from apmg_fast.data.content import read_contents
from apmg_fast.metrics.protocols import score_distances, score_features


def _read_array(path: Path) -> NDArray[Any]:
    with path.open("rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ValueError(f"{path} is not a .npy file of numbers, as numpy.save writes: {error}") from error


def score_file(
    data: Path, path: Path, kind: str, exclude: str = "same_camera", rerank: bool = False, split: int = 0
) -> dict[str, Any]:
    """`path` holds the "features" or the "distances" of `data`'s test tracklets, whose frames need not be there."""
    if rerank and kind != "features":
        raise ValueError("re-ranking compares gallery items with each other, so it needs --features")
    dataset, array = read_dataset(data, split), _read_array(path)
    contents = None if dataset.has_own_protocols else read_contents(dataset.test)
    if kind == "features":
        metrics = score_features(dataset, array, exclude, rerank, contents)
    else:
        metrics = score_distances(dataset, array, exclude, contents)
    return {**metrics, "layout": dataset.layout, "notes": list(dataset.notes)}
