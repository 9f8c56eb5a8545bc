"""Average linkage over nearest neighbours, with no matrix of all pairs.

The mean similarity of two groups is the product of their sums, so it is exact, whichever pair led to it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse

Array = NDArray[Any]

NEIGHBOURS = 32
_BLOCK = 2**24  # values in memory at once


class Neighbours(NamedTuple):
    """(rows, k) each, the nearest first."""

    similarities: Array
    items: Array


class Linked(NamedTuple):
    """`groups` count from 0. `scores` hold the weakest link by which each item came into its group, or infinity."""

    groups: Array
    scores: Array


def nearest(vectors: Array, rows: Array, count: int = NEIGHBOURS) -> Neighbours:
    """The others with the largest products, for each of `rows`."""
    everything, count = torch.from_numpy(vectors), min(count, len(vectors) - 1)
    found = Neighbours(np.empty((len(rows), count), vectors.dtype), np.empty((len(rows), count), np.int64))
    step = max(1, _BLOCK // len(vectors))
    for start in range(0, len(rows), step):
        block = torch.from_numpy(rows[start : start + step])
        products = (everything[block] @ everything.T).scatter_(1, block[:, None], -torch.inf)
        for whole, part in zip(found, products.topk(count), strict=True):
            whole[start : start + step] = part.numpy()
    return found


def totals(values: Array, groups: Array) -> Array:
    """The sum of each group's rows."""
    return sparse.csr_array((np.ones(len(groups), values.dtype), (groups, np.arange(len(groups))))) @ values


def _keys(pairs: Array, count: int) -> Array:
    return pairs.min(1) * count + pairs.max(1)


def _products(rows: Array, one: Array, other: Array) -> Array:
    """Of pairs of rows, each of which holds a sum of vectors, that of their handicaps, and their number."""
    products, step = np.empty(len(one)), _BLOCK // rows.shape[1]
    for start in range(0, len(one), step):
        a, b = rows[one[start : start + step]], rows[other[start : start + step]]
        handicaps = a[:, -2] * b[:, -1] + a[:, -1] * b[:, -2]
        products[start : start + step] = np.einsum("ij,ij->i", a[:, :-2], b[:, :-2]) - handicaps
    return products


class Linkage:
    """Two items' similarity is the product of their unit `vectors`, less the `handicaps` of both, and less `surcharge`
    if they share a camera. Two groups' score is the lower of two means: within cameras, and across them.

    `apart` (pairs, 2) never share a group.
    """

    def __init__(self, vectors: Array, cameras: Array, apart: Array) -> None:
        self.vectors, self.cameras, self.apart = vectors, cameras, apart
        self.neighbours = nearest(vectors, np.arange(len(vectors)))

    def _scores(self, rows: Array, groups: Array, pairs: Array, surcharge: float) -> Array:
        one, other = pairs.T
        sums, cameras = totals(rows, groups), self.cameras.max() + 1
        cells, cell_of = np.unique(groups * cameras + self.cameras, return_inverse=True)
        filmed = sparse.csr_array((np.ones(len(cells)), np.divmod(cells, cameras)))
        pair, camera = filmed[one].multiply(filmed[other]).nonzero()
        cell_sums = totals(rows, cell_of)
        ends = [cells.searchsorted(side[pair] * cameras + camera) for side in (one, other)]
        sizes, cell_sizes = np.bincount(groups), np.bincount(cell_of)
        within = np.bincount(pair, _products(cell_sums, *ends), len(pairs))
        count = np.bincount(pair, cell_sizes[ends[0]] * cell_sizes[ends[1]], len(pairs))
        across, others = _products(sums, one, other) - within, sizes[one] * sizes[other] - count
        return np.minimum(
            np.where(count, within / count.clip(1) - surcharge, np.inf),
            np.where(others, across / others.clip(1), np.inf),
        )

    def _beyond_neighbours(self, groups: Array) -> Array:
        """Pairs of items that stand for each large group and those nearest to it, which its own members crowd out."""
        sizes, members = np.bincount(groups), np.unique(groups, return_index=True)[1]
        large = np.flatnonzero(sizes > NEIGHBOURS // 4)
        items = nearest((totals(self.vectors, groups) / sizes[:, None]).astype(np.float32), large).items
        return members[np.stack([large.repeat(items.shape[1]), items.ravel()], 1)]

    def link(self, threshold: float, handicaps: Array, surcharge: float) -> Linked:
        """Join groups that are each other's best, round by round, while their score is above `threshold`."""
        count, (similarities, items) = len(self.vectors), self.neighbours
        rows = np.column_stack([self.vectors, handicaps, np.ones(count)]).astype(np.float32)
        # Groups score above the threshold only if some pair of their members does.
        close = similarities - handicaps[:, None] - handicaps[items] > threshold
        edges = np.stack([close.nonzero()[0], items[close]], 1)
        groups, weakest, stalled = np.arange(count), np.full(count, np.inf), False
        while True:
            keys = np.setdiff1d(_keys(groups[edges], count), _keys(groups[self.apart], count))
            pairs = np.stack(np.divmod(keys, count), 1)
            pairs = pairs[pairs[:, 0] != pairs[:, 1]]
            scores = self._scores(rows, groups, pairs, surcharge) if len(pairs) else np.empty(0)
            order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > threshold)]
            if not len(order):
                if stalled:
                    return Linked(groups, weakest)
                edges, stalled = self._beyond_neighbours(groups), True
                continue
            # Of the pairs that fell short, one may pass once either group has grown.
            edges, stalled = np.unique(groups, return_index=True)[1][pairs], False
            pairs, scores, sizes = pairs[order], scores[order], np.bincount(groups)
            is_best = np.zeros(pairs.size, bool)
            is_best[np.unique(pairs, return_index=True)[1]] = True
            mutual = is_best.reshape(-1, 2).all(1)
            joined, came_by = np.arange(len(sizes)), np.full(len(sizes), np.inf)
            for one, other in (pairs[mutual].T, pairs[mutual].T[::-1]):
                joined[one] = np.minimum(one, other)
                came_by[one] = np.where(sizes[one] <= sizes[other], scores[mutual], np.inf)
            weakest = np.minimum(weakest, came_by[groups])
            groups = np.unique(joined, return_inverse=True)[1][groups]
