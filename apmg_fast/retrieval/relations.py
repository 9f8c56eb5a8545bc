"""What queries and gallery items are to each other: the same tracklet, person or camera, or on screen together."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from apmg_fast.data.sketch import same_data
from apmg_fast.data.together import COLUMNS, Appearances
from apmg_fast.retrieval.embeddings import Embeddings

# Format version 1 has no keys. There a tracklet is known by its embedding, and by the end of its name.
_SAME_EMBEDDING = 0.9999
_NO_LABEL, _OTHER_LABEL = -1, -2  # a query's code and a gallery item's, which therefore never agree


def data_sets(files: Sequence[Embeddings]) -> list[NDArray[np.int64]]:
    """For each file's sources, a number that those of one data set share."""
    sources = [source for file in files for source in file.sources]
    links = same_data([source.sketch for source in sources])
    for old, source in enumerate(sources):
        if not source.sketch:  # format version 1 has only the path to go by
            links += [(old, index) for index, other in enumerate(sources) if other.data == source.data]
    groups = np.arange(len(sources))
    for one, other in links:
        groups[groups == groups[other]] = groups[one]
    return np.split(groups, np.cumsum([len(file.sources) for file in files])[:-1])


def _joined(files: Sequence[Embeddings], name: str) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for file in files for chunk in file.column(name).chunks])


class Relations:
    """The galleries' tracklets are items, numbered through all of them in order.

    `groups` and `cameras` number the data sets and the cameras, of the queries and of the items. No camera is 0.
    """

    def __init__(self, queries: Embeddings, galleries: Sequence[Embeddings], other_cameras: bool) -> None:
        self.queries, self.galleries, self.other_cameras = queries, galleries, other_cameras
        self.starts = [0, *itertools.accumulate(map(len, galleries))]
        files = [queries, *galleries]
        groups = [group[file.column("source").to_numpy()] for group, file in zip(data_sets(files), files, strict=True)]
        self.groups = groups[0], np.concatenate(groups[1:])
        self._keys = self._codes("key", by_data_set=False)
        self._identities = self._codes("identity")
        self._labelled = _joined(galleries, "identity").is_valid().to_numpy()
        self.cameras = self._camera_codes()
        imported = queries.has_tracks and any(gallery.has_tracks for gallery in galleries)
        self._appearances = Appearances(*(_joined(files, name) for name in COLUMNS)) if imported else None
        self.repeated = self._repeats()
        self._keyless = not all(file.has_keys for file in files)
        self._found_itself: dict[int, list[int]] = {}
        relevant = np.flatnonzero(self._identities[1] >= 0)
        self._by_identity = relevant[np.argsort(self._identities[1][relevant], kind="stable")]
        self._sorted_identities = self._identities[1][self._by_identity]

    def _codes(self, name: str, by_data_set: bool = True) -> tuple[NDArray[Any], NDArray[Any]]:
        """A column of the queries and of the items, as numbers that are equal where the labels mean the same."""
        values = self.queries.column(name).drop_null().unique()

        def encode(column: pa.ChunkedArray, groups: NDArray[Any], absent: int) -> NDArray[Any]:
            codes = pc.index_in(column, values).fill_null(absent).to_numpy()
            return np.where(codes < 0, absent, codes + len(values) * groups) if by_data_set else codes

        return (
            encode(self.queries.column(name), self.groups[0], _NO_LABEL),
            encode(_joined(self.galleries, name), self.groups[1], _OTHER_LABEL),
        )

    def _camera_codes(self) -> list[NDArray[Any]]:
        names = _joined([self.queries, *self.galleries], "camera")
        values = names.drop_null().unique()
        codes = pc.index_in(names, values).fill_null(-1).to_numpy()
        codes = pa.array(codes + len(values) * np.concatenate(self.groups), mask=codes < 0)
        return np.split(codes.dictionary_encode().indices.fill_null(-1).to_numpy() + 1, [len(self.queries)])

    def _repeats(self) -> NDArray[np.bool_]:
        """The items that an earlier gallery has too."""
        if len(self.galleries) == 1:
            return np.zeros(self.starts[-1], bool)
        keys = _joined(self.galleries, "key")
        first = pc.index_in(keys, keys, skip_nulls=True).fill_null(self.starts[-1]).to_numpy()
        return first < np.repeat(self.starts[:-1], np.diff(self.starts))

    def place(self, item: int) -> tuple[int, int]:
        """An item's gallery, and its row there."""
        gallery = bisect.bisect_right(self.starts, item) - 1
        return gallery, item - self.starts[gallery]

    def _visible(self, query: int, items: NDArray[Any]) -> NDArray[np.bool_]:
        visible = (self._keys[1][items] != self._keys[0][query]) & ~self.repeated[items]
        if self.other_cameras and (camera := self.cameras[0][query]):
            visible &= self.cameras[1][items] != camera
        if self._appearances is not None:
            visible &= ~self._appearances.together(query, len(self.queries) + items)
        return visible

    def most_candidates(self) -> int:
        """The items that one query may be offered, at most."""
        counts = np.bincount(self.cameras[1][~self.repeated], minlength=self.cameras[0].max() + 1)
        hidden = np.where(self.cameras[0] > 0, counts[self.cameras[0]], 0).min() if self.other_cameras else 0
        return int(counts.sum() - hidden)

    def candidates(self, query: int, items: NDArray[Any], similarities: NDArray[Any]) -> NDArray[np.bool_]:
        """Which of `items` the query may be offered."""
        visible = self._visible(query, items)
        for index in np.flatnonzero(similarities >= _SAME_EMBEDDING) if self._keyless else ():
            gallery, row = self.place(int(items[index]))
            if not (self.queries.has_keys and self.galleries[gallery].has_keys):
                short, long = sorted((f"/{self.queries.name(query)}", f"/{self.galleries[gallery].name(row)}"), key=len)
                if long.endswith(short):
                    visible[index] = False
                    self._found_itself.setdefault(query, []).append(items[index])
        return visible

    def verdicts(self, query: int, items: NDArray[Any]) -> list[bool | None]:
        """Whether each item has the query's identity. None unless it has one in the query's data set, and some
        candidate has the query's."""
        code = self._identities[0][query]
        start, stop = self._sorted_identities.searchsorted([code, code + 1])
        own = self._by_identity[start:stop]
        if query in self._found_itself:
            own = np.setdiff1d(own, self._found_itself[query])
        if not self._visible(query, own).any():
            return [None] * len(items)
        comparable = self._labelled[items] & (self.groups[1][items] == self.groups[0][query])
        return np.where(comparable, self._identities[1][items] == code, np.array(None)).tolist()

    def share_no_names(self) -> bool:
        """Whether both sides have labels, none of which can be compared."""
        labelled = (
            any(file.column(name).null_count < len(file) for file in side for name in ("identity", "camera"))
            for side in ([self.queries], self.galleries)
        )
        return not np.isin(self.groups[1], np.unique(self.groups[0])).any() and all(labelled)
