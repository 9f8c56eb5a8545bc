"""Recognise what a path holds, and read it. Nothing is ever written there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from apmg_fast.data.listing import entries
from apmg_fast.data.reading import duke, market, mars, two_cameras
from apmg_fast.data.reading.manifest import read_manifest
from apmg_fast.data.reading.tree import is_photo, read_photos, read_tree
from apmg_fast.data.records import SPLITS, Dataset, Tracklet, identities

Reader = Callable[[Path, int], Dataset]

_BENCHMARKS: list[tuple[Callable[[Path], bool], Reader]] = [
    (mars.recognise, mars.read),
    (two_cameras.recognise_ilids, two_cameras.read_ilids),
    (two_cameras.recognise_prid, two_cameras.read_prid),
    (duke.recognise, duke.read),
    (market.recognise, market.read),
]
_USUAL_FOLDERS = {
    *("mars", "ilids-vid", "i-lids-vid", "prid2011", "prid_2011", "dukemtmc-vidreid", "dukemtmc-videoreid"),
    *("market1501", "market-1501", "market-1501-v15.09.15"),
}
AS_TRACKLETS = ":tracklets"


def _benchmarks(folder: Path) -> Iterator[tuple[Path, Reader]]:
    for recognise, read in _BENCHMARKS:
        if recognise(folder):
            yield folder, read
            return
    for name in entries(folder)[0]:
        if name.lower() in _USUAL_FOLDERS:
            yield from _benchmarks(folder / name)


def _read_own_folder(folder: Path) -> Dataset:
    manifest = folder / "manifest.csv"
    if not manifest.is_file():
        return read_tree(folder)
    with contextlib.suppress(ValueError):
        tree = read_tree(folder)
        if identities(tree.tracklets):
            return tree.noting(f"Labels are from the folders. To use {manifest.name}, name it.")
    return read_manifest(manifest)


def other_splits(path: Path) -> list[Tracklet]:
    """If `path` is a split's folder, such as `query/`, the tracklets in the split folders beside it."""
    path, found = path.resolve(), []
    if path.is_dir() and path.name.lower() in SPLITS:
        with contextlib.suppress(ValueError, OSError):  # they were not asked for, so their faults stop nothing
            for name in entries(path.parent)[0]:
                if name.lower() in SPLITS and name != path.name:
                    found += read_tree(path.parent / name).tracklets
    return found


def location(path: Path | str) -> Path:
    """Where a data set lies on the disk: its path without AS_TRACKLETS."""
    return Path(path) if Path(path).exists() else Path(str(path).removesuffix(AS_TRACKLETS))


def _noting_junk(dataset: Dataset) -> Dataset:
    if mars.JUNK not in identities(dataset.tracklets):
        return dataset
    return dataset.noting(f"Identity {mars.JUNK} counts as a person here. If it marks junk, leave those tracklets out.")


def read_dataset(path: Path | str, split: int = 0) -> Dataset:
    """Read a benchmark's folder, a folder tree, a manifest or a photo. `split` picks one of a benchmark's ten.

    A folder that is neither a benchmark nor a labelled tree is read through its manifest.csv, if it has one.
    Market-1501's test set is single images, unless `:tracklets` follows its path.
    """
    as_tracklets, path = location(path) != Path(path), location(path).absolute()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    found = [] if path.is_file() else list(_benchmarks(path))
    if len(found) > 1:
        raise ValueError(f"{path} holds several data sets; name one of {', '.join(str(f) for f, _ in found)}")
    if as_tracklets and not (found and market.recognise(found[0][0])):
        raise ValueError(f"{AS_TRACKLETS} is for Market-1501's folder, which {path} is not; leave it out")
    if found:
        root, read = found[0]
        dataset = market.read_tracklets(root) if as_tracklets else read(root, split)
    elif is_photo(path):
        dataset = read_photos([path])
    else:
        dataset = _noting_junk(read_manifest(path) if path.is_file() else _read_own_folder(path))
    if not 0 <= split < dataset.splits:
        raise ValueError(f"{path} has no split {split}")
    return dataset
