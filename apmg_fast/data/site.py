"""What a model remembers of its training data, so that it never takes one site's camera for another's."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from apmg_fast.data.records import Tracklet, identities


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _text_digest(text: str) -> str:
    return _digest(os.fsencode(text))


def _place(tracklet: Tracklet) -> str:
    return _text_digest(f"{tracklet.identity}/{os.path.basename(tracklet.frames[0])}")


def _content(tracklet: Tracklet) -> str | None:
    path = Path(tracklet.path(0))
    return _digest(path.read_bytes()) if path.is_file() else None


@dataclass(frozen=True)
class Site:
    """Camera names in the order of their embeddings, and digests that tell the training data from other data.

    `witnesses` maps a camera to two digests of one training frame: its identity and name, and its bytes.
    """

    cameras: list[str] = field(default_factory=list)
    witnesses: dict[str, list[str | None]] = field(default_factory=dict)
    people: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, train: Sequence[Tracklet], validation: Sequence[Tracklet] = ()) -> Site:
        """Validation identities count as trained on, since they chose the checkpoint."""
        firsts = {tracklet.camera or "": tracklet for tracklet in reversed(train)}
        witnesses = {camera: [_place(first), _content(first)] for camera, first in sorted(firsts.items())}
        people = sorted(map(_text_digest, identities([*train, *validation])))
        return cls([camera for camera in witnesses if camera], witnesses, people)

    def recognised(self, tracklets: Sequence[Tracklet]) -> list[str]:
        """The cameras whose witness frame is among `tracklets`, under the same camera name."""
        candidates = [t for t in tracklets if (t.camera or "") in self.witnesses]
        found = {
            tracklet.camera or ""
            for tracklet in candidates
            if (witness := self.witnesses[tracklet.camera or ""])[0] == _place(tracklet)
            and witness[1] == _content(tracklet)
        }
        return sorted(found)

    def camera_indices(self, cameras: Iterable[str | None]) -> list[int]:
        """Each camera's embedding row. A name that is not in `self.cameras` gets the neutral embedding, -1."""
        rows: dict[str | None, int] = {camera: index for index, camera in enumerate(self.cameras)}
        return [rows.get(camera, -1) for camera in cameras]

    def trained_on(self, tracklets: Sequence[Tracklet]) -> list[bool]:
        """For tracklets of this site: whether each one's identity was trained on."""
        people = set(self.people)
        return [_text_digest(tracklet.identity or "") in people for tracklet in tracklets]
