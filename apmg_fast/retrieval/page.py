"""What HTML pages of tracklets share. A page is one file, with its pictures inside and no scripts."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from apmg_fast.data import Tracklet
from apmg_fast.data.batches.sampling import even_frames
from apmg_fast.data.images import Frame, read_frame
from apmg_fast.files import write_text
from apmg_fast.text import printable

_FRAME_SIZE = (128, 64)
SLOTS = 6  # frames that fill a card's width


class Strip(NamedTuple):
    """`frames` pictures side by side, as a data URL."""

    url: str
    frames: int


def frame_strip(frames: Iterable[Frame]) -> Strip:
    pictures, buffer = [read_frame(frame, *_FRAME_SIZE) for frame in frames], io.BytesIO()
    Image.fromarray(np.concatenate(pictures, axis=1)).save(buffer, "JPEG", quality=85)
    return Strip("data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode(), len(pictures))


def tracklet_strip(tracklet: Tracklet, count: int = SLOTS) -> Strip:
    """Up to `count` evenly spaced frames, none of them twice."""
    return frame_strip(map(tracklet.path, even_frames(len(tracklet), min(count, len(tracklet)))))


def write_page(path: Path, template: str, **values: Any) -> None:
    """`template` is a path in this package, such as "retrieval/report.html". It extends "retrieval/page.html", which
    has the style, and imports its macros from "retrieval/cards.html". All text is escaped and made printable."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("apmg_fast", "."),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    write_text(path, pages.get_template(template).render(values, slots=SLOTS))
