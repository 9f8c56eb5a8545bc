"""Cut a video into tracklets along a tracker's boxes."""

from __future__ import annotations

import hashlib
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from apmg_fast import extras
from apmg_fast.data.cutting.tracks import Box, read_tracks
from apmg_fast.data.images import MAX_PIXELS
from apmg_fast.data.records import MAX_FRAMES, SPLITS

_MIN_SIDE = 2


def _source_name(video: Path) -> str:
    """Many cameras write files of one name, so it ends in a digest of the video's size and start."""
    with video.open("rb") as file:
        digest = hashlib.sha256(b"%d" % video.stat().st_size + file.read(1 << 22)).hexdigest()
    return re.sub(r"[^\w-]+", "_", video.stem)[:80] + "-" + digest[:6]


def _frames(video: Path, wanted: Mapping[int, Any]) -> Iterator[tuple[int, NDArray[Any]]]:
    """The wanted frames as they are displayed, one at a time."""
    av = extras.require("av", "video")
    last, count = max(wanted), 0
    try:
        with av.open(str(video.absolute())) as container:
            if not container.streams.video:
                raise ValueError(f"{video} has no video stream")
            stream = container.streams.video[0]
            if stream.width * stream.height > MAX_PIXELS:
                raise ValueError(
                    f"{video} is {stream.width} x {stream.height}, past the limit of {MAX_PIXELS:,} pixels"
                )
            stream.thread_type = "AUTO"
            for count, frame in enumerate(container.decode(stream), 1):
                if count - 1 in wanted:
                    yield count - 1, np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                if count > last:
                    return
    except av.FFmpegError as error:
        raise ValueError(f"cannot decode {video} after {count} frames: {error}") from error
    raise ValueError(f"{video} has {count} frames, but the tracks need {last + 1}; do they belong to this video?")


def _crop(pixels: NDArray[Any], box: Box) -> NDArray[Any]:
    left, top, right, bottom = (
        max(0, round(v)) for v in (box.left, box.top, box.left + box.width, box.top + box.height)
    )
    return pixels[top:bottom, left:right]


def import_tracks(
    video: Path, tracks: Path, out: Path, camera: str | None = None, first_frame: int = 1
) -> dict[str, Any]:
    """Add each track to the tree at `out`, as `<video>-<track>/<camera>/t1/<frame>.jpg`, and return counts.

    A track number is not an identity across videos, so each video's tracks get names of their own.
    If anything fails, nothing is added.
    """
    boxes, ignored = read_tracks(tracks, first_frame)
    longest = Counter(box.track for row in boxes.values() for box in row).most_common(1)[0]
    if longest[1] > MAX_FRAMES:
        raise ValueError(f"track {longest[0]} has {longest[1]:,} boxes, past the limit of {MAX_FRAMES:,}")
    source = _source_name(video)
    camera = source if camera is None else camera
    if not re.fullmatch(r"[^./\\][^/\\]*", camera):
        raise ValueError(
            f"the camera's name becomes a folder, so it cannot be empty, start with a dot or hold a slash: {camera!r}"
        )
    if any((out / split).is_dir() for split in SPLITS):
        raise ValueError(f"{out} is divided into splits; import into one of them, such as {out / 'test'}")
    if any(out.glob(f"{source}-*")):
        raise FileExistsError(
            f"{out} already holds this video's tracks, as {source}-*; remove them or choose another --out"
        )

    out.mkdir(parents=True, exist_ok=True)
    written: Counter[str] = Counter()
    outside = 0
    with tempfile.TemporaryDirectory(dir=out, prefix=".import-") as staging:
        for index, pixels in tqdm(
            _frames(video, boxes), "importing", len(boxes), unit="frame", leave=False, disable=None
        ):
            for box in boxes[index]:
                crop = _crop(pixels, box)
                if min(crop.shape[:2]) < _MIN_SIDE:
                    outside += 1
                    continue
                name = f"{source}-{box.track:04d}"
                folder = Path(staging, name, camera, "t1")
                if name not in written:
                    folder.mkdir(parents=True)
                Image.fromarray(crop).save(folder / f"{index + first_frame:06d}.jpg", quality=95)
                written[name] += 1
        if not written:
            raise ValueError(f"no box in {tracks} covers {_MIN_SIDE} pixels of the frame; boxes must be in pixels")
        for name in written:
            Path(staging, name).rename(out / name)
    return {
        "camera": camera,
        "tracklets": len(written),
        "frames": written.total(),
        "ignored": ignored,
        "outside": outside,
    }
