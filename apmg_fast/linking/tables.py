"""The people as text: a table of tracklets, a manifest, and a MOT file for each video."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from apmg_fast.data.provenance import read_boxes, video_name
from apmg_fast.data.records import Tracklet
from apmg_fast.data.tables import to_csv
from apmg_fast.files import write_bytes, write_text

PEOPLE, MANIFEST, MOT = "people.csv", "manifest.csv", "mot"
_WRITTEN = ".written"
_ORIGIN = ("camera", "video", "track", "first_frame", "last_frame")


class Sighting(NamedTuple):
    """A tracklet with its `row` of the embeddings' table. `person` counts from 1; one seen once has no confidence."""

    tracklet: Tracklet
    row: Mapping[str, Any]
    person: int
    confidence: float | None


def _people(sightings: Sequence[Sighting]) -> Iterator[Sequence[Any]]:
    yield "tracklet", "person", "confidence", *_ORIGIN
    for tracklet, row, person, confidence in sightings:
        yield tracklet.name, person, confidence, *map(row.get, _ORIGIN)


def _manifest(sightings: Sequence[Sighting], folder: Path) -> Iterator[Sequence[Any]]:
    yield "path", "identity", "camera", "tracklet", "frame"
    for tracklet, _, person, _ in sightings:
        place = os.path.relpath(os.path.realpath(tracklet.folder), folder.resolve())
        for number, frame in enumerate(tracklet.frames, 1):
            yield os.path.join(place, frame), person, tracklet.camera, tracklet.name, number


def _mot_files(sightings: Sequence[Sighting]) -> dict[str, str]:
    names = {s.row["video_id"]: video_name(Path(s.row["video"]).stem) for s in sightings if s.row["video_id"]}
    uses = Counter(name.lower() for name in names.values())
    lines: dict[str, dict[tuple[int, int], str]] = {video: {} for video in names}
    for tracklet, row, person, _ in sightings:
        for frame, (*box, confidence) in read_boxes(tracklet).items() if row["video_id"] else ():
            cells = frame, person, *box, 1 if confidence is None else confidence, -1, -1, -1
            lines[row["video_id"]][frame, person] = ",".join(map(str, cells)) + "\n"
    return {
        f"{MOT}/{name if uses[name.lower()] == 1 else f'{name}-{video[:8]}'}.txt": "".join(
            line for _, line in sorted(lines[video].items())
        )
        for video, name in names.items()
    }


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _written(folder: Path) -> list[str]:
    return (folder / _WRITTEN).read_text("ascii").split() if (folder / _WRITTEN).exists() else []


def require_unedited(folder: Path) -> None:
    written = _written(folder)
    for path in filter(Path.exists, [folder / PEOPLE, folder / MANIFEST, *folder.glob(f"{MOT}/*.txt")]):
        if _digest(path.read_bytes()) not in written:
            raise FileExistsError(f"{path} has been edited, and would be replaced; move it, or choose another --out")


def write_tables(folder: Path, sightings: Sequence[Sighting]) -> None:
    texts = {
        PEOPLE: to_csv(_people(sightings)),
        MANIFEST: to_csv(_manifest(sightings, folder)),
        **_mot_files(sightings),
    }
    files = {name: text.encode() for name, text in texts.items()}
    require_unedited(folder)
    # First, so that whichever files a crash leaves are known as ours.
    write_text(folder / _WRITTEN, "\n".join([*_written(folder), *map(_digest, files.values())]))
    for name, data in files.items():
        write_bytes(folder / name, data)
