"""Exact nearest neighbours by cosine, a block of each side at a time."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from apmg_fast.outputs import claimed
from apmg_fast.retrieval.embeddings import Embeddings, read_embeddings
from apmg_fast.retrieval.relations import Match, Relations

_log = logging.getLogger(__name__)

_QUERY_BLOCK, _GALLERY_BLOCK = 4096, 8192


def _best(similarities: NDArray[Any], items: NDArray[Any], top: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The `top` highest of one query's candidates; ties keep the gallery's order."""
    if len(similarities) > top:
        kept = similarities >= np.partition(similarities, -top)[-top]
        similarities, items = similarities[kept], items[kept]
    order = np.lexsort((items, -similarities))[:top]
    return similarities[order], items[order]


def _matches(relations: Relations, top: int) -> Iterator[list[Match]]:
    first = 0
    for vectors in relations.queries.blocks(_QUERY_BLOCK):
        best = [(np.empty(0, np.float32), np.empty(0, np.int64))] * len(vectors)
        floors = np.full(len(vectors), -np.inf, np.float32)  # what an item must beat to enter each query's best
        start = 0
        for block in itertools.chain.from_iterable(gallery.blocks(_GALLERY_BLOCK) for gallery in relations.galleries):
            products = vectors @ block.T
            for row in np.flatnonzero(products.max(1) > floors).tolist():
                found = np.flatnonzero(products[row] > floors[row])
                found = found[relations.candidates(first + row, found + start, products[row, found])]
                kept, items = best[row]
                best[row] = _best(
                    np.concatenate([kept, products[row, found]]), np.concatenate([items, found + start]), top
                )
                if len(best[row][0]) == top:
                    floors[row] = best[row][0][-1]
            start += len(block)
        for query, (kept, items) in enumerate(best, first):
            places, verdicts = map(relations.place, items.tolist()), relations.verdicts(query, items)
            yield [
                Match(row, similarity, hit, gallery)
                for (gallery, row), similarity, hit in zip(places, kept.tolist(), verdicts, strict=True)
            ]
        first += len(vectors)


def search(
    queries: Embeddings, galleries: Sequence[Embeddings], top: int = 10, other_cameras: bool = False
) -> Iterator[list[Match]]:
    """Each query's best matches, best first. A tracklet never matches itself, and is offered from one gallery only."""
    for gallery in galleries:
        if (gallery.origin.checkpoint_sha256, gallery.width) != (queries.origin.checkpoint_sha256, queries.width):
            raise ValueError(
                f"{queries.path} and {gallery.path} were made by different checkpoints, so their embeddings cannot be "
                "compared; embed both with one"
            )
    if top < 1:
        raise ValueError(f"top must be at least 1, got {top}")
    relations = Relations(queries, galleries, other_cameras)
    if relations.share_no_names():
        _log.warning("the queries and the gallery are of different data sets, so no identity or camera is compared")
    return _matches(relations, top)


class Found(NamedTuple):
    queries: Embeddings
    galleries: list[Embeddings]
    results: list[list[Match]]


def search_files(
    queries: Path | str,
    galleries: Sequence[Path | str] = (),
    top: int = 10,
    other_cameras: bool = False,
    *,
    report: Path | str | None = None,
    report_queries: int = 30,
    checkpoint: Path | str | None = None,
    overwrite: bool = False,
) -> Found:
    """Search `galleries`, or else the queries themselves, and write a `report` of the first `report_queries`.
    It needs the `checkpoint` only if that has moved."""
    paths = [queries, *(galleries or [queries])]
    places = [Path(path).resolve() for path in paths]
    files = {place: read_embeddings(path) for place, path in dict(zip(places, paths, strict=True)).items()}
    asking, searched = files[places[0]], [files[place] for place in dict.fromkeys(places[1:])]
    matches = search(asking, searched, top, other_cameras)
    if report is None:
        return Found(asking, searched, list(matches))
    if report_queries < 1:
        raise ValueError(f"a report needs at least 1 query, got {report_queries}")
    report, checkpoint = Path(report), Path(checkpoint or asking.origin.checkpoint)
    data = [Path(source.data) for file in files.values() for source in file.sources]
    with claimed(report, [*files, checkpoint, *data], overwrite):
        from apmg_fast.retrieval.report import Report  # only this needs PyTorch

        page = Report(asking, searched, checkpoint)
        results = list(matches)
        page.write(report, results[:report_queries])
    return Found(asking, searched, results)
