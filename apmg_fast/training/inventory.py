"""What a run was started on, to tell the same data, less a few bad frames, from other data."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from apmg_fast.data.records import identities
from apmg_fast.training.splits import Splits

_MAX_LOST = 0.1  # of the frames; more than that is a copy that broke off, not a repair


class Entry(NamedTuple):
    """A tracklet. `label` is its identity's class, or -1 and below for the validation's."""

    label: int
    camera: str | None
    length: int
    marks: list[str]


def inventory(splits: Splits) -> list[Entry]:
    labels: dict[str | None, int] = {name: index for index, name in enumerate(identities(splits.train))}
    labels |= {name: -1 - index for index, name in enumerate(identities(splits.held))}
    return [
        Entry(labels[t.identity], t.camera, len(t), [mark.hex() for mark in splits.contents[t].marks])
        for t in [*splits.train, *splits.held]
    ]


def digest(entries: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()


def _remains_of(before: Entry, now: Entry) -> bool:
    """A deletion shifts the frames that have marks, but for the first or the last; a repair changes few of them."""
    shared = len(set(now.marks).intersection(before.marks))
    return 2 * shared >= len(now.marks) if now.length == before.length else now.length < before.length and shared > 0


def lost_frames(before: Sequence[Entry], splits: Splits) -> int:
    """How many frames were deleted since `before`. Any change but deleting or repairing a few raises the reason."""
    now = inventory(splits)
    waiting: dict[tuple[int, str | None], list[Entry]] = {}
    for entry in before:
        waiting.setdefault((entry.label, entry.camera), []).append(entry)
    for name, field in [("identities", "label"), ("cameras", "camera")]:
        if len({frozenset(getattr(entry, field) for entry in entries) for entries in (before, now)}) > 1:
            raise ValueError(f"it has other {name}")
    for tracklet, entry in zip([*splits.train, *splits.held], now, strict=True):
        candidates = waiting.get((entry.label, entry.camera), [])
        match = entry if entry in candidates else next((old for old in candidates if _remains_of(old, entry)), None)
        if match is None:
            raise ValueError(f"tracklet {tracklet.name} is new or has other frames")
        candidates.remove(match)
    total = sum(entry.length for entry in before)
    lost = total - sum(entry.length for entry in now)
    if lost > max(1, _MAX_LOST * total):
        raise ValueError(f"{lost:,} of its {total:,} frames are gone, and at most {_MAX_LOST:.0%} may be")
    return lost
