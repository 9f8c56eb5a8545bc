"""Which tracklets a run learns from, validates on and is scored on."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple

from apmg_fast.data import Dataset, Tracklet, read_dataset
from apmg_fast.data.reading.tree import LAYOUT
from apmg_fast.data.records import hold_out, identities
from apmg_fast.metrics.protocols import require_scorable
from apmg_fast.training.settings import Job

_UNSPLIT_TEST_SHARE = 0.25


class Splits(NamedTuple):
    train: Sequence[Tracklet]
    validation: Dataset | None
    test: Dataset | None


def read_splits(job: Job) -> Splits:
    """Also explains, before any work, what would stop the run later."""
    dataset, training = read_dataset(job.data, job.scoring.split), job.training
    if not identities(dataset.tracklets):
        raise ValueError(
            f"training needs identities, and {job.data} has none; lay it out as {LAYOUT} or give a manifest"
        )
    if dataset.unsplit and not training.score_test:
        dataset = dataset.testing_on((), dataset.test)
    elif dataset.unsplit:
        train, test = hold_out(dataset.test, _UNSPLIT_TEST_SHARE)
        note = f"The data has no splits, so {len(identities(test))} identities are held out for the test."
        dataset = dataclasses.replace(dataset.testing_on(test, train), notes=(*dataset.notes, note))
    if not dataset.train:
        raise ValueError(f"{job.data} has no train split")
    if training.score_test and not dataset.test:
        raise ValueError(f"{job.data} has no test split, nor query and gallery; add one, or train with --no-score-test")
    for tracklet in dataset.tracklets if training.score_test else dataset.train:
        if not os.path.isfile(tracklet.path(0)):
            raise FileNotFoundError(
                f"frame {tracklet.path(0)} is missing; `apmg-fast data check` lists all such frames"
            )

    kept, validation = dataset.train, None
    if training.validation:
        kept, held = hold_out(kept, training.validation)
        validation = dataset.testing_on(held)
        require_scorable(validation, job.scoring.exclude)
    if training.score_test:
        require_scorable(dataset, job.scoring.exclude)
    return Splits(kept, validation, dataset if training.score_test else None)
