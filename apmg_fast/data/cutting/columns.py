"""Which column of a tracker's table is which."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

ROLES = (
    *("frame", "track", "left", "top", "right", "bottom", "centre_x", "centre_y", "width", "height"),
    *("confidence", "class", "visibility"),
)
LEAST = 6  # columns: a frame, a track and a box
ADVICE = f"name every column with --columns, from {', '.join(ROLES)}, and _ for one to ignore"

_NUMBERED = "(id|idx|index|num|number|no|nr)"
_BOX = "(bb|bbox|box|rect)?"
# Each role's names, in lower case without punctuation. The second pattern counts only where the first finds none.
_NAMES = {
    "frame": (f"frame{_NUMBERED}?|framecount(er)?", f"(image|img){_NUMBERED}?|fn|fid"),
    "track": (
        f"(track|tracker|tracking|tracklet){_NUMBERED}?|tid",
        f"id|identity|(object|obj|target|person){_NUMBERED}",
    ),
    "left": (f"{_BOX}(left|xleft|leftx|xmin|minx|xtl|tlx|topleftx|xtopleft|x0)", f"{_BOX}x1"),
    "top": (f"{_BOX}(top|ytop|topy|ymin|miny|ytl|tly|toplefty|ytopleft|y0)", f"{_BOX}y1"),
    "right": (f"{_BOX}(right|xright|rightx|xmax|maxx|xbr|brx|bottomrightx|xbottomright|x2)", f"{_BOX}x1"),
    "bottom": (f"{_BOX}(bottom|ybottom|bottomy|ymax|maxy|ybr|bry|bottomrighty|ybottomright|y2)", f"{_BOX}y1"),
    "centre_x": (f"{_BOX}(x(c|ctr|center|centre|mid)|(c|ctr|center|centre|mid)x)",),
    "centre_y": (f"{_BOX}(y(c|ctr|center|centre|mid)|(c|ctr|center|centre|mid)y)",),
    "width": ("(bb|bbox|box|rect)(width|w)", "width|w"),
    "height": ("(bb|bbox|box|rect)(height|h)", "height|h"),
    "x": ("(bb|bbox|box|rect)x", "x"),
    "y": ("(bb|bbox|box|rect)y", "y"),
    "confidence": (
        "conf|confidence|confidencescore",
        "(det|detection|track|box)?(score|conf|confidence|prob|probability)|flag|consider|notignored",
    ),
    "class": (f"(object|obj)?(class|cls|category){_NUMBERED}?", f"(object|obj)?(label|type|kind){_NUMBERED}?"),
    "class_name": ("(class|cls|category|label)name|classlabel", "label|name"),
    "visibility": ("vis|visibility|visibilityratio", "visible"),
}
_AXES = (("left", "right", "centre_x", "width", "x"), ("top", "bottom", "centre_y", "height", "y"))


class Axis(NamedTuple):
    """The two columns that give a box's extent along x or y. `kind` is "start", "corners", "centre" or "end"."""

    kind: str
    first: int
    second: int

    def extent(self, first: float, second: float) -> tuple[float, float]:
        """The start and the size."""
        if self.kind == "corners":
            return first, second - first
        return first - {"start": 0, "centre": second / 2, "end": second}[self.kind], second


class Columns(NamedTuple):
    frame: int
    track: int
    x: Axis
    y: Axis
    confidence: int | None = None
    classes: tuple[int, ...] = ()  # a number, a name, or both
    visibility: int | None = None


MOT = Columns(0, 1, Axis("start", 2, 4), Axis("start", 3, 5), 6, (7,), 8)
MOT_BEGINNINGS = [MOT._replace(confidence=column, classes=(), visibility=None) for column in (None, MOT.confidence)]


def _plain(name: str) -> str:
    """Without units in brackets, letter case and punctuation."""
    return re.sub(r"\((px|pixels?)\)|\[(px|pixels?)\]|[_ ]px$|[^a-z0-9]", "", name.lower())


def is_header(cells: Sequence[str]) -> bool:
    known = [cell for cell in cells if any(re.fullmatch("|".join(names), _plain(cell)) for names in _NAMES.values())]
    return len(known) >= 3


def from_header(header: Sequence[str]) -> Columns:
    """Columns by name, in any order. Those that play no part in the result may be anything."""
    names, taken = list(map(_plain, header)), set()

    def find(role: str) -> int | None:
        for pattern in _NAMES[role]:
            found = [index for index, name in enumerate(names) if index not in taken and re.fullmatch(pattern, name)]
            if len(found) > 1:
                both = " and ".join(f"{index + 1} ({header[index]!r})" for index in found)
                raise ValueError(f"columns {both} could each be the {role.replace('_', ' ')}")
            if found:
                taken.add(found[0])
                return found[0]
        return None

    def required(role: str) -> int:
        if (index := find(role)) is None:
            raise ValueError(f"none of the columns {list(header)} is known as the {role}")
        return index

    def axis(start: str, end: str, centre: str, size: str, bare: str) -> Axis:
        low, high, middle, extent = map(find, (start, end, centre, size))
        if low is None and (middle is None or extent is None):
            low = find(bare)
        # Corners come first, because a width beside them may be the frame's.
        pairs = {"corners": (low, high), "start": (low, extent), "centre": (middle, extent), "end": (high, extent)}
        for kind, (first, second) in pairs.items():
            if first is not None and second is not None:
                return Axis(kind, first, second)
        raise ValueError(
            f"the columns {list(header)} have no {start} with {size}, {start} with {end}, or centre with {size}"
        )

    if "x3" in names:
        raise ValueError(f"column {names.index('x3') + 1} is a third point, so x1 and x2 are not a box's two sides")
    frame, track, (x, y) = required("frame"), required("track"), (axis(*roles) for roles in _AXES)
    classes = tuple(index for index in (find("class"), find("class_name")) if index is not None)
    return Columns(frame, track, x, y, find("confidence"), classes, find("visibility"))


def from_option(names: Sequence[str]) -> Columns:
    """Like a header, in which every name must be known, or be _ or empty."""
    for name in names:
        if _plain(name) and not any(re.fullmatch("|".join(patterns), _plain(name)) for patterns in _NAMES.values()):
            raise ValueError(f"{name!r} is not the name of a column")
    return from_header(names)
