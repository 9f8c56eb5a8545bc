"""A page with each person's tracklets side by side, the most doubtful links first."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from apmg_fast.linking.tables import Sighting
from apmg_fast.retrieval.page import tracklet_strip, write_page

_PEOPLE, _TRACKLETS, _ALONE = 200, 12, 100  # on the page, which then stays under 40 MB


def _card(sighting: Sighting) -> dict[str, Any]:
    return {**sighting._asdict(), "strip": tracklet_strip(sighting.tracklet)}


def _confidence(sighting: Sighting) -> float:
    return sighting.confidence or 0


def _person(sightings: list[Sighting]) -> dict[str, Any]:
    """Of too many tracklets, the most doubtful and the surest, to compare them with."""
    shown = sightings if len(sightings) <= _TRACKLETS else sightings[: _TRACKLETS // 2] + sightings[-_TRACKLETS // 2 :]
    return {"weakest": sightings[0], "count": len(sightings), "cards": list(map(_card, shown))}


def write_report(path: Path, sightings: Sequence[Sighting], threshold: float) -> None:
    alone = [sighting for sighting in sightings if sighting.confidence is None]
    people: dict[int, list[Sighting]] = {}
    for sighting in sorted((s for s in sightings if s.confidence is not None), key=_confidence):
        people.setdefault(sighting.person, []).append(sighting)
    write_page(
        path,
        "linking/report.html",
        people=list(map(_person, list(people.values())[:_PEOPLE])),
        alone=list(map(_card, alone[:_ALONE])),
        counts={"tracklets": len(sightings), "linked": len(people), "alone": len(alone)},
        threshold=threshold,
    )
