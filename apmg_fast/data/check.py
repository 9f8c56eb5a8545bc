"""Count a data set, and find every frame that cannot be read or is in both the training and the test set."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from apmg_fast.data.content import Content, leaks, read_content
from apmg_fast.data.images import unreadable
from apmg_fast.data.reading import market, mars
from apmg_fast.data.records import Dataset, Tracklet, identities
from apmg_fast.data.workers import each_tracklet

# As the data sets' papers give them. MARS's count of identities includes its junk and distractor labels.
PUBLISHED = {
    "mars": {"identities": 1261, "tracklets": 20478, "frames": 1191003, "cameras": 6},
    "ilids-vid": {"identities": 300, "tracklets": 600, "cameras": 2},
    "prid2011": {"identities": 178, "tracklets": 356, "cameras": 2},
    "dukemtmc-videoreid": {"identities": 1812, "tracklets": 4832, "cameras": 8},
    "market1501": {"identities": 1501, "frames": 36036, "cameras": 6},
}
_REMARKS = {
    "mars": f"Two of the identities are not people: {mars.JUNK} is junk and {mars.DISTRACTOR} the distractors.",
    "market1501": f"Identity {market.DISTRACTOR} is the distractors. Junk is left out here, but not as published.",
}


def _counts(tracklets: Sequence[Tracklet]) -> dict[str, int]:
    return {
        "identities": len(identities(tracklets)),
        "tracklets": len(tracklets),
        "frames": sum(map(len, tracklets)),
        "cameras": len({tracklet.camera for tracklet in tracklets} - {None}),
    }


def _split_names(dataset: Dataset) -> tuple[str, ...]:
    if dataset.unsplit:
        return ()
    return ("train", "test") if dataset.queries == dataset.gallery else ("train", "query", "gallery")


def _inspect(tracklet: Tracklet) -> tuple[list[str], Content]:
    indices = range(len(tracklet))
    return unreadable(map(tracklet.path, indices)), read_content(tracklet, indices)


def check_dataset(dataset: Dataset, read_frames: bool = True) -> dict[str, Any]:
    """Counts in all and by split, the published ones if there are any, a line for each bad frame under "problems",
    and one for each test tracklet with training frames under "leaks"."""
    tracklets = dataset.tracklets
    found = each_tracklet(_inspect, tracklets, "reading", chunk=4) if read_frames else []
    contents = {tracklet: content for tracklet, (_, content) in zip(tracklets, found, strict=read_frames)}
    notes = list(dataset.notes)
    if dataset.layout in _REMARKS:
        notes.append(_REMARKS[dataset.layout])
    if not identities(tracklets):
        notes.append(
            "The tracklets have no identities: they can be embedded and searched, but not trained on or scored."
        )
    return {
        "layout": dataset.layout,
        **_counts(tracklets),
        "splits": {name: _counts(dataset.part(name)) for name in _split_names(dataset)},
        "published": PUBLISHED.get(dataset.layout),
        "notes": notes,
        "problems": [line for lines, _ in found for line in lines],
        "leaks": leaks(dataset, contents) if read_frames else [],
    }
