"""Find the very model and frames that a stored embedding was made from."""

from __future__ import annotations

import copy
import functools
import logging
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apmg_fast.data import Tracklet, read_dataset
from apmg_fast.data.batches.sampling import even_frames
from apmg_fast.data.content import read_content, read_contents
from apmg_fast.data.reading.layouts import location
from apmg_fast.models.checkpoint import fingerprint
from apmg_fast.retrieval.clips import beyond_key
from apmg_fast.retrieval.embedder import Embedder, load
from apmg_fast.retrieval.embeddings import Embeddings
from apmg_fast.retrieval.photos import Photos
from apmg_fast.retrieval.settings import Sampling

_log = logging.getLogger(__name__)

# Format version 1 has no keys, so there the frames are embedded again. This leaves room for half precision.
_SAME_FRAMES = 0.999


def original_model(file: Embeddings, checkpoint: Path, **machine: Any) -> Embedder:
    """`checkpoint`, which must be the one that made `file`, with that file's test clips."""
    if not checkpoint.exists() or fingerprint(checkpoint) != file.origin.checkpoint_sha256:
        raise ValueError(f"{checkpoint} is not the checkpoint that made {file.path}; name that one with --checkpoint")
    if not file.has_keys:  # its frames are known by their embeddings alone
        machine = {"precision": "fp32", **machine}
    return load(checkpoint, **Sampling.pick(file.origin.sampling).values(), **machine)


class _Data:
    """A data set as it is now."""

    def __init__(self, path: str, split: int, embedder: Embedder) -> None:
        self.tracklets, self.site = read_dataset(path, split).tracklets, embedder.site
        self.by_name = {tracklet.name: tracklet for tracklet in self.tracklets}

    @functools.cached_property
    def by_key(self) -> dict[str, Tracklet]:
        return {content.key: tracklet for tracklet, content in read_contents(self.tracklets).items()}

    @functools.cached_property
    def cameras(self) -> dict[str, str]:
        return self.site.recognise(read_contents(self.tracklets, (0,))) or {}


class Originals:
    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        self._data = functools.cache(functools.partial(_Data, embedder=embedder))

    def embedder_of(self, file: Embeddings) -> Embedder:
        """The same model, with the test clips that `file` was made with."""
        embedder = copy.copy(self.embedder)
        embedder.sampling = Sampling.pick(file.origin.sampling)
        return embedder

    def find(self, file: Embeddings, row: int) -> tuple[Tracklet, str | None]:
        """A row's tracklet, even if it was renamed, and the model's camera for it. Other frames are an error."""
        columns = ("name", "source", "key", "clip_key", "model_camera")
        name, index, key, clip_key, camera = (file.column(column)[row].as_py() for column in columns)
        if isinstance(file, Photos):
            return file.tracklets[row], camera
        source, embedder = file.sources[index], self.embedder_of(file)
        if not location(source.data).exists():
            raise FileNotFoundError(f"the frames of {name} in {file.path} were in {source.data}, which is gone")
        data = self._data(source.data, source.split)
        named = tracklet = data.by_name.get(name)
        if file.has_keys:
            if tracklet is None or read_content(tracklet).key != key:
                tracklet = data.by_key.get(key)
            if tracklet is not None:
                others = beyond_key(tracklet, embedder.sampling)
                if (others and others.key) == clip_key:
                    return tracklet, camera
        elif tracklet is not None:
            camera = data.cameras.get(tracklet.camera or "")
            if embedder.embed([tracklet], [camera])[0] @ file.rows(row, row + 1)[0] >= _SAME_FRAMES:
                return tracklet, camera
        change = "is no longer in" if named is None else "has changed in"
        raise ValueError(
            f"tracklet {name} {change} {source.data} since {file.path} was made, so its frames cannot be shown; "
            "embed the data again, or search without --report"
        )

    def stand_ins(self, photos: Photos, places: list[tuple[Embeddings, int]]) -> NDArray[np.float32] | None:
        """Galleries' rows, embedded from as few frames as `photos` have, and with no camera. None if those are whole
        clips, or the frames are gone."""
        count = max(map(len, photos.tracklets))
        if count >= self.embedder.sampling.test_frames or photos.column("camera").null_count < len(photos):
            return None
        try:
            tracklets = [self.find(*place)[0] for place in places]
        except (ValueError, OSError):
            _log.warning(
                "the gallery's frames have moved or changed since `embed`, so the threshold is the one for tracklets, "
                "which photos seldom reach"
            )
            return None
        return self.embedder.embed([list(map(t.path, even_frames(len(t), min(count, len(t))))) for t in tracklets])
