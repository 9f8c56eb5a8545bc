"""Exact nearest neighbours by cosine, a block of each side at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apmg_fast.data.reading.tree import is_photo
from apmg_fast.metrics.open_set import FALSE_ACCEPTS, require_rate
from apmg_fast.outputs import claimed
from apmg_fast.retrieval.calibration import StandIns, calibrate_search
from apmg_fast.retrieval.cameras import Centres
from apmg_fast.retrieval.embeddings import Embeddings, read_embeddings
from apmg_fast.retrieval.found import Found, Match
from apmg_fast.retrieval.relations import Relations
from apmg_fast.retrieval.settings import Machine
from apmg_fast.settings import require_known

_log = logging.getLogger(__name__)

_QUERY_BLOCK, _GALLERY_BLOCK = 4096, 8192


def _best(similarities: NDArray[Any], items: NDArray[Any], top: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The `top` highest of one query's candidates; ties keep the gallery's order."""
    if len(similarities) > top:
        kept = similarities >= np.partition(similarities, -top)[-top]
        similarities, items = similarities[kept], items[kept]
    order = np.lexsort((items, -similarities))[:top]
    return similarities[order], items[order]


def _matches(relations: Relations, centres: Centres, top: int) -> Iterator[list[Match]]:
    first = 0
    for vectors in relations.queries.blocks(_QUERY_BLOCK):
        vectors = centres.of_queries(vectors, slice(first, first + len(vectors)))
        best = [(np.empty(0, np.float32), np.empty(0, np.int64))] * len(vectors)
        floors = np.full(len(vectors), -np.inf, np.float32)  # what an item must beat to enter each query's best
        # With few queries the time goes on moving the gallery; with many, on the loop over them for each block.
        start, size = 0, min(_GALLERY_BLOCK, max(relations.queries.cached_rows, 4 * len(vectors)))
        for block in itertools.chain.from_iterable(gallery.blocks(size) for gallery in relations.galleries):
            products = vectors @ centres.of_items(block, slice(start, start + len(block))).T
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


def _require_choices(top: int, false_accepts: float) -> None:
    if top < 1:
        raise ValueError(f"top must be at least 1, got {top}")
    require_rate(false_accepts)


def search(
    queries: Embeddings,
    galleries: Sequence[Embeddings],
    top: int = 10,
    other_cameras: bool = False,
    false_accepts: float = FALSE_ACCEPTS,
    centre_cameras: bool | None = None,
    stand_ins: StandIns | None = None,
) -> Found:
    """Each query's best matches, best first, and the similarity that a share `false_accepts` of absent people reach.

    A query is offered neither itself nor a track that was on screen with it, and a tracklet from one gallery only.
    """
    for gallery in galleries:
        if (gallery.origin.checkpoint_sha256, gallery.width) != (queries.origin.checkpoint_sha256, queries.width):
            raise ValueError(
                f"{queries.path} and {gallery.path} were made by different checkpoints, so their embeddings cannot be "
                "compared; embed both with one"
            )
    _require_choices(top, false_accepts)
    relations = Relations(queries, galleries, other_cameras)
    if relations.share_no_names():
        _log.warning("the queries and the gallery are of different data sets, so no identity or camera is compared")
    elif other_cameras and not relations.cameras[0].any():
        _log.warning("no query has a camera, so --other-cameras leaves nothing out")
    centres = Centres(relations, centre_cameras)
    calibration = calibrate_search(relations, centres, false_accepts, stand_ins)
    return Found(queries, galleries, list(_matches(relations, centres, top)), calibration, centres.active)


def _sides(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The photos and folders, which come first, and the files of embeddings."""
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
    shown = [path for path in paths if path.is_dir() or is_photo(path)]
    files = list(paths[len(shown) :])
    if not files or paths[: len(shown)] != shown:
        raise ValueError(
            f"{shown[-1]} can be a query, but the galleries come last, and are files that `apmg-fast embed` wrote"
        )
    return shown, files


def search_files(
    queries: Path | str | Sequence[Path | str],
    galleries: Sequence[Path | str] = (),
    top: int = 10,
    other_cameras: bool = False,
    *,
    false_accepts: float = FALSE_ACCEPTS,
    centre_cameras: bool | None = None,
    report: Path | str | None = None,
    report_queries: int = 30,
    checkpoint: Path | str | None = None,
    overwrite: bool = False,
    **machine: Any,
) -> Found:
    """Search `galleries`, or else the queries themselves, and write a `report` of the first `report_queries`.

    `queries` is a file of embeddings, or photos and folders of frames. Those and the report need the model, which runs
    with `Machine`'s settings, and its `checkpoint` only if that has moved.
    """
    require_known(machine, Machine.names(), "search")
    _require_choices(top, false_accepts)
    if report is not None and report_queries < 1:
        raise ValueError(f"a report needs at least 1 query, got {report_queries}")
    first = [queries] if isinstance(queries, str | os.PathLike) else queries
    shown, paths = _sides([Path(path) for path in (*first, *galleries)])
    places = [path.resolve() for path in paths]
    files = {place: read_embeddings(path) for place, path in dict(zip(places, paths, strict=True)).items()}
    asking = files[places[0]]
    searched = [files[place] for place in dict.fromkeys(places if shown else places[1:] or places)]
    if report is None and not shown:
        return search(asking, searched, top, other_cameras, false_accepts, centre_cameras)

    checkpoint = Path(checkpoint or asking.origin.checkpoint)
    inputs = [*files, *shown, checkpoint, *(Path(source.data) for file in files.values() for source in file.sources)]
    with contextlib.nullcontext() if report is None else claimed(Path(report), inputs, overwrite):
        from apmg_fast.retrieval.originals import Originals, original_model  # only these need PyTorch
        from apmg_fast.retrieval.photos import Photos

        originals, stand_ins = Originals(original_model(asking, checkpoint, **machine)), None
        if shown:
            asking = Photos(shown, originals.embedder, searched)
            stand_ins = functools.partial(originals.stand_ins, asking)
        found = search(asking, searched, top, other_cameras, false_accepts, centre_cameras, stand_ins)
        if report is not None:
            from apmg_fast.retrieval.report import write_report

            write_report(Path(report), found, originals, report_queries)
    return found
