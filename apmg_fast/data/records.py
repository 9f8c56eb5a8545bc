"""The records that every reader produces."""

from __future__ import annotations

import dataclasses
import os
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

MAX_FRAMES = 1_000_000
SPLITS = ("train", "test", "query", "gallery")


@dataclass(frozen=True, slots=True)
class Tracklet:
    """One person's pass through one camera. `frames` are paths from `folder`, in time order."""

    name: str
    identity: str | None
    camera: str | None
    folder: str
    frames: Sequence[str]

    def __post_init__(self) -> None:
        if not 1 <= len(self.frames) <= MAX_FRAMES:
            raise ValueError(f"tracklet {self.name} has {len(self.frames):,} frames; it needs 1 to {MAX_FRAMES:,}")

    def __len__(self) -> int:
        return len(self.frames)

    def __hash__(self) -> int:
        return hash(self.name)

    def path(self, index: int) -> str:
        return os.path.join(self.folder, self.frames[index])


@dataclass(frozen=True)
class Protocol:
    """A way to score: the kind of average precision, and test tracklets left out of the gallery."""

    name: str = "cross-camera"
    ap: str = "step"
    ignored: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Dataset:
    """`queries` and `gallery` index `test`. Data with no split folders or column is `unsplit`, and all in `test`."""

    layout: str
    root: Path
    train: Sequence[Tracklet]
    test: Sequence[Tracklet]
    queries: tuple[int, ...]
    gallery: tuple[int, ...]
    protocols: tuple[Protocol, ...] = (Protocol(),)
    splits: int = 1
    unsplit: bool = False
    notes: tuple[str, ...] = ()
    not_people: frozenset[str] = frozenset()  # labels that a benchmark gives to junk and distractors

    @property
    def tracklets(self) -> list[Tracklet]:
        return [*self.train, *self.test]

    @property
    def has_own_protocols(self) -> bool:
        """Whether it is a benchmark whose rules say what each query sees, which nothing here may change."""
        return self.protocols != (Protocol(),)

    def testing_on(self, test: Sequence[Tracklet], train: Sequence[Tracklet] = ()) -> Dataset:
        """The same source with other splits, in which every test tracklet queries all the others."""
        everything = tuple(range(len(test)))
        return dataclasses.replace(
            self, train=train, test=test, queries=everything, gallery=everything, protocols=(Protocol(),)
        )

    def noting(self, note: str) -> Dataset:
        return dataclasses.replace(self, notes=(*self.notes, note))

    def part(self, name: str) -> list[Tracklet]:
        """The tracklets of "all", "train", "test", "query" or "gallery"."""
        if name in ("query", "gallery"):
            return [self.test[index] for index in (self.queries if name == "query" else self.gallery)]
        return list({"all": self.tracklets, "train": self.train, "test": self.test}[name])


def from_splits(layout: str, root: Path, splits: Mapping[str, Sequence[Tracklet]]) -> Dataset:
    """A data set from tracklets by split name, where "" means that there are no splits."""
    train, test, query, gallery = (splits.get(name, ()) for name in SPLITS)
    if test and (query or gallery):
        raise ValueError(f"{root} has both a test split and query or gallery splits; keep one kind")
    if query or gallery:
        test = [*query, *gallery]
        return Dataset(layout, root, train, test, tuple(range(len(query))), tuple(range(len(query), len(test))))
    return Dataset(layout, root, (), (), (), (), unsplit="" in splits).testing_on(splits.get("", test), train)


def identities(tracklets: Iterable[Tracklet]) -> list[str]:
    return sorted({tracklet.identity for tracklet in tracklets if tracklet.identity is not None})


def hold_out(tracklets: Sequence[Tracklet], share: float) -> tuple[list[Tracklet], list[Tracklet]]:
    """Kept and held-out tracklets, split by identity. The split is the same for every training seed."""
    names = identities(tracklets)
    held = set(random.Random(0).sample(names, min(len(names), max(2, round(share * len(names))))))
    return [t for t in tracklets if t.identity not in held], [t for t in tracklets if t.identity in held]
