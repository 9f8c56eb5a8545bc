"""k-reciprocal re-ranking (Zhong, Zheng, Cao and Li, CVPR 2017) on sparse neighbour sets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from apmg_fast.metrics.distances import unit_pair

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_BLOCK = 1 << 23  # distances held at once while neighbours are found


def _neighbours(points: NDArray[Any], count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each point's `count` nearest, itself first, and its distance to the farthest."""
    nearest, farthest = np.empty((len(points), count), np.int64), np.empty(len(points), np.float32)
    step = max(256, _BLOCK // len(points))
    for start in range(0, len(points), step):
        for index, cosines in enumerate(points[start : start + step] @ points.T, start):
            farthest[index] = 1 - cosines.min()
            cosines[index] = 2
            # The least of `count` groups' maxima is a floor for the `count` largest: one cheap pass, no selection.
            floor = cosines[: len(points) // count * count].reshape(count, -1).max(1).min()
            candidates = np.flatnonzero(cosines >= floor)
            nearest[index] = candidates[np.argsort(-cosines[candidates], kind="stable")[:count]]
    return nearest, np.maximum(farthest, 1e-12)


def _graph(nearest: NDArray[Any]) -> csr_array:
    from scipy.sparse import csr_array

    size, count = nearest.shape
    edges = np.ones(nearest.size, np.float32)
    return csr_array((edges, nearest.flatten(), np.arange(size + 1) * count), shape=(size, size))


def _reciprocal(nearest: NDArray[Any]) -> csr_array:
    graph = _graph(nearest)
    return graph.multiply(graph.T).tocsr()


def _encode(points: NDArray[Any], nearest: NDArray[Any], farthest: NDArray[Any], k1: int, k2: int) -> csr_array:
    """Each point as weights over its expanded reciprocal neighbours, averaged over its `k2` nearest."""
    wide, narrow = _reciprocal(nearest[:, : k1 + 1]), _reciprocal(nearest[:, : round(k1 / 2) + 1])
    overlap = (wide @ narrow.T).multiply(wide).tocsr()
    overlap.data = (3 * overlap.data > 2 * narrow.sum(1)[overlap.indices]).astype(np.float32)
    overlap.eliminate_zeros()
    codes = (wide + overlap @ narrow).tocsr()
    for index, point in enumerate(points):
        span = slice(codes.indptr[index], codes.indptr[index + 1])
        weights = np.exp((points[codes.indices[span]] @ point - 1) / farthest[index])
        codes.data[span] = weights / weights.sum()
    local = nearest[:, :k2]
    return (_graph(local) @ codes / local.shape[1]).tocsr()


def rerank(query: Any, gallery: Any, k1: int = 20, k2: int = 6, original_weight: float = 0.3) -> NDArray[np.float32]:
    """Re-ranked (queries, gallery) distances from features, which are L2-normalised first.

    Beside the features and the result, memory grows only linearly with the number of items.
    """
    if k1 < 1 or k2 < 1 or not 0 <= original_weight <= 1:
        raise ValueError(f"k1 and k2 must be at least 1 and original_weight in 0-1; got {k1}, {k2}, {original_weight}")
    count = len(query)
    points = np.concatenate(unit_pair(query, gallery, np.float32))
    nearest, farthest = _neighbours(points, min(max(k1 + 1, k2), len(points)))
    codes = _encode(points, nearest, farthest, k1, k2)
    by_neighbour = codes[count:].T.tocsr()

    result = points[:count] @ points[count:].T
    for index, row in enumerate(result):
        span = slice(codes.indptr[index], codes.indptr[index + 1])
        sharing = by_neighbour[codes.indices[span]]
        least = np.minimum(sharing.data, np.repeat(codes.data[span], np.diff(sharing.indptr)))
        shared = np.bincount(sharing.indices, least, minlength=len(row))
        jaccard = 1 - shared / (2 - shared)
        row[:] = (1 - original_weight) * jaccard + (1 - row) * (original_weight / farthest[index])
    return result
