"""Score a data set's test split under each of its protocols."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apmg_fast.data.records import Dataset, Protocol
from apmg_fast.metrics.distances import as_array, cosine_distances
from apmg_fast.metrics.ranking import evaluate
from apmg_fast.metrics.reranking import rerank

RANKS = (1, 5, 10, 20)


def require_scorable(dataset: Dataset, exclude: str) -> None:
    """Explain, before any work, why `dataset` cannot be scored."""
    if not dataset.queries or not dataset.gallery:
        raise ValueError(f"{dataset.root} has nothing to score: it needs a test split, or query and gallery splits")
    if unlabelled := [tracklet.name for tracklet in dataset.test if tracklet.identity is None]:
        raise ValueError(
            f"scoring needs identities, and {len(unlabelled)} tracklets have none, such as {unlabelled[0]}"
        )
    seen: dict[str | None, list[int]] = {}
    for index in dataset.gallery:
        seen.setdefault(dataset.test[index].identity, []).append(index)

    def pairs() -> Iterator[tuple[int, int]]:
        return ((query, item) for query in dataset.queries for item in seen.get(dataset.test[query].identity, ()))

    if all(query == item for query, item in pairs()):
        raise ValueError(f"no query in {dataset.root} has another tracklet of its identity in the gallery")
    if exclude == "same_camera" and all(dataset.test[q].camera == dataset.test[g].camera for q, g in pairs()):
        raise ValueError(
            f"each identity scored in {dataset.root} is seen by one camera only, and matches from the query's own "
            "camera do not count. To score within a camera, add --exclude self"
        )


def _score(dataset: Dataset, protocol: Protocol, distances: NDArray[Any], exclude: str) -> dict[str, Any]:
    query, gallery = ([dataset.test[index] for index in side] for side in (dataset.queries, dataset.gallery))
    if exclude == "self" and dataset.queries != dataset.gallery:
        if set(dataset.queries) & set(dataset.gallery):
            raise ValueError(f"{dataset.layout}'s protocols fix what is excluded; leave out --exclude self")
        exclude = "none"
    scores = evaluate(
        distances,
        [tracklet.identity for tracklet in query],
        [tracklet.identity for tracklet in gallery],
        [tracklet.camera or "" for tracklet in query],
        [tracklet.camera or "" for tracklet in gallery],
        ap=protocol.ap,
        exclude=exclude,
        ignore=_ignored(dataset, protocol),
    )
    return {
        "protocol": protocol.name if exclude == "same_camera" else "any-camera",
        "mAP": scores.mean_ap,
        **{f"rank{k}": scores.rank(k) for k in RANKS},
        "scored": scores.scored,
        "skipped": scores.skipped,
        "cmc": scores.cmc[:50].tolist(),
    }


def _ignored(dataset: Dataset, protocol: Protocol) -> NDArray[np.bool_]:
    return np.isin(dataset.gallery, list(protocol.ignored))


def _report(results: list[dict[str, Any]], reranked: bool) -> dict[str, Any]:
    """The first protocol's figures, with all of them under "protocols" if there are several."""
    others = {"protocols": {result["protocol"]: result for result in results}} if len(results) > 1 else {}
    return {**results[0], "reranked": reranked, **others}


def score_distances(dataset: Dataset, distances: Any, exclude: str = "same_camera") -> dict[str, Any]:
    """`distances` has a row for each of `dataset.queries` and a column for each of `dataset.gallery`."""
    require_scorable(dataset, exclude)
    distances, wanted = as_array(distances), (len(dataset.queries), len(dataset.gallery))
    if distances.shape != wanted:
        raise ValueError(f"distances must have shape {wanted}, queries by gallery; got {distances.shape}")
    return _report([_score(dataset, protocol, distances, exclude) for protocol in dataset.protocols], False)


def score_features(
    dataset: Dataset, features: Any, exclude: str = "same_camera", reranked: bool = False
) -> dict[str, Any]:
    """`features` has a row for each of `dataset.test`, and is compared by cosine distance."""
    require_scorable(dataset, exclude)
    features = as_array(features)
    if features.shape[:1] != (len(dataset.test),):
        raise ValueError(f"features needs {len(dataset.test)} rows, one per test tracklet; got shape {features.shape}")
    query, gallery = features[list(dataset.queries)], features[list(dataset.gallery)]
    if not reranked:
        return score_distances(dataset, cosine_distances(query, gallery), exclude)

    # Ignored items must not serve as neighbours, so each distinct gallery is re-ranked by itself.
    by_gallery: dict[frozenset[int], NDArray[np.float32]] = {}
    for protocol in dataset.protocols:
        if protocol.ignored not in by_gallery:
            kept = ~_ignored(dataset, protocol)
            result = rerank(query, gallery[kept])
            by_gallery[protocol.ignored] = np.zeros((len(query), len(gallery)), np.float32)
            by_gallery[protocol.ignored][:, kept] = result
    return _report([_score(dataset, p, by_gallery[p.ignored], exclude) for p in dataset.protocols], True)
