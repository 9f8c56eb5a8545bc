"""Score a data set's test split under each of its protocols."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apmg_fast.data.content import Contents, keys
from apmg_fast.data.records import Dataset
from apmg_fast.metrics.distances import as_array, require_pairs, unit_distances, unit_rows
from apmg_fast.metrics.intervals import by_identity, interval
from apmg_fast.metrics.ranking import Codes, Tally, as_matrix, encode
from apmg_fast.metrics.reranking import rerank

RANKS = (1, 5, 10, 20)
_BLOCK = 1 << 25  # distances held at once


def _keys(dataset: Dataset, contents: Contents | None) -> list[str]:
    """Equal for test tracklets that are the same one."""
    if contents is None or dataset.has_own_protocols:
        return [f"{index} {tracklet.name}" for index, tracklet in enumerate(dataset.test)]
    return keys(dataset.test, contents)


def require_scorable(dataset: Dataset, exclude: str, reranked: bool = False, contents: Contents | None = None) -> None:
    """Explain, before any work, why `dataset` cannot be scored."""
    if not dataset.queries or not dataset.gallery:
        raise ValueError(f"{dataset.root} has nothing to score: it needs a test split, or query and gallery splits")
    if unlabelled := [tracklet.name for tracklet in dataset.test if tracklet.identity is None]:
        raise ValueError(
            f"scoring needs identities, and {len(unlabelled)} tracklets have none, such as {unlabelled[0]}"
        )
    if exclude == "self" and dataset.has_own_protocols and dataset.queries != dataset.gallery:
        raise ValueError(f"{dataset.layout}'s protocols fix what is excluded; leave out --exclude self")
    if reranked:
        require_pairs(len(dataset.queries), len(dataset.gallery), "score without --rerank, or with fewer queries")
    same = _keys(dataset, contents)
    seen: dict[str | None, list[int]] = {}
    for index in dataset.gallery:
        seen.setdefault(dataset.test[index].identity, []).append(index)

    def pairs() -> Iterator[tuple[int, int]]:
        for query in dataset.queries:
            yield from (
                (query, item) for item in seen.get(dataset.test[query].identity, ()) if same[item] != same[query]
            )

    if not any(pairs()):
        raise ValueError(f"no query in {dataset.root} has another tracklet of its identity in the gallery")
    if exclude == "same_camera" and all(dataset.test[q].camera == dataset.test[g].camera for q, g in pairs()):
        raise ValueError(
            f"each identity scored in {dataset.root} is seen by one camera only, and matches from the query's own "
            "camera do not count. To score within a camera, add --exclude self"
        )


def _tallies(dataset: Dataset, exclude: str, contents: Contents | None) -> list[Tally]:
    def codes(labels: Sequence[Any]) -> Codes:
        return encode([labels[index] for index in dataset.queries], [labels[index] for index in dataset.gallery])

    ids = codes([tracklet.identity for tracklet in dataset.test])
    cameras = codes([tracklet.camera for tracklet in dataset.test]) if exclude == "same_camera" else None
    same = codes(_keys(dataset, contents))
    return [Tally(ids, cameras, same, p.ap, np.isin(dataset.gallery, list(p.ignored))) for p in dataset.protocols]


def _nameless(labels: Sequence[str | None], same: Sequence[str]) -> list[str]:
    """Each label as a digest of the tracklets that bear it, so that renaming and reordering change nothing."""
    bearers: dict[str | None, list[str]] = {}
    for label, key in zip(labels, same, strict=True):
        bearers.setdefault(label, []).append(key)
    digests = {label: _digest(sorted(group)) for label, group in bearers.items()}
    return [digests[label] for label in labels]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _report(
    dataset: Dataset, tallies: Sequence[Tally], exclude: str, reranked: bool, contents: Contents | None
) -> dict[str, Any]:
    """The first protocol's figures, with all of them under "protocols" if there are several. Two results with the
    same "test_set" and "protocol" have the same people, in the same order, under "by_identity"."""
    all_scores, same = [tally.scores() for tally in tallies], _keys(dataset, contents)
    people = _nameless([tracklet.identity for tracklet in dataset.test], same)
    cameras = _nameless([tracklet.camera for tracklet in dataset.test], same)
    sides = [sorted((same[i], people[i], cameras[i]) for i in side) for side in (dataset.queries, dataset.gallery)]
    tables = [
        by_identity([people[dataset.queries[i]] for i in t.scored], t.precisions, [not rank for rank in t.first_ranks])
        for t in tallies
    ]
    results = [
        {
            "protocol": protocol.name if exclude == "same_camera" else "any-camera",
            "mAP": scores.mean_ap,
            **{f"rank{k}": scores.rank(k) for k in RANKS},
            "interval": interval(table),
            "scored": scores.scored,
            "skipped": scores.skipped,
            "cmc": scores.cmc[:50].tolist(),
        }
        for protocol, scores, table in zip(dataset.protocols, all_scores, tables, strict=True)
    ]
    others = {"protocols": {result["protocol"]: result for result in results}} if len(results) > 1 else {}
    return {**results[0], "reranked": reranked, **others, "test_set": _digest(sides), "by_identity": tables[0]}


def score_distances(
    dataset: Dataset, distances: Any, exclude: str = "same_camera", contents: Contents | None = None
) -> dict[str, Any]:
    """`distances` has a row for each of `dataset.queries` and a column for each of `dataset.gallery`.
    With the test tracklets' `contents`, a query does not see a copy of itself either."""
    require_scorable(dataset, exclude, contents=contents)
    distances, wanted = as_array(distances), (len(dataset.queries), len(dataset.gallery))
    if distances.shape != wanted:
        raise ValueError(f"distances must have shape {wanted}, queries by gallery; got {distances.shape}")
    tallies = _tallies(dataset, exclude, contents)
    for tally in tallies:
        tally.add(as_matrix(distances))
    return _report(dataset, tallies, exclude, False, contents)


def score_features(
    dataset: Dataset,
    features: Any,
    exclude: str = "same_camera",
    reranked: bool = False,
    contents: Contents | None = None,
) -> dict[str, Any]:
    """Like `score_distances`. `features` has a row for each of `dataset.test`, and is compared by cosine distance."""
    require_scorable(dataset, exclude, reranked, contents)
    features = as_array(features)
    if features.shape[:1] != (len(dataset.test),):
        raise ValueError(f"features needs {len(dataset.test)} rows, one per test tracklet; got shape {features.shape}")
    query, gallery = features[list(dataset.queries)], features[list(dataset.gallery)]
    tallies = _tallies(dataset, exclude, contents)
    if not reranked:
        query, gallery = unit_rows(query, np.float64), unit_rows(gallery, np.float64)
        step = max(256, _BLOCK // len(gallery))
        for start in range(0, len(query), step):
            distances = unit_distances(query[start : start + step], gallery)
            for tally in tallies:
                tally.add(distances)
        return _report(dataset, tallies, exclude, False, contents)

    # Ignored items must not serve as neighbours, so each distinct gallery is re-ranked by itself.
    by_gallery: dict[frozenset[int], NDArray[np.float32]] = {}
    for protocol, tally in zip(dataset.protocols, tallies, strict=True):
        if protocol.ignored not in by_gallery:
            result = rerank(query, gallery[tally.kept])
            by_gallery[protocol.ignored] = np.zeros((len(query), len(gallery)), np.float32)
            by_gallery[protocol.ignored][:, tally.kept] = result
        tally.add(by_gallery[protocol.ignored])
    return _report(dataset, tallies, exclude, True, contents)
