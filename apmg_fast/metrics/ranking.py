"""CMC and mAP, by counting the wrong matches ahead of each right one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apmg_fast.metrics.distances import as_array

_SHORTEST_CMC = 50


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


def _codes(kind: str, query: Any, gallery: Any, shape: tuple[int, ...]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Labels of any type as small integers."""
    query = _labels(f"query_{kind}", query, shape[0], "rows")
    gallery = _labels(f"gallery_{kind}", gallery, shape[1], "columns")
    if (query.dtype.kind in "fiub") != (gallery.dtype.kind in "fiub"):
        raise ValueError(f"query_{kind} and gallery_{kind} must both be numbers or both be text")
    if query.dtype.kind == "f" and np.isnan(query).any():
        raise ValueError(f"query_{kind} holds NaN")
    seen: dict[Any, int] = {}
    codes = np.array([seen.setdefault(label, len(seen)) for label in [*query.tolist(), *gallery.tolist()]])
    return codes[: shape[0]], codes[shape[0] :]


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
    distances = as_array(distances)
    if distances.ndim != 2 or 0 in distances.shape or distances.dtype.kind not in "fiu":
        raise ValueError(f"distances must be a matrix of numbers, got {distances.dtype} of shape {distances.shape}")
    if ap not in ("step", "trapezoid"):
        raise ValueError(f"ap must be step or trapezoid, got {ap!r}")
    if exclude not in ("same_camera", "self", "none"):
        raise ValueError(f"exclude must be same_camera, self or none; got {exclude!r}")
    query_ids, gallery_ids = _codes("ids", query_ids, gallery_ids, distances.shape)
    query_cameras, gallery_cameras = _codes("cameras", query_cameras, gallery_cameras, distances.shape)
    if exclude == "self" and not np.array_equal(query_ids, gallery_ids):
        raise ValueError('exclude="self" needs the queries and the gallery to be the same list, in the same order')
    kept = np.ones(distances.shape[1], bool)
    if ignore is not None:
        ignore = _labels("ignore", ignore, distances.shape[1], "columns")
        if ignore.dtype != bool:
            raise ValueError(f"ignore must be a boolean mask, got {ignore.dtype}")
        kept = ~ignore

    precisions, first_ranks = [], []
    for index, row in enumerate(distances):
        if np.isnan(row.max()):
            raise ValueError(f"distances holds NaN in row {index}")
        same = np.flatnonzero(gallery_ids == query_ids[index])
        matches = same[kept[same]]
        if exclude == "same_camera":
            matches = matches[gallery_cameras[matches] != query_cameras[index]]
        elif exclude == "self":
            matches = matches[matches != index]
        if not len(matches):
            continue
        right = np.sort(row[matches])
        ahead = (row <= right[-1]) & kept
        ahead[same] = False
        hits = np.arange(1, len(right) + 1)
        ranks = hits + np.sort(row.compress(ahead)).searchsorted(right, side="right")
        precision = hits / ranks
        if ap == "trapezoid":
            precision = (precision + np.where(ranks > 1, (hits - 1) / np.maximum(ranks - 1, 1), 1)) / 2
        precisions.append(precision.sum() / len(right))
        first_ranks.append(ranks[0] - 1)

    if not precisions:
        hint = '; if there is one camera, use exclude="self" or "none"' if exclude == "same_camera" else ""
        raise ValueError(f"no query has a match in the gallery{hint}")
    cmc = np.bincount(first_ranks, minlength=max(distances.shape[1], _SHORTEST_CMC)).cumsum() / len(first_ranks)
    return Scores(float(np.mean(precisions)), cmc, len(precisions), len(distances) - len(precisions))
