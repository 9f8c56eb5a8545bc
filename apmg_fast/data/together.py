"""Tracks that were on screen together, and so are different people."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

COLUMNS = {"video_id": pa.large_string(), "track": pa.uint64(), "first_frame": pa.int64(), "last_frame": pa.int64()}


class Appearances:
    """When each tracklet was on screen, from its provenance: lists or Arrow columns, in which any value may be None.

    Two tracklets are together if they are of different tracks in one video, and their ranges of frames overlap.
    One that lacks any of the four is together with none.
    """

    def __init__(self, video_id: Any, track: Any, first_frame: Any, last_frame: Any) -> None:
        table = pa.table([video_id, track, first_frame, last_frame], schema=pa.schema(COLUMNS))
        self._known = np.logical_and.reduce([column.is_valid().to_numpy() for column in table.columns])
        table = table.filter(self._known)
        self._rows = np.flatnonzero(self._known)  # what follows is held for these alone
        self._video = pc.index_in(table["video_id"], table["video_id"].unique()).to_numpy().astype(np.int64)
        self._track, *ends = (column.to_numpy() for column in table.columns[1:])
        self._first, self._last = np.minimum(*ends), np.maximum(*ends)

    def together(self, ones: Any, others: Any) -> NDArray[np.bool_]:
        """For indices of tracklets, which broadcast against each other."""
        known = self._known[ones] & self._known[others]
        if not known.any():
            return known
        one, other = (self._rows.searchsorted(rows).clip(max=len(self._rows) - 1) for rows in (ones, others))
        overlap = (self._first[one] <= self._last[other]) & (self._first[other] <= self._last[one])
        return known & overlap & (self._video[one] == self._video[other]) & (self._track[one] != self._track[other])

    def pairs(self) -> NDArray[np.int64]:
        """All that are together, as (pairs, 2) with the lower index first. The time is that of a sort and the pairs."""
        # On one clock for all videos, a tracklet meets those that start after it does and before it ends.
        frames, ranks = np.unique(np.concatenate([self._first, self._last]), return_inverse=True)
        starts, ends = self._video * len(frames) + ranks.reshape(2, -1)
        order, places = np.argsort(starts, kind="stable"), np.arange(len(starts))
        counts = starts[order].searchsorted(ends[order], side="right") - places - 1
        later = np.arange(counts.sum()) + np.repeat(places + 1 - (counts.cumsum() - counts), counts)
        one, other = np.repeat(order, counts), order[later]
        return self._rows[np.sort(np.stack([one, other], 1)[self._track[one] != self._track[other]], axis=1)]
