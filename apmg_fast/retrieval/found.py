"""The results of a search."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from apmg_fast.metrics.open_set import MIN_PEOPLE, Calibration
from apmg_fast.retrieval.embeddings import Embeddings


class Match(NamedTuple):
    """Row `item` of the gallery at index `gallery`. `hit` is None unless both have identities in one data set, and
    the galleries have some other tracklet of the query's."""

    item: int
    similarity: float
    hit: bool | None
    gallery: int


class Found(NamedTuple):
    """`results` has each query's matches, best first. `centred` tells whether the cameras' means were taken off."""

    queries: Embeddings
    galleries: Sequence[Embeddings]
    results: list[list[Match]]
    calibration: Calibration
    centred: bool

    def decision(self, *matches: Match) -> str | None:
        """Whether any of them is above the threshold, in words; None if there is no threshold."""
        if (threshold := self.calibration.threshold) is None:
            return None
        return "match" if any(match.similarity > threshold for match in matches) else "no match"

    @property
    def note(self) -> str:
        """What the similarities and decisions mean."""
        false_accepts, threshold, people, kept = self.calibration
        centring = "Each camera's mean was taken off the embeddings. " if self.centred else ""
        if threshold is None:
            return (
                f"{centring}There is too little to calibrate on, so no query is called a match or not. That needs "
                f"{MIN_PEOPLE} labelled people in the gallery, or {MIN_PEOPLE} tracks that were on screen with "
                f"another; it has {people}."
            )
        present = "" if kept is None else f", and {kept:.0%} of those for someone who is"
        return (
            f"{centring}A match has a similarity above {threshold:.4f}. Judging by {people:,} of the gallery's people "
            f"or tracks, about {100 * false_accepts:g}% of queries for someone who is not in it get one{present}. "
            '"No match" does not show that a person is absent.'
        )
