"""Read `[split/]identity/camera/tracklet/frames`, or any tree of unlabelled tracklets."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from apmg_fast.data.listing import frame_folders
from apmg_fast.data.records import SPLITS, Dataset, Tracklet, from_splits
from apmg_fast.text import label

LAYOUT = "[split/]identity/camera/tracklet/frames"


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
