"""Take off what a camera adds to all of its embeddings: its light, its background and its angle."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from apmg_fast.metrics.distances import unit_rows
from apmg_fast.metrics.ranking import encode

# A camera's mean is taken as if it had this many more tracklets, all zero: that of a few is mostly their people.
SHRINKAGE = 5


def camera_offsets(vectors: NDArray[Any], cameras: NDArray[Any], shrinkage: float = SHRINKAGE) -> NDArray[Any]:
    """The shrunk mean of each camera's `vectors` (N, D), as (cameras, D). `cameras` (N,) are numbers from 0."""
    counts = np.bincount(cameras)
    shares = (1 / (counts[cameras] + shrinkage)).astype(vectors.dtype)
    return sparse.csr_array((shares, (cameras, np.arange(len(vectors))))) @ vectors


def centred(
    vectors: NDArray[Any], cameras: Sequence[Hashable] | NDArray[Any], shrinkage: float = SHRINKAGE
) -> NDArray[np.float32]:
    """Unit `vectors` (N, D), each less its camera's offset and of unit length again. None is a camera like any."""
    if len(cameras) != len(vectors):
        raise ValueError(f"cameras has {len(cameras)} labels for {len(vectors)} vectors")
    codes = encode(list(cameras), [])[0]
    return unit_rows(vectors - camera_offsets(vectors, codes, shrinkage)[codes], np.float32)
