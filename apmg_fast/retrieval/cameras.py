"""Each camera's mean embedding in a search, and whether to take it off."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from apmg_fast.metrics.centring import ENOUGH, camera_sums, less_offsets, pooled_offsets, worth_centring
from apmg_fast.retrieval.relations import Relations


class Centres:
    """With `centre` None, it centres cameras that the model was not trained on, where there are several large ones.

    The means are the galleries'. The queries add only large cameras that those lack, so that a few queries of one
    person are not taken for their camera's look.
    """

    def __init__(self, relations: Relations, centre: bool | None) -> None:
        self._cameras, self._offsets = relations.cameras, None
        size = max(codes.max() for codes in self._cameras) + 1
        asking = np.bincount(self._cameras[0], minlength=size)
        counts = np.bincount(self._cameras[1][~relations.repeated], minlength=size)
        extra = (counts == 0) & (asking >= ENOUGH)
        extra[0] = False  # no camera
        counts += asking * extra
        if centre is None:
            # Format version 1 does not say which cameras the model knew.
            new_site = (g.has_keys and g.column("model_camera").null_count == len(g) for g in relations.galleries)
            centre = worth_centring(counts[1:]) and all(new_site)
        self.active = centre
        if not centre:
            return
        sums = np.zeros((size, relations.queries.width))
        sides = [(relations.galleries, self._cameras[1], ~relations.repeated)]
        sides += [([relations.queries], self._cameras[0], extra[self._cameras[0]])] if extra.any() else []
        for files, cameras, counted in sides:
            start = 0
            for block in (block for file in files for block in file.blocks(file.cached_rows)):
                rows = slice(start, start := start + len(block))
                block[~counted[rows]] = 0
                sums += camera_sums(block, cameras[rows], size)
        self._offsets = pooled_offsets(sums, counts)

    def of_queries(self, vectors: NDArray[np.float32], rows: Any) -> NDArray[np.float32]:
        return vectors if self._offsets is None else less_offsets(vectors, self._offsets, self._cameras[0][rows])

    def of_photos(self, vectors: NDArray[np.float32]) -> NDArray[np.float32]:
        return vectors if self._offsets is None else less_offsets(vectors, self._offsets, np.zeros(len(vectors), int))

    def of_items(self, vectors: NDArray[np.float32], items: Any) -> NDArray[np.float32]:
        return vectors if self._offsets is None else less_offsets(vectors, self._offsets, self._cameras[1][items])
