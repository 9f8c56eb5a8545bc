"""Take off what a camera adds to all of its embeddings: its light, its background and its angle."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from apmg_fast.metrics.ranking import encode

# A camera's mean is taken as if it had this many more tracklets: that of a few is mostly their people.
SHRINKAGE = 5
ENOUGH = 20  # tracklets, for a camera's mean to be mostly the camera's


def camera_sums(vectors: NDArray[Any], cameras: NDArray[Any], count: int) -> NDArray[Any]:
    """(count, D), from `vectors` (N, D) and their `cameras` (N,), which are numbers from 0."""
    members = (np.ones(len(vectors), vectors.dtype), (cameras, np.arange(len(vectors))))
    return sparse.csr_array(members, shape=(count, len(vectors))) @ vectors


def camera_offsets(vectors: NDArray[Any], cameras: NDArray[Any], shrinkage: float = SHRINKAGE) -> NDArray[Any]:
    """Each camera's mean, shrunk toward none."""
    counts = np.bincount(cameras)
    return camera_sums(vectors, cameras, len(counts)) / (counts[:, None] + shrinkage).astype(vectors.dtype)


def pooled_offsets(sums: NDArray[Any], counts: NDArray[Any]) -> NDArray[np.float32]:
    """Each camera's mean, shrunk toward the mean of all, which is therefore that of a camera with no tracklet."""
    overall = sums.sum(0) / (counts.sum() + 1)  # short of the mean, so that a lone vector is not cancelled
    return ((sums + SHRINKAGE * overall) / (counts[:, None] + SHRINKAGE)).astype(np.float32)


def worth_centring(counts: NDArray[Any]) -> bool:
    """For cameras that a model was not trained on, by their numbers of tracklets."""
    return bool((counts >= ENOUGH).sum() > 1)


def less_offsets(vectors: NDArray[Any], offsets: NDArray[Any], cameras: NDArray[Any]) -> NDArray[np.float32]:
    """Unit vectors again. A search does this to every block, so it makes just one new array."""
    rows = offsets.astype(np.float32, copy=False)[cameras]
    np.subtract(vectors, rows, out=rows)
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows)).clip(min=1e-12)[:, None]
    return rows


def centred(
    vectors: NDArray[Any], cameras: Sequence[Hashable] | NDArray[Any], shrinkage: float = SHRINKAGE
) -> NDArray[np.float32]:
    """Unit `vectors` (N, D), each less its camera's offset and of unit length again. None is a camera like any."""
    if len(cameras) != len(vectors):
        raise ValueError(f"cameras has {len(cameras)} labels for {len(vectors)} vectors")
    codes = encode(list(cameras), [])[0]
    return less_offsets(vectors, camera_offsets(vectors, codes, shrinkage), codes)
