"""Queries that are pictures, and are embedded as a gallery was."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from apmg_fast.data import Tracklet, read_dataset
from apmg_fast.data.images import open_image
from apmg_fast.data.reading.tree import is_photo, read_photos
from apmg_fast.retrieval.description import describe
from apmg_fast.retrieval.embedder import Embedder
from apmg_fast.retrieval.embeddings import SCHEMA, Embeddings, Source, label_table, with_source, write_embeddings
from apmg_fast.retrieval.evaluation import embed_tracklets
from apmg_fast.text import label

_log = logging.getLogger(__name__)


def _recognise(rows: list[dict[str, Any]], sources: list[Source], gallery: Embeddings) -> None:
    """A query that is in the gallery takes its labels from there, since a bare folder has none."""
    keys = pa.array([row["key"] for row in rows], SCHEMA.field("key").type)
    places = pc.indices_nonzero(pc.is_in(gallery.column("key"), keys)).to_pylist()
    by_key = {gallery.column("key")[place].as_py(): place for place in places}
    for row in rows:
        if (place := by_key.get(row["key"])) is not None:
            row |= {name: gallery.column(name)[place].as_py() for name in SCHEMA.names}
            row["source"] += len(sources)
    sources += gallery.sources if by_key else []


class Photos(Embeddings):
    """The photos among `paths` are one query, and so is each tracklet of each folder. No file of theirs is left."""

    def __init__(self, paths: Sequence[Path], embedder: Embedder, galleries: Sequence[Embeddings]) -> None:
        photos = list(filter(is_photo, paths))
        datasets = {photos[0]: read_photos(photos)} if photos else {}
        datasets |= {path: read_dataset(path) for path in paths if path not in photos}
        for photo in photos:
            if (image := open_image(photo)).width > image.height:
                _log.warning("%s is wider than it is tall; a query should be cropped to one person", photo)
        self.tracklets: list[Tracklet] = []
        tables, sources = [], []
        for index, (path, dataset) in enumerate(datasets.items()):
            tracklets, table, source = describe(path, dataset, "all", 0, embedder.site, embedder.sampling)
            if path not in photos:  # as it was given, since many folders have one name
                names = [path] if len(tracklets) == 1 else [path / tracklet.name for tracklet in tracklets]
                table = label_table(table.to_pydict() | {"name": [label(str(name)) for name in names]})
            self.tracklets += tracklets
            tables.append(with_source(table, index))
            sources.append(source)
        rows = pa.concat_tables(tables).to_pylist()
        for gallery in reversed(galleries):
            _recognise(rows, sources, gallery)
        table, origin = pa.Table.from_pylist(rows, SCHEMA), galleries[0].origin
        vectors = embed_tracklets(embedder, self.tracklets, table["model_camera"].to_pylist(), progress=True)
        with tempfile.TemporaryDirectory() as folder:
            write_embeddings(file := Path(folder, "queries"), origin, sources, table, vectors.shape[1], [vectors])
            super().__init__(file)
        self.path = paths[0]
