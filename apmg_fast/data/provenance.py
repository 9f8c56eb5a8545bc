"""Where an imported tracklet was cut from, as the two files beside its crops record it."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from apmg_fast.data.records import Tracklet
from apmg_fast.data.tables import read_rows, to_csv
from apmg_fast.files import interpreting, read_json, writing
from apmg_fast.text import label

TRACK_FILE, BOXES_FILE = "track.json", "boxes.csv"
MAX_TRACK = 2**64 - 1


class Track(NamedTuple):
    """`video` is the file's name and `video_id` a digest of its bytes. Its frames are numbered from `first_frame`."""

    video: str
    video_id: str
    track: int
    first_frame: int
    fps: float | None


def video_name(stem: str) -> str:
    """As part of a file's name."""
    return re.sub(r"[^\w-]+", "_", label(stem))[:48]


def write_track(folder: Path, track: Track, boxes: Iterable[Sequence[Any]]) -> None:
    """`boxes` are rows of frame, left, top, width, height, confidence, class and visibility, in the tracker's terms."""
    header = ("frame", "track", "left", "top", "width", "height", "confidence", "class", "visibility")
    table = to_csv([header, *((frame, track.track, *rest) for frame, *rest in boxes)])
    for name, text in [(TRACK_FILE, json.dumps(track._asdict()) + "\n"), (BOXES_FILE, table)]:
        with writing(folder / name):
            (folder / name).write_text(text, encoding="utf-8")


def read_track(folder: str | Path) -> Track | None:
    """None for a folder that was not imported."""
    path = os.path.join(folder, TRACK_FILE)
    record = read_json(Path(path)) if os.path.isfile(path) else None
    if not isinstance(record, dict) or "video_id" not in record:  # another program's file of that name
        return None
    with interpreting(Path(path)):
        track = Track(*(record[name] for name in Track._fields))
        if type(track.track) is not int or not 0 <= track.track <= MAX_TRACK:
            raise ValueError(f"its track is {track.track!r}")
        if track.fps is not None and not 0 < track.fps < math.inf:
            raise ValueError(f"its fps is {track.fps}")
        return track._replace(video=label(track.video), video_id=label(track.video_id))


def read_boxes(tracklet: Tracklet) -> dict[int, tuple[float, float, float, float, float | None]]:
    """The left, top, width, height and confidence of an imported tracklet's crops, by frame, counting from 1."""
    folder = Path(tracklet.path(0)).parent
    track, stems = read_track(folder), {Path(frame).stem.lstrip("0") for frame in tracklet.frames}
    assert track is not None
    with interpreting(folder / BOXES_FILE):
        (_, header), *rows = read_rows(folder / BOXES_FILE, lambda cells: "frame" in cells, "header")
        boxes = [dict(zip(header, cells, strict=False)) for _, cells in rows]
        return {
            int(box["frame"]) - track.first_frame + 1: (
                float(box["left"]),
                float(box["top"]),
                float(box["width"]),
                float(box["height"]),
                float(box["confidence"]) if box["confidence"] else None,
            )
            for box in boxes
            if box["frame"].lstrip("0") in stems
        }


def provenance(tracklet: Tracklet) -> dict[str, Any]:
    """The video, track and frame range of an imported tracklet. Its crops are named by their frames, so the range
    stays right when some are deleted, or a manifest lists a part of them."""
    (folder, first), (last_folder, last) = (os.path.split(tracklet.path(index)) for index in (0, -1))
    track = read_track(folder) if folder == last_folder else None
    if track is None:
        return {}
    ends = {"first_frame": first.partition(".")[0], "last_frame": last.partition(".")[0]}
    frames = {name: int(stem) for name, stem in ends.items() if stem.isdecimal() and len(stem) < 19}
    return {"video": track.video, "video_id": track.video_id, "track": track.track, "fps": track.fps, **frames}
