"""Read a CSV manifest with one row per frame."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path

from apmg_fast.data.listing import natural
from apmg_fast.data.records import SPLITS, Dataset, Tracklet, from_splits
from apmg_fast.data.tables import read_rows
from apmg_fast.text import label

COLUMNS = ("path", "identity", "camera", "tracklet", "frame", "split")
# Not 1.000, which may be a thousand.
_WHOLE_NUMBER = re.compile(r"[0-9]+(?=([.,]0{1,2})?$)|[0-9](\.[0-9]+)?[eE]\+?[0-9]{1,2}$")
_DRIVE = re.compile(r"[A-Za-z]:/")


def _positions(path: Path, header: list[str]) -> list[int]:
    """Where each of COLUMNS is; -1 for one that is absent."""
    names = [name.lower() for name in header]
    for name in COLUMNS:
        if names.count(name) > 1:
            raise ValueError(f"{path} has two columns named {name}")
        # A near miss would otherwise pass as an extra column, and its labels would be lost.
        near = [other for other in names if other.startswith(name[:5]) and other not in COLUMNS]
        if near and name not in names:
            raise ValueError(f"{path} has a column {near[0]!r} but none named {name!r}; rename it")
    return [names.index(name) if name in names else -1 for name in COLUMNS]


def _in_order(path: Path, name: str, rows: list[tuple[float | None, str, int]]) -> list[str]:
    """A tracklet's files by frame number, or by name if the manifest has no numbers."""
    rows.sort(key=lambda row: natural(row[1]) if row[0] is None else row[0])
    seen: dict[float | str, int] = {}
    for frame, file, line in rows:
        if (earlier := seen.setdefault(file if frame is None else frame, line)) != line:
            raise ValueError(f"{path}, lines {earlier} and {line}: tracklet {name} has the same frame twice")
    return [file for _, file, _ in rows]


def read_manifest(path: Path) -> Dataset:
    rows = read_rows(path, lambda cells: "path" in map(str.lower, cells), "header row with a column named path")
    _, header = next(rows)
    positions = _positions(path, header)
    has = dict(zip(COLUMNS, (position >= 0 for position in positions), strict=True))

    groups: dict[tuple[str, str, str, str], list[tuple[float | None, str, int]]] = {}
    for line, cells in rows:
        if cells == header:
            continue
        if any(cells[len(header) :]):
            raise ValueError(
                f"{path}, line {line}: more cells than the header has; quote text that holds the delimiter"
            )
        cells += [""] * (len(header) + 1 - len(cells))
        file, identity, camera, tracklet, frame, split = (cells[position] for position in positions)
        file, split = file.replace("\\", "/"), split.lower()
        if not file:
            raise ValueError(f"{path}, line {line}: the path is empty")
        if _DRIVE.match(file) and not Path(file).is_absolute():
            raise ValueError(f"{path}, line {line}: {file} is on a Windows drive; give paths relative to the manifest")
        if has["split"] and split not in SPLITS:
            raise ValueError(f"{path}, line {line}: split must be one of {', '.join(SPLITS)}; got {split!r}")
        if has["tracklet"] and not tracklet:
            raise ValueError(f"{path}, line {line}: the tracklet is empty")
        number = _WHOLE_NUMBER.match(frame)
        if has["frame"] and not number:
            raise ValueError(f"{path}, line {line}: frame must be a whole number, got {frame!r}")
        key = (split, label(identity), label(camera), label(tracklet or posixpath.dirname(file)))
        groups.setdefault(key, []).append((float(number[0]) if number else None, file, line))
    if not groups:
        raise ValueError(f"{path} lists no frames")

    splits: dict[str, list[Tracklet]] = {}
    for key in sorted(groups, key=lambda key: [natural(part) for part in key]):
        name = "/".join(filter(None, key))
        frames = _in_order(path, name, groups[key])
        splits.setdefault(key[0], []).append(Tracklet(name, key[1] or None, key[2] or None, str(path.parent), frames))
    return from_splits("manifest", path, splits)
