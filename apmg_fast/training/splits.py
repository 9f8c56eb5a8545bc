"""Which tracklets a run learns from, validates on and is scored on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from apmg_fast.data import Dataset, Tracklet, read_dataset
from apmg_fast.data.content import Contents, leaks, read_contents, require_present
from apmg_fast.data.reading.tree import LAYOUT
from apmg_fast.data.records import hold_out, identities
from apmg_fast.metrics.protocols import require_scorable
from apmg_fast.training.settings import Job

_UNSPLIT_TEST_SHARE = 0.25


class Splits(NamedTuple):
    train: Sequence[Tracklet]
    validation: Dataset | None
    test: Dataset | None
    contents: Contents

    @property
    def held(self) -> Sequence[Tracklet]:
        """The validation's tracklets."""
        return self.validation.test if self.validation else ()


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
        dataset = dataset.testing_on(test, train).noting(note)
    if not dataset.train:
        raise ValueError(f"{job.data} has no train split")
    if training.score_test and not dataset.test:
        raise ValueError(f"{job.data} has no test split, nor query and gallery; add one, or train with --no-score-test")
    if unlabelled := [tracklet.name for tracklet in dataset.train if tracklet.identity is None]:
        raise ValueError(f"training needs identities, and tracklet {unlabelled[0]} has none")
    contents = read_contents(dataset.tracklets if training.score_test else dataset.train)
    require_present(contents.items())

    kept, validation = dataset.train, None
    if training.validation:
        kept, held = hold_out(kept, training.validation)
        validation = dataset.testing_on(held)
        require_scorable(validation, job.scoring.exclude, job.scoring.rerank, contents)
    if training.score_test:
        if leaked := leaks(dataset, contents):
            advice = "delete one of each such pair" if dataset.unsplit else "`apmg-fast data check` lists them all"
            raise ValueError(f"{leaked[0]}, so a score would be inflated. There are {len(leaked)} or more; {advice}")
        require_scorable(dataset, job.scoring.exclude, job.scoring.rerank, contents)
    return Splits(kept, validation, dataset if training.score_test else None, contents)
