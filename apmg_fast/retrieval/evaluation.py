"""Embed a data set's test split, on all ranks, and score it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apmg_fast import ranks
from apmg_fast.data.records import Dataset, Tracklet
from apmg_fast.data.site import Site
from apmg_fast.metrics.protocols import require_scorable, score_features
from apmg_fast.retrieval.embedder import Embedder
from apmg_fast.retrieval.settings import Scoring

# The mean squared distance of unit embeddings from their centre, below which they are one point.
COLLAPSED = 1e-7


def embed_tracklets(embedder: Embedder, tracklets: Sequence[Tracklet], known: Sequence[str]) -> NDArray[np.float32]:
    """Each rank embeds its own share; only the `known` cameras get their embeddings."""
    share = [tracklets[index] for index in np.array_split(range(len(tracklets)), ranks.count())[ranks.index()]]
    cameras = [tracklet.camera if tracklet.camera in known else None for tracklet in share]
    shares = ranks.gather_objects(embedder.embed(share, cameras, progress=ranks.is_first()) if share else None)
    filled = [rows for rows in shares if rows is not None]
    return filled[0] if len(filled) == 1 else np.concatenate(filled)


def _without_trained_identities(dataset: Dataset, site: Site) -> Dataset:
    trained = site.trained_on(dataset.test)
    if not any(trained):
        return dataset
    if dataset.splits > 1:
        raise ValueError("the model was trained on people in this split's test set; score it on its own --split")
    if not dataset.unsplit:
        note = f"{sum(trained)} test tracklets bear a training identity's name; if it is theirs, scores are inflated."
        return dataclasses.replace(dataset, notes=(*dataset.notes, note))
    unseen = [tracklet for tracklet, seen in zip(dataset.test, trained, strict=True) if not seen]
    note = f"Left out {sum(trained)} tracklets of identities that the model was trained on."
    return dataclasses.replace(dataset.testing_on(unseen), notes=(*dataset.notes, note))


def evaluate_dataset(
    embedder: Embedder, dataset: Dataset, scoring: Scoring, known: Sequence[str] | None = None
) -> dict[str, Any]:
    """The contents of metrics.json. `known` cameras default to those that the model recognises in `dataset`."""
    if known is None:
        known = embedder.site.recognised(dataset.tracklets)
        if known:
            dataset = _without_trained_identities(dataset, embedder.site)
    require_scorable(dataset, scoring.exclude)
    features = embed_tracklets(embedder, dataset.test, known)
    if features.var(0).sum() < COLLAPSED:
        raise ValueError("all test embeddings are the same point, so no ranking exists: the model has collapsed")
    return {
        **score_features(dataset, features, scoring.exclude, scoring.rerank),
        "model": embedder.model.name,
        "layout": dataset.layout,
        **embedder.sampling.values(),
        "known_cameras": [camera for camera in known if camera],
        "notes": list(dataset.notes),
    }
