"""Files of embeddings, with their tracklets' names and what made them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from apmg_fast import archive


@dataclass(frozen=True)
class Origin:
    checkpoint: str
    checkpoint_sha256: str
    data: str
    split: int
    sampling: dict[str, Any]


@dataclass(frozen=True)
class Embeddings:
    """A file's labels. The vectors stay on disk until `rows` is asked for some."""

    path: Path
    origin: Origin
    names: list[str]
    identities: list[str | None]
    cameras: list[str | None]

    def __len__(self) -> int:
        return len(self.names)

    def rows(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        # Opened for each call, so that the mapped pages do not pile up in this process.
        with archive.opened(self.path, "embeddings", "np") as (file, _):
            return file.get_slice("embeddings")[start : len(self) if stop is None else min(stop, len(self))]

    def write(self, vectors: NDArray[np.float32]) -> None:
        labels = {"names": self.names, "identities": self.identities, "cameras": self.cameras}
        header = {"origin": dataclasses.asdict(self.origin), **labels}
        archive.write(self.path, "embeddings", {"embeddings": vectors}, header, save_file)


def read_embeddings(path: Path | str) -> Embeddings:
    with archive.opened(Path(path), "embeddings", "np") as (_, header):
        return Embeddings(
            Path(path), Origin(**header["origin"]), header["names"], header["identities"], header["cameras"]
        )
