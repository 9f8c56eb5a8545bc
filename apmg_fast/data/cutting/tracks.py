"""Read a tracker's boxes, and choose those to cut."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from apmg_fast.data.cutting import columns as naming
from apmg_fast.data.cutting.cells import is_absent, is_number, real, require_no_thousands, whole
from apmg_fast.data.cutting.columns import Columns
from apmg_fast.data.cutting.mot import mot_columns
from apmg_fast.data.listing import natural
from apmg_fast.data.provenance import MAX_TRACK
from apmg_fast.data.tables import read_rows
from apmg_fast.files import interpreting

_CLASSES_SHOWN = 20
_NO_TRACK = -1


class Box(NamedTuple):
    """As the tracker gave it: pixels count from 1, as in MOT format. `kind` is its class's number, name, or both."""

    line: int
    frame: int
    track: int
    left: float
    top: float
    width: float
    height: float
    confidence: float | None
    kind: tuple[str, ...]
    visibility: float | None

    @property
    def class_label(self) -> str:
        return "".join([*self.kind[:1], *(f" ({name})" for name in self.kind[1:])])


class Selection(NamedTuple):
    """Which boxes to keep. With no minimum, 0 marks a box to skip, unless that is every box's value."""

    classes: Sequence[str] = ()
    min_confidence: float | None = None
    min_visibility: float | None = None


class Tracks(NamedTuple):
    """Boxes by frame, counted from 0, and the rows that were skipped, counted by the reason."""

    boxes: dict[int, list[Box]]
    skipped: Counter[str]


