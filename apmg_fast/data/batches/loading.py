"""Decode batches of clips, in worker processes if there are any."""

from __future__ import annotations

import signal
from collections.abc import Generator, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from apmg_fast.data.images import Frame, FrameError, read_frame
from apmg_fast.data.workers import cores

Tag = TypeVar("Tag")
Clips = Sequence[Sequence[Frame]]


def _is_same(frame: Frame, other: Frame) -> bool:
    """Whether two frames are one path or one object."""
    return frame is other or (isinstance(frame, str) and isinstance(other, str) and frame == other)


class _Decoder(Dataset[Any]):
    def __init__(self, height: int, width: int) -> None:
        self.size = height, width

    def __getitem__(self, request: tuple[Clips, Any]) -> tuple[Tensor | FrameError, Any]:
        clips, tag = request
        video = torch.empty(len(clips), len(clips[0]), *self.size, 3, dtype=torch.uint8)
        pixels = video.numpy()
        try:
            for index, clip in enumerate(clips):
                for time, frame in enumerate(clip):
                    again = time and _is_same(frame, clip[time - 1])
                    pixels[index, time] = pixels[index, time - 1] if again else read_frame(frame, *self.size)
        except FrameError as error:
            return error, tag  # raised in a worker, it would reach the user wrapped in a traceback
        return video, tag


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_parent(worker: int) -> None:
    """Terminals and schedulers signal every process; the trainer needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def default_workers(device: torch.device) -> int:
    """On a CPU the model needs every core; a GPU must not wait for frames."""
    return 0 if device.type == "cpu" else min(8, max(1, cores() - 1))


def decode(
    requests: Iterable[tuple[Clips, Tag]], height: int, width: int, device: torch.device, workers: int
) -> Generator[tuple[Tensor, Tag], None, None]:
    """Each request's frames as uint8 (B, T, height, width, 3) on `device`, with its tag. Close it when done."""
    loader = DataLoader(
        _Decoder(height, width),
        batch_size=None,
        sampler=requests,
        num_workers=default_workers(device) if workers < 0 else workers,
        collate_fn=_unchanged,
        pin_memory=device.type == "cuda",
        worker_init_fn=_leave_signals_to_parent,
        generator=torch.Generator(),  # the loader would otherwise draw from the global random state
    )
    batches = iter(loader)
    try:
        for video, tag in batches:
            if isinstance(video, FrameError):
                raise video
            yield video.to(device, non_blocking=True), tag
    finally:
        del batches  # stops the workers now, even if a traceback keeps this frame alive
