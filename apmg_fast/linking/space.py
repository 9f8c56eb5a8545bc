"""The space in which tracklets are compared."""

from __future__ import annotations

import numpy as np
import torch
from scipy.sparse.linalg import svds

from apmg_fast.linking.linkage import Array
from apmg_fast.metrics.centring import centred
from apmg_fast.metrics.distances import unit_rows

_MANY, _AXES = 8192, 512  # past this many tracklets, they are compared along this many principal axes
_LEAST_AXES = 12
_SAMPLE, _SAME = 2048, 0.5  # tracklets to find the axes from, and a similarity at which two are likely one person
_ALIKE, _SELDOM = 0.55, 50  # a similarity near the usual threshold, which one pair of strangers in this many may have


def _spread(vectors: Array) -> Array:
    """Shrink the strongest axes until none has over a twelfth of the variance. A model that was trained on few people
    puts everyone along a few axes, where many strangers are alike by chance."""
    sample = vectors[:: len(vectors) // _SAMPLE + 1]
    weights = 1 / (sample @ sample.T > _SAME).sum(1, dtype=np.float32).clip(1)  # so that a regular counts once
    count = min(_LEAST_AXES, int(1.5 * weights.sum()), len(sample) // 3, vectors.shape[1] - 1)
    if count < 2 or not sample.any():
        return vectors
    sample = sample * np.sqrt(weights)[:, None]
    _, lengths, axes = svds(sample, count, v0=np.random.default_rng(0).normal(size=min(sample.shape)))
    variances = np.square(lengths)
    rests = np.square(sample).sum() - np.cumsum([0, *np.sort(variances)[:0:-1]])  # without the strongest 0, 1, 2...
    cap = max((rests / np.arange(count, 0, -1)).min(), 1e-12)
    taken = (1 - np.sqrt(cap / variances.clip(cap))).astype(np.float32)
    return unit_rows(vectors - (vectors @ axes.T * taken) @ axes, np.float32)


def _tells_strangers_apart(vectors: Array, apart: Array) -> bool:
    pairs = apart[:: len(apart) // _MANY + 1]
    return len(pairs) >= _SELDOM and (np.einsum("ij,ij->i", *vectors[pairs.T]) > _ALIKE).mean() <= 1 / _SELDOM


def comparable(vectors: Array, cameras: Array, apart: Array) -> Array:
    """Unit vectors without what all tracklets, or all of a camera's, have in common. `apart` are pairs of strangers."""
    mean = vectors.mean(0, dtype=np.float64).astype(np.float32)
    if len(vectors) <= _MANY or vectors.shape[1] <= _AXES:
        vectors = centred(vectors - mean, cameras)
    else:
        sample = torch.from_numpy(vectors[:: len(vectors) // _MANY] - mean)
        axes = torch.linalg.eigh(sample.T @ sample).eigenvectors[:, -_AXES:].numpy()
        vectors = centred(vectors @ axes - mean @ axes, cameras)
    # Few axes are no fault where there are few people, and spreading would then split each of them.
    return vectors if _tells_strangers_apart(vectors, apart) else _spread(vectors)
