"""Embed a data set's test split, on all ranks, and score it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from apmg_fast import ranks
from apmg_fast.data import read_dataset
from apmg_fast.data.content import Contents, keys, read_contents, require_present
from apmg_fast.data.images import FrameError
from apmg_fast.data.records import Dataset, Tracklet, identities
from apmg_fast.data.site import Site
from apmg_fast.metrics.centring import worth_centring
from apmg_fast.metrics.open_set import FALSE_ACCEPTS, Labelled, require_rate, score_open_set
from apmg_fast.metrics.protocols import require_scorable, score_features
from apmg_fast.metrics.ranking import encode
from apmg_fast.models.checkpoint import unfinished
from apmg_fast.retrieval.embedder import Embedder, load
from apmg_fast.retrieval.settings import Scoring
from apmg_fast.retrieval.vectors import fault, unsound

# The mean squared distance of unit embeddings from their centre, below which they are one point.
COLLAPSED = 1e-7


@torch.no_grad()
def probe(embedder: Embedder) -> int:
    """The embeddings' width, from a model that can tell noise from a ramp; one that cannot is refused."""
    config = embedder.model.config
    shape = (1, config.height, config.width, 3)
    noise = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
    ramp = torch.linspace(0, 128, config.height)[:, None, None].expand(shape)
    vectors = embedder(torch.stack([noise, ramp]).to(embedder.device, torch.uint8)).cpu().numpy()
    for row in unsound(vectors):
        raise ValueError(f"the checkpoint's weights are broken: its embedding of a test pattern {fault(vectors[row])}")
    if vectors.var(0).sum() < COLLAPSED:
        raise ValueError("the checkpoint's weights are zeroed or have collapsed: every picture gets the same embedding")
    return vectors.shape[1]


