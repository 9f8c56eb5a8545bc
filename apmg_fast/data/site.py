"""What a model remembers of its training data: enough to know its frames again, and no name but the cameras'."""

from __future__ import annotations

import base64
import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from apmg_fast.data.content import Contents, shared_marks, unpack
from apmg_fast.data.records import Tracklet

_MAX_MARKS = 500_000  # 5 MB of a checkpoint's header; past that, each tracklet keeps fewer, and at least one


def _by_camera(tracklets: Iterable[Tracklet], contents: Contents, each: int) -> dict[str, bytes]:
    marks: dict[str, list[bytes]] = {}
    for tracklet in tracklets:
        marks.setdefault(tracklet.camera or "", []).extend(list(contents[tracklet].marks)[:each])
    return {camera: b"".join(marks[camera]) for camera in sorted(marks)}


@dataclass(frozen=True)
class Site:
    """`cameras` are names, in the order of their embeddings. `trained` and `tested` hold, for each camera's name or
    "", the packed marks of frames that the model learned from, and of those that its run only scored.

    `people` are digests of identities' names, which only format version 1 has, with one mark for each camera.
    """

    cameras: list[str] = field(default_factory=list)
    trained: dict[str, bytes] = field(default_factory=dict)
    tested: dict[str, bytes] = field(default_factory=dict)
    people: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        contents: Contents,
        train: Sequence[Tracklet],
        validation: Sequence[Tracklet] = (),
        test: Sequence[Tracklet] = (),
    ) -> Site:
        """Validation counts as trained on, since it chose the checkpoint."""
        each = max(1, _MAX_MARKS // (len(train) + len(validation) + len(test)))
        trained, tested = (_by_camera(part, contents, each) for part in ([*train, *validation], test))
        return cls(sorted({tracklet.camera for tracklet in train if tracklet.camera}), trained, tested)

    def header(self) -> dict[str, Any]:
        trained, tested = (
            {camera: base64.b64encode(marks).decode() for camera, marks in part.items()}
            for part in (self.trained, self.tested)
        )
        return {"cameras": self.cameras, "trained": trained, "tested": tested, "people": self.people}

    @classmethod
    def from_header(cls, header: Mapping[str, Any], version: int) -> Site:
        if version == 1:
            trained = {camera: bytes.fromhex(mark or "") for camera, (_, mark) in header["witnesses"].items()}
            tested = {}
        else:
            trained, tested = (
                {camera: base64.b64decode(marks, validate=True) for camera, marks in header[part].items()}
                for part in ("trained", "tested")
            )
        if not all(isinstance(name, str) for name in header["cameras"] + header["people"]):
            raise ValueError("its cameras and people must be lists of text")
        return cls(header["cameras"], trained, tested, header["people"])

    @functools.cached_property
    def _filmed_by(self) -> dict[bytes, tuple[str, ...]]:
        cameras: dict[bytes, tuple[str, ...]] = {}
        for camera, marks in [*self.trained.items(), *self.tested.items()]:
            for mark in set(unpack(marks)):
                cameras[mark] = (*cameras.get(mark, ()), camera)
        return cameras

    def recognise(self, contents: Contents) -> dict[str, str] | None:
        """The model's own name for each of a data set's cameras that it knows; None if it knows no frame at all.

        A camera is known by its frames, and only if all the known ones among them came from one training camera.
        """
        candidates: dict[str, set[str]] = {}
        for tracklet, content in contents.items():
            name, filmers = tracklet.camera or "", set(map(self._filmed_by.get, content.marks))
            for cameras in map(set, filter(None, filmers)):
                is_news = name not in candidates or not candidates[name] <= cameras
                if is_news and shared_marks(tracklet, content, self._filmed_by):  # which may have to decode a frame
                    candidates[name] = candidates.get(name, cameras) & cameras
        if not candidates:
            return None
        own = {name: name if name in found or len(found) != 1 else min(found) for name, found in candidates.items()}
        return {name: own[name] for name in sorted(own) if name and own[name] in candidates[name] & {*self.cameras}}

    def camera_indices(self, cameras: Iterable[str | None]) -> list[int]:
        """Each camera's embedding row. A name that is not in `self.cameras` gets the neutral embedding, -1."""
        rows: dict[str | None, int] = {camera: index for index, camera in enumerate(self.cameras)}
        return [rows.get(camera, -1) for camera in cameras]

    def trained_on(self, contents: Contents) -> set[Tracklet]:
        """The tracklets with frames that the model learned from."""
        marks = {mark for packed in self.trained.values() for mark in unpack(packed)}
        return {tracklet for tracklet, content in contents.items() if shared_marks(tracklet, content, marks)}

    def named(self, identities: Iterable[str]) -> set[str]:
        """Those that bear the name of one of `people`."""
        people = set(self.people)
        return {name for name in identities if hashlib.sha256(name.encode()).hexdigest()[:16] in people}
