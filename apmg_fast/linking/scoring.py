"""Score a grouping against the data's own labels, over pairs of tracklets."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence


def _pairs(labels: Iterable[Hashable]) -> int:
    return sum(math.comb(count, 2) for count in Counter(labels).values())


def pair_scores(people: Sequence[int], identities: Sequence[str | None]) -> dict[str, float] | None:
    """Over the tracklets that have an identity. None if no two share one, as is so for imported tracks."""
    labelled = [pair for pair in zip(people, identities, strict=True) if pair[1] is not None]
    right, linked, true = _pairs(labelled), _pairs(p for p, _ in labelled), _pairs(i for _, i in labelled)
    if not true:
        return None
    return {"precision": right / linked if linked else 1.0, "recall": right / true, "f1": 2 * right / (linked + true)}
