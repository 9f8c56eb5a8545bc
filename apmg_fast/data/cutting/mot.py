"""What the columns after the box hold in a file with no header. MOT's editions and trackers differ there."""

from __future__ import annotations

from collections.abc import Sequence

from apmg_fast.data.cutting.cells import is_absent, is_number, real
from apmg_fast.data.cutting.columns import MOT, Columns

_CONFIDENCE, _CLASS, _VISIBILITY = 6, 7, 8


def mot_columns(rows: Sequence[Sequence[str]]) -> Columns:
    """The eighth is a class unless it holds world coordinates. The ninth is the visibility only as the last, and not
    where it is a tracker's index of the detection."""

    def cells(column: int) -> set[str]:
        return {row[column] for row in rows if len(row) > column and not is_absent(row[column])}

    confidences, classes, visibilities = (
        {real(cell, "value") for cell in cells(column) if is_number(cell)}
        for column in (_CONFIDENCE, _CLASS, _VISIBILITY)
    )

    def fractional(values: set[float]) -> bool:
        return any(value % 1 for value in values)

    if len(confidences) > 1 and not fractional(confidences):
        by_track = {(row[MOT.track], row[_CONFIDENCE]) for row in rows if len(row) > _CONFIDENCE}
        one_for_each_track = len(by_track) == len({track for track, _ in by_track})
        scores_follow = fractional(classes) and min(classes) >= 0 and max(classes) <= 1
        if scores_follow or (one_for_each_track and min(confidences) >= 0 and max(confidences) > 1):
            values = ", ".join(f"{value:g}" for value in sorted(confidences)[:6])
            raise ValueError(f"column 7 is the confidence in MOT format, but its values ({values}) look like classes")
    is_share = all(value == -1 or 0 <= value <= 1 for value in visibilities)
    is_visibility = (
        is_share and not cells(_VISIBILITY + 1) and (fractional(visibilities) or not fractional(confidences))
    )
    return MOT._replace(
        classes=() if fractional(classes) else MOT.classes, visibility=MOT.visibility if is_visibility else None
    )
