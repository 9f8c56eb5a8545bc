"""DukeMTMC-VideoReID: `{train,query,gallery}/identity/tracklet/frames`, with the camera in each name."""

from __future__ import annotations

import re
from pathlib import Path

from apmg_fast.data.listing import frame_folders
from apmg_fast.data.records import Dataset, Tracklet, from_splits
from apmg_fast.text import label

_SPLITS = ("train", "query", "gallery")
_FRAME = re.compile(r"\d+_?C(?P<camera>\d+)_?F(?P<frame>\d+)_?X\d+\.")


def recognise(folder: Path) -> bool:
    if not all((folder / split).is_dir() for split in _SPLITS):
        return False
    parts, frames = next(frame_folders(folder / "query"), ((), []))
    return len(parts) == 2 and _FRAME.match(frames[0]) is not None


def _tracklet(root: Path, parts: tuple[str, ...], frames: list[str]) -> Tracklet:
    folder, numbered = root.joinpath(*parts), []
    for name in frames:
        match = _FRAME.match(name)
        if match is None or len(parts) != 3:
            raise ValueError(f"{folder / name} does not fit split/identity/tracklet/0001_C6_F0099_X30823.jpg")
        numbered.append((int(match["frame"]), name, match["camera"]))
    _, names, cameras = zip(*sorted(numbered), strict=True)
    return Tracklet(label("/".join(parts)), label(parts[1]), cameras[0], str(folder), names)


def read(root: Path, split: int) -> Dataset:
    splits = {name: [_tracklet(root, *found) for found in frame_folders(root, (name,))] for name in _SPLITS}
    return from_splits("dukemtmc-videoreid", root, splits)
