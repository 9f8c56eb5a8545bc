"""Cut a video into tracklets along a tracker's boxes."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from apmg_fast.data.content import read_contents
from apmg_fast.data.cutting.sequence import INFO, ImageSequence
from apmg_fast.data.cutting.tracks import Box, Selection, read_tracks
from apmg_fast.data.cutting.video import Video
from apmg_fast.data.images import write_jpeg
from apmg_fast.data.listing import frame_folders
from apmg_fast.data.provenance import Track, read_track, video_name, write_track
from apmg_fast.data.records import MAX_FRAMES, SPLITS, Tracklet
from apmg_fast.data.staging import staged
from apmg_fast.text import label, printable

_MIN_SIDE = 2
_OUTSIDE = "boxes outside the frame"


class Imported(NamedTuple):
    """`skipped` counts rows by the reason."""

    camera: str
    tracklets: int
    frames: int
    classes: list[str]
    skipped: dict[str, int]


def _crop(pixels: NDArray[Any], box: Box) -> NDArray[Any]:
    left, top = box.left - 1, box.top - 1
    left, top, right, bottom = (max(0, round(v)) for v in (left, top, left + box.width, top + box.height))
    return pixels[top:bottom, left:right]


def _tracklets(root: Path) -> list[Tracklet]:
    return [
        Tracklet("/".join(parts), None, None, str(root.joinpath(*parts)), frames)
        for parts, frames in frame_folders(root)
    ]


def _already_held(out: Path, tracklet: Tracklet) -> FileExistsError:
    return FileExistsError(
        f"{out} already holds this video's tracks, such as {tracklet.name}; remove them or choose another --out"
    )


def _require_new_crops(out: Path, held: Sequence[Tracklet], new: Sequence[Tracklet]) -> None:
    """The same footage in another container, or imported with no track.json, gives the very same crops."""
    lengths = set(map(len, new))
    known = {content.key: t for t, content in read_contents([t for t in held if len(t) in lengths]).items()}
    if known and all(copies := [known.get(content.key) for content in read_contents(new).values()]):
        raise _already_held(out, next(filter(None, copies)))


def _require_usable(out: Path, camera: str, video: Path) -> None:
    if not re.fullmatch(r"[^./\\][^/\\]*", camera) or printable(camera) != camera:
        raise ValueError(
            "the camera's name becomes a folder, so it cannot be empty, start with a dot, or hold a slash or a "
            f"control character: {camera!r}"
        )
    if any((out / split).is_dir() for split in SPLITS):
        raise ValueError(f"{out} is divided into splits; import into one of them, such as {out / 'test'}")
    if video.resolve().is_relative_to(out.resolve()) and video.is_dir():
        raise ValueError(f"the images in {video} would pass for a tracklet of {out}; choose another --out")


def import_tracks(
    video: Path,
    tracks: Path,
    out: Path,
    camera: str | None = None,
    first_frame: int = 1,
    selection: Selection | None = None,
    columns: Sequence[str] | None = None,
) -> Imported:
    """Add each track to the tree at `out`, as `<video>-<digest>-<track>/<camera>/<digest>-<track>/<frame>.jpg`.

    A track number is not an identity across videos, so each track's identity and folder get names of their own.
    If anything fails, nothing is added.
    """
    boxes, skipped = read_tracks(tracks, first_frame, selection, columns)
    longest = Counter(box.track for row in boxes.values() for box in row).most_common(1)[0]
    if longest[1] > MAX_FRAMES:
        raise ValueError(f"track {longest[0]} has {longest[1]:,} boxes, past the limit of {MAX_FRAMES:,}")
    if all(min(box.width, box.height) <= 1 for row in boxes.values() for box in row):
        raise ValueError(f"no box in {tracks} is larger than a pixel; boxes must be in pixels")
    footage = ImageSequence(video, first_frame) if video.is_dir() or video.name == INFO else Video(video)
    digest = footage.id[:8]
    source = video_name(footage.stem) + "-" + digest
    camera = source if camera is None else camera
    _require_usable(out, camera, footage.path)

    with staged(out, footage.id) as staging:
        held = _tracklets(out)
        for tracklet in held:
            if (track := read_track(tracklet.folder)) and track.video_id == footage.id:
                raise _already_held(out, tracklet)

        def folder(track: int) -> Path:
            return staging / f"{source}-{track:04d}" / camera / f"{digest}-{track:04d}"

        cut: dict[int, list[Box]] = {}
        with contextlib.closing(footage.frames(boxes)) as frames:
            for index, pixels in tqdm(frames, "importing", len(boxes), unit="frame", leave=False, disable=None):
                for box in boxes[index]:
                    crop = _crop(pixels, box)
                    if min(crop.shape[:2]) < _MIN_SIDE:
                        skipped[_OUTSIDE] += 1
                        continue
                    if box.track not in cut:
                        folder(box.track).mkdir(parents=True)
                    write_jpeg(folder(box.track) / f"{box.frame:06d}.jpg", Image.fromarray(crop), quality=95)
                    cut.setdefault(box.track, []).append(box)
        if not cut:
            raise ValueError(f"no box in {tracks} covers {_MIN_SIDE} pixels of the frame; are they this video's?")
        for number, kept in cut.items():
            rows = (
                (b.frame, b.left, b.top, b.width, b.height, b.confidence, b.class_label, b.visibility) for b in kept
            )
            write_track(folder(number), Track(label(footage.name), footage.id, number, first_frame, footage.fps), rows)
        _require_new_crops(out, held, _tracklets(staging))
        if taken := [path.name for path in staging.iterdir() if (out / path.name).exists()]:
            raise FileExistsError(f"{out} already has a folder {taken[0]}; remove it or choose another --out")
    classes = sorted({box.class_label for kept in cut.values() for box in kept if box.kind})
    return Imported(camera, len(cut), sum(map(len, cut.values())), classes, dict(skipped))
