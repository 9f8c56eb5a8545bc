"""Read `[split/]identity/camera/tracklet/frames`, any tree of unlabelled tracklets, or photos."""

from __future__ import annotations

import mimetypes
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from apmg_fast.data.listing import IMAGE_SUFFIXES, frame_folders, natural
from apmg_fast.data.records import SPLITS, Dataset, Tracklet, from_splits
from apmg_fast.text import label

LAYOUT = "[split/]identity/camera/tracklet/frames"


def is_photo(path: Path) -> bool:
    """By its name. Other kinds of image than a folder is searched for count too, since this one was asked for."""
    kind = mimetypes.guess_type(path.name)[0] or ""
    return (path.suffix.lower() in IMAGE_SUFFIXES or kind.startswith("image/")) and not path.is_dir()


def read_photos(paths: Sequence[Path]) -> Dataset:
    """Pictures of one person, as one tracklet in the order of their names."""
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"{path} does not exist")
    frames = sorted({str(path.absolute()) for path in paths}, key=natural)
    name = label(os.path.basename(frames[0])) + (f" and {len(frames) - 1} more" if len(frames) > 1 else "")
    return from_splits("photos", paths[0], {"": [Tracklet(name, None, None, "", frames)]})


def read_tree(root: Path) -> Dataset:
    found = list(frame_folders(root))
    if not found:
        raise ValueError(f"{root} holds no images; expected {LAYOUT}, a manifest or a known benchmark")
    has_splits = any(parts and parts[0].lower() in SPLITS for parts, _ in found)
    depth = Counter(len(parts) for parts, _ in found).most_common(1)[0][0]
    labelled = depth - has_splits == 3

    splits: dict[str, list[Tracklet]] = {}
    for parts, frames in found:
        folder = root.joinpath(*parts)
        split = parts[0].lower() if has_splits else ""
        if has_splits and split not in SPLITS:
            raise ValueError(f"{root / parts[0]} is not one of the splits {', '.join(SPLITS)}; rename or move it")
        if labelled and len(parts) != depth:
            raise ValueError(f"{folder} holds images but is not at the depth of {LAYOUT}")
        identity, camera = (label(parts[-3]), label(parts[-2])) if labelled else (None, None)
        name = label("/".join(parts) or root.name)
        splits.setdefault(split, []).append(Tracklet(name, identity, camera, str(folder), frames))
    return from_splits("tree", root, splits)
