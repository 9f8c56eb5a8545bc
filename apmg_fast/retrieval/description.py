"""All that a file of embeddings records of a data set, besides the vectors."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from apmg_fast.data import Dataset, Tracklet
from apmg_fast.data.content import CHUNK, Content, read_content, read_contents, require_present
from apmg_fast.data.provenance import provenance
from apmg_fast.data.reading.layouts import other_splits
from apmg_fast.data.site import Site
from apmg_fast.data.sketch import sketch
from apmg_fast.data.workers import each_tracklet
from apmg_fast.retrieval.clips import beyond_key
from apmg_fast.retrieval.embeddings import SCHEMA, Source, label_table
from apmg_fast.retrieval.settings import Sampling


class _Row(NamedTuple):
    content: Content
    beyond_key: Content | None
    provenance: dict[str, Any]


def _row(tracklet: Tracklet, sampling: Sampling) -> _Row:
    return _Row(read_content(tracklet), beyond_key(tracklet, sampling), provenance(tracklet))


def describe(
    data: Path, dataset: Dataset, part: str, split: int, site: Site, sampling: Sampling
) -> tuple[list[Tracklet], pa.Table, Source]:
    """The tracklets to embed of what `data` was read as, their table but for its column `source`, and that source."""
    tracklets = dataset.part(part)
    if not tracklets:
        raise ValueError(f"{data} has no {part} tracklets")
    rows = each_tracklet(functools.partial(_row, sampling=sampling), tracklets, "indexing", CHUNK)
    contents = {tracklet: row.content for tracklet, row in zip(tracklets, rows, strict=True)}
    require_present(contents.items())
    require_present((t, row.beyond_key) for t, row in zip(tracklets, rows, strict=True) if row.beyond_key)
    # The other parts only help to tell which data set and cameras these are, and their first frames do for that.
    others = [tracklet for tracklet in [*dataset.tracklets, *other_splits(data)] if tracklet not in contents]
    contents |= read_contents(others, (0,))
    known = site.recognise(contents) or {}
    columns = {name: [row.provenance.get(name) for row in rows] for name in SCHEMA.names} | {
        "name": [tracklet.name for tracklet in tracklets],
        "identity": [tracklet.identity for tracklet in tracklets],
        "camera": [tracklet.camera for tracklet in tracklets],
        "frames": list(map(len, tracklets)),
        "key": [row.content.key for row in rows],
        "clip_key": [row.beyond_key and row.beyond_key.key for row in rows],
        "model_camera": [known.get(tracklet.camera or "") for tracklet in tracklets],
    }
    return tracklets, label_table(columns), Source(str(data.resolve()), split, sketch(contents))
