"""CMC and mAP, by counting the wrong matches ahead of each right one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apmg_fast.metrics.distances import as_array

_SHORTEST_CMC = 50

Codes = tuple[NDArray[Any], NDArray[Any]]  # a label of the queries and of the gallery, as small integers


@dataclass(frozen=True)
class Scores:
    """`cmc[k]` is the share of scored queries with a hit in the first k + 1 places. It has an entry
    for every gallery item, and at least 50. `skipped` queries have no match in the gallery."""

    mean_ap: float
    cmc: NDArray[np.float64]
    scored: int
    skipped: int

    def rank(self, k: int) -> float:
        if k < 1:
            raise ValueError(f"ranks start at 1, got {k}")
        return float(self.cmc[min(k, len(self.cmc)) - 1])


def _labels(name: str, values: Any, count: int, side: str) -> NDArray[Any]:
    labels = as_array(values)
    if labels.shape != (count,):
        raise ValueError(f"{name} has shape {labels.shape}, but distances has {count} {side}")
    return labels


def encode(query: Sequence[Any], gallery: Sequence[Any]) -> Codes:
    seen: dict[Any, int] = {}
    codes = np.array([seen.setdefault(label, len(seen)) for label in [*query, *gallery]])
    return codes[: len(query)], codes[len(query) :]


def _codes(kind: str, query: Any, gallery: Any, shape: tuple[int, ...]) -> Codes:
    query = _labels(f"query_{kind}", query, shape[0], "rows")
    gallery = _labels(f"gallery_{kind}", gallery, shape[1], "columns")
    if (query.dtype.kind in "fiub") != (gallery.dtype.kind in "fiub"):
        raise ValueError(f"query_{kind} and gallery_{kind} must both be numbers or both be text")
    if query.dtype.kind == "f" and np.isnan(query).any():
        raise ValueError(f"query_{kind} holds NaN")
    return encode(query.tolist(), gallery.tolist())


def as_matrix(distances: Any) -> NDArray[Any]:
    distances = as_array(distances)
    if distances.ndim != 2 or 0 in distances.shape or distances.dtype.kind not in "fiu":
        raise ValueError(f"distances must be a matrix of numbers, got {distances.dtype} of shape {distances.shape}")
    return distances


class Tally:
    """Scores a distance matrix a block of queries at a time, so that it need not exist whole.

    A query does not see items of its identity from its own camera, if `cameras` are given, nor items with its own key.
    """

    def __init__(
        self, ids: Codes, cameras: Codes | None, keys: Codes | None, ap: str, ignore: NDArray[np.bool_] | None
    ) -> None:
        if ap not in ("step", "trapezoid"):
            raise ValueError(f"ap must be step or trapezoid, got {ap!r}")
        self.ids, self.cameras, self.keys, self.ap = ids, cameras, keys, ap
        self.kept = np.ones(len(ids[1]), bool) if ignore is None else ~ignore
        self.queries = 0
        self.scored: list[int] = []  # the queries that have a match
        self.precisions: list[float] = []
        self.first_ranks: list[int] = []

    def add(self, distances: NDArray[Any]) -> None:
        """The next queries' rows."""
        for index, row in enumerate(distances, self.queries):
            if np.isnan(row.max()):
                raise ValueError(f"distances holds NaN in row {index}")
            kept = self.kept if self.keys is None else self.kept & (self.keys[1] != self.keys[0][index])
            same = np.flatnonzero(self.ids[1] == self.ids[0][index])
            matches = same[kept[same]]
            if self.cameras is not None:
                matches = matches[self.cameras[1][matches] != self.cameras[0][index]]
            if not len(matches):
                continue
            right = np.sort(row[matches])
            ahead = (row <= right[-1]) & kept
            ahead[same] = False
            hits = np.arange(1, len(right) + 1)
            ranks = hits + np.sort(row.compress(ahead)).searchsorted(right, side="right")
            precision = hits / ranks
            if self.ap == "trapezoid":
                precision = (precision + np.where(ranks > 1, (hits - 1) / np.maximum(ranks - 1, 1), 1)) / 2
            self.scored.append(index)
            self.precisions.append(precision.sum() / len(right))
            self.first_ranks.append(ranks[0] - 1)
        self.queries += len(distances)

    def scores(self) -> Scores:
        if not (scored := len(self.precisions)):
            hint = '; if there is one camera, use exclude="self" or "none"' if self.cameras is not None else ""
            raise ValueError(f"no query has a match in the gallery{hint}")
        cmc = np.bincount(self.first_ranks, minlength=max(len(self.kept), _SHORTEST_CMC)).cumsum() / scored
        return Scores(float(np.mean(self.precisions)), cmc, scored, self.queries - scored)


def evaluate(
    distances: Any,
    query_ids: Any,
    gallery_ids: Any,
    query_cameras: Any,
    gallery_cameras: Any,
    ap: str = "step",
    exclude: str = "same_camera",
    ignore: Any = None,
) -> Scores:
    """Score a (queries, gallery) distance matrix. A tie counts against the match.

    Args:
        ap: "step" is the mean precision at the hits; "trapezoid" averages each with the precision
            one rank earlier, as MARS's own code does.
        exclude: what is taken out of each query's gallery: items of its identity from the
            "same_camera"; it"self", when queries and gallery are the same list; or "none".
        ignore: a boolean mask of gallery items that no query sees, such as junk.
    """
    distances = as_matrix(distances)
    if exclude not in ("same_camera", "self", "none"):
        raise ValueError(f"exclude must be same_camera, self or none; got {exclude!r}")
    ids = _codes("ids", query_ids, gallery_ids, distances.shape)
    cameras = _codes("cameras", query_cameras, gallery_cameras, distances.shape)
    if exclude == "self" and not np.array_equal(*ids):
        raise ValueError('exclude="self" needs the queries and the gallery to be the same list, in the same order')
    if ignore is not None:
        ignore = _labels("ignore", ignore, distances.shape[1], "columns")
        if ignore.dtype != bool:
            raise ValueError(f"ignore must be a boolean mask, got {ignore.dtype}")
    places = np.arange(len(distances))
    tally = Tally(
        ids, cameras if exclude == "same_camera" else None, (places, places) if exclude == "self" else None, ap, ignore
    )
    tally.add(distances)
    return tally.scores()
