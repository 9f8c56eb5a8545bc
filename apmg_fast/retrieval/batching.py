"""From tracklets in any form to batches of clips for the decoder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from apmg_fast.data.batches.loading import Clips
from apmg_fast.data.batches.sampling import evaluation_clips
from apmg_fast.data.images import Frame
from apmg_fast.data.listing import entries
from apmg_fast.data.records import Tracklet
from apmg_fast.metrics.distances import as_array
from apmg_fast.retrieval.settings import Sampling

Source = Tracklet | str | os.PathLike[str] | Sequence[Frame | Tensor] | NDArray[Any] | Tensor | Image.Image

_MOST_WITH_REPEATS = 4  # times a batch's distinct frames: repeats still take memory, up to the end of CAP


class Batch(NamedTuple):
    owners: list[int]  # for each clip, its tracklet
    distinct: list[int]  # as `VideoModel.forward` takes them


def _frames(source: Source) -> Any:
    """Something with a length and frames by index."""
    if isinstance(source, str | os.PathLike):
        if not Path(source).is_dir():
            raise ValueError(f"{source} is not a folder; a tracklet is a folder of frames, or a list or array of them")
        return Tracklet(str(source), None, None, str(source), entries(Path(source))[1])
    if isinstance(source, Image.Image):
        return [source]
    if isinstance(source, np.ndarray | Tensor) and source.ndim != 4:
        raise ValueError(
            f"a tracklet array must be (frames, height, width, 3), got {tuple(source.shape)}; pass a list of them"
        )
    if not len(source):
        raise ValueError("a tracklet needs at least one frame")
    return source


def channels_last(frame: Tensor) -> Tensor:
    """torchvision's decoders put them first."""
    return frame.movedim(0, -1) if frame.ndim == 3 and frame.shape[0] == 3 != frame.shape[2] else frame


def _frame(frames: Any, index: int) -> Frame:
    frame = frames.path(index) if isinstance(frames, Tracklet) else frames[index]
    return as_array(channels_last(frame)) if isinstance(frame, Tensor) else frame


def requests(tracklets: Sequence[Source], sampling: Sampling, size: int) -> Iterator[tuple[Clips, Batch]]:
    """Batches of one clip or more, with up to `size` distinct frames."""
    length, batch = sampling.test_frames, Batch([], [])
    clips: list[list[Frame]] = []
    for owner, source in enumerate(tracklets):
        frames = _frames(source)
        for indices in evaluation_clips(len(frames), length, sampling.sampling):
            own = {index: _frame(frames, index) for index in dict.fromkeys(indices)}
            if clips and (len(batch.distinct) + len(own) > size or len(clips) * length >= _MOST_WITH_REPEATS * size):
                yield clips, batch
                clips, batch = [], Batch([], [])
            batch.owners.append(owner)
            batch.distinct.extend(len(clips) * length + indices.index(index) for index in own)
            clips.append([own[index] for index in indices])
    yield clips, batch
