"""How far a score depends on which people were asked for: a bootstrap over the queries' identities."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

FIGURES = ("mAP", "rank1")
PAIRED = (*FIGURES, "protocol", "scored", "test_set", "by_identity")  # what a comparison needs of a result
LEVEL = 0.95
_RESAMPLES = 2000

ByIdentity = Mapping[str, Sequence[float]]  # each identity's count of "queries", and its mean of each of FIGURES


def by_identity(identities: Sequence[Any], precisions: Sequence[float], hits: Sequence[bool]) -> ByIdentity:
    """From each scored query's identity, average precision and first match, in the order of the sorted identities."""
    _, places, counts = np.unique(identities, return_inverse=True, return_counts=True)
    means = (np.bincount(places, weights=values) / counts for values in (precisions, hits))
    return {"queries": counts.tolist(), **{name: mean.tolist() for name, mean in zip(FIGURES, means, strict=True)}}


def interval(table: ByIdentity) -> dict[str, list[float]] | None:
    """The percentile interval of each figure's mean over queries; None for a single identity.

    One person's queries succeed and fail together, so whole identities are drawn. The gallery stays as it is.
    """
    counts = np.array(table["queries"])
    if len(counts) < 2:
        return None
    totals = counts * np.array([np.ones(len(counts)), *(table[name] for name in FIGURES)])
    rng = np.random.default_rng(0)
    sums = np.array([totals[:, rng.integers(len(counts), size=len(counts))].sum(1) for _ in range(_RESAMPLES)])
    ends = np.quantile(sums[:, 1:] / sums[:, :1], [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
    return dict(zip(FIGURES, ends.T.tolist(), strict=True))


def paired_interval(first: ByIdentity, second: ByIdentity) -> dict[str, list[float]] | None:
    """That of `second` less `first`, which are of the same queries. What is hard for both models cancels."""
    return interval({**first, **{name: np.subtract(second[name], first[name]).tolist() for name in FIGURES}})
