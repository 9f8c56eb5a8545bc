"""Read a tracker's boxes in MOT format: frame, track, left, top, width, height[, confidence, ...]."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import NamedTuple

from apmg_fast.data.tables import read_rows

_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_HEADER = ("frame", "id|track", "left|x", "top|y", r"width|\bw\b", r"height|\bh\b")


class Box(NamedTuple):
    """In pixels from 0, where MOT counts from 1."""

    track: int
    left: float
    top: float
    width: float
    height: float


def _starts_table(cells: list[str]) -> bool:
    is_header = len(cells) >= len(_HEADER) and any(re.fullmatch(r"\W*frame\w{0,7}\W*", cell.lower()) for cell in cells)
    return is_header or (len(cells) > 1 and all(_NUMBER.fullmatch(cell) for cell in cells[:2]))


def _numbers(place: str, cells: list[str]) -> list[float]:
    cells = cells[:6] + [cell for cell in cells[6:7] if cell]
    try:
        numbers = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        numbers = []
    if len(numbers) < 6 or not all(map(math.isfinite, numbers)) or numbers[0] % 1 or numbers[1] % 1:
        raise ValueError(f"{place}: expected a whole frame and track, then left, top, width and height; got {cells}")
    return numbers


def read_tracks(path: Path, first_frame: int = 1) -> tuple[dict[int, list[Box]], int]:
    """Boxes by frame, counted from 0, and the number of rows that a confidence of 0 marks as ignored."""
    boxes: dict[int, list[Box]] = {}
    lines: dict[tuple[float, float], int] = {}
    ignored, header = 0, None
    for line, cells in read_rows(path, _starts_table, "row like frame,track,left,top,width,height", ";\t,| "):
        place = f"{path}, line {line}"
        if cells == header:
            continue
        if header is None and not lines and not _NUMBER.fullmatch(cells[0]):
            header = cells
            if not all(re.search(pattern, cell.lower()) for pattern, cell in zip(_HEADER, cells, strict=False)):
                raise ValueError(
                    f"{place}: the columns must begin frame, track, left, top, width, height; got {cells[:6]}"
                )
            continue
        frame, track, left, top, width, height, *confidence = _numbers(place, cells)
        if confidence == [0]:
            ignored += 1
            continue
        if frame < first_frame:
            raise ValueError(
                f"{place}: frame {frame:g} is before the first, {first_frame}; if they start at 0, add --first-frame 0"
            )
        if track < 0:
            raise ValueError(f"{place}: track {track:g} marks a detection; run a tracker on the detections first")
        if (earlier := lines.setdefault((frame, track), line)) != line:
            raise ValueError(f"{place}: track {track:g} already has a box in frame {frame:g}, on line {earlier}")
        boxes.setdefault(int(frame) - first_frame, []).append(Box(int(track), left - 1, top - 1, width, height))
    if not boxes:
        raise ValueError(f"{path} has no boxes to use; {ignored} rows have a confidence of 0, which means ignore")
    return boxes, ignored
