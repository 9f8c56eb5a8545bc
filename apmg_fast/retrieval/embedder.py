"""From raw frames to embeddings."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from apmg_fast.data.batches.loading import decode
from apmg_fast.data.images import Frame, as_image, require_pixels
from apmg_fast.devices import pick_device, pick_dtype, wide_dtype
from apmg_fast.graphs import Replayed
from apmg_fast.models.base import VideoModel
from apmg_fast.models.checkpoint import Checkpoint, load_checkpoint
from apmg_fast.models.config import APMGConfig
from apmg_fast.ops.arguments import require_choice
from apmg_fast.retrieval.batching import Batch, Source, channels_last, requests
from apmg_fast.retrieval.boxes import corners_within, crops
from apmg_fast.retrieval.settings import Machine, Sampling
from apmg_fast.settings import require_known

_BATCHES_BEFORE_A_GRAPH = 8  # so that a short job does not pay for a capture
_CHECKED_CLIPS = 4  # an int8 embedder's first, which the full model embeds too
LEAST_INT8_COSINE = 0.99

_log = logging.getLogger(__name__)


class Embedder(nn.Module):
    """A frozen model with its own frame size, normalisation and test sampling."""

    def __init__(self, checkpoint: Checkpoint, sampling: Sampling, machine: Machine) -> None:
        super().__init__()
        self.site, self.settings, self.sampling, self.machine = checkpoint.site, checkpoint.settings, sampling, machine
        device = pick_device(machine.device)
        self._int8 = machine.precision == "int8"
        rounds_maps = self._int8 and not isinstance(checkpoint.model.config, APMGConfig)
        if rounds_maps and device.type != "cpu":
            raise ValueError(f"{checkpoint.model.name} has int8 only on a CPU, as PyTorch's convolutions do")
        self._source: Checkpoint | None = checkpoint
        self._unchecked = _CHECKED_CLIPS if self._int8 else 0
        self._freeze(pick_dtype("fp32" if rounds_maps else machine.precision, device, training=False), device)
        self.eval()

    def _freeze(self, dtype: torch.dtype, device: torch.device) -> None:
        assert self._source is not None
        self.model = self._source.model.freeze(dtype, int8=self._int8).to(device)
        self._release_source()

    def _release_source(self) -> None:
        """The full weights are kept only for as long as an overflow or a check may need them."""
        if self.dtype != torch.float16 and not self._unchecked:
            self._source = None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.precision or torch.float32

    @property
    def frame_size(self) -> tuple[int, int]:
        """The height and width of the frames that the model takes."""
        return self.model.config.height, self.model.config.width

    @property
    def dimensions(self) -> int:
        return self.model.feature_width

    @property
    def has_cameras(self) -> bool:
        return bool(self.model.config.values().get("cameras"))

    def forward(self, frames: Tensor, cameras: Tensor | None = None, distinct: Tensor | None = None) -> Tensor:
        """uint8 RGB clips (B, T, height, width, 3) and camera indices (B,) -> unit vectors (B, D).

        `distinct` is as in `VideoModel.forward`.
        """
        if frames.dtype != torch.uint8 or frames.ndim != 5 or frames.shape[2:] != (*self.frame_size, 3):
            raise ValueError(
                "frames must be uint8 (B, T, {}, {}, 3), ".format(*self.frame_size)
                + f"got {frames.dtype} {tuple(frames.shape)}; `embed` and `embed_boxes` resize, and .model takes "
                "normalised video"
            )
        vectors = self._vectors(self.model, frames, cameras, distinct)
        recorded = torch.compiler.is_compiling() or (frames.is_cuda and torch.cuda.is_current_stream_capturing())
        if self.dtype == torch.float16 and not recorded and not vectors.isfinite().all():
            self._freeze(wide_dtype(self.device), self.device)
            _log.warning("the model overflows fp16, so it carries on in %s", str(self.dtype).removeprefix("torch."))
            return self._vectors(self.model, frames, cameras, distinct)
        return vectors

    def _vectors(
        self, model: VideoModel, frames: Tensor, cameras: Tensor | None, distinct: Tensor | None = None
    ) -> Tensor:
        features = model(frames.movedim(-1, 2), cameras, None, distinct).float()
        if self.sampling.test_flip:
            features = features + model(frames.flip(3).movedim(-1, 2), cameras, None, distinct)
        return F.normalize(features.flatten(1))

    def _check_int8(self, vectors: Tensor, frames: Tensor, cameras: Tensor, distinct: Tensor | None = None) -> None:
        """Hold the first clips' `vectors` against the full model's."""
        if not self._unchecked:
            return
        assert self._source is not None
        count = min(self._unchecked, len(frames))
        distinct = None if distinct is None else distinct[distinct < count * frames.shape[1]].to(self.device)
        full = self._source.model.freeze().to(self.device)
        wanted = self._vectors(full, frames[:count], cameras[:count].to(self.device), distinct)
        cosine = float((vectors[:count].cpu() * wanted.cpu()).sum(1).min())
        if not cosine >= LEAST_INT8_COSINE:
            raise ValueError(
                f"int8 is too coarse for this model: an embedding has a cosine of {cosine:.4f} to the full model's, "
                f"and needs {LEAST_INT8_COSINE}; use another precision"
            )
        self._unchecked -= count
        self._release_source()

    def camera_indices(self, cameras: Sequence[str | None]) -> Tensor:
        """Names from `site.cameras` as embedding rows; any other is -1, the neutral embedding."""
        return torch.tensor(self.site.camera_indices(cameras), dtype=torch.int64)

    def _features(self, batches: Iterator[tuple[Tensor, Batch]], rows: Tensor) -> Iterator[tuple[Tensor, list[int]]]:
        """Each batch's embeddings on the host. A GPU has the next batch queued before one is waited for."""
        compute: Replayed | None = None
        queue: collections.deque[tuple[Tensor, list[int], list[Tensor], torch.cuda.Event | None]] = collections.deque()

        def oldest() -> tuple[Tensor, list[int]]:
            features, owners, inputs, arrived = queue.popleft()
            if arrived is not None:
                arrived.synchronize()
            if not features.isfinite().all():
                features = self(*(tensor.to(self.device) for tensor in inputs)).cpu()
            self._check_int8(features, *inputs)
            return features, owners

        for frames, (owners, distinct) in batches:
            if compute is None or compute.module is not self.model:  # an overflow replaces it
                unchecked = functools.partial(self._vectors, self.model)
                compute = Replayed(unchecked, self.model, self.device, _BATCHES_BEFORE_A_GRAPH)
            inputs = [frames, rows[owners]]
            if len(distinct) < frames.shape[:2].numel():
                inputs.append(torch.tensor(distinct))
            features = compute(*inputs).to("cpu", non_blocking=frames.is_cuda)
            arrived = torch.cuda.current_stream(self.device).record_event() if frames.is_cuda else None
            queue.append((features, owners, inputs, arrived))
            if len(queue) > 1:
                yield oldest()
        while queue:
            yield oldest()

    @torch.no_grad()
    def embed(
        self, tracklets: Sequence[Source], cameras: Sequence[str | None] | None = None, *, progress: bool = False
    ) -> NDArray[np.float32]:
        """One unit vector for each tracklet, (len(tracklets), D).

        A tracklet is a folder of frames, a list of frames of any sizes, an array (frames, height, width, 3), one
        Pillow image, or a `Tracklet`. A frame is a path, a Pillow image, or a uint8 RGB array or tensor. Give
        `cameras`, names from `site.cameras`, only for tracklets from the very cameras that the model was trained on.
        """
        if isinstance(tracklets, str | os.PathLike | Image.Image) or not len(tracklets):
            raise ValueError("embed takes a list of one or more tracklets")
        if cameras is not None and len(cameras) != len(tracklets):
            raise ValueError(f"cameras has {len(cameras)} names for {len(tracklets)} tracklets")
        rows = self.camera_indices([None] * len(tracklets) if cameras is None else cameras)
        sums = torch.zeros(len(tracklets), self.dimensions)
        batches = decode(
            requests(tracklets, self.sampling, self.machine.batch_frames),
            *self.frame_size,
            self.device,
            self.machine.workers,
        )
        bar = tqdm(
            total=len(tracklets), desc="embedding", unit="tracklet", leave=False, disable=None if progress else True
        )
        with contextlib.closing(batches), bar:
            for features, owners in self._features(batches, rows):
                sums.index_add_(0, torch.tensor(owners), features)
                bar.update(owners[-1] + 1 - bar.n)
        return F.normalize(sums, out=sums).numpy()

    @torch.no_grad()
    def embed_boxes(
        self, frame: Frame | Tensor, boxes: Any, *, channels: str, camera: str | None = None
    ) -> NDArray[np.float32]:
        """A unit vector for each box in one frame, (len(boxes), D), as `embed` gives for that crop alone.

        `frame` is uint8 (H, W, 3), whose `channels` are "rgb", or "bgr" as OpenCV's are. `boxes` (n, 4) are left, top,
        right and bottom in pixels. A box is cut off at the frame's edge, and one with no pixel inside gets zeros.
        """
        require_choice("channels", channels, ("rgb", "bgr") if isinstance(frame, np.ndarray | Tensor) else ("rgb",))
        if not isinstance(frame, Tensor):
            pixels = frame if isinstance(frame, np.ndarray) else np.asarray(as_image(frame))
            require_pixels(pixels)
            frame = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
        require_pixels(frame := channels_last(frame))
        corners = corners_within(boxes, *frame.shape[:2])
        vectors = np.zeros((len(corners), self.dimensions), np.float32)
        inside = np.flatnonzero((corners[:, 2:] > corners[:, :2]).all(1))
        frame, length = frame.to(self.device), self.sampling.test_frames
        for start in range(0, len(inside), self.machine.batch_frames):
            rows = inside[start : start + self.machine.batch_frames]
            batch = crops(frame, corners[rows], self.frame_size)
            clips = (batch.flip(-1) if channels == "bgr" else batch)[:, None].expand(-1, length, -1, -1, -1)
            cameras = self.camera_indices([camera] * len(rows)).to(self.device)
            inputs = clips, cameras, torch.arange(len(rows), device=self.device) * length
            self._check_int8(features := self(*inputs), *inputs)
            vectors[rows] = features.cpu().numpy()
        return vectors


def load(checkpoint: str | os.PathLike[str], **settings: Any) -> Embedder:
    """Open a checkpoint, or a run's folder, for inference. It needs no network.

    `settings` are the fields of `Sampling`, which default to the checkpoint's, and of `Machine`.
    """
    require_known(settings, Sampling.names() + Machine.names(), "load")
    machine = Machine.pick(settings)
    saved = load_checkpoint(Path(checkpoint), machine.backend)
    return Embedder(saved, Sampling.pick({**saved.settings, **settings}), machine)
