"""Exact nearest neighbours by cosine, a block of each side at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from apmg_fast.retrieval.embeddings import Embeddings

_QUERY_BLOCK, _GALLERY_BLOCK = 4096, 8192


class Match(NamedTuple):
    """`hit` is None unless both have identities and the gallery has some other tracklet of the query's."""

    item: int
    similarity: float
    hit: bool | None


def _best(similarities: NDArray[Any], items: NDArray[Any], top: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The `top` highest of one query's candidates; ties keep the gallery's order."""
    if len(similarities) > top:
        kept = similarities >= np.partition(similarities, -top)[-top]
        similarities, items = similarities[kept], items[kept]
    order = np.lexsort((items, -similarities))[:top]
    return similarities[order], items[order]


def _positions(labels: list[Any]) -> dict[Any, list[int]]:
    positions: dict[Any, list[int]] = {}
    for index, label in enumerate(labels):
        positions.setdefault(label, []).append(index)
    return positions


def _matches(queries: Embeddings, gallery: Embeddings, top: int, other_cameras: bool) -> Iterator[list[Match]]:
    same_data = queries.origin.data == gallery.origin.data
    by_name, by_identity = _positions(gallery.names if same_data else []), _positions(gallery.identities)
    codes = {camera: code for code, camera in enumerate(set(gallery.cameras) | set(queries.cameras))}
    cameras = np.array([codes[camera] for camera in gallery.cameras])

    def allowed(query: int, items: NDArray[Any]) -> NDArray[Any]:
        mask = items != by_name.get(queries.names[query], [-1])[0]
        if other_cameras and queries.cameras[query] is not None:
            mask &= cameras[items] != codes[queries.cameras[query]]
        return mask

    for first in range(0, len(queries), _QUERY_BLOCK):
        vectors = queries.rows(first, first + _QUERY_BLOCK)
        best = [(np.empty(0, np.float32), np.empty(0, np.int64))] * len(vectors)
        for start in range(0, len(gallery), _GALLERY_BLOCK):
            for row, similarities in enumerate(vectors @ gallery.rows(start, start + _GALLERY_BLOCK).T):
                kept, items = best[row]
                found = np.flatnonzero(similarities > (kept[-1] if len(kept) == top else -np.inf))
                found = found[allowed(first + row, found + start)]
                if len(found):
                    best[row] = _best(
                        np.concatenate([kept, similarities[found]]), np.concatenate([items, found + start]), top
                    )
        for query, (kept, items) in enumerate(best, first):
            identity = queries.identities[query]
            judged = identity is not None and allowed(query, np.array(by_identity.get(identity, []), np.int64)).any()
            yield [
                Match(item, similarity, other == identity if judged and (other := gallery.identities[item]) else None)
                for item, similarity in zip(items.tolist(), kept.tolist(), strict=True)
            ]


def search(
    queries: Embeddings, gallery: Embeddings, top: int = 10, other_cameras: bool = False
) -> Iterator[list[Match]]:
    """Each query's best matches, best first. A tracklet never matches itself."""
    if queries.origin.checkpoint_sha256 != gallery.origin.checkpoint_sha256:
        raise ValueError(
            f"{queries.path} and {gallery.path} were made by different checkpoints, so their embeddings cannot be "
            "compared; embed both with one"
        )
    if top < 1:
        raise ValueError(f"top must be at least 1, got {top}")
    return _matches(queries, gallery, top, other_cameras)
