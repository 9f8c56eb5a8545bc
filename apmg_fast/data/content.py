"""A tracklet is its frames' bytes, whatever its name and place. Every question of sameness is answered here."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from apmg_fast.data.images import FrameError, is_blank
from apmg_fast.data.records import Dataset, Tracklet
from apmg_fast.data.workers import each_tracklet

MARK = 8  # bytes of a frame's SHA-256
CHUNK = 256  # tracklets whose keys are worth a process
_UNREAD = bytes(MARK)
# Sixteenths hold the first and last frames, and every frame of an evenly spaced clip of 1, 2, 4 or 8.
_SEGMENTS = 16


@functools.lru_cache(maxsize=4096)
def key_frames(length: int) -> tuple[int, ...]:
    """The frames that make a key: at most 17, so that its cost does not grow with the tracklet."""
    return tuple(sorted({min(step * length // _SEGMENTS, length - 1) for step in range(_SEGMENTS + 1)}))


def unpack(marks: bytes) -> list[bytes]:
    return [marks[start : start + MARK] for start in range(0, len(marks), MARK)]


class Content(NamedTuple):
    """The marks of the frames at `indices`, packed. Marks find a tracklet again after it lost or gained frames."""

    length: int
    indices: Sequence[int]
    packed: bytes

    @property
    def marks(self) -> dict[bytes, int]:
        """Each mark with its frame's index, in order, without the files that cannot be opened."""
        return {mark: index for mark, index in zip(unpack(self.packed), self.indices, strict=True) if mark != _UNREAD}

    @property
    def unread(self) -> list[int]:
        return [index for mark, index in zip(unpack(self.packed), self.indices, strict=True) if mark == _UNREAD]

    @property
    def key(self) -> str:
        return hashlib.sha256(self.length.to_bytes(8, "little") + self.packed).hexdigest()[:32]


Contents = Mapping[Tracklet, Content]


def _mark(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return hashlib.sha256(file.read()).digest()[:MARK]
    except OSError:
        return _UNREAD


def read_content(tracklet: Tracklet, indices: Sequence[int] | None = None) -> Content:
    """From the key's frames, unless `indices` names others."""
    indices = key_frames(len(tracklet)) if indices is None else indices
    return Content(len(tracklet), indices, b"".join(_mark(tracklet.path(index)) for index in indices))


def read_contents(tracklets: Sequence[Tracklet], indices: Sequence[int] | None = None) -> dict[Tracklet, Content]:
    read = functools.partial(read_content, indices=indices)
    return dict(zip(tracklets, each_tracklet(read, tracklets, "indexing", CHUNK), strict=True))


def require_present(contents: Iterable[tuple[Tracklet, Content]]) -> None:
    for tracklet, content in contents:
        for index in content.unread:
            raise FrameError(
                f"frame {tracklet.path(index)} is missing or cannot be opened; "
                "`apmg-fast data check` lists all such frames"
            )


def shared_marks(tracklet: Tracklet, content: Content, known: Container[bytes]) -> list[bytes]:
    """The tracklet's marks that are among `known`. A blank frame alone is no evidence: any camera can give one."""
    shared = {mark: index for mark, index in content.marks.items() if mark in known}
    return [] if len(shared) == 1 and is_blank(tracklet.path(*shared.values())) else list(shared)


def leaks(dataset: Dataset, contents: Contents) -> list[str]:
    """A line for each test tracklet that has frames of a training tracklet."""
    owners = {mark: tracklet for tracklet in dataset.train for mark in contents[tracklet].marks}
    return [
        f"test tracklet {tracklet.name} has the same frames as training tracklet {owners[shared[0]].name}"
        for tracklet in dataset.test
        if tracklet.identity not in dataset.not_people
        and (shared := shared_marks(tracklet, contents[tracklet], owners))
    ]


def keys(tracklets: Sequence[Tracklet], contents: Contents) -> list[str]:
    """For telling which of `tracklets` are the same one. Where frames are absent, none is."""
    return [str(index) if contents[t].unread else contents[t].key for index, t in enumerate(tracklets)]
