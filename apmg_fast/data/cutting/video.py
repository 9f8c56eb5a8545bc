"""A video's frames, as a player shows them."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Collection, Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apmg_fast import extras
from apmg_fast.data.images import MAX_PIXELS


def _displayed(frame: Any, width: int, height: int) -> NDArray[np.uint8]:
    """At the stream's first size, as OpenCV and ffmpeg give it to a tracker, and turned or mirrored as it asks."""
    pixels = frame.to_ndarray(format="rgb24", width=width, height=height)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    # A pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


class Video:
    def __init__(self, path: Path) -> None:
        self.path, self.name, self.stem = path, path.name, path.stem
        self._av, self._decoded = extras.require("av", "video"), 0
        with path.open("rb") as file:
            self.id = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        with self._opened() as (_, stream):
            self.fps = float(stream.average_rate) if stream.average_rate else None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        try:
            with self._av.open(str(self.path.absolute())) as container:
                if not container.streams.video:
                    raise ValueError(f"{self.path} has no video stream")
                stream = container.streams.video[0]
                self._require_size(stream.codec_context.width, stream.codec_context.height)
                yield container, stream
        except self._av.FFmpegError as error:
            raise ValueError(f"cannot decode {self.path} after {self._decoded} frames: {error}") from error

    def _require_size(self, width: int, height: int) -> None:
        if width * height > MAX_PIXELS:
            raise ValueError(f"{self.path} is {width} x {height}, past the limit of {MAX_PIXELS:,} pixels")

    def frames(self, wanted: Collection[int]) -> Generator[tuple[int, NDArray[np.uint8]], None, None]:
        """The wanted frames, counted from 0, one at a time."""
        last = max(wanted)
        with self._opened() as (container, stream):
            stream.codec_context.thread_type = "AUTO"
            for index, frame in enumerate(container.decode(stream)):
                self._decoded = index + 1
                if index == 0:
                    size = frame.width, frame.height
                    self._require_size(*size)
                if index in wanted:
                    yield index, _displayed(frame, *size)
                if index == last:
                    return
        raise ValueError(
            f"{self.path} has {self._decoded} frames, but the tracks need {last + 1}; do they belong to this video?"
        )
