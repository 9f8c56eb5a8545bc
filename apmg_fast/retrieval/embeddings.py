"""Files of embeddings: the vectors, a Parquet table of their tracklets, and what made them."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from apmg_fast import archive
from apmg_fast.data.sketch import Sketch
from apmg_fast.files import interpreting
from apmg_fast.retrieval.vectors import fault, unsound
from apmg_fast.text import label

SCHEMA = pa.schema(
    {
        "name": pa.large_string(),
        "identity": pa.large_string(),
        "camera": pa.large_string(),
        "key": pa.large_string(),
        "frames": pa.int64(),
        "video": pa.large_string(),
        "video_id": pa.large_string(),
        "track": pa.uint64(),
        "first_frame": pa.int64(),
        "last_frame": pa.int64(),
        "fps": pa.float64(),
        "source": pa.int32(),  # an index into the file's sources
        "model_camera": pa.large_string(),  # whose embedding the model used; none is the neutral one
        "clip_key": pa.large_string(),  # of the embedded frames that `key` does not cover, if there are any
    }
)
WHEREABOUTS = ("camera", "video", "track", "first_frame", "last_frame", "fps")
BLOCK = 8192  # rows in memory at once


@dataclass(frozen=True)
class Origin:
    checkpoint: str
    checkpoint_sha256: str
    sampling: dict[str, Any]


@dataclass(frozen=True)
class Source:
    """A data set as it was read. Format version 1 has no sketch."""

    data: str
    split: int = 0
    sketch: Sketch = field(default_factory=dict)

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Source:
        sketch = {name: list(map(str, marks)) for name, marks in value["sketch"].items()}
        return cls(os.fspath(value["data"]), int(value["split"]), sketch)


def label_table(columns: Mapping[str, Any]) -> pa.Table:
    """All of SCHEMA's columns, of which those not given are empty."""
    count = len(columns["name"])
    return pa.table({name: columns.get(name, pa.nulls(count)) for name in SCHEMA.names}, SCHEMA)


def with_source(table: pa.Table, index: int) -> pa.Table:
    return table.set_column(SCHEMA.names.index("source"), "source", pa.repeat(pa.scalar(index, "int32"), len(table)))


class Embeddings:
    """An open file, which stays as it was even if its path is replaced. Labels and vectors are read when asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: dict[str, pa.ChunkedArray] = {}
        with archive.opened(path, "embeddings", "np") as (file, header), interpreting(path):
            self._file = path.open("rb")
            weakref.finalize(self, self._file.close)
            self._start, vectors = archive.position(self._file, "embeddings"), file.get_slice("embeddings")
            if vectors.get_dtype() != "F32" or len(vectors.get_shape()) != 2 or 0 in vectors.get_shape():
                raise ValueError(f"its embeddings are {vectors.get_dtype()} of shape {vectors.get_shape()}")
            self._count, self.width = vectors.get_shape()
            self.has_keys, origin = header["format_version"] > 1, header["origin"]
            self.origin = Origin(os.fspath(origin["checkpoint"]), origin["checkpoint_sha256"], {**origin["sampling"]})
            counts = self._open(file) if self.has_keys else self._open_version_1(header)
            if counts != {self._count}:
                raise ValueError(f"it has {self._count:,} embeddings, but labels for {counts - {self._count}}")

    def _open(self, file: Any) -> set[int]:
        self.sources = list(map(Source.from_json, json.loads(file.get_tensor("sources").tobytes())))
        self._table = pq.ParquetFile(pa.BufferReader(file.get_tensor("tracklets")), page_checksum_verification=True)
        if not np.isin(self.column("source").unique(), range(len(self.sources))).all():
            raise ValueError(f"its tracklets name other sources than its {len(self.sources)}")
        return {self._table.metadata.num_rows}

    def _open_version_1(self, header: Mapping[str, Any]) -> set[int]:
        self.sources = [Source.from_json({**header["origin"], "sketch": {}})]
        lists = {"name": header["names"], "identity": header["identities"], "camera": header["cameras"]}
        counts = set(map(len, lists.values()))
        if counts == {self._count}:
            labels = {name: [text and label(text) for text in texts] for name, texts in lists.items()}
            table = label_table(labels | {"source": np.zeros(self._count, np.int32)})
            self._columns = dict(zip(table.column_names, table.columns, strict=True))
        return counts

    def __len__(self) -> int:
        return self._count

    def column(self, name: str) -> pa.ChunkedArray:
        """One of SCHEMA's."""
        kind = SCHEMA.field(name).type
        if name not in self._columns:
            try:
                self._columns[name] = self._table.read([name])[name].cast(kind)
            except (OSError, KeyError, pa.ArrowException) as error:
                raise ValueError(f"{self.path} is damaged: its column {name} cannot be read: {error}") from error
        return self._columns[name]

    @property
    def table(self) -> pa.Table:
        return label_table({name: self.column(name) for name in SCHEMA.names})

    def name(self, index: int) -> str:
        return self.column("name")[index].as_py()

    @functools.cached_property
    def has_tracks(self) -> bool:
        """Whether any tracklet was imported from a video."""
        return self.column("video_id").null_count < len(self)

    def whereabouts(self, index: int) -> dict[str, Any]:
        """A tracklet's camera, and where it was cut from."""
        known = WHEREABOUTS if self.has_tracks else ("camera",)
        return {name: self.column(name)[index].as_py() if name in known else None for name in WHEREABOUTS}

    @functools.cached_property
    def names(self) -> list[str]:
        return self.column("name").to_pylist()

    @functools.cached_property
    def identities(self) -> list[str | None]:
        return self.column("identity").to_pylist()

    @functools.cached_property
    def cameras(self) -> list[str | None]:
        return self.column("camera").to_pylist()

    def rows(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Unit vectors; a row that is not one is an error."""
        span = range(len(self))[start:stop]
        vectors = np.empty((len(span), self.width), np.float32)
        self._file.seek(self._start + span.start * self.width * vectors.itemsize)
        if self._file.readinto(vectors.reshape(-1).data) != vectors.nbytes:
            raise ValueError(f"{self.path} was cut short while it was open")
        for row in unsound(vectors):
            name = self.name(span[row])
            raise ValueError(f"{self.path} is broken: the embedding of {name} {fault(vectors[row])}; embed it again")
        return vectors

    @property
    def cached_rows(self) -> int:
        """The size of a block that stays in a CPU's cache."""
        return 2**21 // self.width + 1

    def blocks(self, size: int = BLOCK) -> Iterator[NDArray[np.float32]]:
        return (self.rows(start, start + size) for start in range(0, len(self), size))


def read_embeddings(path: Path | str) -> Embeddings:
    return Embeddings(Path(path))


def write_embeddings(
    path: Path,
    origin: Origin,
    sources: Sequence[Source],
    table: pa.Table,
    width: int,
    blocks: Iterable[NDArray[np.float32]],
) -> None:
    """`blocks` hold a vector for each of `table`'s rows, in order."""
    labels = pa.BufferOutputStream()
    pq.write_table(table, labels, compression="zstd", write_page_checksum=True)
    vectors = (np.ascontiguousarray(block, np.float32).data for block in blocks)
    tensors = {"embeddings": archive.Stream("F32", (len(table), width), 4 * len(table) * width, vectors)}
    described = json.dumps(list(map(dataclasses.asdict, sources))).encode()
    for name, data in [("tracklets", labels.getvalue()), ("sources", described)]:
        tensors[name] = archive.Stream("U8", (len(data),), len(data), [data])
    archive.write_streams(path, "embeddings", tensors, {"origin": dataclasses.asdict(origin)})
