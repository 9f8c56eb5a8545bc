"""A video that is kept as a folder of images, such as MOTChallenge's `img1/` with its `seqinfo.ini`."""

from __future__ import annotations

import configparser
import hashlib
import re
from collections.abc import Collection, Generator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from apmg_fast.data.images import open_image
from apmg_fast.data.listing import entries

INFO, _USUAL_FOLDER = "seqinfo.ini", "img1"
_LAST_NUMBER = re.compile(r"([0-9]+)[^0-9]*\.\w+$")


def _read_info(path: Path) -> tuple[str, float | None]:
    """The images' folder and the frame rate."""
    info = configparser.ConfigParser(interpolation=None, strict=False, allow_no_value=True)
    try:
        info.read_string(path.read_text("utf-8-sig", "replace") if path.is_file() else "")
        values = {key: (value or "").strip("\"'") for name in info.sections() for key, value in info[name].items()}
        fps = float(values.get("framerate", "").replace(",", ".") or 0)
    except (configparser.Error, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    return values.get("imdir", "").replace("\\", "/") or _USUAL_FOLDER, fps if 0 < fps < np.inf else None


class ImageSequence:
    """`path` is the sequence's folder, its seqinfo.ini or its images' folder."""

    def __init__(self, path: Path, first_frame: int) -> None:
        path = path.resolve()
        root = path.parent if path.is_file() or path.name == _read_info(path.parent / INFO)[0] else path
        inner, self.fps = _read_info(root / INFO)
        self.path = root / inner if (root / inner).is_dir() else path
        self.name = self.stem = root.name
        self._first_frame, self._images = first_frame, entries(self.path)[1] if self.path.is_dir() else []
        if not self._images:
            raise ValueError(f"{path} holds no images, and no folder {inner} of them")
        digest = hashlib.sha256()
        for image in self._images:
            digest.update((self.path / image).read_bytes())
        self.id = digest.hexdigest()[:32]

    def _by_index(self, wanted: Collection[int]) -> dict[int, str]:
        """Names that count frames are followed, so that a missing image shifts no other. Any other names, such as
        times, only give the order."""
        numbered = {int(match[1]): image for image in self._images if (match := _LAST_NUMBER.search(image))}
        if len(numbered) == len(self._images):
            lowest = min(numbered)
            origin = 0 if lowest == 0 else max(1, self._first_frame)
            if lowest - origin < len(numbered) or all(index + origin in numbered for index in wanted):
                return {number - origin: image for number, image in numbered.items()}
        return dict(enumerate(self._images))

    def frames(self, wanted: Collection[int]) -> Generator[tuple[int, NDArray[np.uint8]], None, None]:
        """The wanted frames, counted from 0, one at a time."""
        images = self._by_index(wanted)
        if missing := [index for index in wanted if index not in images]:
            raise ValueError(
                f"{self.path} has no image for frame {min(missing) + self._first_frame} among its {len(images)}, which "
                f"go from {self._images[0]} to {self._images[-1]}; do the tracks belong to this sequence?"
            )
        for index in sorted(wanted):
            yield index, np.asarray(open_image(self.path / images[index]))
