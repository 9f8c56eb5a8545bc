"""Tell whether two readings are of one data set, so that their names mean the same people and cameras."""

from __future__ import annotations

import hashlib
import heapq
import json
from collections import Counter
from collections.abc import Sequence

from apmg_fast.data.content import MARK, Contents

# For a sample of the pairs of identity and camera, the marks of some of their tracklets' first frames.
# Both samples keep the lowest digests, so that two readings of overlapping data pick the same ones.
Sketch = dict[str, list[str]]
_PAIRS, _MARKS = 2048, 4


def sketch(contents: Contents) -> Sketch:
    marks: dict[tuple[str | None, str | None], set[str]] = {}
    for tracklet, content in contents.items():
        if 0 in content.marks.values():
            marks.setdefault((tracklet.identity, tracklet.camera), set()).add(content.packed[:MARK].hex())
    pairs = {hashlib.sha256(json.dumps(pair).encode()).hexdigest()[:16]: found for pair, found in marks.items()}
    return {pair: heapq.nsmallest(_MARKS, pairs[pair]) for pair in heapq.nsmallest(_PAIRS, pairs)}


def same_data(sketches: Sequence[Sketch]) -> list[tuple[int, int]]:
    """The pairs of sketches in which at least half of the names that both use stand for the same frames."""
    holders: dict[tuple[str, str], list[int]] = {}
    pairs = []
    for index, one in enumerate(sketches):
        agreeing: Counter[int] = Counter()
        for name, marks in one.items():
            agreeing.update({other for mark in marks for other in holders.get((name, mark), ())})
            for mark in marks:
                holders.setdefault((name, mark), []).append(index)
        pairs += [(other, index) for other, n in agreeing.items() if 2 * n >= len(one.keys() & sketches[other].keys())]
    return pairs
