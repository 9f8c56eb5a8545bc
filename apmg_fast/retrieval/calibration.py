"""Calibrate a search on the tracklets of its galleries that are known to be strangers to each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from apmg_fast.data.together import COLUMNS, Appearances
from apmg_fast.metrics.open_set import Calibration, calibrate, rescaled, sample
from apmg_fast.metrics.ranking import encode
from apmg_fast.retrieval.cameras import Centres
from apmg_fast.retrieval.embeddings import Embeddings
from apmg_fast.retrieval.relations import Relations

# Embeds some of the galleries' rows as the queries were, if it can.
StandIns = Callable[[list[tuple[Embeddings, int]]], NDArray[np.float32] | None]
_STAND_INS = 32


def _pieces(relations: Relations, runs: list[range]) -> Iterator[tuple[Embeddings, slice]]:
    """Runs of items, as rows of the galleries."""
    for run in runs:
        for gallery, first in zip(relations.galleries, relations.starts, strict=False):
            if rows := range(max(run.start - first, 0), min(run.stop - first, len(gallery))):
                yield gallery, slice(rows.start, rows.stop)


def _people(groups: list[int], identities: list[Any], tracks: list[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """A number for each tracklet's person, and whether a label vouches that other numbers are other people.

    An import makes each track an identity, though its person may return. So there a label needs two tracks.
    """
    names, seen = list(zip(groups, identities, strict=True)), {}  # type: ignore[var-annotated]
    for name, track in zip(names, tracks, strict=True):
        seen.setdefault(name, set()).add(track)
    labelled = [name[1] is not None and (len(seen[name]) > 1 or (None, None) in seen[name]) for name in names]
    people = [name if vouched else track for name, track, vouched in zip(names, tracks, labelled, strict=True)]
    return encode(people, [])[0], np.array(labelled)


def calibrate_search(
    relations: Relations, centres: Centres, false_accepts: float, stand_ins: StandIns | None
) -> Calibration:
    runs = sample(relations.starts[-1])
    items, pieces = np.concatenate(runs), list(_pieces(relations, runs))
    fresh = ~relations.repeated[items]
    vectors = centres.of_items(np.concatenate([file.rows(rows.start, rows.stop) for file, rows in pieces]), items)
    items, vectors = items[fresh], vectors[fresh]

    def column(name: str) -> list[Any]:
        chunks = [chunk for file, rows in pieces for chunk in file.column(name)[rows].chunks]
        return pa.chunked_array(chunks).filter(fresh).to_pylist()

    imported = any(file.has_tracks for file in relations.galleries)
    where = {name: column(name) if imported else [None] * len(items) for name in COLUMNS}
    groups, cameras = relations.groups[1][items], relations.cameras[1][items]
    tracks = list(zip(where["video_id"], where["track"], strict=True))
    people, labelled = _people(groups.tolist(), column("identity"), tracks)
    keys = encode([key or index for index, key in enumerate(column("key"))], [])[0]
    appearances = Appearances(**where)
    across = relations.other_cameras and len(np.unique(cameras[labelled])) > 1

    def comparable(ones: NDArray[Any], others: NDArray[Any]) -> NDArray[np.bool_]:
        known = labelled[ones] & labelled[others] & (groups[ones] == groups[others])
        if across:
            known &= cameras[ones] != cameras[others]
        return (known | appearances.together(ones, others)) & (keys[ones] != keys[others])

    calibration = calibrate(vectors, people, comparable, relations.most_candidates(), false_accepts)
    if calibration.threshold is None or stand_ins is None:
        return calibration
    rows = np.random.default_rng(0).permutation(len(items))[:_STAND_INS]
    photos = stand_ins([(relations.galleries[index], row) for index, row in map(relations.place, items[rows].tolist())])
    if photos is None:
        return calibration
    threshold = rescaled(calibration.threshold, vectors, people, rows, centres.of_photos(photos))
    return calibration._replace(threshold=threshold, kept=None)
