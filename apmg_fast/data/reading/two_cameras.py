"""iLIDS-VID and PRID-2011: one tracklet per person and camera, and ten splits of the people."""

from __future__ import annotations

import dataclasses
import json
import random
from pathlib import Path

from apmg_fast.data.listing import entries
from apmg_fast.data.reading.matlab import read_matrix
from apmg_fast.data.records import Dataset, Tracklet, from_splits
from apmg_fast.text import label

Split = tuple[list[str], list[str]]  # training people, test people

_ILIDS_SPLITS = ("train-test people splits/train_test_splits_ilidsvid.mat", "train_test_splits_ilidsvid.mat")
_PRID_SPLITS = (
    "splits_prid2011.json",
    "splits_prid.mat",
    "train_test_splits_prid.mat",
    "train-test people splits/train_test_splits_prid.mat",
)
_PRID_SHARED_PEOPLE, _PRID_MIN_FRAMES, _SPLITS = 200, 27, 10


def recognise_ilids(folder: Path) -> bool:
    return all((folder / "sequences" / camera).is_dir() for camera in ("cam1", "cam2"))


def recognise_prid(folder: Path) -> bool:
    return all((folder / "multi_shot" / camera).is_dir() for camera in ("cam_a", "cam_b"))


def _nearby(root: Path, names: tuple[str, ...]) -> Path | None:
    """Split files lie beside the frames' folder, or up to two folders above."""
    candidates = (folder / name for folder in (root, *root.parents[:2]) for name in names)
    return next((path for path in candidates if path.is_file()), None)


def _matrix_splits(path: Path, people: list[str]) -> list[Split]:
    """Rows hold 1-based positions in the sorted list of people; the first half is the test set."""
    rows = read_matrix(path, "ls_set")
    if rows.shape[1] != len(people) or rows.min() < 1 or rows.max() > len(people):
        raise ValueError(f"{path} splits {rows.shape[1]} people, but the frames show {len(people)}")
    half = len(people) // 2
    return [([people[i - 1] for i in row[half:]], [people[i - 1] for i in row[:half]]) for row in rows]


def _json_splits(path: Path) -> list[Split]:
    try:
        splits = [(split["train"], split["test"]) for split in json.loads(path.read_bytes())]
        shared = [person for train, test in splits for person in set(train) & set(test)]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f'{path} must be a JSON list of {{"train": [...], "test": [...]}}: {error!r}') from error
    if shared:
        raise ValueError(f"{path} has {shared[0]} in both halves of a split")
    return splits


def _dataset(layout: str, root: Path, cameras: list[Path], splits: list[Split], split: int, note: str) -> Dataset:
    def tracklets(people: list[str], *folders: Path) -> list[Tracklet]:
        return [
            Tracklet(
                label(f"{folder.name}/{person}"),
                label(person),
                folder.name,
                str(folder / person),
                entries(folder / person)[1],
            )
            for person in sorted(people)
            for folder in folders
        ]

    if split >= len(splits):
        raise ValueError(f"{layout} has splits 0 to {len(splits) - 1}, not {split}")
    train, test = splits[split]
    parts = {
        "train": tracklets(train, *cameras),
        "query": tracklets(test, cameras[0]),
        "gallery": tracklets(test, cameras[1]),
    }
    note = f"Split {split} (of 0-{len(splits) - 1}), {note}"
    return dataclasses.replace(from_splits(layout, root, parts), splits=len(splits), notes=(note,))


def read_ilids(root: Path, split: int) -> Dataset:
    cameras = [root / "sequences" / "cam1", root / "sequences" / "cam2"]
    path = _nearby(root, _ILIDS_SPLITS)
    if path is None:
        raise FileNotFoundError(f"iLIDS-VID needs {_ILIDS_SPLITS[0]!r} in or beside {root}; it is part of the download")
    return _dataset(
        "ilids-vid", root, cameras, _matrix_splits(path, entries(cameras[0])[0]), split, f"from {path.name}."
    )


def read_prid(root: Path, split: int) -> Dataset:
    cameras = [root / "multi_shot" / "cam_a", root / "multi_shot" / "cam_b"]
    path = _nearby(root, _PRID_SPLITS)
    if path is not None and path.suffix == ".json":
        return _dataset("prid2011", root, cameras, _json_splits(path), split, f"from {path.name}.")

    # Beyond number 200, the same number is a different person in each camera.
    people = [
        person
        for person in (f"person_{number:04d}" for number in range(1, _PRID_SHARED_PEOPLE + 1))
        if all((c / person).is_dir() and len(entries(c / person)[1]) >= _PRID_MIN_FRAMES for c in cameras)
    ]
    if path is not None:
        return _dataset("prid2011", root, cameras, _matrix_splits(path, people), split, f"from {path.name}.")
    shuffles = [random.Random(seed).sample(people, len(people)) for seed in range(_SPLITS)]
    splits = [(order[len(people) // 2 :], order[: len(people) // 2]) for order in shuffles]
    note = (
        f"derived with a fixed seed from the {len(people)} people who have {_PRID_MIN_FRAMES} frames or more in both "
        f"cameras, because no split file ({_PRID_SPLITS[0]}) was found. Published figures use other splits."
    )
    return _dataset("prid2011", root, cameras, splits, split, note)
