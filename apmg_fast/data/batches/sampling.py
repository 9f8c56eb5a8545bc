"""Which frames make a clip, and which clips make a batch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from apmg_fast.data.records import Tracklet, identities


def even_frames(length: int, count: int) -> list[int]:
    """The middle of each of `count` segments. A shorter tracklet repeats its frames, in order."""
    return [(2 * segment + 1) * length // (2 * count) for segment in range(count)]


def random_frames(length: int, count: int, rng: np.random.Generator) -> list[int]:
    """One frame from each of `count` segments."""
    if length <= count:
        return even_frames(length, count)
    bounds = np.arange(count + 1) * length // count
    return rng.integers(bounds[:-1], bounds[1:]).tolist()


def evaluation_clips(length: int, count: int, sampling: str) -> Iterator[Sequence[int]]:
    """One "even" clip, or "dense" clips that cover every frame; the last overlaps the one before."""
    if sampling == "even" or length <= count:
        yield even_frames(length, count)
    else:
        for start in range(0, length, count):
            yield range(min(start, length - count), min(start + count, length))


class Sampler(Protocol):
    """A batch depends only on the seed and its step, so that a run resumes exactly and all ranks agree."""

    steps_per_epoch: int

    def batch(self, step: int) -> list[tuple[int, Tracklet, list[int]]]:
        """The label, tracklet and frame indices of each clip."""


class IdentitySampler:
    """Batches of P identities x K clips. An epoch sees each identity once; others fill its last batch."""

    def __init__(self, tracklets: Sequence[Tracklet], people: int, clips: int, frames: int, seed: int) -> None:
        labels = {identity: label for label, identity in enumerate(identities(tracklets))}
        if len(labels) < people:
            raise ValueError(
                f"a batch needs {people} identities, but there are {len(labels)} to train on; "
                "lower --identities-per-batch or add identities"
            )
        self.by_label: list[list[Tracklet]] = [[] for _ in labels]
        for tracklet in tracklets:
            if tracklet.identity is None:
                raise ValueError(f"training needs identities, and tracklet {tracklet.name} has none")
            self.by_label[labels[tracklet.identity]].append(tracklet)
        self.people, self.clips, self.frames, self.seed = people, clips, frames, seed
        self.steps_per_epoch = math.ceil(len(labels) / people)

    def batch(self, step: int) -> list[tuple[int, Tracklet, list[int]]]:
        epoch, position = divmod(step, self.steps_per_epoch)
        order = np.random.default_rng([self.seed, 0, epoch]).permutation(len(self.by_label))
        rng = np.random.default_rng([self.seed, 1, step])
        clips = []
        for label in order.take(range(position * self.people, (position + 1) * self.people), mode="wrap").tolist():
            tracklets = self.by_label[label]
            for index in np.resize(rng.permutation(len(tracklets)), self.clips):
                clips.append((label, tracklets[index], random_frames(len(tracklets[index]), self.frames, rng)))
        return clips
