"""MARS, indexed from its info folder alone, without touching its 1.19 million frames."""

from __future__ import annotations

from pathlib import Path

from apmg_fast.data.reading.matlab import read_matrix
from apmg_fast.data.records import Dataset, Protocol, Tracklet

JUNK, DISTRACTOR = "-1", "0"


def recognise(folder: Path) -> bool:
    return (folder / "bbox_test").is_dir() or (folder / "info" / "tracks_test_info.mat").is_file()


def _tracklets(root: Path, split: str) -> list[Tracklet]:
    table = root / "info" / f"tracks_{split}_info.mat"
    rows = read_matrix(table, f"track_{split}_info").tolist()
    listing = root / "info" / f"{split}_name.txt"
    names = listing.read_text(encoding="utf-8-sig").split()
    tracklets = []
    for start, end, identity, camera in rows:
        frames = names[start - 1 : end]
        # A name is 0001C1T0001F001.jpg: identity, camera, tracklet, frame.
        if end > len(names) or not frames or frames[0][:11] != frames[-1][:11]:
            raise ValueError(f"{listing} does not match {table.name}: names {start}-{end} are not one tracklet")
        folder = f"{root}/bbox_{split}/{frames[0][:4]}"
        tracklets.append(Tracklet(f"{split}/{frames[0][:11]}", str(identity), str(camera), folder, frames))
    return tracklets


def read(root: Path, split: int) -> Dataset:
    train, test = _tracklets(root, "train"), _tracklets(root, "test")
    queries = tuple((read_matrix(root / "info" / "query_IDX.mat", "query_IDX").ravel() - 1).tolist())
    if not all(0 <= query < len(test) for query in queries):
        raise ValueError(f"{root / 'info' / 'query_IDX.mat'} points outside the {len(test)} test tracklets")
    junk = frozenset(index for index, tracklet in enumerate(test) if tracklet.identity == JUNK)
    protocols = (
        Protocol("with-queries", "step", junk),
        Protocol("official", "trapezoid", junk),
        Protocol("without-queries", "step", junk.union(queries)),
    )
    gallery = tuple(range(len(test)))
    return Dataset("mars", root, train, test, queries, gallery, protocols, not_people=frozenset((JUNK, DISTRACTOR)))
