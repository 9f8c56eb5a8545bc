"""From raw frames to embeddings."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from apmg_fast.data.batches.loading import Clips, decode
from apmg_fast.data.batches.sampling import evaluation_clips
from apmg_fast.data.images import Frame
from apmg_fast.data.listing import entries
from apmg_fast.data.records import Tracklet
from apmg_fast.devices import pick_device, pick_dtype
from apmg_fast.graphs import Replayed
from apmg_fast.metrics.distances import as_array
from apmg_fast.models.checkpoint import Checkpoint, load_checkpoint
from apmg_fast.retrieval.settings import Machine, Sampling
from apmg_fast.settings import require_known

Source = Tracklet | str | os.PathLike[str] | Sequence[Frame] | NDArray[Any] | Tensor

_BATCHES_BEFORE_A_GRAPH = 8  # so that a short job does not pay for a capture


class _Batch(NamedTuple):
    owners: list[int]  # for each clip, its tracklet
    distinct: list[int]  # as `VideoModel.forward` takes them


def _frames(source: Source) -> Any:
    """Something with a length and frames by index."""
    if isinstance(source, str | os.PathLike):
        if not Path(source).is_dir():
            raise ValueError(f"{source} is not a folder; a tracklet is a folder of frames, or a list or array of them")
        return Tracklet(str(source), None, None, str(source), entries(Path(source))[1])
    frames = as_array(source) if isinstance(source, Tensor) else source
    if isinstance(frames, np.ndarray) and frames.ndim != 4:
        raise ValueError(
            f"a tracklet array must be (frames, height, width, 3), got {frames.shape}; pass a list of them"
        )
    if not len(frames):
        raise ValueError("a tracklet needs at least one frame")
    return frames


class Embedder(nn.Module):
    """A frozen model with its own frame size, normalisation and test sampling."""

    def __init__(self, checkpoint: Checkpoint, sampling: Sampling, machine: Machine) -> None:
        super().__init__()
        self.site, self.settings, self.sampling, self.machine = checkpoint.site, checkpoint.settings, sampling, machine
        device = pick_device(machine.device)
        self.dtype = pick_dtype(machine.precision, device, training=False)
        self.model = checkpoint.model.freeze(self.dtype)
        self.to(device).eval()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def has_cameras(self) -> bool:
        return bool(self.model.config.values().get("cameras"))

    def forward(self, frames: Tensor, cameras: Tensor | None = None, distinct: Tensor | None = None) -> Tensor:
        """uint8 RGB clips (B, T, height, width, 3) and camera indices (B,) -> unit vectors (B, D).

        `distinct` is as in `VideoModel.forward`.
        """
        if frames.dtype != torch.uint8 or frames.ndim != 5 or frames.shape[-1] != 3:
            raise ValueError(
                f"frames must be uint8 (B, T, height, width, 3), got {frames.dtype} {tuple(frames.shape)}; "
                "for normalised video, call .model"
            )
        features = self.model(frames.movedim(-1, 2), cameras, None, distinct).float()
        if self.sampling.test_flip:
            features = features + self.model(frames.flip(3).movedim(-1, 2), cameras, None, distinct)
        return F.normalize(features.flatten(1))

    def camera_indices(self, cameras: Sequence[str | None]) -> Tensor:
        """Names from `site.cameras` as embedding rows; any other is -1, the neutral embedding."""
        return torch.tensor(self.site.camera_indices(cameras), dtype=torch.int64)

    def _requests(self, tracklets: Sequence[Source]) -> Iterator[tuple[Clips, _Batch]]:
        """Batches of clips with up to `batch_frames` distinct frames."""
        length, batch = self.sampling.test_frames, _Batch([], [])
        clips: list[list[Frame]] = []
        for owner, source in enumerate(tracklets):
            frames = _frames(source)
            frame = frames.path if isinstance(frames, Tracklet) else frames.__getitem__
            for indices in evaluation_clips(len(frames), length, self.sampling.sampling):
                own = {index: frame(index) for index in indices}
                if clips and len(batch.distinct) + len(own) > self.machine.batch_frames:
                    yield clips, batch
                    clips, batch = [], _Batch([], [])
                batch.owners.append(owner)
                batch.distinct.extend(len(clips) * length + indices.index(index) for index in own)
                clips.append([own[index] for index in indices])
        yield clips, batch

    def _features(self, batches: Iterator[tuple[Tensor, _Batch]], rows: Tensor) -> Iterator[tuple[Tensor, list[int]]]:
        """Each batch's embeddings on the host. A GPU has the next batch queued before one is waited for."""
        compute = Replayed(self, self, self.device, _BATCHES_BEFORE_A_GRAPH)
        queue: collections.deque[tuple[Tensor, list[int], torch.cuda.Event | None]] = collections.deque()

        def oldest() -> tuple[Tensor, list[int]]:
            features, owners, arrived = queue.popleft()
            if arrived is not None:
                arrived.synchronize()
            return features, owners

        for frames, (owners, distinct) in batches:
            repeats = [torch.tensor(distinct)] if len(distinct) < frames.shape[:2].numel() else []
            features = compute(frames, rows[owners], *repeats).to("cpu", non_blocking=frames.is_cuda)
            queue.append(
                (features, owners, torch.cuda.current_stream(self.device).record_event() if frames.is_cuda else None)
            )
            if len(queue) > 1:
                yield oldest()
        while queue:
            yield oldest()

    @torch.no_grad()
    def embed(
        self, tracklets: Sequence[Source], cameras: Sequence[str | None] | None = None, *, progress: bool = False
    ) -> NDArray[np.float32]:
        """One unit vector for each tracklet, (len(tracklets), D).

        A tracklet is a folder of frames, a list of image paths or uint8 RGB arrays of any sizes, an
        array (frames, height, width, 3), or a `Tracklet`. Give `cameras`, names from `site.cameras`,
        only for tracklets from the very cameras that the model was trained on.
        """
        if isinstance(tracklets, str | os.PathLike) or not len(tracklets):
            raise ValueError("embed takes a list of one or more tracklets")
        if cameras is not None and len(cameras) != len(tracklets):
            raise ValueError(f"cameras has {len(cameras)} names for {len(tracklets)} tracklets")
        rows = self.camera_indices([None] * len(tracklets) if cameras is None else cameras)
        config, sums = self.model.config, torch.empty(0)
        batches = decode(self._requests(tracklets), config.height, config.width, self.device, self.machine.workers)
        bar = tqdm(
            total=len(tracklets), desc="embedding", unit="tracklet", leave=False, disable=None if progress else True
        )
        with contextlib.closing(batches), bar:
            for features, owners in self._features(batches, rows):
                index = torch.tensor(owners)
                if not len(sums):
                    sums = torch.zeros(len(tracklets), features.shape[1])
                sums.index_add_(0, index, features)
                bar.update(owners[-1] + 1 - bar.n)
        return F.normalize(sums, out=sums).numpy()


def load(checkpoint: str | os.PathLike[str], **settings: Any) -> Embedder:
    """Open a checkpoint, or a run's folder, for inference. It needs no network.

    `settings` are the fields of `Sampling`, which default to the checkpoint's, and of `Machine`.
    """
    require_known(settings, Sampling.names() + Machine.names(), "load")
    machine = Machine.pick(settings)
    saved = load_checkpoint(Path(checkpoint), machine.backend)
    return Embedder(saved, Sampling.pick({**saved.settings, **settings}), machine)