def _is_data(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and 2 * sum(map(is_number, cells)) > sum(map(bool, cells))


def _starts_table(cells: list[str]) -> bool:
    return naming.is_header(cells) or (_is_data(cells) and sum(map(is_number, cells)) > 3)


def _class_name(cell: str) -> str:
    return f"{real(cell, 'class'):.15g}" if is_number(cell) else cell.casefold()


def _box(line: int, cells: Sequence[str], columns: Columns) -> Box:
    def cell(column: int | None) -> str:
        return cells[column] if column is not None and column < len(cells) else ""

    def share(column: int | None, role: str) -> float | None:
        value = -1 if is_absent(cell(column)) else real(cell(column), role)
        return None if value == -1 else value

    (left, width), (top, height) = (
        axis.extent(real(cell(axis.first), "box"), real(cell(axis.second), "box")) for axis in (columns.x, columns.y)
    )
    track = _NO_TRACK if is_absent(cell(columns.track)) else whole(cell(columns.track), "track")
    if track > MAX_TRACK:
        raise ValueError(f"track {track} has more than 64 bits")
    names = (_class_name(cell(column)) for column in columns.classes if not is_absent(cell(column)))
    return Box(
        line,
        whole(cell(columns.frame), "frame"),
        track if 0 <= track < MAX_TRACK else _NO_TRACK,  # DeepStream writes -1 as an unsigned number
        *(left, top, width, height),
        share(columns.confidence, "confidence"),
        tuple(name for name in names if name != "-1"),
        share(columns.visibility, "visibility"),
    )


def _read_table(path: Path) -> tuple[list[str] | None, list[tuple[int, list[str]]]]:
    """The header, if there is one, and the numbered rows. One in unknown words must not pass for a title."""
    rows = list(read_rows(path, _starts_table, "row like frame,track,left,top,width,height", ";\t,| ", titles=True))
    start = next(index for index, (_, cells) in enumerate(rows) if _starts_table(cells))
    header, above = rows[start][1], rows[start - 1][1] if start else []
    if _is_data(header):
        if len(above) < len(header) or sum(map(bool, above)) < naming.LEAST:
            return None, rows[start:]
        header = above
    rows = [(line, cells) for line, cells in rows[start:] if cells != header]
    commented = header[0] == "#" and all(len(cells) < len(header) for _, cells in rows)  # as numpy.savetxt writes it
    return header[commented:], rows


def _columns(header: Sequence[str] | None, rows: Sequence[tuple[int, Sequence[str]]]) -> Columns:
    if header:
        columns = naming.from_header(header)
        longer = [line for line, cells in rows if any(cells[len(header) :])]
        if not longer:
            return columns
        if columns not in naming.MOT_BEGINNINGS or len(longer) < len(rows):
            raise ValueError(f"line {longer[0]} has more cells than the header, so they may be shifted")
    return mot_columns([cells for _, cells in rows])


def _read_boxes(path: Path, names: Sequence[str] | None) -> list[Box]:
    header, rows = _read_table(path)
    try:
        columns = naming.from_option(names) if names else _columns(header, rows)
    except ValueError as error:
        raise ValueError(f"{'--columns' if names else path}: {error}; {naming.ADVICE}") from error
    boxes = []
    for line, cells in rows:
        try:
            boxes.append(_box(line, cells, columns))
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from error
    used = [columns.frame, columns.x.first, columns.x.second, columns.y.first, columns.y.second]
    with interpreting(path):
        require_no_thousands({cells[column] for _, cells in rows for column in used})
    return boxes


def _listed(boxes: Sequence[Box]) -> str:
    counts = Counter(box.class_label for box in boxes if box.kind)
    shown = sorted(dict(counts.most_common(_CLASSES_SHOWN)), key=natural)
    return ", ".join(f"{name}: {counts[name]} rows" for name in shown) + (", ..." if len(counts) > len(shown) else "")


def _threshold(path: Path, boxes: Sequence[Box], role: str, least: float | None) -> Callable[[Box], bool]:
    """Whether a box is too unsure, or too hidden."""
    values = {getattr(box, role) for box in boxes}
    if least is None:
        return lambda box: len(values) > 1 and getattr(box, role) == 0
    if not math.isfinite(least):
        raise ValueError(f"--min-{role} must be a number, got {least}")
    if values == {None}:
        raise ValueError(f"{path} gives no {role} for --min-{role} to go by; if it has one, {naming.ADVICE}")
    return lambda box: (value := getattr(box, role)) is not None and value < least


def _select(path: Path, boxes: Sequence[Box], selection: Selection) -> tuple[list[Box], Counter[str]]:
    wanted, (_, confidence, visibility) = set(map(_class_name, selection.classes)), selection
    if boxes and all(box.track == _NO_TRACK for box in boxes):
        raise ValueError(f"no row of {path} has a track number; run a tracker on these detections first")
    if wanted and not any(box.kind for box in boxes):
        raise ValueError(f"{path} gives no classes for --class to go by; if it has them, {naming.ADVICE}")
    if wanted and not any(wanted.intersection(box.kind) for box in boxes):
        raise ValueError(f"{path} has no class {', '.join(selection.classes)}; it has {_listed(boxes)}")
    reasons: dict[str, Callable[[Box], bool]] = {
        "rows of other classes": lambda box: bool(wanted) and wanted.isdisjoint(box.kind),
        "rows with no confirmed track": lambda box: box.track == _NO_TRACK,
        "rows marked ignore" if confidence is None else "rows of low confidence": _threshold(
            path, boxes, "confidence", confidence
        ),
        "rows marked hidden" if visibility is None else "rows of low visibility": _threshold(
            path, boxes, "visibility", visibility
        ),
    }
    verdicts = [next((reason for reason, applies in reasons.items() if applies(box)), None) for box in boxes]
    kept = [box for box, reason in zip(boxes, verdicts, strict=True) if reason is None]
    skipped = Counter(filter(None, verdicts))
    if not kept:
        raise ValueError(f"{path} has no boxes to use" + "".join(f"; {n} {reason}" for reason, n in skipped.items()))
    if not wanted and len({box.kind[0] for box in kept if box.kind}) > 1:
        raise ValueError(
            f"{path} has several classes ({_listed(kept)}); pick the people's with --class. "
            "They are 0 for a COCO detector, and 1 in MOTChallenge"
        )
    return kept, skipped


def read_tracks(
    path: Path, first_frame: int = 1, selection: Selection | None = None, columns: Sequence[str] | None = None
) -> Tracks:
    """Columns are found by the names in `columns`, or else in the header. With neither, the file is in MOT format."""
    kept, skipped = _select(path, _read_boxes(path, columns), selection or Selection())
    boxes: dict[int, list[Box]] = {}
    lines: dict[tuple[int, int], int] = {}
    for box in kept:
        place = f"{path}, line {box.line}"
        if box.frame < first_frame:
            raise ValueError(
                f"{place}: frame {box.frame} is before the first, {first_frame}; "
                "if they start at 0, add --first-frame 0"
            )
        if (earlier := lines.setdefault((box.frame, box.track), box.line)) != box.line:
            raise ValueError(f"{place}: track {box.track} already has a box in frame {box.frame}, on line {earlier}")
        boxes.setdefault(box.frame - first_frame, []).append(box)
    return Tracks(boxes, skipped)
