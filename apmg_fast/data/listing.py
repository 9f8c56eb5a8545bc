"""List folders in an order that does not depend on the file system, without the clutter."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_CLUTTER = ("__MACOSX", "@eaDir")
_DIGITS = re.compile(r"([0-9]+)")


def natural(name: str) -> tuple[list[Any], str]:
    """A sort key that puts 2.jpg before 10.jpg."""
    parts: list[Any] = _DIGITS.split(name)
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def entries(folder: Path | str) -> tuple[list[str], list[str]]:
    """The names of a folder's subfolders and of its images."""
    folders, images = [], []
    with os.scandir(folder) as listing:
        for entry in listing:
            if entry.name.startswith(".") or entry.name in _CLUTTER:
                continue
            if entry.is_dir():
                folders.append(entry.name)
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                images.append(entry.name)
    return sorted(folders, key=natural), sorted(images, key=natural)


def frame_folders(root: Path, parts: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Each folder under `root` that holds images, as its path's parts and the images' names."""
    folders, images = entries(root.joinpath(*parts))
    # Pictures beside the top folders are previews or figures, not a tracklet.
    if images and (parts or not folders):
        yield parts, images
    for name in folders:
        yield from frame_folders(root, (*parts, name))
