"""Embeddings kept on disk as they are made, so that a job that stops loses none."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from apmg_fast.files import writing
from apmg_fast.retrieval.embeddings import BLOCK
from apmg_fast.retrieval.vectors import unsound

TAG = 16  # bytes
_SUFFIX = ".progress"


class Journal:
    """A hidden file beside `out`, of records that are only ever added: a vector, and a tag for what it was made from.

    `recipe` is a digest of the model and settings, so that a job never takes up another's vectors.
    """

    def __init__(self, out: Path, recipe: str, width: int) -> None:
        self.out, self.path = out, out.with_name(f".{out.name}.{recipe[:16]}{_SUFFIX}")
        self._record = np.dtype([("vector", np.float32, (width,)), ("tag", f"V{TAG}")])
        self._count = self.path.stat().st_size // self._record.itemsize if self.path.exists() else 0
        self._places: dict[bytes, int] = {}
        for start in range(0, self._count, BLOCK):
            records = self._map()[start : start + BLOCK]
            torn = set(unsound(records["vector"]).tolist())  # by a power cut
            self._places |= {tag: start + row for row, tag in enumerate(records["tag"].tolist()) if row not in torn}

    def _map(self) -> NDArray[np.void]:
        """Mapped anew for each block, so that the pages do not pile up in this process."""
        return np.memmap(self.path, self._record, "r", shape=self._count)

    def __contains__(self, tag: bytes) -> bool:
        return tag in self._places

    def add(self, tags: Sequence[bytes], vectors: NDArray[np.float32]) -> None:
        records = np.empty(len(tags), self._record)
        records["vector"], records["tag"] = vectors, np.frombuffer(b"".join(tags), f"V{TAG}")
        with writing(self.out), self.path.open("ab") as file:
            file.truncate(self._count * records.itemsize)  # a record that a kill cut short
            file.write(records.tobytes())
            file.flush()
            os.fsync(file.fileno())
        self._places.update(zip(tags, range(self._count, self._count + len(tags)), strict=True))
        self._count += len(tags)

    def blocks(self, tags: Sequence[bytes]) -> Iterator[NDArray[np.float32]]:
        for start in range(0, len(tags), BLOCK):
            yield self._map()["vector"][[self._places[tag] for tag in tags[start : start + BLOCK]]]

    def discard(self) -> None:
        """Remove it, and those of jobs for the same file that were given up."""
        for path in self.out.parent.glob(f".{glob.escape(self.out.name)}.{'?' * 16}{_SUFFIX}"):
            path.unlink()
