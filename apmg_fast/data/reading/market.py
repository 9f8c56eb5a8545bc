"""Market-1501: single images in `bounding_box_train/`, `query/` and `bounding_box_test/`, labelled by their names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from apmg_fast.data.listing import entries
from apmg_fast.data.reading.mars import JUNK
from apmg_fast.data.records import Dataset, Protocol, Tracklet
from apmg_fast.text import label

DISTRACTOR = "0000"
_NAME = re.compile(r"(?P<identity>-1|[0-9]+)_(?P<camera>c[0-9]+)s[0-9]+_[0-9]+_[0-9]+\.")


def recognise(folder: Path) -> bool:
    return (folder / "bounding_box_test").is_dir()


def _images(folder: Path, split: str) -> list[Tracklet]:
    """Each as a tracklet of one frame. No protocol ranks junk, so it is left out."""
    images, place = [], str(folder)
    for name in entries(folder)[1]:
        match = _NAME.match(name)
        if match is None:
            raise ValueError(f"{folder / name} is not named as Market-1501's images are, like 0002_c1s1_000451_03.jpg")
        if match["identity"] != JUNK:
            images.append(Tracklet(label(f"{split}/{name}"), match["identity"], match["camera"], place, (name,)))
    return images


def _tracklets(folder: Path, split: str) -> list[Tracklet]:
    """Each person's images from one camera. The distractors share a label but are no one person."""
    groups: dict[tuple[str | None, str | None], list[str]] = {}
    for image in _images(folder, split):
        if image.identity != DISTRACTOR:
            groups.setdefault((image.identity, image.camera), []).extend(image.frames)
    return [
        Tracklet(f"{split}/{identity}/{camera}", identity, camera, str(folder), frames)
        for (identity, camera), frames in groups.items()
    ]


def _train(root: Path) -> Sequence[Tracklet]:
    """Tracklets under both readings: a clip of one image repeated would cost T frames and teach one."""
    return _tracklets(root / "bounding_box_train", "train")


def read(root: Path, split: int) -> Dataset:
    query, gallery = _images(root / "query", "query"), _images(root / "bounding_box_test", "gallery")
    test = [*query, *gallery]
    queries, items = tuple(range(len(query))), tuple(range(len(query), len(test)))
    protocols = (Protocol("single-image", "step"), Protocol("single-image-official", "trapezoid"))
    return Dataset(
        "market1501", root, _train(root), test, queries, items, protocols, not_people=frozenset([DISTRACTOR])
    )


def read_tracklets(root: Path) -> Dataset:
    test = _tracklets(root / "bounding_box_test", "test")
    everything = tuple(range(len(test)))
    note = "Market-1501 is read as tracklets, so scores cannot be compared with published ones."
    return Dataset(
        "market1501-tracklets",
        root,
        _train(root),
        test,
        everything,
        everything,
        (Protocol("tracklets"),),
        notes=(note,),
    )
