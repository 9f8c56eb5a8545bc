"""Embed a data set into a file, or add what is new in it to one. A job that stops goes on from where it was."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import logging
import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from apmg_fast import ranks
from apmg_fast.data import Tracklet, read_dataset
from apmg_fast.data.images import FrameError, unreadable
from apmg_fast.data.reading.layouts import location
from apmg_fast.data.sketch import same_data
from apmg_fast.devices import pick_device
from apmg_fast.models.checkpoint import checkpoint_file, fingerprint
from apmg_fast.outputs import claimed, require_space
from apmg_fast.retrieval.clips import embedded_frames
from apmg_fast.retrieval.description import describe
from apmg_fast.retrieval.embedder import Embedder, load
from apmg_fast.retrieval.embeddings import (
    Embeddings,
    Origin,
    Source,
    read_embeddings,
    with_source,
    write_embeddings,
)
from apmg_fast.retrieval.evaluation import embed_tracklets, probe
from apmg_fast.retrieval.journal import TAG, Journal
from apmg_fast.retrieval.settings import Machine

_log = logging.getLogger(__name__)

# The work between two saves. Each stretch starts the loader's workers anew, which must stay a small part of it.
_SECONDS, _SECONDS_WITH_WORKERS = 1, 30
_LABEL_BYTES = 64  # a generous size for a row of the compressed table


class Embedded(NamedTuple):
    """`added` rows, of which `resumed` were left by an earlier attempt, make a file of `total`."""

    added: int
    resumed: int
    total: int
    width: int


def _load(checkpoint: Path, settings: Mapping[str, Any], old: Embeddings | None) -> tuple[Embedder, Origin]:
    """The model, which must embed as it did for the `old` rows."""
    path = checkpoint_file(checkpoint)
    before = path.stat() if path.exists() else None
    embedder = load(checkpoint, **{**(old.origin.sampling if old else {}), **settings})
    origin = Origin(str(checkpoint.resolve()), fingerprint(checkpoint), embedder.sampling.values())
    if before is None or not os.path.samestat(before, path.stat()):
        raise ValueError(f"{path} was replaced while it was read; wait for its run to finish, or embed with a copy")
    if old and not old.has_keys:
        raise ValueError(
            f"{old.path} has format version 1, whose tracklets have no keys to tell what is new; embed it again "
            "with --overwrite, or embed into another file and search both"
        )
    if old and old.origin.checkpoint_sha256 != origin.checkpoint_sha256:
        raise ValueError(
            f"{old.path} was made by a different checkpoint, {old.origin.checkpoint}; append with that one"
        )
    if old and old.origin.sampling != origin.sampling:
        raise ValueError(f"{old.path} was made with other test clips, {old.origin.sampling}; leave those options out")
    return embedder, origin


def _joined(sources: Sequence[Source], new: Source) -> tuple[list[Source], int]:
    """A data set that grew or moved takes its own earlier place."""
    for index, source in enumerate(sources):
        replaceable = source.split == new.split and (source.data == new.data or not location(source.data).exists())
        if replaceable and same_data([source.sketch, new.sketch]):
            return [*sources[:index], new, *sources[index + 1 :]], index
    return [*sources, new], len(sources)


def _embed(embedder: Embedder, todo: Mapping[bytes, tuple[Tracklet, str | None]], journal: Journal | None) -> list[str]:
    """Embed tracklets, each with its camera, a stretch at a time. Returns a line for each that has a bad frame."""
    seconds = _SECONDS_WITH_WORKERS if embedder.device.type != "cpu" or embedder.machine.workers > 0 else _SECONDS
    size = least = ranks.count() * max(1, embedder.machine.batch_frames // embedder.sampling.test_frames)
    waiting, problems = deque(todo), []
    with tqdm(
        desc="embedding", total=len(todo), unit="tracklet", leave=False, disable=None if journal else True
    ) as bar:
        while waiting:
            tags, started = [waiting.popleft() for _ in range(min(size, len(waiting)))], time.monotonic()
            tracklets, cameras = zip(*(todo[tag] for tag in tags), strict=True)
            try:
                vectors = embed_tracklets(embedder, tracklets, cameras)
            except FrameError:
                found = [unreadable(map(t.path, sorted(embedded_frames(t, embedder.sampling)))) for t in tracklets]
                if not any(found := ranks.from_first(found)):
                    raise
                for line in itertools.chain(*found) if journal else ():
                    _log.warning("%s; going on with the other tracklets", line)
                problems += [lines[0] for lines in found if lines]
                waiting.extendleft(reversed([tag for tag, lines in zip(tags, found, strict=True) if not lines]))
                size = least
                continue
            if journal:
                journal.add(tags, vectors)
            bar.update(len(tags))
            quick = ranks.from_first(time.monotonic() - started < seconds)
            size = 2 * size if quick else max(least, size // (2 * least) * least)
    return problems


def embed_data(
    checkpoint: Path | str,
    data: Path | str,
    out: Path | str,
    *,
    part: str = "all",
    split: int = 0,
    append: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Embedded:
    """Write an embedding for each tracklet of `data`'s `part`, or `append` those that `out` lacks.

    `settings` are `load`'s. Under torchrun, every rank must call it.
    """
    checkpoint, data, out = Path(checkpoint), Path(data), Path(out)
    with ranks.joined(pick_device(Machine.pick(settings).device)), contextlib.ExitStack() as stack:
        if ranks.is_first():
            stack.enter_context(claimed(out, [checkpoint, checkpoint_file(checkpoint), data], overwrite or append))
        old = read_embeddings(out) if append and out.exists() else None
        embedder, origin = _load(checkpoint, settings, old)
        width = probe(embedder)
        tracklets, table, source = describe(
            data, read_dataset(data, split), part, split, embedder.site, embedder.sampling
        )
        if old:
            is_new = pc.invert(pc.is_in(table["key"], old.column("key")))
            tracklets, table = list(itertools.compress(tracklets, is_new.to_pylist())), table.filter(is_new)
            deque(old.blocks(), maxlen=0)  # a broken row would otherwise be met after the work
        sources, index = _joined(old.sources if old else [], source)
        table = with_source(table, index)

        cameras = table["model_camera"].to_pylist()
        made_from = zip(table["key"].to_pylist(), table["clip_key"].to_pylist(), cameras, strict=True)
        tags = [hashlib.sha256(json.dumps(parts).encode()).digest()[:TAG] for parts in made_from]
        recipe = json.dumps(
            [origin.checkpoint_sha256, origin.sampling, embedder.machine.precision, str(embedder.dtype)]
        )
        journal = Journal(out, hashlib.sha256(recipe.encode()).hexdigest(), width) if ranks.is_first() else None
        done = ranks.from_first([journal is not None and tag in journal for tag in tags])
        todo = {tag: (tracklets[row], cameras[row]) for row, tag in enumerate(tags) if not done[row]}
        result = Embedded(len(tags), sum(done), len(tags) + len(old or ()), width)
        if old and not tags and (index == len(old.sources) or sources == old.sources):
            return result
        if journal:
            require_space(out, (len(todo) + result.total) * (4 * width + _LABEL_BYTES))

        if problems := _embed(embedder, todo, journal):
            raise FrameError(
                f"{problems[0]}. {out} was not written, because {len(problems)} tracklets have such a frame. The other "
                "embeddings are kept: replace the frames, or delete them and any rows for them in a manifest, and "
                "repeat the command"
            )
        if journal:
            blocks = itertools.chain(old.blocks() if old else (), journal.blocks(tags))
            write_embeddings(
                out, origin, sources, pa.concat_tables([old.table, table]) if old else table, width, blocks
            )
            journal.discard()
        return result