def embed_tracklets(
    embedder: Embedder, tracklets: Sequence[Tracklet], cameras: Sequence[str | None], progress: bool = False
) -> NDArray[np.float32]:
    """Each rank embeds its own share, and all get the whole. `cameras` are the model's own names."""
    start, stop = (len(tracklets) * rank // ranks.count() for rank in (ranks.index(), ranks.index() + 1))
    share, failure = None, None
    try:
        if start < stop:
            share = embedder.embed(tracklets[start:stop], cameras[start:stop], progress=progress and ranks.is_first())
    except FrameError as error:
        failure = error
    if failure := ranks.first_error(failure):
        raise failure
    filled = [rows for rows in ranks.gather_objects(share) if rows is not None]
    vectors = filled[0] if len(filled) == 1 else np.concatenate(filled)
    for row in unsound(vectors):
        raise ValueError(
            f"the embedding of {tracklets[row].name} {fault(vectors[row])}: the model's weights are broken, or need "
            "--precision fp32"
        )
    return vectors


def without_trained_identities(dataset: Dataset, site: Site, contents: Contents) -> Dataset:
    """A person was trained on if any of their tracklets in this data set was."""
    trained = {t for t in site.trained_on(contents) if t.identity not in dataset.not_people}
    people = {*identities(trained), *site.named(identities(dataset.test))}
    seen = [tracklet for tracklet in dataset.test if tracklet in trained or tracklet.identity in people]
    if not seen:
        return dataset
    if dataset.splits > 1:
        raise ValueError("the model was trained on people in this split's test set; score it on its own --split")
    if not dataset.unsplit:
        if leaked := [tracklet.name for tracklet in seen if tracklet in trained]:
            raise ValueError(
                f"the model was trained on the frames of {len(leaked)} test tracklets, such as {leaked[0]}, so a score "
                "would be inflated; take them out of the test set"
            )
        return dataset.noting(
            f"{len(seen)} test tracklets bear a training identity's name; if it is theirs, scores are inflated."
        )
    if len(seen) == len(dataset.test):
        raise ValueError(f"the model was trained on every identity in {dataset.root}, so there is nothing to score")
    unseen = [tracklet for tracklet in dataset.test if tracklet not in trained and tracklet.identity not in people]
    return dataset.testing_on(unseen).noting(
        f"Left out {len(seen)} tracklets of identities that the model was trained on."
    )


def _open_set(
    dataset: Dataset, features: NDArray[Any], contents: Contents, scoring: Scoring, new_site: bool, false_accepts: float
) -> dict[str, Any] | None:
    """As `search` would decide, on the gallery of the data's first protocol."""
    labels = [t.identity for t in dataset.test], [t.camera for t in dataset.test], keys(dataset.test, contents)
    test = Labelled(features, *(encode(column, [])[0] for column in labels))
    test.people[[tracklet.identity in dataset.not_people for tracklet in dataset.test]] = -1
    gallery = test.take([index for index in dataset.gallery if index not in dataset.protocols[0].ignored])
    centre = new_site and worth_centring(np.bincount(gallery.cameras))
    return score_open_set(test.take(list(dataset.queries)), gallery, scoring.exclude != "self", centre, false_accepts)


def evaluate_dataset(
    embedder: Embedder,
    dataset: Dataset,
    scoring: Scoring,
    contents: Contents,
    known: Mapping[str, str] | None = None,
    false_accepts: float = FALSE_ACCEPTS,
) -> dict[str, Any]:
    """The contents of metrics.json. `known` maps the data's cameras to the model's, and is given for a validation,
    which scores people whom the run has seen. Otherwise the model finds both cameras and people in `contents`."""
    validation = known is not None
    if not validation:
        known = embedder.site.recognise(contents)
        if known is not None:
            dataset = without_trained_identities(dataset, embedder.site, contents)
    known = known or {}
    require_scorable(dataset, scoring.exclude, scoring.rerank, contents)
    require_present((tracklet, contents[tracklet]) for tracklet in dataset.test)
    features = embed_tracklets(embedder, dataset.test, [known.get(t.camera or "") for t in dataset.test], progress=True)
    if features.var(0).sum() < COLLAPSED:
        raise ValueError("all test embeddings are the same point, so no ranking exists: the model has collapsed")
    return {
        **score_features(dataset, features, scoring.exclude, scoring.rerank, contents),
        "open_set": None if validation else _open_set(dataset, features, contents, scoring, not known, false_accepts),
        "model": embedder.model.name,
        "layout": dataset.layout,
        **embedder.sampling.values(),
        "known_cameras": list(known),
        "notes": list(dataset.notes),
    }


def evaluate_checkpoint(
    checkpoint: Path | str, data: Path | str, *, false_accepts: float = FALSE_ACCEPTS, **settings: Any
) -> dict[str, Any]:
    """Score a checkpoint. `settings` are `load`'s and the fields of `Scoring`. Under torchrun, every rank calls it."""
    require_rate(false_accepts)
    chosen = {name: settings.pop(name) for name in Scoring.names() if name in settings}
    embedder, scoring = load(checkpoint, **settings), Scoring.pick(chosen)
    probe(embedder)
    dataset = read_dataset(data, scoring.split)
    contents = read_contents(dataset.tracklets)
    if embedder.site.recognise(contents) is not None:
        # On its own data a model is scored as its run was; elsewhere that run's choices mean nothing.
        split_read, scoring = scoring.split, Scoring.pick({**embedder.settings, **chosen})
        if dataset.splits > 1 and scoring.split != split_read:
            dataset = read_dataset(data, scoring.split)
            contents = read_contents(dataset.tracklets)
    elif named := embedder.site.named(identities(dataset.test)):
        dataset = dataset.noting(
            f"{len(named)} test identities bear a training identity's name, and a checkpoint of format version 1 "
            "cannot tell whether it is theirs; if so, scores are inflated. Every camera gets the neutral embedding."
        )
    elif embedder.has_cameras:
        dataset = dataset.noting("This is not the training data, so every camera gets the neutral embedding.")
    if note := unfinished(Path(checkpoint)):
        dataset = dataset.noting(note)
    with ranks.joined(embedder.device):
        return evaluate_dataset(embedder, dataset, scoring, contents, false_accepts=false_accepts)
